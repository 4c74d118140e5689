"""FLOPs against time, over rows of `Utilization.work`."""

import polars as pl

from analyze.analysis.common import share
from analyze.costs.speeds import FLOPS_PER_NS

# An aggregate: the time of the ops whose FLOPs are known, on the GPU if there is one.
KNOWN_NS = pl.coalesce("gpu_ns", "cpu_ns").filter(pl.col("flops").is_not_null()).sum().alias("known_ns")


def at_peak(flops: str) -> pl.Expr:
    """Nanoseconds that a column of FLOPs takes at the row's `peak_tflops`."""
    return pl.col(flops) / pl.col("peak_tflops") / FLOPS_PER_NS


def rate(flops: str, time_ns: str) -> pl.Expr:
    return share(pl.col(flops) / FLOPS_PER_NS, pl.col(time_ns)).alias("tflops")


def kernel_efficiency() -> pl.Expr:
    """An aggregate: the time that the work would take at the peak, over the time that it took."""
    needed = at_peak("executed")
    return share(needed.sum(), pl.col("gpu_ns").filter(needed.is_not_null()).sum()).alias("kernel_efficiency")
