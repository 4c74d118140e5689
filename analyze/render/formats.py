"""Choose the renderer for a format. Heavy libraries are imported only for the format that needs them."""

from dataclasses import dataclass
from io import StringIO
from typing import TYPE_CHECKING

from analyze.render import data
from analyze.report.model import Report, Table

if TYPE_CHECKING:
    from rich.console import Console

DEFAULT_TOP = 8
_BRIEF_TOP = 5
_PAGE_WIDTH = 120


@dataclass(frozen=True)
class Style:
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
        from rich.console import Console

        text = StringIO()
        show(
            Console(file=text, width=2 * _PAGE_WIDTH if table else _PAGE_WIDTH, color_system=None), report, table, style
        )
        return "".join(f"{line.rstrip()}\n" for line in text.getvalue().splitlines()).encode()
    if table:
        report = report.changed(tables={table.schema.name: table})
    else:
        report.prepare(list(report.tables.values()))
    if form == "html":
        from analyze.render.html import page

        return page(report)
    from analyze.render.xlsx import workbook

    return workbook(report)


def show(console: "Console", report: Report, table: Table | None, style: Style) -> None:
    from analyze.render import terminal

    if table:
        terminal.show_table(console, table, style.top)
    elif style.is_brief:
        terminal.show_brief(console, report, style.top or _BRIEF_TOP)
    else:
        terminal.show_report(console, report, style.top or DEFAULT_TOP)
