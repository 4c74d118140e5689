"""Charts of runs over time."""

from collections.abc import Callable
from itertools import groupby

import polars as pl

from analyze.model.words import distinct_ends, duration, number, percent, sentences, size
from analyze.render import palette
from analyze.render.charts.model import Axis, Curve, Curves, label, largest, share_axis, size_axis, time_axis
from analyze.report.model import Report

_LONGEST_NAME = 20  # characters, under an axis
_MARKED_WEIGHT = 0.25  # of the largest dot
_TIME_TITLES = {"step_per_token_us": "Time per token", "step_per_sample_us": "Time per sample"}
_TIME_TITLES |= {"step_us": "Step", "unprofiled_step_us": "Unprofiled step", "like_iteration_us": "Like iteration"}
_OUTLIER_COLOUR = palette.CATEGORIES[-1]  # unlike that of either shift
_SHIFT_COLOURS = {"slower": palette.WORSE, "higher": palette.WORSE, "faster": palette.BETTER, "lower": palette.BETTER}


def step_history(report: Report) -> Curves | None:
    runs, title = report.frame("runs"), _TIME_TITLES[report.summary["judged"]]
    axis = time_axis(title, largest(runs["judged_us"]))
    note = "A level is the median of its runs, and the dashes are the noise between runs around it."
    levels = _levels(runs["level_us"].to_list(), report.summary["noise"] or 0, axis)
    return _chart(report, "judged_us", axis, duration, note, levels)


def mfu_history(report: Report) -> Curves | None:
    if report.summary["basis"] == "iterations":  # no decode is judged by FLOPs
        return None
    is_unprofiled = report.summary["basis"] == "unprofiled"
    note = f"Of the {'unprofiled' if is_unprofiled else 'traced'} step."
    return _chart(report, "mfu_unprofiled" if is_unprofiled else "mfu", share_axis("MFU"), percent, note)


def throughput_history(report: Report) -> Curves | None:
    units = {"output_tokens_per_s": "output tokens/s", "tokens_per_s": "tokens/s", "samples_per_s": "samples/s"}
    column = max(units, key=lambda name: report.frame("runs")[name].count())
    return _chart(report, column, Axis("Throughput", units[column]), number, "Of one rank.")


def peak_history(report: Report) -> Curves | None:
    axis = size_axis("Peak memory", largest(report.frame("runs")["peak_allocated_bytes"]))
    return _chart(report, "peak_allocated_bytes", axis, size, "Allocated on the GPU.")


def _chart(
    report: Report, column: str, axis: Axis, text: Callable[[float], str], note: str, guides: list[Curve] | None = None
) -> Curves | None:
    runs = report.frame("runs").with_row_index("place", 1)
    known = runs.drop_nulls(column)
    if known.is_empty():
        return None

    def curve(name: str, colour: str, rows: pl.DataFrame, is_marked: bool = True) -> Curve:
        labels = [
            " ".join(map(label, filter(None, names))) for names in rows.select("run", "commit", "recorded_at").rows()
        ]
        x, y = rows["place"].to_list(), (rows[column] / axis.scale).to_list()
        weights = [_MARKED_WEIGHT] * rows.height if is_marked else []
        return Curve(name, colour, "dots" if is_marked else "line", x, y, weights, labels)

    is_peak = column == "peak_allocated_bytes"
    shift = pl.col("peak_change" if is_peak else "change")
    curves = [
        curve("run", palette.TOTAL, known, is_marked=False),
        *(guides or []),
        *(curve(f"{word} from here", colour, known.filter(shift == word)) for word, colour in _SHIFT_COLOURS.items()),
        curve("outlier", _OUTLIER_COLOUR, known.clear() if is_peak else known.filter("is_outlier")),
    ]
    lacking = runs.height - known.height
    last = f"The last is {text(known[column][-1])}."
    note = sentences(note, last, f"{lacking} of {runs.height} runs lack it, or cannot be judged." if lacking else None)
    return Curves(
        f"{axis.label} by run",
        note,
        "runs",
        _run_axis(runs, report.summary["by"]),
        axis,
        [one for one in curves if one.x],
    )


def _levels(levels: list[float | None], noise: float, axis: Axis) -> list[Curve]:
    x, y = [], []
    for level, group in groupby(enumerate(levels, 1), key=lambda run: run[1]):
        places = [place for place, _ in group]
        if level:
            x += [places[0] - 0.5, places[-1] + 0.5]
            y += [level / axis.scale] * 2
    bounds = (("noise", 1 + noise), ("", 1 / (1 + noise))) if noise else ()
    return [
        Curve("level", palette.BUSY, "level", x, y),
        *(Curve(name, palette.REST, "guide", x, [value * factor for value in y]) for name, factor in bounds),
    ]


def _run_axis(runs: pl.DataFrame, by: str) -> Axis:
    """Dates tell runs apart only if most are of different days."""
    ticks, days = runs["place"].to_list(), runs["recorded_at"].str.slice(0, len("YYYY-MM-DD"))
    if by == "date" and 2 * days.n_unique() > max(runs.height, 2):
        return Axis("Date (UTC)", ticks=ticks, names=days.to_list())
    names = distinct_ends(runs["run"].to_list(), _LONGEST_NAME)
    return Axis("Run", ticks=ticks, names=[label(name, _LONGEST_NAME) for name in names])
