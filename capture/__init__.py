"""Record PyTorch profiler traces that `analyze` can read, and time code without a trace."""

import time
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .cases import Case, check_variants
    from .categories import default_category
    from .ranges import module_ranges
    from .regions import Region, RegionTimer
    from .sweeps import SweepResult, sweep
    from .timing import Timing, benchmark
    from .window import Window, trace

__all__ = ["Case", "Region", "RegionTimer", "SweepResult", "Timing", "Window"]
__all__ += ["benchmark", "check_variants", "default_category", "module_ranges", "sweep", "trace"]
_MODULES = ("window", "categories", "ranges", "regions", "timing", "cases", "sweeps")
_IMPORTED_AT = time.time()  # stands for the start of the job, whose commit a window records


def __getattr__(name: str) -> object:
    """Names are imported when first used, since a script may set up its environment before it imports torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    modules = (import_module(f".{module}", __name__) for module in _MODULES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))
