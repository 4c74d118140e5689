"""Fail a CI job when a figure got worse by too much, and never pass one that cannot be judged."""

from typing import NamedTuple

from analyze.analysis.compare.comparison import TracePair, change_of, figure_values
from analyze.analysis.compare.figures import HIGHER_IS_BETTER, OF_A_STEP, OF_MEMORY, OF_THE_GPU
from analyze.analysis.compare.iterations import MOSTLY_ALIKE
from analyze.analysis.compare.peaks import Peaks
from analyze.analysis.compare.sides import damage
from analyze.model.words import percent, sentences
from analyze.report.model import GATE, Figure, Report

PASSED, FAILED, REFUSED = "passed", "failed", "cannot judge"
_ROUNDING = 1e-9  # so that a change of just the limit passes


class Gate(NamedTuple):
    status: str
    message: str  # whole sentences


def with_gate(report: Report, gate: Gate) -> Report:
    summary = report.summary | {"gate": gate.status, "gate_message": gate.message}
    return report.changed(summary=summary, headline=[Figure(GATE, *gate), *report.headline])


def diff_gate(comparison: TracePair, limit: float, figure: str | None = None) -> Gate:
    """It judges the measured change, whatever the noise."""
    base, new = comparison.sides
    if comparison.measure is None:
        return Gate(REFUSED, comparison.obstacle or "")
    name = figure or comparison.measure.figure
    if why := sentences(damage(base), damage(new)) or misfit(comparison, name):
        return Gate(REFUSED, why)
    before, after = values = figure_values(comparison).get(name, (None, None))
    if before is None or after is None:
        unknown = " and ".join(side.title for side, value in zip((base, new), values, strict=True) if value is None)
        return Gate(REFUSED, unknown_figure(name, unknown))
    worse = before - after if name in HIGHER_IS_BETTER else after - before
    by = f"by {percent(abs(worse) / before)}" if before else "from 0"
    found = f"{name} got {'worse' if worse > 0 else 'better'} {by}" if worse else f"{name} is the same"
    if is_beyond(worse, before, limit):
        return Gate(FAILED, sentences(f"{found}, more than the allowed {percent(limit)}.", what_grew(comparison, name)))
    if name == comparison.measure.figure and (why := doubt(comparison, limit)):
        return Gate(REFUSED, why)
    return Gate(PASSED, f"{found}; it may get worse by {percent(limit)}.")


def is_beyond(worse: float, before: float, limit: float) -> bool:
    return worse > (limit + _ROUNDING) * before


def what_grew(comparison: TracePair, name: str) -> str | None:
    return Peaks(*comparison.sides).growth() if name in OF_MEMORY else None


def unknown_figure(name: str, where: str) -> str:
    remedy = "Record with `capture` or profile_memory=True, or change" if name in OF_MEMORY else "Change"
    return f"{name} is unknown in {where}. {remedy} --fail-on."


def misfit(comparison: TracePair, name: str) -> str | None:
    """Why this figure does not compare between the two."""
    for side, other in (comparison.sides, comparison.sides[::-1]):
        if other.summary["devices"] and not side.summary["devices"]:
            return f"{side.title}: it has no GPU work, and {other.title} has. Record both with ProfilerActivity.CUDA."
    both = " and ".join(side.title for side in comparison.sides)
    if name in OF_THE_GPU and not any(side.summary["devices"] for side in comparison.sides):
        return f"{both} have no GPU work, so {name} says nothing. Change --fail-on."
    if name in OF_A_STEP and comparison.basis == "iterations" and not comparison.alike.is_same_mix:
        return f"The steps of {both} hold different iterations, so {name} does not compare. Change or drop --fail-on."
    return None


def doubt(comparison: TracePair, limit: float) -> str | None:
    """Why a change within the limit proves too little."""
    base, new = comparison.sides
    if comparison.basis == "iterations" and (covered := comparison.alike.covered_share) < MOSTLY_ALIKE:
        return (
            f"In one of {base.title} and {new.title}, only {percent(covered)} of the time is in iterations that the "
            "other has too. Record both under the same load, or choose those with --iterations."
        )
    if comparison.basis != "traced" or base.summary["profiler_options"] == new.summary["profiler_options"]:
        return None
    # A costlier recording of the base hides as much of a slower host.
    before, after = (side.summary["estimated_step_us"] / comparison.yardstick.amount(side) for side in (base, new))
    if (change := change_of(before, after) or 0) > limit + _ROUNDING:
        return (
            f"{base.title} and {new.title} were recorded with different options, and without the profiler's cost the "
            f"change is about {percent(change, signed=True)}. Record both with the same options."
        )
    return None
