"""What the comparisons take from one trace's report."""

from collections.abc import Iterable

import polars as pl

from analyze.analysis.common import ratio
from analyze.model.header import OUT_OF_MEMORY
from analyze.model.vocabulary import IDLE_PREFIX, OTHER_STEPS, OUTSIDE_OPS, PROFILER_AND_NOISE
from analyze.model.words import sentences, size
from analyze.report.model import Report

NOTABLE_PEAK_CHANGE = 0.05  # batches of different lengths move a peak by a few percent
ROUNDING_US = 0.01  # tables keep three decimals, so their sums can be off by this


def step_activities(report: Report) -> pl.DataFrame:
    """`activity`, `group` and `per_step_us`, adding up to the step: classes and idle causes, or ops with no GPU."""
    summary, classes, idle = report.summary, report.in_steps("classes"), report.in_steps("idle")
    device_steps = summary["steps"] * max(report.details.steady_totals["devices"], 1)
    time = pl.col("wall_us" if summary["devices"] else "self_cpu_us").cast(pl.Float64)
    idle_us = (pl.col("idle_us") / device_steps).round(3)
    rows = pl.concat(
        [
            classes.select(activity="class", group=pl.lit("class"), per_step_us=time / device_steps),
            idle.select(activity=IDLE_PREFIX + pl.col("cause"), group=pl.lit("idle"), per_step_us=idle_us),
        ]
    )
    rest = summary["step_us"] - rows["per_step_us"].sum()
    if abs(rest) < ROUNDING_US:
        return rows
    name = OTHER_STEPS if summary["devices"] else OUTSIDE_OPS
    return pl.concat([rows, pl.DataFrame({"activity": name, "group": "other", "per_step_us": rest})])


def per_step(report: Report, total: str) -> float | None:
    """A total of the summary, without what lies outside the steps, for one step."""
    return ratio((report.summary | report.details.steady_totals)[total], report.summary["steps"])


def steady_launches(report: Report) -> pl.DataFrame:
    is_stray = pl.col("device_id").is_in(report.details.stray_devices)
    return report.frame("launches").filter(pl.col("step").is_not_null() & ~is_stray)


def in_words(activity: str) -> str:
    if activity == PROFILER_AND_NOISE:
        return "time that the traced steps do not explain"
    return f"{activity.removeprefix(IDLE_PREFIX)} idle time" if activity.startswith(IDLE_PREFIX) else activity


def lacks(reports: Iterable[Report]) -> str:
    """Why some of them have no verdict, and so give none to a comparison; empty if all have one."""
    return sentences(*(f"{one.title}: {one.summary['missing']}" for one in reports if one.summary["missing"]))


def damage(report: Report) -> str | None:
    """What leaves a trace its figures, and still must not pass a gate."""
    if stopped := _stop(report):
        return f"{stopped} Record a run that gets through its steps."
    if any(warning.code == "truncated" for warning in report.warnings):
        return f"{report.title}: it is cut short or damaged. Copy or record it again."
    return None


def stops(reports: Iterable[Report]) -> str:
    return sentences(*map(_stop, reports))


def _stop(report: Report) -> str | None:
    stopped_by, needed = report.summary["stopped_by"], report.summary["needed_bytes"]
    if not report.summary["ran_out_of_memory"]:
        return stopped_by and f"The job of {report.title} was stopped by {stopped_by}."
    when = f"({stopped_by})" if stopped_by == OUT_OF_MEMORY else "after its traced steps"
    return f"The job of {report.title} ran out of memory {when}" + (
        f", and needed about {size(needed)}." if needed else "."
    )
