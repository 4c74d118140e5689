"""Choose the renderer for a format. Heavy libraries are imported only for the format that needs them."""

from typing import TYPE_CHECKING, NamedTuple

from analyze.render import data
from analyze.report.model import Report, Table

if TYPE_CHECKING:
    from analyze.render.screen import Screen

DEFAULT_TOP = 8
_BRIEF_TOP = 5
_PAGE_WIDTH = 120


class Style(NamedTuple):
    top: int | None = None  # rows per table in text and Markdown
    decimal_comma: bool = False
    bom: bool = False
    is_brief: bool = False  # text that should fit a screen


def render(report: Report, table: Table | None, form: str, style: Style) -> bytes:
    """The whole report, or only `table`. Formats that hold one table take the summary by default."""
    if form in ("csv", "tsv", "parquet"):
        frame = (table or report.table("summary")).frame
        if form == "parquet":
            return data.parquet(frame)
        return data.delimited(frame, tabs=form == "tsv", decimal_comma=style.decimal_comma, bom=style.bom)
    if form == "json":
        return data.rows_json(table.frame) if table else data.report_json(report)
    if form == "md":
        from analyze.render.markdown import report_markdown, table_markdown

        return (
            table_markdown(table, style.top) if table else report_markdown(report, style.top or DEFAULT_TOP)
        ).encode()
    if form == "text":
        from analyze.render.screen import Screen

        return show(Screen(2 * _PAGE_WIDTH if table else _PAGE_WIDTH), report, table, style).encode()
    if table:
        report = report.changed(tables={table.schema.name: table})
    else:
        report.prepare(list(report.tables.values()))
    if form == "html":
        from analyze.render.html import page

        return page(report)
    from analyze.render.xlsx import workbook

    return workbook(report)


def show(screen: "Screen", report: Report, table: Table | None, style: Style) -> str:
    if table:
        from analyze.render.excerpts import whole
        from analyze.render.grids import show_excerpt

        show_excerpt(screen, whole(table.for_people, style.top))
    else:
        from analyze.render.terminal import show_brief, show_report

        show_it, top = (show_brief, _BRIEF_TOP) if style.is_brief else (show_report, DEFAULT_TOP)
        show_it(screen, report, style.top or top)
    return screen.text()
