"""Record PyTorch profiler traces that `analyze` can read, and time code without a trace."""

from .calls import trace
from .cases import Case, check_variants
from .categories import default_category
from .ranges import module_ranges
from .regions import Region, RegionTimer
from .sweeps import SweepResult, sweep
from .timing import Timing, benchmark
from .window import Window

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
