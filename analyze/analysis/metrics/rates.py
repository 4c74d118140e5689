"""FLOPs against time, over rows of `Utilization.work`."""

import polars as pl

from analyze.analysis.common import known_sum, share
from analyze.costs.speeds import FLOPS_PER_NS

RIDGE_SHARE = 0.5  # real kernels get closer to the memory's peak than to the tensor cores', which lowers the ridge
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


def efficiency_table(work: pl.DataFrame) -> pl.DataFrame:
    return (
        work.group_by("class", "precision")
        .agg(
            known_sum("flops"),
            kernel_efficiency(),
            KNOWN_NS,
            pl.col("gpu_ns").sum(),
            pl.col("peak_tflops").first(),
            executed_flops=known_sum("executed"),
            executed_ns=pl.coalesce("gpu_ns", "cpu_ns").filter(pl.col("executed").is_not_null()).sum(),
            calls=pl.len(),
        )
        .with_columns(rate("executed_flops", "executed_ns"))
        .sort("known_ns", pl.col("class").cast(pl.String), "precision", descending=[True, False, False])
    )
