"""Where a figure's level shifts, and why, as a diff of the two runs beside the shift sees it."""

from itertools import pairwise
from typing import Any, NamedTuple

from analyze.analysis.compare.comparison import TracePair, change_of
from analyze.analysis.compare.diff import comparability, diff_report
from analyze.analysis.compare.history.levels import Level, levels_of, noise_of
from analyze.analysis.compare.history.runs import RecordedRun
from analyze.analysis.compare.history.series import RunSeries
from analyze.analysis.compare.peaks import Peaks
from analyze.analysis.compare.sides import NOTABLE_PEAK_CHANGE, per_step
from analyze.analysis.compare.verdict import judged_in_words
from analyze.model.fitted import RUN_TO_RUN
from analyze.model.words import duration, percent, sentences, size

HOST_DRIFT = 0.25  # with the load of its machine, a job that the host limits drifts by up to a fifth
PEAK = "peak_allocated_bytes"


class Shift(NamedTuple):
    figure: str
    before: Level  # their places are those of the history's runs
    after: Level

    @property
    def ratio(self) -> float:
        return self.after.value / self.before.value

    @property
    def direction(self) -> str:
        up, down = ("higher", "lower") if self.figure == PEAK else ("slower", "faster")
        return up if self.ratio > 1 else down


class Course:
    """One figure over the runs that have it."""

    def __init__(self, figure: str, values: dict[int, float]) -> None:
        self.values = {place: value for place, value in values.items() if value > 0}
        places, series = list(self.values), list(self.values.values())
        found = levels_of(series, NOTABLE_PEAK_CHANGE if figure == PEAK else RUN_TO_RUN)
        self.levels = [level._replace(places=[places[index] for index in level.places]) for level in found]
        self.shifts = [Shift(figure, *pair) for pair in pairwise(self.levels)]
        self.noise = noise_of(series, found) if len(series) > 1 else None
        self._starts = {shift.after.places[0]: shift.direction for shift in self.shifts}
        self._level_at = {
            place: level.value
            for level, following in zip(self.levels, [*self.levels[1:], None], strict=False)
            for place in range(level.places[0], following.places[0] if following else level.places[-1] + 1)
        }
        self.outliers = self.values.keys() - {place for level in self.levels for place in level.places}

    @property
    def change(self) -> float | None:
        """From the first level to the last."""
        return change_of(self.levels[0].value, self.levels[-1].value) if self.levels else None

    def level_at(self, place: int) -> float | None:
        return self._level_at.get(place)

    def change_at(self, place: int) -> str | None:
        return self._starts.get(place)


def shift_row(shift: Shift, series: RunSeries) -> dict[str, Any]:
    base, new = series.runs[shift.before.places[-1]], series.runs[shift.after.places[0]]
    pair = TracePair(base.reopen(), new.reopen(), yardstick=series.yardstick)
    commits = _commits(base, new)
    when = ", ".join(filter(None, (f"{new.time:%Y-%m-%d}" if new.time else None, commits)))
    what, text = ("peak memory", size) if shift.figure == PEAK else (judged_in_words(series.basis, pair.per), duration)
    lead = (
        f"{shift.direction.capitalize()} since {new.name}{f' ({when})' if when else ''}: {what} went from "
        f"{text(shift.before.value)} to {text(shift.after.value)} ({percent(shift.ratio - 1, signed=True)})"
    )
    if shift.figure == PEAK:
        explained = Peaks(*pair.sides).explained(lead)
    elif pair.measure and ((pair.measure.change or 0) > 0) == (shift.ratio > 1):
        explained = diff_report(pair, lead).verdict
    else:  # noise hides a small shift between these two
        explained = f"{lead}."
    explanation = sentences(
        explained,
        None if shift.figure == PEAK else _host_alone(shift, pair),
        *(one.message for one in comparability(pair)),
        "Only one run shows this so far." if len(shift.after.places) == 1 and new is series.runs[-1] else None,
    )
    unit, digits = ("bytes", None) if shift.figure == PEAK else ("us", 3)
    values = {f"base_{unit}": round(shift.before.value, digits), f"new_{unit}": round(shift.after.value, digits)}
    values["level_change"] = shift.ratio - 1
    runs = {"run": new.name, "base": base.trace, "new": new.trace, "commits": commits}
    return {"figure": shift.figure, "change": shift.direction, "verdict": explanation, **values, **runs}


def _host_alone(shift: Shift, pair: TracePair) -> str | None:
    launches, gpu_us = ([per_step(side, name) for side in pair.sides] for name in ("gpu_events", "gpu_time_us"))
    change = change_of(*gpu_us)
    is_same_work = launches[0] == launches[1] and change is not None and abs(change) <= RUN_TO_RUN
    if is_same_work and abs(shift.ratio - 1) <= HOST_DRIFT:
        return "The GPU's work is the same, so the machine's host may be the cause, and not the code."
    return None


def _commits(base: RecordedRun, new: RecordedRun) -> str | None:
    if not (base.commit and new.commit):
        return None
    return f"still {new.commit}" if base.commit == new.commit else f"{base.commit}..{new.commit}"
