"""From 100% to this MFU: the step, split into activities that add up."""

import polars as pl

from analyze.analysis.common import IS_COMMUNICATION, IS_KERNEL, IS_MODEL_WORK, IS_OPTIMIZER, IS_RERUN, share
from analyze.analysis.metrics.idle import idle_ns, idle_table
from analyze.analysis.metrics.utilization import Utilization, utilization
from analyze.analysis.scope import Scope
from analyze.model.layout import first_that_holds
from analyze.model.vocabulary import (
    IDLE_PREFIX,
    INEFFICIENCY_OF,
    KERNELS_OF,
    MATRIX_CLASSES,
    MATRIX_INEFFICIENCY,
    OTHER_STEPS,
    UNKNOWN_MATRIX_WORK,
)

_Activity = tuple[str, str, float | None]  # its name, its group and its time
_ROUNDING_NS = 1000  # a smaller remainder is not worth a row


def budget_table(scope: Scope) -> pl.DataFrame:
    scope, usage, causes = scope.steady, utilization(scope), idle_table(scope.whole)["cause"]
    spent = _wall_time_by_use(scope, usage)
    activities = [
        *_matrix_activities(usage, spent),
        (UNKNOWN_MATRIX_WORK, "kernels", spent.get("unknown")),
        ("recompute", "recompute", spent.get("recompute")),
        ("other kernels", "kernels", spent.get("other")),
        ("exposed communication", "communication", spent.get("communication")),
        ("exposed copies", "copies", spent.get("copies")),
        *((IDLE_PREFIX + cause, "idle", idle_ns(scope, cause)) for cause in causes),
    ]
    rest = scope.device_ns - sum(time or 0 for _, _, time in activities)
    if abs(rest) > _ROUNDING_NS:
        activities.append((OTHER_STEPS, "kernels", rest))
    rows = [(name, group, time) for name, group, time in activities if time and scope.has_gpu]
    schema = {"activity": pl.String, "group": pl.String, "time_ns": pl.Float64}
    return pl.DataFrame(rows, schema=schema, orient="row").with_columns(
        per_step_ns=pl.col("time_ns") / scope.device_steps, step_share=share("time_ns", scope.device_ns)
    )


def _wall_time_by_use(scope: Scope, usage: Utilization) -> dict[str, float]:
    """By matrix class, or else as copies, communication, recompute, other, or matrix work of unknown FLOPs."""
    in_ideal_time = pl.lit(True)
    if usage.model.is_from_shapes and usage.ideal_ns is not None:
        counted = usage.work.drop_nulls("flops")["matrix_op"]
        in_ideal_time = pl.col("matrix_op").is_in(counted.implode()).fill_null(False)
    use = first_that_holds(
        (IS_COMMUNICATION, "communication"),
        (~IS_KERNEL, "copies"),
        (IS_RERUN, "recompute"),
        (~pl.col("class").is_in(MATRIX_CLASSES) | IS_OPTIMIZER, "other"),
        (~in_ideal_time, "unknown"),
    ).fill_null(pl.col("class").cast(pl.String))
    return dict(scope.launches.select(scope.wall_ns, use=use).group_by("use").agg(pl.col("wall_ns").sum()).rows())


def _matrix_activities(usage: Utilization, spent: dict[str, float]) -> list[_Activity]:
    """Inefficiency is negative where a kernel skips work that MFU counts, as causal attention does."""
    if usage.ideal_ns is None:
        return [(KERNELS_OF[label], "kernels", spent.get(label)) for label in MATRIX_CLASSES]
    activities: list[_Activity] = [("ideal model time", "ideal", usage.ideal_ns)]
    if not usage.model.is_from_shapes:
        matrix_ns = sum(spent.get(label, 0) for label in MATRIX_CLASSES)
        return [*activities, (MATRIX_INEFFICIENCY, "inefficiency", matrix_ns - usage.ideal_ns)]
    needed = usage.work.filter(IS_MODEL_WORK)
    ideal = {label: float(needed.filter(pl.col("class") == label)["ideal_ns"].sum()) for label in MATRIX_CLASSES}
    for label in MATRIX_CLASSES:
        activities.append((INEFFICIENCY_OF[label], "inefficiency", spent.get(label, 0) - ideal[label]))
    return activities
