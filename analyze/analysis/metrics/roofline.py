"""Each op and shape, and each class and precision, against the device's compute and bandwidth limits."""

import polars as pl

from analyze.analysis.common import known_sum, largest_first, share
from analyze.analysis.metrics.rates import KNOWN_NS, at_peak, kernel_efficiency, rate
from analyze.analysis.metrics.utilization import utilization
from analyze.analysis.scope import Scope

_KEYS = ("op", "shapes", "class", "precision")


def roofline_table(scope: Scope) -> pl.DataFrame:
    usage = utilization(scope)
    matrix = usage.with_peaks(scope.matrix_work).drop_nulls(["executed", "gpu_ns"])
    compute_ns = at_peak("executed_flops")
    bandwidth_ns = pl.col("moved_bytes") / usage.peak_gbps
    is_known = bandwidth_ns.is_not_null() & (pl.col("executed_flops").is_null() | compute_ns.is_not_null())
    # A generated kernel that seems to beat the bandwidth touches only a slice of its buffers, or finds them in cache.
    reads_a_part = (pl.col("is_generated") & (bandwidth_ns > pl.col("gpu_ns"))).fill_null(False)
    table = (
        pl.concat([matrix, scope.streaming_work.drop_nulls("bytes")], how="diagonal")
        .with_columns(scope.shapes())
        .group_by(_KEYS)
        .agg(
            pl.col("gpu_ns").sum(),
            pl.col("peak_tflops").first(),
            pl.col("is_generated").any(),
            calls=pl.len(),
            executed_flops=known_sum("executed"),
            moved_bytes=known_sum("bytes"),
        )
        .with_columns(pl.when(~reads_a_part).then("moved_bytes"))
        .with_columns(
            rate("executed_flops", "gpu_ns"),
            intensity=share("executed_flops", pl.col("moved_bytes")),
            gbps=share("moved_bytes", pl.col("gpu_ns")),
            peak_gbps=usage.peak_gbps,
            limit_ns=pl.when(is_known).then(pl.max_horizontal(compute_ns, bandwidth_ns)),
            limit=pl.when(compute_ns >= bandwidth_ns).then(pl.lit("compute")).when(is_known).then(pl.lit("bandwidth")),
        )
        # A tensor that is still in the cache can beat the memory's bandwidth.
        .with_columns(lost_ns=(pl.col("gpu_ns") - pl.col("limit_ns")).clip(0))
    )
    return largest_first(table, "lost_ns", "gpu_ns", ties=_KEYS)


def efficiency_table(scope: Scope) -> pl.DataFrame:
    work = utilization(scope).with_peaks(scope.matrix_work)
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
