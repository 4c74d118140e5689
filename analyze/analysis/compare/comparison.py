"""What a diff judges: the mean time of the same work. The verdict and the gate both take it from here."""

from dataclasses import dataclass
from functools import cached_property

from analyze.analysis.compare import noise
from analyze.analysis.compare.figures import FIGURES, JUDGED
from analyze.analysis.compare.iterations import LikeIterations
from analyze.analysis.compare.sides import lacks
from analyze.analysis.compare.yardstick import Yardstick
from analyze.model.vocabulary import FROM_ITERATIONS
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

    def __init__(self, base: Report, new: Report, *, yardstick: Yardstick | None = None) -> None:
        """Two runs of a history take its `yardstick`."""
        self.sides = base, new
        self.yardstick = yardstick or Yardstick(self.sides)
        self.missing = lacks(self.sides)
        self.basis = "iterations" if not self.missing and self._steps_differ() else self.yardstick.basis
        self.per = None if self.basis == "iterations" else self.yardstick.per
        self.obstacle = self.missing or self._mismatch()
        self.measure = None if self.obstacle else self._measure()

    @cached_property
    def alike(self) -> LikeIterations:
        return LikeIterations(*self.sides)

    def _steps_differ(self) -> bool:
        """An engine's steps hold whatever came. Elsewhere the same mix of iterations is the same work."""
        summaries = [side.summary for side in self.sides]
        if any(summary["engine"] and summary["iterations"] for summary in summaries):
            return True
        if not all(summary["iterations"] for summary in summaries) or self.alike.is_same_mix:
            return False
        if all(summary["step_source"] not in (None, FROM_ITERATIONS) for summary in summaries):
            # A step that the user marked is their unit of work, unless it generates more tokens and does not say so.
            return not self.yardstick.unit and not any(side.workload.has_like_steps for side in self.sides)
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
        stick = self.yardstick
        before, after = ((stick.step_us(side) or 0) / stick.amount(side) for side in self.sides)
        base, new = ([time / stick.amount(side) / (before or 1) for time in stick.steps(side)] for side in self.sides)
        return Measure(stick.figure, before, after, (base, new))


def figure_values(comparison: TracePair) -> dict[str, tuple[float | None, float | None]]:
    """Each figure in the base and in the new trace."""
    base, new = map(comparison.yardstick.figures, comparison.sides)
    values = {name: (base[name], new[name]) for name in FIGURES}
    if measure := comparison.measure:
        values[measure.figure] = measure.before, measure.after
    return values


def change_of(before: float | None, after: float | None) -> float | None:
    return after / before - 1 if before and after is not None else None
