"""The sheet that has what holds the memory in one place: its charts, and below them its tables in MiB."""

import polars as pl

from analyze.render.cells import header, quoted_code
from analyze.render.charts.model import Chart
from analyze.render.excerpts import filled_columns
from analyze.render.views import MEMORY, View
from analyze.render.xlsx.book import Book, Sheet, write_text
from analyze.render.xlsx.native_charts import ChartData, write_charts
from analyze.render.xlsx.tables import number_format, write_value
from analyze.report.model import Report

MEMORY_CHARTS = ("memory_step", "memory_peak")
_MOST_ROWS = 25  # of the holders; their own sheet has all
_WIDTHS = (18, 14, 14, 52, 42, 26, 30, 30)  # characters. The first four are as wide as a chart
_SECOND_CHART = 4  # the column at which it starts
_MIB = 1 << 20


def write_memory(data: ChartData, sheet: Sheet, report: Report, charts: list[Chart]) -> None:
    for column, width in enumerate(_WIDTHS):
        sheet.set_column(column, column, width)
    row = write_charts(data, sheet, charts, _SECOND_CHART)
    for view in MEMORY:
        if report.frame(view.table).height:
            row = _write_view(data.book, sheet, row + 1, report, view)


def _write_view(book: Book, sheet: Sheet, top: int, report: Report, view: View) -> int:
    """Returns the first row below it."""
    table = report.table(view.table)
    rows = table.frame.head(_MOST_ROWS)
    trimmed = f": {rows.height} of {table.frame.height:,}" if rows.height < table.frame.height else ""
    write_text(sheet, top, 0, table.schema.title + trimmed, book.style("section"))
    for index, name in enumerate(filled_columns(table, rows.select(view.columns))):
        column, values = table.schema.column(name), rows[name]
        side = {"align": "right"} if values.dtype.is_numeric() else {"align": "left", "indent": 1}
        title, number = header(column), number_format(column, values.dtype.is_integer())
        if column.unit == "bytes":
            title, number, values = f"{title} (MiB)", "#,##0.0", values.cast(pl.Float64) / _MIB
        write_text(sheet, top + 1, index, title, book.style("header", **side))
        look = book.style(num_format=number, **side) if values.dtype.is_numeric() else book.style(**side)
        for row, value in enumerate(values, top + 2):
            write_value(sheet, row, index, quoted_code(value) if name == "meaning" else value, look)
    return top + 2 + rows.height
