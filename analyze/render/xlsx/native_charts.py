"""Charts that Excel draws itself, from a sheet of their data. Names reach a chart only through cells."""

import textwrap
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from math import floor, log10, sqrt
from typing import Any

from analyze.render import palette
from analyze.render.charts.model import MARK, Areas, Axis, Bars, Chart, Columns, Curve, Curves, Heat, Series
from analyze.render.xlsx.book import Book, Sheet, write_text
from analyze.render.xlsx.tables import write_value

_WIDTH, _HEIGHT = 680, 420  # pixels
_ROWS, _COLUMNS = 25, 11  # cells of the default size that a chart and its note cover
_NOTE_CHARACTERS = 105  # that fit below a chart
_SMALLEST_DOT, _PLAIN_DOT, _LARGEST_DOT = 3, 6, 20  # points across
_SHORTEST_NAMED = 0.04  # of the axis; the name of a shorter band would push out that of the next
_FONT = {"size": 9, "color": palette.INK}
_MARK_LOOK = {"font": {"color": palette.WORSE, "bold": True}, "fill": {"color": "#FFFFFF"}}
_AXIS_NAME = {"size": 9, "bold": False, "color": palette.MUTED}
Range = list[str | int]
Block = list[tuple[str, Sequence[Any]]]  # columns, each with its heading


class ChartData:
    """The sheet behind the charts: a block of columns for each, one below the other."""

    def __init__(self, book: Book) -> None:
        self.book, self.sheet, self.row = book, book.sheet("Chart data"), 0
        self.sheet.set_column(0, 0, 44)
        self.sheet.set_column(1, 30, 16)

    def block(self, title: str, columns: Block) -> list[tuple[Range, Range]]:
        """For each column, where its name and its values are."""
        write_text(self.sheet, self.row, 0, title, self.book.style("section"))
        head, name, places = self.row + 1, self.sheet.name, []
        for index, (heading, values) in enumerate(columns):
            write_text(self.sheet, head, index, heading, self.book.style("header"))
            for row, value in enumerate(values, head + 1):
                write_value(self.sheet, row, index, value, self.book.style(num_format="#,##0.000"))
            places.append(([name, head, index], [name, head + 1, index, head + len(values), index]))
        self.row = head + max(len(values) for _, values in columns) + 2
        return places


def write_charts(data: ChartData, gallery: Sheet, charts: list[Chart], second_column: int = _COLUMNS) -> int:
    """Two in a row. Returns the first row below them.

    A heat map becomes coloured cells among the data. Timelines have no counterpart in Excel.
    """
    book, place = data.book, 0
    by_shape: dict[type[Chart], Callable[[ChartData, Any], Any]]
    by_shape = {Bars: _stacks, Columns: _stacks, Curves: _curves, Areas: _areas}
    gallery.hide_gridlines(2)
    for chart in charts:
        if isinstance(chart, Heat):
            _heat(data, chart)
        elif draw := by_shape.get(type(chart)):
            native = draw(data, chart)
            native.set_title({"name": chart.title, "name_font": {"size": 13, "color": palette.INK}})
            native.set_size({"width": _WIDTH, "height": _HEIGHT})
            native.set_chartarea({"border": {"color": palette.RULE}})
            row, column = place // 2 * _ROWS, place % 2 * second_column
            gallery.insert_chart(row, column, native, {"x_offset": 8, "y_offset": 8, "description": chart.title})
            for line, text in enumerate(textwrap.wrap(chart.note, _NOTE_CHARACTERS), row + _ROWS - 3):
                write_text(gallery, line, column, text, book.style("caption", align="left", indent=1))
            place += 1
    gallery.set_h_pagebreaks(list(range(2 * _ROWS, (place + 1) // 2 * _ROWS, 2 * _ROWS)))
    return (place + 1) // 2 * _ROWS


def _stacks(data: ChartData, chart: Bars | Columns) -> Any:
    is_bars = isinstance(chart, Bars)
    native = data.book.native.add_chart({"type": "bar" if is_bars else "column", "subtype": "stacked"})
    parts, title, starts = chart.series, f"{chart.title}: {chart.axis.title}", []
    if isinstance(chart, Bars):
        labels = [f"{label}  ({text})" for label, text in zip(chart.labels, chart.texts, strict=True)]
        places: dict[str, Any] = {"reverse": True, "interval_unit": 1}
        if chart.starts:  # Excel has no floating bar, so each stands on an invisible one
            moves = [value or 0 for value in parts[0].values]
            starts = [("starts at", [start + min(move, 0) for start, move in zip(chart.starts, moves, strict=True)])]
            parts = [Series("", [abs(move) for move in moves], parts[0].colours)]
    else:
        labels, places = chart.places.full_labels(), {"name": chart.places.title, "name_font": _AXIS_NAME}
    columns: Block = [("", labels), *starts, *((part.name or chart.axis.title, part.values) for part in parts)]
    (_, categories), *ranges = data.block(title, columns)
    looks: list[dict[str, Any]] = [{"fill": {"none": True}} for _ in starts]
    for part in parts:
        points = [{"fill": {"color": colour}} for colour in part.colours] if len(set(part.colours)) > 1 else []
        looks.append({"fill": {"color": part.colours[0]}, "points": points})
    if isinstance(chart, Columns) and chart.places.marked:
        marks = [{"value": MARK} if place in chart.places.marked else {"delete": True} for place in range(len(labels))]
        looks[-1]["data_labels"] = {"value": True, "position": "inside_end", "custom": marks, **_MARK_LOOK}
    for (name, values), look in zip(ranges, looks, strict=True):
        native.add_series({"name": name, "categories": categories, "values": values, "gap": 35, **look})
    places |= {"num_font": _FONT, "label_position": "low", "line": {"color": palette.REST}}
    measure = _axis(chart.axis)
    if not any(value < 0 for part in parts for value in part.values if value):
        measure["min"] = 0  # Excel would cut the axis where the bars are much alike
    # With the rows reversed, the scale would be on top unless it crosses at the last.
    native.set_x_axis(measure if is_bars else places)
    native.set_y_axis(places | {"crossing": "max"} if is_bars else measure)
    native.set_legend({"position": "bottom", "font": _FONT} if parts[0].name else {"none": True})
    return native


def _curves(data: ChartData, chart: Curves) -> Any:
    native = data.book.native.add_chart({"type": "scatter", "subtype": "straight_with_markers"})
    columns: Block = [pair for curve in chart.curves for pair in ((chart.x.title, curve.x), (curve.name, curve.y))]
    ranges = data.block(f"{chart.title}: {chart.y.title}", columns)
    is_repeat: list[bool] = []  # for each of Excel's series, whether the legend has its curve already
    for curve, (_, x), (name, y) in zip(chart.curves, ranges[::2], ranges[1::2], strict=True):
        colour = curve.colour[:7]
        for first, count, size in _runs_of_one_size(curve):
            dot = {"type": "circle", "size": size, "fill": {"color": colour}, "border": {"color": colour}}
            look = {
                "line": {"none": True} if curve.style == "dots" else _line(curve),
                "marker": dot if curve.style in ("dots", "line") else {"type": "none"},
            }
            points = {"categories": _part(x, first, count), "values": _part(y, first, count)}
            native.add_series({"name": name, **points, **look})
            is_repeat.append(first > 0)
    for side, axis, set_axis in (("x", chart.x, native.set_x_axis), ("y", chart.y, native.set_y_axis)):
        least = min(min(getattr(curve, side)) for curve in chart.curves)
        # A logarithmic axis would start at 1, and the other axis would cross it there.
        start = 10.0 ** floor(log10(least)) if axis.log else 0
        set_axis(_axis(axis) | {"min": start, "crossing": start} | ({"log_base": 10} if axis.log else {}))
    repeats = [index for index, repeat in enumerate(is_repeat) if repeat]
    native.set_legend({"position": "bottom", "font": _FONT, "delete_series": repeats})
    return native


def _areas(data: ChartData, chart: Areas) -> Any:
    """The bands are the categories, each named at its start. The pin is a series of one point."""
    native = data.book.native.add_chart({"type": "area", "subtype": "stacked"})
    lines, times, pin = data.book.native.add_chart({"type": "line"}), chart.edges[:-1], chart.pin
    shortest = _SHORTEST_NAMED * chart.edges[-1]
    named = (band for band in chart.bands if band.end - band.start >= shortest or band is chart.bands[-1])
    names = {bisect_right(times, band.start) - 1: band.name or None for band in named}
    tip = {bisect_right(times, pin.x) - 1: pin.y + pin.rise}
    columns: Block = [("Phase", list(map(names.get, range(len(times))))), (chart.x.title, times)]
    columns += [(part.name, part.values) for part in chart.series]
    columns += [(curve.name, curve.y[:-1]) for curve in chart.curves]
    columns.append((pin.text, list(map(tip.get, range(len(times))))))
    (_, categories), _, *ranges = data.block(f"{chart.title}: {chart.y.title}", columns)
    cells = ({"name": name, "categories": categories, "values": values} for name, values in ranges)
    for part in chart.series:
        native.add_series(next(cells) | {"fill": {"color": part.colours[0]}, "border": {"none": True}})
    for curve in chart.curves:
        lines.add_series(next(cells) | {"line": _line(curve)})
    colour = {"color": palette.WORSE if pin.rise else palette.INK}
    dot = {"type": "circle", "size": _PLAIN_DOT, "fill": colour, "border": colour}
    lines.add_series(next(cells) | {"line": {"none": True}, "marker": dot})
    native.combine(lines)
    along = {"name": chart.x.label, "name_font": _AXIS_NAME}
    native.set_x_axis(along | {"num_font": _FONT | {"rotation": -45}, "interval_unit": 1, "major_tick_mark": "none"})
    native.set_y_axis(_axis(chart.y) | {"min": 0})
    native.set_legend({"position": "bottom", "font": _FONT})
    return native


def _line(curve: Curve) -> dict[str, Any]:
    return {"color": curve.colour[:7], "width": 1.5, "dash_type": "dash" if curve.style == "guide" else "solid"}


def _runs_of_one_size(curve: Curve) -> Iterator[tuple[int, int, int]]:
    """The first point, the number of points and their dots' size. All dots of a series in Excel have one size."""
    if not any(curve.weights):
        yield 0, len(curve.x), _PLAIN_DOT
        return
    first = 0
    for size, run in groupby(max(round(_LARGEST_DOT * sqrt(weight)), _SMALLEST_DOT) for weight in curve.weights):
        count = len(list(run))
        yield first, count, size
        first += count


def _part(cells: Range, first: int, count: int) -> Range:
    sheet, top, column, *_ = cells
    return [sheet, int(top) + first, column, int(top) + first + count - 1, column]


def _heat(data: ChartData, chart: Heat) -> None:
    rows = [f"{chart.row_title} {row}".strip() for row in chart.rows]
    columns: Block = [(chart.places.title, chart.places.full_labels()), *zip(rows, chart.values, strict=True)]
    ranges = data.block(f"{chart.title}: {chart.axis.title}. {chart.note}", columns)
    (_, first), (_, last) = ranges[1], ranges[-1]
    scale = {"type": "2_color_scale", "min_color": palette.HEAT[0], "max_color": palette.HEAT[2]}
    data.sheet.conditional_format(*first[1:3], *last[3:5], scale)


def _axis(axis: Axis) -> dict[str, Any]:
    return {
        "name": axis.title,
        "name_font": _AXIS_NAME,
        "num_font": _FONT,
        "num_format": "General",
        "line": {"color": palette.REST},
        "major_gridlines": {"visible": True, "line": {"color": palette.RULE}},
    }
