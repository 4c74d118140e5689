"""The report of a history: its runs, its shifts and what they come to."""

from collections import defaultdict
from typing import Any

import polars as pl

from analyze.analysis.compare.history.runs import RecordedRun
from analyze.analysis.compare.history.series import RunSeries
from analyze.analysis.compare.history.shifts import PEAK, Course, shift_row
from analyze.analysis.compare.noise import OPEN_CHANGE
from analyze.analysis.compare.verdict import judged_in_words
from analyze.model.notices import Notice, notice
from analyze.model.words import counted, duration, percent, sentences, size, some
from analyze.report.model import Figure, Report, summary_of, tables_of
from analyze.report.schema import schemas

_MANY_RUNS = 10  # with fewer, the noise that is assumed weighs a fifth or more
_RATES = ("tokens_per_s", "samples_per_s", "output_tokens_per_s")
_OF_A_RUN = ("step_us", "unprofiled_step_us", "mfu", "mfu_unprofiled", "decode_us", PEAK, *_RATES)
_TYPES_BY_UNIT = {"": pl.String, "bytes": pl.Int64}  # any other is a float
_OTHER_TYPES = {"change": pl.String, "is_outlier": pl.Boolean} | dict.fromkeys(_RATES, pl.Float64)


def history_report(series: RunSeries) -> Report:
    runs = series.runs
    time, peak = Course(series.judged, series.values(series.judged)), Course(PEAK, series.values(PEAK))
    in_order = sorted([*time.shifts, *peak.shifts], key=lambda shift: shift.after.places[0])
    shifts = [shift_row(shift, series) for shift in in_order]
    verdict = _verdict(series, time, shifts)
    values = {
        "traces": len(runs),
        "verdict": verdict,
        "by": series.by,
        "basis": series.basis,
        "judged": series.judged,
        "noise": time.noise,
        "shifts": len(time.shifts),
        "level_change": time.change,
        "gate": None,
        "gate_message": None,
    }
    rows = {"runs": [_run_row(series, place, time, peak) for place in range(len(runs))], "shifts": shifts}
    return Report(
        kind="history",
        title=f"History of {counted(len(runs), 'run')}" + (f", {runs[0].name} to {runs[-1].name}" if runs[1:] else ""),
        verdict=verdict,
        headline=_headline(series, time, peak),
        notes=[*series.notes, *_notes(series, shifts)],
        summary=summary_of("history", values),
        warnings=_warnings(series),
        tables=tables_of("history", {name: _frame(name, listed) for name, listed in rows.items()}),
    )


def _run_row(series: RunSeries, place: int, time: Course, peak: Course) -> dict[str, Any]:
    run, figures = series.runs[place], series.figures.get(place, {})
    return {name: figures.get(name) for name in _OF_A_RUN} | {
        "run": run.name,
        "trace": run.trace,
        "recorded_at": run.time and run.time.isoformat(timespec="seconds"),
        "commit": run.commit,
        "judged_us": time.values.get(place),
        "level_us": time.level_at(place),
        "change": time.change_at(place),
        "is_outlier": place in time.outliers if figures else None,
        "peak_change": peak.change_at(place),
        "not_judged_reason": series.obstacles.get(place),
    }


def _frame(table: str, rows: list[dict[str, Any]]) -> pl.DataFrame:
    types = {column.name: _TYPES_BY_UNIT.get(column.unit, pl.Float64) for column in schemas("history")[table].columns}
    return pl.DataFrame(rows, {name: _OTHER_TYPES.get(name, dtype) for name, dtype in types.items()})


def _verdict(series: RunSeries, time: Course, shifts: list[dict[str, Any]]) -> str:
    """The latest shift of the time, and that of the peak unless the first one's explanation has it."""
    why = series.obstacles.get(len(series.runs) - 1)
    of_last = why and f"The last run cannot be judged. {why}"
    if len(time.values) < 2:
        return sentences(of_last, "A history needs two runs that can be judged.")
    of_time, of_peak = ([row for row in shifts if (row["figure"] == PEAK) == is_peak] for is_peak in (False, True))
    what = judged_in_words(series.basis, series.yardstick.per)
    if not of_time:
        level = f"{duration(time.levels[0].value)} ± {percent(time.noise)}"
        lead = "Steady" if (time.noise or 0) <= OPEN_CHANGE else "No shift stands out of much noise"
        answer = f"{lead}: the level of {what} is {level} over {counted(len(time.values), 'run')}."
    else:
        overall = percent(time.change, signed=True)
        earlier = f"With {counted(len(of_time) - 1, 'earlier shift')}, the change since the first run is {overall}."
        answer = sentences(of_time[-1]["verdict"], earlier if of_time[1:] else None)
    is_told = not of_peak or (of_time and of_time[-1]["run"] == of_peak[-1]["run"])
    return sentences(of_last, answer, None if is_told else of_peak[-1]["verdict"])


def _headline(series: RunSeries, time: Course, peak: Course) -> list[Figure]:
    figures = []
    what = judged_in_words(series.basis, series.yardstick.per).removeprefix("the ").capitalize()
    for label, course, text in ((what, time, duration), ("Peak memory", peak, size)):
        if course.shifts:
            first, last = course.levels[0].value, course.levels[-1].value
            detail = f"{percent(course.change, signed=True)} from the first level to the last"
            figures.append(Figure(label, f"{text(first)} → {text(last)}", detail))
        elif course.levels:
            figures.append(Figure(label, text(course.levels[0].value), "no shift"))
    if time.noise is not None:
        is_assumed = len(time.values) < _MANY_RUNS
        detail = "partly assumed, with so few runs" if is_assumed else "an estimate of how far one strays by chance"
        figures.append(Figure("Noise between runs", f"± {percent(time.noise)}", detail))
    if time.outliers:
        names = [series.runs[place].name for place in sorted(time.outliers)]
        figures.append(Figure("Outliers", str(len(names)), f"in no level: {some(names)}"))
    return figures


def _notes(series: RunSeries, shifts: list[dict[str, Any]]) -> list[str]:
    notes = []
    if shifts:
        notes.append(
            "A level is the median of its runs. A shift is explained from the two runs beside it; `analyze diff` on "
            "those has the tables."
        )
    if series.basis == "traced" and series.values("unprofiled_step_us"):
        notes.append(
            "Steps are as traced, since `capture` did not time every run without the profiler in the same way."
        )
    return notes


def _warnings(series: RunSeries) -> list[Notice]:
    """One for each code, however many runs have it."""
    found: dict[str, list[tuple[RecordedRun, str]]] = defaultdict(list)
    for run in series.runs:
        for warning in run.report.warnings if run.report else []:
            found[warning.code].append((run, warning.message))
    warnings = [notice("run_not_judged", why) for _, why in sorted(series.obstacles.items())]
    for code, runs in found.items():
        (last, message), others = runs[-1], list(dict.fromkeys(run.name for run, _ in runs if run is not runs[-1][0]))
        warnings.append(Notice(code, f"{last.name}: {message}" + (f" Also in {some(others)}." if others else "")))
    return warnings
