"""What the comparisons take from one trace's report."""

from collections.abc import Iterable

import polars as pl

from analyze.analysis.common import ratio
from analyze.model.words import sentences
from analyze.report.model import Report

IDLE_PREFIX = "idle: "
OTHER_STEPS, OUTSIDE_OPS = "work of other steps", "outside ops"
_ROUNDING_US = 0.01  # tables keep three decimals, so their sums can be off by this


def step_parts(report: Report) -> pl.DataFrame:
    """`part`, `group` and `per_step_us`, adding up to the step: classes and idle causes, or ops with no GPU."""
    summary, classes = report.summary, report.in_steps("classes")
    time = pl.col("wall_us" if summary["devices"] else "self_cpu_us").cast(pl.Float64)
    device_steps = summary["steps"] * max(report.details.steady_totals["devices"], 1)
    idle = report.frame("idle").filter(pl.col("per_step_us") > 0)
    parts = pl.concat(
        [
            classes.select(part="class", group=pl.lit("class"), per_step_us=time / device_steps),
            idle.select(part=IDLE_PREFIX + pl.col("cause"), group=pl.lit("idle"), per_step_us="per_step_us"),
        ]
    )
    rest = summary["step_us"] - parts["per_step_us"].sum()
    if abs(rest) < _ROUNDING_US:
        return parts
    name = OTHER_STEPS if summary["devices"] else OUTSIDE_OPS
    return pl.concat([parts, pl.DataFrame({"part": [name], "group": ["other"], "per_step_us": [rest]})])


def per_step(report: Report, total: str) -> float | None:
    """A total of the summary, without what lies outside the steps, for one step."""
    return ratio((report.summary | report.details.steady_totals)[total], report.summary["steps"])


def steady_launches(report: Report) -> pl.DataFrame:
    is_stray = pl.col("device_id").is_in(report.details.stray_devices)
    return report.frame("launches").filter(pl.col("step").is_not_null() & ~is_stray)


def in_words(part: str, group: str) -> str:
    return f"{part.removeprefix(IDLE_PREFIX)} idle time" if group == "idle" else part


def lacks(reports: Iterable[Report]) -> str:
    """Why some of them have no verdict, and so give none to a comparison; empty if all have one."""
    return sentences(*(f"{one.title}: {one.summary['missing']}" for one in reports if one.summary["missing"]))


def stops(reports: Iterable[Report]) -> str:
    stopped = (one for one in reports if one.summary["stopped_by"])
    return sentences(*(f"The job of {one.title} was stopped by {one.summary['stopped_by']}." for one in stopped))
