"""The sheets that explain the rest: the summary, and the definitions of columns."""

import textwrap

from analyze.model.words import counted, duration, sentences, size
from analyze.render.advice import advice_of
from analyze.render.cells import quoted_code
from analyze.render.excerpts import known_figures
from analyze.render.plan import Plan, plan_of
from analyze.render.views import CHANGES
from analyze.render.xlsx.book import Book, Sheet, write_text
from analyze.render.xlsx.tables import heading, number_format, write_value
from analyze.report.model import Report, Table

_TOTALS = "Tables hold totals over the whole trace, unless a column says per step. Findings and charts are per step."
_WIDTHS = (36, 30, 100)  # characters
_LINE = 15  # points
# Shares of a column's nominal width that text really fills.
_WRAPPED_FILL = 0.93
_VERDICT_FILL = 0.8  # its font is larger


class _Page:
    """Three columns, written from the top down."""

    def __init__(self, book: Book, sheet: Sheet) -> None:
        self.book, self.sheet, self.row = book, sheet, 0
        sheet.hide_gridlines(2)
        for column, width in enumerate(_WIDTHS):
            sheet.set_column(column, column, width)

    def across(self, text: str, style: str) -> None:
        lines = _lines(text, sum(_WIDTHS) * (_VERDICT_FILL if style == "verdict" else 1))
        self.sheet.set_row(self.row, lines * _LINE + {"title": 10, "section": 5}.get(style, 2))
        self.sheet.merge_range(self.row, 0, self.row, 2, "", self.book.style(style))
        write_text(self.sheet, self.row, 0, quoted_code(text), self.book.style(style))
        self.row += 1

    def section(self, title: str) -> None:
        self.row += 1
        self.across(title, "section")

    def line(self, name: str, value: object, detail: str, link: str = "", number: str = "General") -> None:
        texts = (name, value if isinstance(value, str) else "", detail)
        self.sheet.set_row(self.row, max(map(_lines, texts, _WIDTHS)) * _LINE + 1)
        if link:
            self.sheet.write_url(self.row, 0, f"internal:'{link}'!A1", self.book.style("link"), "")
        write_text(self.sheet, self.row, 0, name, self.book.style("link" if link else "bold"))
        write_value(self.sheet, self.row, 1, value, self.book.style("wrapped", num_format=number, align="right"))
        write_text(self.sheet, self.row, 2, quoted_code(detail), self.book.style("muted", align="left", indent=2))
        self.row += 1


def _lines(text: str, width: float) -> int:
    """Spreadsheets do not reliably fit a row to wrapped text, so its height is estimated."""
    return max(len(textwrap.wrap(text, int(_WRAPPED_FILL * width))), 1)


def write_summary(book: Book, sheet: Sheet, report: Report, sheets: dict[Table, list[str]]) -> None:
    """`sheets` has the names of each table's; none if it was left out."""
    page = _Page(book, sheet)
    page.across(report.title, "title")
    if report.verdict:
        page.across(report.verdict, "verdict")
    plan = plan_of(report)
    if plan and report.kind == "trace":
        _plan(page, plan)
    for warning in report.warnings:
        page.across(f"Warning ({warning.code}): {warning.message}", "warning")
    page.row += 1
    for figure in report.headline:
        page.line(figure.label, figure.value, figure.detail)
    if plan and report.kind == "whatif":
        _changes(page, report)
        _plan(page, plan)
    if findings := advice_of(report):
        page.section("What to fix")
        for finding in findings:
            title = f"{finding.place}. {finding.title}" if finding.place else finding.title
            page.line(title, finding.saving, f"{finding.evidence} {finding.fix}")
    page.section("Notes")
    for note in (*report.notes, "An empty cell is unknown. In a column of names, it is work that belongs to none."):
        page.across(note, "muted")
    page.section("Sheets")
    if any(table.per_step for table in sheets):
        page.across(_TOTALS, "muted")
    for table, names in sheets.items():
        _contents(page, table, names)
    if report.is_whole:
        page.section("All figures")
        for column, value in known_figures(report.table("summary")).items():
            if value != report.verdict:
                number = number_format(column, isinstance(value, int))
                page.line(heading(column), value, column.about, number=number)


def _plan(page: _Page, plan: Plan) -> None:
    if not plan.stages:
        page.row += 1
        page.across(plan.if_empty, "wrapped")
        return
    page.section(plan.heading)
    page.line(plan.start, plan.start_step, _facts({"Peak": plan.start_peak}))
    for one in plan.stages:
        facts = {"Likely": one.likely, "Saving": one.saving, "Cost": one.cost, "Speed-up so far": one.speedup}
        page.line(f"{one.place}. {one.name}", one.step, sentences(one.change, _facts(facts | {"Peak": one.peak})))
    if plan.notes:
        page.across(plan.notes, "muted")


def _facts(facts: dict[str, str]) -> str:
    return sentences(*(f"{name}: {text}." for name, text in facts.items() if text))


def _changes(page: _Page, report: Report) -> None:
    if changes := report.frame("changes").select("what", "saving_unprofiled_us", "saving_bytes", "effect").rows():
        page.section(CHANGES.title)
        for what, saving_us, saved, effect in changes:
            page.line(what, duration(saving_us), sentences(_facts({"Memory saved": saved and size(saved)}), effect))


def _contents(page: _Page, table: Table, sheets: list[str]) -> None:
    schema, rows = table.schema, counted(table.frame.height, "row")
    if not sheets:
        remedy = f"Left out for its size. Write it alone with --table {schema.name} -o {schema.name}.xlsx."
        page.line(schema.name, rows, remedy)
        return
    split = f" Split over {len(sheets)} sheets at Excel's row limit." if len(sheets) > 1 else ""
    page.line(sheets[0], rows, f"{schema.title}. {schema.about}{split}", link=sheets[0])


def write_definitions(book: Book, first_sheets: dict[Table, str]) -> None:
    sheet = book.sheet("Columns")
    rows = [
        (name, heading(column), column.name, quoted_code(column.about))
        for table, name in first_sheets.items()
        for column in table.schema.columns
    ]
    for index, (title, width) in enumerate(
        (("Sheet", 20), ("Column", 32), ("Name in CSV and SQL", 28), ("Meaning", 110))
    ):
        sheet.set_column(index, index, width)
        write_text(sheet, 0, index, title, book.style("header"))
    for row, texts in enumerate(rows, 1):
        for index, text in enumerate(texts):
            write_text(sheet, row, index, text)
    sheet.freeze_panes(1, 0)
    sheet.autofilter(0, 0, len(rows), 3)
