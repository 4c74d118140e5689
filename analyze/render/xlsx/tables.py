"""A table as one sheet, or as several where Excel's limits demand it."""

import math
from typing import Any

import polars as pl

from analyze.model.errors import AnalyzeError
from analyze.render.cells import header, visible
from analyze.render.xlsx.book import Book, Format, Sheet, write_text
from analyze.report.model import Table
from analyze.report.schema import Column

MOST_ROWS = 1_048_575  # Excel's limits, less the header
MOST_COLUMNS = 16_384
MOST_CHARACTERS = 32_767  # in UTF-16 units, of which an emoji takes two

_UNITS = {"us": "µs", "bytes": "bytes"}  # `header` spells out the others
_FORMATS = {"us": "#,##0.0", "bytes": "#,##0", "share": "0.0%", "flops": "0.00E+00", "tflops": "#,##0.0"}
_FORMATS |= {"gbps": "#,##0.0"}
_TEXT: dict[str, Any] = {"align": "left", "indent": 1}
_WIDEST = 60  # characters
_ROWS_MEASURED = 1000  # enough to judge a column's width


def heading(column: Column) -> str:
    unit, words = _UNITS.get(column.unit), header(column)
    return f"{words} ({unit})" if unit else words or column.name


def number_format(column: Column, is_whole_number: bool) -> str:
    if column.name == "correlation":
        return "0"
    return _FORMATS.get(column.unit, "#,##0" if is_whole_number else "#,##0.00")


def write_value(sheet: Sheet, row: int, column: int, value: Any, style: Format) -> None:
    """None stays an empty cell, never 0."""
    if isinstance(value, bool):
        sheet.write_boolean(row, column, value, style)
    elif isinstance(value, int | float) and math.isfinite(value):
        sheet.write_number(row, column, float(value), style)
    elif value is not None:
        write_text(sheet, row, column, str(value), style)


def write_table(book: Book, table: Table) -> list[str]:
    """The names of its sheets."""
    columns = [
        (heading(column) + (" (continued)" if index else ""), column, part)
        for column in map(table.schema.column, table.frame.columns)
        for index, part in enumerate(_within_cells(table.frame[column.name]))
    ]
    if len(columns) > MOST_COLUMNS:
        raise AnalyzeError(
            f"The table {table.schema.name} needs {len(columns):,} columns, and Excel has {MOST_COLUMNS:,}. "
            "Use --format csv or parquet."
        )
    frame = pl.DataFrame([part.alias(str(index)) for index, (_, _, part) in enumerate(columns)])
    styles = [
        book.style(num_format=number_format(column, _is_whole(part)))
        if part.dtype.is_numeric()
        else book.style(**_TEXT)
        for _, column, part in columns
    ]
    names = []
    for first in range(0, max(frame.height, 1), MOST_ROWS):
        sheet, rows = book.sheet(table.schema.name), frame.slice(first, MOST_ROWS)
        for index, (title, column, part) in enumerate(columns):
            sheet.set_column(index, index, _width(title, column, part))
            side = {"align": "right", "indent": 2} if part.dtype.is_numeric() else _TEXT  # clear of the filter button
            write_text(sheet, 0, index, title, book.style("header", **side))
        sheet.set_row(0, 32)
        sheet.freeze_panes(1, 0)
        sheet.repeat_rows(0)
        sheet.autofilter(0, 0, rows.height, len(columns) - 1)
        for row, values in enumerate(rows.iter_rows(), 1):
            for index, value in enumerate(values):
                write_value(sheet, row, index, value, styles[index])
        names.append(sheet.name)
    return names


def _within_cells(values: pl.Series) -> list[pl.Series]:
    """The column, cut into several if its text would overflow a cell."""
    # No character takes more than six units once it is made visible.
    if values.dtype != pl.String or not (values.str.len_chars() > MOST_CHARACTERS // 6).any():
        return [values]
    texts = [None if text is None else visible(text) for text in values]
    if all(len(text.encode("utf-16-le")) <= 2 * MOST_CHARACTERS for text in texts if text):
        return [values]
    longest, room = max(len(text) for text in texts if text), MOST_CHARACTERS // 2
    shown = pl.Series(texts, dtype=pl.String)
    return [shown.str.slice(start, room).replace("", None) for start in range(0, longest, room)]


def _is_whole(values: pl.Series) -> bool:
    return values.dtype.is_integer() or bool((values.cast(pl.Float64) % 1 == 0).all())


def _width(title: str, column: Column, values: pl.Series) -> float:
    """In characters: room for the cells, and for the header on two lines beside its filter button."""
    if values.dtype.is_numeric():
        numbers = values.cast(pl.Float64).abs()
        most: Any = numbers.filter(numbers.is_finite()).max() or 0
        content = 9 if column.unit == "flops" else len(f"{most:,.2f}") + 1
    else:
        content = max(map(len, values.head(_ROWS_MEASURED).cast(pl.String).drop_nulls()), default=0)
    words = title.split() or [""]
    two_lines = min(max(len(" ".join(words[:cut])), len(" ".join(words[cut:]))) for cut in range(len(words)))
    return min(max(content + 3, two_lines * 1.1 + 5), _WIDEST)
