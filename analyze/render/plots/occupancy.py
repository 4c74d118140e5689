"""The timeline as a still picture: a row for each activity, class and idle cause, filled while it runs.

Above them, the critical path has a row for each of its sides, in the colours of the work that is on it.
"""

from math import ceil

import numpy as np
import polars as pl
from numpy.typing import NDArray

from analyze.model.intervals import Intervals
from analyze.model.vocabulary import IDLE_CAUSES
from analyze.model.words import duration, percent, sentences
from analyze.render import palette
from analyze.render.charts.model import Timeline, label, time_axis
from analyze.render.path_words import SIDES
from analyze.render.plots.sheet import Sheet, plain, sheet

_SLICES = 800  # about one for each pixel
_MOST_STEP_LINES = 100  # more would cover the picture
_MOST_STEP_LABELS = 8
# In rows.
_BAR_HEIGHT = 0.86
_GAP_BETWEEN_SIDES = 0.6
_SIDES = {
    "path": ("Critical path", SIDES.values()),
    "host": ("CPU", palette.ACTIVITY),
    "gpu": ("GPU", palette.CLASS),
    "idle": ("GPU idle", IDLE_CAUSES),
}


def draw_timeline(chart: Timeline) -> Sheet:
    edges = np.unique(np.linspace(0, chart.window_ns, _SLICES + 1).astype(np.int64))
    devices = max(chart.spans["device_id"].drop_nulls().n_unique(), 1)
    row_name = pl.coalesce(pl.col("path_side").replace(SIDES), "kind")
    spans = chart.spans.select("side", "colour", "device_id", "start", "end", kind=row_name)
    groups = spans.partition_by("side", "kind", as_dict=True)
    keys = [(side, kind) for side, (_, order) in _SIDES.items() for kind in (*order, None) if (side, kind) in groups]
    keys += [(str(side), str(kind)) for side, kind in groups if (side, kind) not in keys]
    note = sentences(
        f"A row's height is its share of each {duration(chart.window_ns / 1000 / (len(edges) - 1))};",
        "on the right, its share of the window.",
        "A gap goes to its main cause." if any(side == "idle" for side, _ in keys) else None,
        f"GPU rows are means over {devices} devices." if devices > 1 else None,
        "Red on the path is a stall of the host, such as a pause." if palette.STALL in spans["colour"] else None,
        chart.note,
    )
    figure, axes = sheet(chart, 1.1 + 0.25 * len(keys), note)
    axis = time_axis("Time", chart.window_ns / 1000)
    per_unit, sides = axis.scale * 1000, list(dict.fromkeys(side for side, _ in keys))
    floors = [row + _GAP_BETWEEN_SIDES * sides.index(side) for row, (side, _) in enumerate(keys)]
    totals = []
    for floor, key in zip(floors, keys, strict=True):
        axes.axhspan(floor - _BAR_HEIGHT, floor, color="#F3F5F8", linewidth=0, zorder=0)
        covered, tops = np.zeros(len(edges) - 1), np.full(len(edges) - 1, floor)
        for rows in groups[key].partition_by("colour"):
            covered += _covered(rows, edges) / (devices if key[0] in ("gpu", "idle") else 1)
            bottoms, tops = tops, floor - _BAR_HEIGHT * np.minimum(covered / np.diff(edges), 1)
            axes.stairs(tops, edges / per_unit, baseline=bottoms, fill=True, color=rows["colour"][0], linewidth=0)
        totals.append(percent(covered.sum() / chart.window_ns))
    middles = [floor - _BAR_HEIGHT / 2 for floor in floors]
    axes.set_yticks(middles, [plain(f"{_SIDES[side][0]}: {label(kind)}") for side, kind in keys])
    axes.set(xlim=(0, chart.window_ns / per_unit), ylim=(floors[-1] + 0.3, -1.1), xlabel=axis.title)
    right, above = axes.secondary_yaxis("right"), axes.secondary_xaxis("top")
    right.set_yticks(middles, totals)
    if len(chart.steps) <= _MOST_STEP_LINES:
        for _, start in chart.steps[1:]:
            axes.axvline(start / per_unit, color=palette.MUTED, linewidth=0.6)
    named = chart.steps[:: ceil(len(chart.steps) / _MOST_STEP_LABELS)] if len(chart.steps) > 1 else []
    above.set_xticks([start / per_unit for _, start in named], [f"step {step}" for step, _ in named], ha="left")
    for part in (axes, right, above):
        part.tick_params(axis="y", length=0)
        part.spines[["left", "right", "top"]].set_visible(False)
    return figure


def _covered(spans: pl.DataFrame, edges: NDArray[np.int64]) -> NDArray[np.float64]:
    """Nanoseconds between each pair of edges in which a span runs, summed over devices."""
    each = [Intervals.of(rows).within(edges[:-1], edges[1:]) for rows in spans.partition_by("device_id")]
    return np.asarray(np.sum(each, axis=0), dtype=np.float64)
