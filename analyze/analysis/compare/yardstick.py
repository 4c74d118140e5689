"""How several runs are timed so that they compare: with or without the profiler, and per step or per token."""

from collections.abc import Sequence
from statistics import fmean, median_low

from analyze.analysis.common import OUTLIER, ratio
from analyze.analysis.compare.figures import JUDGED, PER_UNIT, SUMMED
from analyze.analysis.compare.sides import per_step
from analyze.model.vocabulary import STATED
from analyze.report.model import Report


class Yardstick:
    def __init__(self, runs: Sequence[Report]) -> None:
        self._sources = {unit: {run.summary[f"{unit}s_source"] for run in runs} for unit in PER_UNIT}
        # Inferred tokens include padding, so judging by them would pass a job that only pads more.
        self.unit = self.unit_from(STATED)
        is_uneven = self.unit and len({units_per_step(run, self.unit) for run in runs}) > 1
        self.per = self.unit if is_uneven else None  # the token or sample, if steps hold different numbers of them
        # A profiler that has run can leave the host slower, which would hide a change or invent one.
        were_timed_alike = len({run.details.unprofiled_after_profiler for run in runs}) == 1
        self.basis = "unprofiled" if were_timed_alike and all(map(unprofiled_us, runs)) else "traced"
        self.figure = PER_UNIT[self.per] if self.per else JUDGED[self.basis]

    def unit_from(self, source: str) -> str | None:
        """The token or sample, if every run knows how many a step has in this way."""
        return next((unit for unit in PER_UNIT if self._sources[unit] == {source}), None)

    def step_us(self, run: Report) -> float | None:
        """The mean."""
        return unprofiled_us(run) if self.basis == "unprofiled" else run.summary["step_us"]

    def steps(self, run: Report) -> list[float]:
        return unprofiled_steps(run) if self.basis == "unprofiled" else traced_steps(run)

    def amount(self, run: Report) -> float:
        """What a step's time is divided by."""
        return (units_per_step(run, self.per) if self.per else None) or 1

    def figures(self, run: Report) -> dict[str, float | None]:
        """Those that the summary takes from the median step are restated for the mean."""
        summary, step_us, mean_us = run.summary, self.step_us(run), unprofiled_us(run)
        values = summary | {name: per_step(run, name) for name in SUMMED} | {"unprofiled_step_us": mean_us}
        if summary["mfu_unprofiled"] and mean_us:
            values["mfu_unprofiled"] = summary["mfu_unprofiled"] * summary["unprofiled_step_us"] / mean_us
        for unit, figure in PER_UNIT.items():
            # A stated count may leave out what shapes include.
            is_unlike = summary[f"{unit}s_source"] != STATED and STATED in self._sources[unit]
            values[figure] = None if is_unlike else ratio(step_us, units_per_step(run, unit))
            values[f"{unit}s_per_s"] = ratio(1e6, values[figure])
        return values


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
