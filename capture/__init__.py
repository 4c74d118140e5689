"""Record PyTorch profiler traces that `analyze` can read, and time code without a trace."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

# The command is installed beside `analyze` on laptops too, and should say what is missing there.
_HAS_TORCH = find_spec("torch") is not None
_NO_TORCH = "torch is not installed. Run capture in the environment that runs your model."

if TYPE_CHECKING or _HAS_TORCH:
    from .calls import trace
    from .cases import Case, check_variants
    from .categories import default_category
    from .ranges import module_ranges
    from .regions import Region, RegionTimer
    from .sweeps import SweepResult, sweep
    from .timing import Timing, benchmark
    from .window import Window
else:

    def __getattr__(name: str) -> object:
        raise (ModuleNotFoundError if name in __all__ else AttributeError)(f"capture.{name}: {_NO_TORCH}")


__all__ = [
    "Case",
    "Region",
    "RegionTimer",
    "SweepResult",
    "Timing",
    "Window",
    "benchmark",
    "check_variants",
    "default_category",
    "module_ranges",
    "sweep",
    "trace",
]
