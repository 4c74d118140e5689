"""What a diff judges: the mean time of the same work. The verdict and the gate both take it from here."""

from dataclasses import dataclass
from statistics import fmean, median_low

from analyze.analysis.common import OUTLIER, ratio
from analyze.analysis.compare import noise
from analyze.analysis.compare.figures import FIGURES, JUDGED, PER_UNIT, SUMMED
from analyze.analysis.compare.iterations import LikeIterations
from analyze.analysis.compare.sides import lacks, per_step
from analyze.model.vocabulary import FROM_ITERATIONS, STATED
from analyze.report.model import Report


@dataclass(frozen=True)
class Measure:
    figure: str
    before: float
    after: float
    samples: tuple[list[float], list[float]]  # as multiples of `before`

    @property
    def change(self) -> float | None:
        return change_of(self.before, self.after)

    @property
    def noise(self) -> float | None:
        return noise.half_width(*self.samples)

    @property
    def verdict(self) -> str:
        return "unsure" if self.change is None else noise.judge(self.change, *self.samples)


class TracePair:
    """With an `obstacle`, which is whole sentences, there is no `measure`."""

    def __init__(self, base: Report, new: Report) -> None:
        self.sides = base, new
        self.alike = LikeIterations(base, new)
        # Inferred tokens include padding, so judging by them would pass a job that only pads more.
        self.unit = self.unit_from(STATED)
        self.step_basis = "unprofiled" if self._were_timed_alike() else "traced"
        self.missing = lacks(self.sides)
        self.basis = "iterations" if not self.missing and self._steps_differ() else self.step_basis
        self.obstacle = self.missing or self._mismatch()
        self.measure = None if self.obstacle else self._measure()

    @property
    def per(self) -> str | None:
        """The token or sample, if steps are judged and hold different numbers of them."""
        is_uneven = self.unit and len({units_per_step(side, self.unit) for side in self.sides}) > 1
        return self.unit if is_uneven and self.basis != "iterations" else None

    def unit_from(self, source: str) -> str | None:
        """The token or sample, if both traces know how many a step has in this way."""
        sources = {unit: {side.summary[f"{unit}s_source"] for side in self.sides} for unit in PER_UNIT}
        return next((unit for unit in PER_UNIT if sources[unit] == {source}), None)

    def step_us(self, side: Report) -> float | None:
        """The mean step, timed in the same way on both sides."""
        return unprofiled_us(side) if self.step_basis == "unprofiled" else side.summary["step_us"]

    def amount(self, side: Report) -> float:
        """What a step's time is divided by."""
        return (units_per_step(side, self.per) if self.per else None) or 1

    def _were_timed_alike(self) -> bool:
        """A profiler that has run can leave the host slower, which would hide a change or invent one."""
        base, new = (side.details.unprofiled_after_profiler for side in self.sides)
        return base == new and all(map(unprofiled_us, self.sides))

    def _steps_differ(self) -> bool:
        """An engine's steps hold whatever came. Elsewhere the same mix of iterations is the same work."""
        summaries = [side.summary for side in self.sides]
        if any(summary["engine"] and summary["iterations"] for summary in summaries):
            return True
        if not all(summary["iterations"] for summary in summaries) or self.alike.is_same_mix:
            return False
        if all(summary["step_source"] not in (None, FROM_ITERATIONS) for summary in summaries):
            # A step that the user marked is their unit of work, unless it generates more tokens and does not say so.
            return not self.unit and not any(side.workload.has_like_steps for side in self.sides)
        return True

    def _mismatch(self) -> str | None:
        base, new = self.sides
        both = f"{base.title} and {new.title} do not compare:"
        for side in self.sides:
            if not side.workload.runs:
                return f"{both} {side.title} only records graphs, and runs none. Pass a trace that replays them."
        if self.basis == "iterations":
            unlike = "no iteration has one of its kind and size in the other. Record both under the same load."
            return None if self.alike else f"{both} {unlike}"
        for side, other in ((base, new), (new, base)):
            is_whole_trace = side.summary["step_source"] is None and self.basis == "traced"
            if is_whole_trace and other.summary["steps"] > 1:
                return (
                    f"{both} {side.title} shows no steps, and may hold any number. "
                    "Mark them with the profiler's step(), or name a range of each with --step-pattern."
                )
        return None

    def _measure(self) -> Measure:
        if self.basis == "iterations":
            return Measure(JUDGED[self.basis], *self.alike.times_us(), self.alike.samples())
        before, after = ((self.step_us(side) or 0) / self.amount(side) for side in self.sides)
        steps = unprofiled_steps if self.basis == "unprofiled" else traced_steps
        base, new = ([time / self.amount(side) / (before or 1) for time in steps(side)] for side in self.sides)
        return Measure(PER_UNIT[self.per] if self.per else JUDGED[self.basis], before, after, (base, new))


def figure_values(comparison: TracePair) -> dict[str, tuple[float | None, float | None]]:
    """Each figure in the base and in the new trace."""
    base, new = (_figures_of(side, comparison) for side in comparison.sides)
    values = {name: (base[name], new[name]) for name in FIGURES}
    if measure := comparison.measure:
        values[measure.figure] = measure.before, measure.after
    return values


def _figures_of(side: Report, comparison: TracePair) -> dict[str, float | None]:
    """Those that the summary takes from the median step are restated for the mean."""
    summary, step_us, mean_us = side.summary, comparison.step_us(side), unprofiled_us(side)
    mfu = summary["mfu_unprofiled"]
    values = summary | {name: per_step(side, name) for name in SUMMED}
    values |= {"unprofiled_step_us": mean_us, "mfu_unprofiled": mfu and mfu * summary["unprofiled_step_us"] / mean_us}
    for unit, figure in PER_UNIT.items():
        # A stated count may leave out what shapes include.
        source = f"{unit}s_source"
        is_unlike = summary[source] != STATED and any(one.summary[source] == STATED for one in comparison.sides)
        values[figure] = None if is_unlike else ratio(step_us, units_per_step(side, unit))
        values[f"{unit}s_per_s"] = ratio(1e6, values[figure])
    return values


def change_of(before: float | None, after: float | None) -> float | None:
    return after / before - 1 if before and after is not None else None


def traced_steps(report: Report) -> list[float]:
    return report.frame("steps").drop_nulls("step")["wall_us"].to_list()


def unprofiled_steps(report: Report) -> list[float]:
    """Those that were timed. If a traced step stalls, as for a save, the traced ones follow: usual time plus stall."""
    usual = report.summary["unprofiled_step_us"]
    if not usual:
        return []
    timed, traced = report.details.unprofiled_steps_us or [usual], traced_steps(report)
    usual_traced = median_low(traced or [0])
    stalls = [time - usual_traced if time > OUTLIER * usual_traced else 0 for time in traced]
    return [*timed, *(usual + stall for stall in stalls)] if any(stalls) else timed


def unprofiled_us(report: Report) -> float | None:
    """The mean. The summary has the median, which is blind to every third step."""
    steps = unprofiled_steps(report)
    return round(fmean(steps), 3) if steps else None


def units_per_step(report: Report, unit: str) -> float | None:
    count: float | None = report.summary[f"{unit}s_per_step"]
    return count
