"""One time for each run, of the same work and measured in the same way."""

from statistics import fmean

from analyze.analysis.compare.comparison import TracePair
from analyze.analysis.compare.figures import LIKE_ITERATION
from analyze.analysis.compare.history.runs import RecordedRun
from analyze.analysis.compare.iterations import MOSTLY_ALIKE
from analyze.analysis.compare.sides import damage, lacks
from analyze.analysis.compare.yardstick import Yardstick
from analyze.report.model import Report

_REFERENCES_TRIED = 3  # of the latest runs, so that one odd run does not rule all others out


class RunSeries:
    """`figures` has the runs that can be judged, by their place, and `obstacles` says why the others cannot."""

    def __init__(self, runs: list[RecordedRun], by: str, notes: list[str]) -> None:
        """`notes` say how the runs were chosen."""
        self.runs, self.notes = runs, notes
        self.by = by if all(run.time for run in runs) else "label"
        self.obstacles = {place: why for place, run in enumerate(runs) if (why := _obstacle(run))}
        sound = {place: run.report for place, run in enumerate(runs) if run.report and place not in self.obstacles}
        self.yardstick = Yardstick(list(sound.values()))
        pairs = self._against_a_reference(sound)
        by_iterations = any(pair.basis == "iterations" and not pair.obstacle for pair in pairs.values())
        self.basis = "iterations" if by_iterations else self.yardstick.basis
        self.judged = LIKE_ITERATION if by_iterations else self.yardstick.figure
        self.figures: dict[int, dict[str, float | None]] = {}
        for place, pair in pairs.items():
            if why := pair.obstacle or (_unlike(pair) if by_iterations else None):
                self.obstacles[place] = why
            else:
                like_us = _like_iteration_us(pair) if by_iterations else None
                self.figures[place] = self.yardstick.figures(sound[place]) | {LIKE_ITERATION: like_us}

    def values(self, figure: str) -> dict[int, float]:
        """By place, for the runs that have it."""
        return {place: value for place, figures in self.figures.items() if (value := figures[figure]) is not None}

    def _against_a_reference(self, sound: dict[int, Report]) -> dict[int, TracePair]:
        best: dict[int, TracePair] = {}
        for reference in list(sound.values())[::-1][:_REFERENCES_TRIED]:
            pairs = {place: TracePair(reference, report, yardstick=self.yardstick) for place, report in sound.items()}
            best = max(best, pairs, key=_comparable) if best else pairs
            if _comparable(best) == len(sound):
                break
        return best


def _obstacle(run: RecordedRun) -> str | None:
    return lacks([run.report]) or damage(run.report) if run.report else run.error


def _comparable(pairs: dict[int, TracePair]) -> int:
    return sum(not (pair.obstacle or (pair.basis == "iterations" and _unlike(pair))) for pair in pairs.values())


def _unlike(pair: TracePair) -> str | None:
    reference, run = pair.sides
    if pair.alike and pair.alike.covered_share >= MOSTLY_ALIKE:
        return None
    return f"{run.title} has too few iterations like those of {reference.title}. Record all under the same load."


def _like_iteration_us(pair: TracePair) -> float:
    """What the reference's mean iteration would take in this run."""
    before, after = pair.alike.times_us()
    return round(fmean(pair.sides[0].frame("iterations")["wall_us"]) * after / before, 3)
