"""The time of each line of the user's own code."""

import polars as pl

from analyze.analysis.common import largest_first, outer_join
from analyze.analysis.scope import Scope
from analyze.model.indices import as_index
from analyze.model.intervals import Intervals

_TIMES = ("host_per_step_ns", "blocked_per_step_ns", "gpu_per_step_ns", "idle_per_step_ns", "launches_per_step")


def line_table(scope: Scope) -> pl.DataFrame:
    """Backward's GPU time goes to the line whose forward op made it, and its host time to the line that waits."""
    scope = scope.steady
    lines = scope.linked.lines.drop_nulls("line_number")
    starts, ends = as_index(lines["start"]), as_index(lines["end"])
    in_steps = Intervals.of(scope.slots)
    on_host = lines.with_columns(
        host_per_step_ns=in_steps.within(starts, ends),
        blocked_per_step_ns=(scope.blocked & in_steps).within(starts, ends),
        idle_per_step_ns=sum((gpu.idle & in_steps).within(starts, ends) for gpu in scope.devices),
    )
    on_host = on_host.group_by("line").agg(
        pl.col("file", "line_number", "function").first(),
        pl.col("host_per_step_ns", "blocked_per_step_ns").sum(),
        pl.col("idle_per_step_ns").sum() / max(len(scope.devices), 1),
    )
    on_gpu = scope.launches.group_by("line").agg(gpu_per_step_ns=pl.col("dur").sum(), launches_per_step=pl.len())
    table = outer_join(["line"], on_host, on_gpu).drop_nulls("line_number")
    table = table.with_columns(pl.col(_TIMES).fill_null(0) / scope.steps, line="line_number")
    table = table.filter(pl.col("host_per_step_ns") + pl.col("gpu_per_step_ns") > 0)
    if not scope.has_gpu:
        table = table.with_columns(pl.lit(None, pl.Float64).alias(name) for name in _TIMES[1:])
    # A line that only waits for the GPU costs nothing itself.
    own = pl.col("host_per_step_ns") - pl.col("blocked_per_step_ns").fill_null(0)
    table = table.with_columns(cost=pl.max_horizontal(own, "gpu_per_step_ns"))
    return largest_first(table, "cost", ties=("file", "line"))
