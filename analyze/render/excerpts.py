"""Tables as rows of text, trimmed for people to read."""

from itertools import islice
from typing import Any, NamedTuple

import polars as pl

from analyze.model.words import number, percent
from analyze.render.cells import IDENTIFIERS, cell, header
from analyze.render.kernel_labels import distinct_labels
from analyze.render.views import View, contents_of
from analyze.report.model import Report, Table
from analyze.report.schema import Column

_LABELS = ("module", "category", "op", "range", "stack", "layer", "step", "phase", "rank")  # where null means none
_PROSE = ("meaning", "evidence", "fix", "verdict", "text", "shapes", "base_shapes", "new_shapes")
_SHORT_PROSE = ("what", "effect")
_WEIGHTS = ("self_gpu_us", "gpu_us", "idle_us")
# Most rows of these tables are on one side only, so the cells for the other side stay blank.
_SPARSE_TABLES = ("critical_path", "changes")
_BLANK_WHEN: dict[str, float | None] = {
    **dict.fromkeys(("unprofiled_us", "per_step_us", "step_share", "off_path_us"), 0),
    **dict.fromkeys(("touched_gpu_us", "touched_host_us"), 0),
    "slack_us": None,
}
_SLACK = "Slack is how much longer the work off the path could take before the step grows."


class Heading(NamedTuple):
    text: str
    is_number: bool = False
    is_prose: bool = False  # it wraps, where a name would be shortened
    is_short: bool = False  # prose of a few words, which a narrow column suits


class Excerpt(NamedTuple):
    title: str
    headings: list[Heading]
    rows: list[list[str]]
    left_out: str = ""


def excerpts(report: Report, top: int) -> list[Excerpt]:
    views = [view for view in contents_of(report).views if not report.is_blank(view.table)]
    report.prepare([report.table(view.table).for_people for view in views])
    return [shown for view in views if (shown := viewed(report, view, top))]


def main_excerpts(report: Report, top: int) -> list[Excerpt]:
    contents = contents_of(report)
    parts = (viewed(report, view.briefly(), top) for view in contents.views if view.is_main)
    return list(islice(filter(None, parts), contents.main_tables))


def viewed(report: Report, view: View, top: int) -> Excerpt | None:
    table, names = report.table(view.table).for_people, list(view.columns)
    frame = view.source(table.frame) if view.source else table.frame
    if frame[names[0]].count() == 0:
        return None
    if "stack" in names and frame["stack"].drop_nulls().n_unique() <= 1:
        names.remove("stack")
    columns = tuple(one._replace(header=view.headers.get(one.name, one.header)) for one in table.schema.columns)
    table = Table(table.schema._replace(title=view.title or table.schema.title, columns=columns), lambda: frame)
    shown = view.rows(frame, top)
    names = filled_columns(table, shown.select(names))
    part = excerpt(table, shown, names, view.weight)
    return part._replace(left_out=". ".join(filter(None, (part.left_out, _SLACK if "slack_us" in names else ""))))


def is_empty(table: Table) -> bool:
    """It has no rows, or only the one for the work that belongs to none."""
    frame, first = table.frame, table.frame.columns[0]
    return frame.is_empty() or (frame.height == 1 and first in _LABELS and first != "rank" and not frame[first].count())


def filled_columns(table: Table, rows: pl.DataFrame) -> list[str]:
    """People see no column that is zero or unknown in all of these rows, unless it is the first or a query asked."""

    def is_filled(column: pl.Series) -> bool:
        is_amount = column.name not in IDENTIFIERS and (column.dtype.is_numeric() or column.dtype == pl.Boolean)
        return bool(column.cast(pl.Boolean).any() if is_amount else column.count())

    keeps_all = table.schema.name == "query" or rows.is_empty()
    return [column.name for place, column in enumerate(rows) if keeps_all or place == 0 or is_filled(column)]


def excerpt(table: Table, shown: pl.DataFrame, names: list[str], weight: str | None = None) -> Excerpt:
    columns = [table.schema.column(name) for name in names]

    def heading(column: Column) -> Heading:
        is_number, is_short = shown.schema[column.name].is_numeric(), column.name in _SHORT_PROSE
        return Heading(header(column), is_number, is_short or column.name in _PROSE, is_short)

    def text(value: Any, column: Column) -> str:
        return "" if _is_blank(table, column.name, value) else cell(value, column, column.name in _LABELS)

    def texts(row: tuple[Any, ...]) -> list[str]:
        if table.schema.name != "figures":
            return list(map(text, row, columns))
        return _figure_row(dict(zip(columns, row, strict=True)))

    if "kernel" in names and "name" in shown.columns:
        shown = shown.with_columns(distinct_labels(table.frame, shown))
    return Excerpt(
        title=table.schema.title,
        headings=list(map(heading, columns)),
        rows=list(map(texts, shown.select(names).rows())),
        left_out=_left_out(table, shown, weight),
    )


def _figure_row(row: dict[Column, Any]) -> list[str]:
    """In a diff's figures each row has a unit of its own: that of the figure which it names."""
    figure = next(value for column, value in row.items() if column.name == "figure")
    texts = []
    for column, value in row.items():
        if column.name == "figure":
            texts.append(header(Column(figure)))
        elif column.name == "delta_value":
            texts.append(("+" if value and value > 0 else "") + cell(value, Column(figure)))
        else:
            texts.append(cell(value, Column(figure) if column.name.endswith("_value") else column))
    return texts


def _is_blank(table: Table, name: str, value: Any) -> bool:
    return table.schema.name in _SPARSE_TABLES and name in _BLANK_WHEN and value == _BLANK_WHEN[name]


def _left_out(table: Table, shown: pl.DataFrame, weight: str | None) -> str:
    if shown.height == table.frame.height:
        return ""
    coverage = f"{number(shown.height)} of {number(table.frame.height)} rows"
    if weight and (everything := table.frame[weight].sum()):
        coverage += f", {percent(float(shown[weight].sum()) / float(everything))} of {weight}"
    return f"{coverage}; all with --table {table.schema.name}"


def known_figures(table: Table) -> dict[Column, Any]:
    """The one row of a summary. There a zero is an answer, so only what is unknown is left out."""
    row = zip(table.schema.columns, table.frame.row(0), strict=True)
    return {column: value for column, value in row if value is not None}


def whole(table: Table, top: int | None) -> Excerpt:
    """A single wide row is turned on its side."""
    frame = table.frame
    if table.schema.name == "summary" and frame.height == 1:
        rows = [[column.name, cell(value, column)] for column, value in known_figures(table).items()]
        return Excerpt(table.schema.title, [Heading("Key"), Heading("Value", is_prose=True)], rows)
    shown = frame if top is None else frame.head(top)
    names = [name for name in filled_columns(table, shown) if name != "name" or "kernel" not in frame.columns]
    weight = next((name for name in _WEIGHTS if name in names and frame[name].dtype.is_numeric()), None)
    return excerpt(table, shown, names, weight)
