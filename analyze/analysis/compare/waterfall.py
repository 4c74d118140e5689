"""The change of the step, split into activities that add up to it: as traced, and for the unprofiled step."""

import polars as pl

from analyze.analysis.common import outer_join, share
from analyze.analysis.compare.comparison import TracePair
from analyze.analysis.compare.sides import ROUNDING_US, step_activities
from analyze.analysis.compare.yardstick import unprofiled_us
from analyze.model.vocabulary import IDLE_PREFIX, PROFILER_AND_NOISE
from analyze.report.model import Report

_SIDES = ("base", "new")
_KEYS = ["activity", "group"]
_SLOWED_BY_THE_PROFILER = [IDLE_PREFIX + cause for cause in ("host", "launch_latency", "optimizer", "profiler")]
_time, _is_idle = pl.col("per_step_us"), pl.col("group") == "idle"


def waterfall_table(comparison: TracePair) -> pl.DataFrame:
    """Largest change first, in the step that is judged. The unprofiled columns are null unless that is the one."""
    is_unprofiled = comparison.basis == "unprofiled"
    has_classes = not any(side.details.sums_hold_other_work for side in comparison.sides)
    frames = []
    for name, side in zip(_SIDES, comparison.sides, strict=True):
        traced = step_activities(side) if has_classes else _without_classes(side)
        frames.append(traced.rename({"per_step_us": f"{name}_us"}))
        if is_unprofiled:
            unprofiled = _without_profiler(traced, unprofiled_us(side) or 0)
            frames.append(unprofiled.rename({"per_step_us": f"{name}_unprofiled_us"}))
    table = outer_join(_KEYS, *frames).with_columns(pl.exclude(_KEYS).fill_null(0).round(3))
    if not is_unprofiled:
        table = table.with_columns(pl.lit(None, pl.Float64).alias(f"{name}_unprofiled_us") for name in _SIDES)
    table = table.with_columns(
        (pl.col(f"new_{time}") - pl.col(f"base_{time}")).round(3).alias(f"delta_{time}")
        for time in ("us", "unprofiled_us")
    )
    return table.sort(-pl.coalesce("delta_unprofiled_us", "delta_us").abs(), "activity")


def _without_classes(report: Report) -> pl.DataFrame:
    idle = step_activities(report).filter(_is_idle)
    work_us = float(report.summary["step_us"] - idle["per_step_us"].sum())
    name = "GPU work" if report.summary["devices"] else "all work"
    return pl.concat([idle, pl.DataFrame({"activity": name, "group": "class", "per_step_us": work_us})])


def _without_profiler(activities: pl.DataFrame, step_us: float) -> pl.DataFrame:
    """An estimate. The profiler leaves kernels as they are, so its cost comes out of the idle time: first of that in
    which the host was launching. What is left, as with no GPU or with slower timed steps, is a row of its own.
    """
    for is_slowed in (pl.col("activity").is_in(_SLOWED_BY_THE_PROFILER), _is_idle):
        kept = 1 - share(_time.sum() - step_us, _time.filter(is_slowed).sum()).fill_null(0).clip(0, 1)
        activities = activities.with_columns(pl.when(is_slowed).then(_time * kept).otherwise(_time))
    rest_us = step_us - float(activities["per_step_us"].sum())
    rest = pl.DataFrame({"activity": PROFILER_AND_NOISE, "group": "other", "per_step_us": rest_us})
    return pl.concat([activities, rest]) if abs(rest_us) > ROUNDING_US else activities
