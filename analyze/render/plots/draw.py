"""Draw each shape of chart with matplotlib."""

from collections.abc import Callable
from itertools import pairwise
from math import ceil
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis as Ruler
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator
from numpy.typing import NDArray

from analyze.model.words import number
from analyze.render import palette
from analyze.render.charts.model import (
    MARK,
    Areas,
    Axis,
    Bars,
    Chart,
    Columns,
    Curves,
    Heat,
    Lanes,
    Places,
    Series,
    Timeline,
)
from analyze.render.plots.areas import draw_areas
from analyze.render.plots.occupancy import draw_timeline
from analyze.render.plots.sheet import Sheet, house_style, legend, plain, sheet

_TICK_CHARACTERS = 70  # that fit along the bottom
_STRIDES = (1, 2, 4, 5, 8, 10, 16, 20, 32, 50, 64, 100)
_MOST_PRINTED = 16  # places that still have room for their values
_MOST_SEPARATE_COLUMNS = 128  # beyond this, the gaps between them would only shimmer
_MOST_NAMED_MARKS = 4  # the names of more would run into each other
_MOST_ROW_LABELS = 24
_MOST_GIVEN_TICKS = 8
_FEW_DECADES = 100  # a logarithmic axis that spans no more than this factor gets ticks at 2 and 5 too
_DARK_HEAT = 0.6  # of the scale; above it, white text reads better
_FEWEST_PLACES = 6  # a chart keeps room for this many, or a few columns would be very wide


def drawn(chart: Chart) -> Sheet:
    by_shape: dict[type[Chart], Callable[[Any], Sheet]]
    by_shape = {Bars: _bars, Columns: _columns, Curves: _curves, Heat: _heat, Lanes: _lanes, Timeline: draw_timeline}
    by_shape[Areas] = _areas
    with house_style():
        return by_shape[type(chart)](chart)


def _bars(chart: Bars) -> Sheet:
    count = len(chart.labels)
    figure, axes = sheet(chart, 0.75 + 0.29 * max(count, len(chart.series)))
    rows = np.arange(count)
    starts = ends = np.array(chart.starts or [0.0] * count)
    for part in chart.series:
        axes.barh(rows, _known(part), 0.68, ends, color=part.colours)
        ends = ends + _known(part)
    if chart.starts:
        axes.vlines(ends[:-1], rows[:-1] - 0.34, rows[1:] + 0.34, color=palette.MUTED, linewidth=0.6)
    rights = np.maximum(starts, ends)
    for row, text in enumerate(chart.texts):
        axes.annotate(plain(text), (rights[row], row), (5, 0), textcoords="offset points", va="center", size=9)
    low, high = min(ends.min(), 0), rights.max()
    axes.set_xlim(low * 1.03, high + 0.26 * ((high - low) or 1))
    axes.set_xticks([tick for tick in axes.get_xticks() if low * 1.03 <= tick <= high + 0.05 * (high - low)])
    axes.set_ylim(count - 0.4, -0.6)
    axes.set_yticks(rows, [plain(text) for text in chart.labels])
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.axvline(0, color=palette.REST, linewidth=0.8)
    _measure(axes.xaxis, chart.axis)
    _series_legend(axes, chart.series, is_low=True)  # the first bar is the longest, and its text needs the room
    return figure


def _columns(chart: Columns) -> Sheet:
    figure, axes = sheet(chart, 3.6)
    count = len(chart.places.labels)
    places, tops = np.arange(count), np.zeros(count)
    for part in chart.series:
        if count > _MOST_SEPARATE_COLUMNS:
            edges = np.arange(count + 1) - 0.5
            axes.stairs(tops + _known(part), edges, baseline=tops, fill=True, color=part.colours[0], linewidth=0)
        else:
            axes.bar(places, _known(part), 0.8, tops, color=part.colours)
        tops = tops + _known(part)
    for place in range(count if count <= _MOST_PRINTED else 0):
        is_known = any(part.values[place] is not None for part in chart.series)
        text = number(tops[place] if is_known else None)
        axes.annotate(text, (place, tops[place]), (0, 3), textcoords="offset points", ha="center", size=9)
    slack = max(_FEWEST_PLACES - count, 0) / 2 + 0.6
    axes.set(xlim=(-slack, count - 1 + slack), ylim=(0, tops.max() * 1.1 or 1))
    _places(axes, chart.places)
    _measure(axes.yaxis, chart.axis)
    _series_legend(axes, chart.series[::-1])
    return figure


def _curves(chart: Curves) -> Sheet:
    figure, axes = sheet(chart, max(4.4 if chart.y.log else 3.6, 0.8 + 0.21 * len(chart.curves)))
    handles: list[Artist] = []
    for curve in chart.curves:
        if curve.style == "dots":
            areas = [14 + 330 * weight for weight in curve.weights]
            edges = "white" if any(curve.weights) else "none"  # they would cover a crowd of small dots
            axes.scatter(curve.x, curve.y, areas, curve.colour, alpha=0.75, edgecolors=edges, zorder=3, clip_on=False)
            handles.append(Line2D([], [], color=curve.colour, marker="o", linestyle=""))
        elif curve.style == "level":
            handles += axes.step(curve.x, curve.y, where="post", color=curve.colour, linewidth=1.4)
        elif curve.style == "guide":
            handles += axes.plot(curve.x, curve.y, "--", color=curve.colour, linewidth=1.2, zorder=1.8)
        else:
            handles += axes.plot(
                curve.x, curve.y, "o-", color=curve.colour, linewidth=1.8, markersize=4.5, clip_on=False
            )
    axes.set(xscale="log" if chart.x.log else "linear", yscale="log" if chart.y.log else "linear")
    if not chart.y.log:
        axes.set_ylim(0, axes.dataLim.y1 * 1.08 or 1)
        axes.margins(x=0.02 if any(curve.style == "dots" for curve in chart.curves) else 0)
    else:
        axes.margins(0.06, 0.08)
    _measure(axes.xaxis, chart.x)
    _measure(axes.yaxis, chart.y)
    if chart.x.names:
        _named_ticks(axes, chart.x)
    if names := [curve.name for curve in chart.curves if curve.name]:
        legend(axes, [handle for handle, curve in zip(handles, chart.curves, strict=True) if curve.name], names)
    return figure


def _areas(chart: Areas) -> Sheet:
    figure, axes = sheet(chart, 4)
    handles = draw_areas(axes, chart)
    _measure(axes.xaxis, chart.x)
    _measure(axes.yaxis, chart.y)
    axes.xaxis.grid(False)  # the bands have the lines
    legend(axes, list(handles.values()), list(handles))
    return figure


def _heat(chart: Heat) -> Sheet:
    figure, axes = sheet(chart, min(max(1 + 0.32 * len(chart.rows), 2.3), 6))
    values = np.array(chart.values, dtype=float)
    ramp = LinearSegmentedColormap.from_list("heat", palette.HEAT).with_extremes(bad=palette.RULE)
    image = axes.imshow(values, ramp, aspect="auto", interpolation="nearest")
    low, high = chart.ends
    image.set_clim(low, high)
    if len(chart.places.labels) <= _MOST_PRINTED and len(chart.rows) <= _MOST_PRINTED:
        for row, line in enumerate(chart.values):
            for place, value in enumerate(line):
                ink = "white" if value is not None and value - low > _DARK_HEAT * (high - low) else palette.INK
                text = "–" if value is None else number(round(value, 3))
                axes.text(place, row, text, ha="center", va="center", size=8, color=ink)
    stride = ceil(len(chart.rows) / _MOST_ROW_LABELS)
    axes.set_yticks(range(0, len(chart.rows), stride), [plain(text) for text in chart.rows[::stride]])
    axes.set_ylabel(chart.row_title)
    _places(axes, chart.places)
    axes.spines[:].set_visible(False)
    scale = figure.colorbar(image, label=chart.axis.title, format=FuncFormatter(_tick), pad=0.01, aspect=16)
    scale.ax.spines[:].set_visible(False)
    return figure


def _lanes(chart: Lanes) -> Sheet:
    count = len(chart.labels)
    figure, axes = sheet(chart, min(max(0.9 + 0.4 * count, 2), 9))
    for part in chart.parts:
        for lane in range(count):
            spans = [(start, length) for own, start, length in part.spans if own == lane]
            axes.broken_barh(spans, (lane - 0.4, 0.8), color=part.colour, linewidth=0)
    axes.set(xlim=(0, chart.end), ylim=(count - 0.5, -0.5))
    names = [f"{MARK} {text}" if lane in chart.marked else text for lane, text in enumerate(chart.labels)]
    axes.set_yticks(range(count), list(map(plain, names)))
    for lane in chart.marked:
        axes.get_yticklabels()[lane].set(color=palette.WORSE, weight="bold")
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    _measure(axes.xaxis, chart.axis)
    legend(axes, [Patch(color=part.colour) for part in chart.parts], [part.name for part in chart.parts])
    return figure


def _known(part: Series) -> NDArray[np.float64]:
    return np.array([value or 0.0 for value in part.values])


def _tick(value: float, _: int | None) -> str:
    return f"{value:,.10g}" if abs(value) > 1e-12 else "0"


def _measure(ruler: Ruler, axis: Axis) -> None:
    ruler.set_label_text(axis.title)
    ruler.grid(True)
    if axis.log:
        low, high = ruler.get_view_interval()
        ruler.set_major_locator(LogLocator(subs=(1,) if high / low > _FEW_DECADES else (1, 2, 5)))
        ruler.set_minor_locator(NullLocator())
    if axis.ticks:
        ruler.set_ticks(axis.ticks[:: -ceil(len(axis.ticks) / _MOST_GIVEN_TICKS)])
    ruler.set_major_formatter(FuncFormatter(_tick))


def _named_ticks(axes: Axes, axis: Axis) -> None:
    """As many as fit, counted from the last."""
    stride = ceil(len(axis.names) * (max(map(len, axis.names)) + 1.5) / _TICK_CHARACTERS)
    axes.set_xticks(axis.ticks[::-stride], [plain(name) for name in axis.names[::-stride]])
    axes.set_xlim(axis.ticks[0] - 0.5, axis.ticks[-1] + 0.5)


def _places(axes: Axes, places: Places) -> None:
    count = len(places.labels)
    needed = count * (max(map(len, places.labels)) + 1.5) / _TICK_CHARACTERS
    stride = next((stride for stride in _STRIDES if stride >= needed), int(needed) + 1)
    bounds = [*(start for start, _ in places.sections or [(0, "")]), count]
    ticks: list[int] = []
    for start, end in pairwise(bounds):
        clearance = stride // 2 if end < count else 0  # from the next section's first tick
        ticks += range(start, end - clearance, stride)
    axes.set_xticks(ticks, [plain(places.labels[tick]) for tick in ticks])
    axes.set_xlabel(places.title)
    for place in places.marked:
        name = f"{plain(places.labels[place])}\n" if len(places.marked) <= _MOST_NAMED_MARKS else ""
        mark = axes.text(place, 1, name + MARK, transform=axes.get_xaxis_transform())
        mark.set(ha="center", va="bottom", color=palette.WORSE, weight="bold", size=9)
    for start in bounds[1:-1]:
        axes.axvline(start - 0.5, color=palette.INK, linewidth=0.8)
    if places.sections:
        above = axes.secondary_xaxis("top")
        middles = [(start + end - 1) / 2 for start, end in pairwise(bounds)]
        above.set_xticks(middles, [plain(name) for _, name in places.sections])
        above.tick_params(length=0)
        above.spines[:].set_visible(False)


def _series_legend(axes: Axes, parts: list[Series], is_low: bool = False) -> None:
    if parts[0].name:
        legend(axes, [Patch(color=part.colours[0]) for part in parts], [part.name for part in parts], is_low)
