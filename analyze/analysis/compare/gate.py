"""Fail a CI job when a figure got worse by too much, and never pass one that cannot be judged."""

from analyze.analysis.compare.comparison import TracePair, change_of, figure_values
from analyze.analysis.compare.figures import HIGHER_IS_BETTER, OF_A_STEP, OF_MEMORY, OF_THE_GPU
from analyze.analysis.compare.iterations import MOSTLY_ALIKE
from analyze.analysis.compare.peaks import Peaks
from analyze.analysis.compare.sides import stops
from analyze.model.errors import AnalyzeError
from analyze.model.words import percent, sentences
from analyze.report.model import Report

_ROUNDING = 1e-9  # so that a change of just the limit passes


def gate_failure(comparison: TracePair, limit: float, figure: str | None = None) -> str | None:
    """Why the gate fails, if it does. It judges the measured change, whatever the noise.

    Raises `AnalyzeError` if the traces cannot show whether it should.
    """
    base, new = comparison.sides
    if comparison.measure is None:
        raise _refusal(comparison.obstacle)
    name = figure or comparison.measure.figure
    if why := _damage(base, new) or _misfit(comparison, name):
        raise _refusal(why)
    before, after = values = figure_values(comparison).get(name, (None, None))
    if before is None or after is None:
        unknown = " and ".join(side.title for side, value in zip((base, new), values, strict=True) if value is None)
        remedy = "Record with `capture` or profile_memory=True, or change" if name in OF_MEMORY else "Change"
        raise _refusal(f"{name} is unknown in {unknown}. {remedy} --fail-on.")
    worse = before - after if name in HIGHER_IS_BETTER else after - before
    if worse > (limit + _ROUNDING) * before:
        by = f"by {percent(worse / before)}" if before else "from 0"
        cause = Peaks(base, new).growth() if name in OF_MEMORY else None
        return sentences(f"{name} got worse {by}, more than the allowed {percent(limit)}.", cause)
    if name == comparison.measure.figure and (why := _doubt(comparison, limit)):
        raise _refusal(why)
    return None


def _refusal(why: str | None) -> AnalyzeError:
    return AnalyzeError(f"The gate cannot judge. {why}")


def _damage(base: Report, new: Report) -> str | None:
    """What leaves a diff its figures, and still must not pass."""
    if stopped := stops((base, new)):
        return f"{stopped} Record a run that gets through its steps."
    for side, other in ((base, new), (new, base)):
        if any(warning.code == "truncated" for warning in side.warnings):
            return f"{side.title}: it is cut short or damaged. Copy or record it again."
        if other.summary["devices"] and not side.summary["devices"]:
            return f"{side.title}: it has no GPU work, and {other.title} has. Record both with ProfilerActivity.CUDA."
    return None


def _misfit(comparison: TracePair, name: str) -> str | None:
    both = " and ".join(side.title for side in comparison.sides)
    if name in OF_THE_GPU and not any(side.summary["devices"] for side in comparison.sides):
        return f"{both} have no GPU work, so {name} says nothing. Change --fail-on."
    if name in OF_A_STEP and comparison.basis == "iterations" and not comparison.alike.is_same_mix:
        return f"The steps of {both} hold different iterations, so {name} does not compare. Change or drop --fail-on."
    return None


def _doubt(comparison: TracePair, limit: float) -> str | None:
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
    before, after = (side.summary["estimated_step_us"] / comparison.amount(side) for side in (base, new))
    if (change := change_of(before, after) or 0) > limit + _ROUNDING:
        return (
            f"{base.title} and {new.title} were recorded with different options, and without the profiler's cost the "
            f"change is about {percent(change, signed=True)}. Record both with the same options."
        )
    return None
