"""The report in a terminal. Everything from a trace goes through `Text`, which rich does not parse."""

from rich.cells import cell_len
from rich.console import Console
from rich.padding import Padding
from rich.table import Table as Grid
from rich.text import Text

from analyze.render.cells import visible
from analyze.render.excerpts import Excerpt, excerpts, overlaps, saving, whole
from analyze.report.model import Report, Table

FIRST_SCREEN_FINDINGS = 3
_NARROWEST_TEXT = 12
_PROSE = ("Meaning", "Evidence", "Fix", "Value", "Verdict", "Text", "Shapes", "Base shapes", "New shapes")


def show_report(console: Console, report: Report, top: int) -> None:
    console.print(Text(visible(report.title), style="dim"))
    console.print(Text(visible(report.verdict), style="bold"), end="\n\n")
    figures = Grid.grid(padding=(0, 2))
    figures.add_column(overflow="fold")
    figures.add_column(justify="right", style="bold cyan", overflow="fold")
    figures.add_column(style="dim", overflow="fold")
    for figure in report.headline:
        figures.add_row(*(Text(visible(text)) for text in (figure.label, figure.value, figure.detail)))
    console.print(figures)
    if report.kind == "trace":
        _show_findings(console, report)
        if (steps := report.summary["steps"]) > 1:
            console.print(Text(f"\nTables cover all {steps} steps unless they say per step.", style="dim"))
    for part in excerpts(report, top):
        console.print()
        _show(console, part)
    console.print()
    for note in report.notes:
        console.print(Text(visible(note), style="dim"))
    console.print(Text("More: --table NAME (`analyze tables` lists them), or -o report.html.", style="dim"))


def show_table(console: Console, table: Table, top: int | None) -> None:
    _show(console, whole(table, top))


def _show_findings(console: Console, report: Report) -> None:
    findings = report.frame("findings").rows(named=True)
    console.print(Text("\nWhat to fix", style="bold"))
    if not findings:
        console.print(Text("No rule found a change worth 2% of the step."))
    for place, finding in enumerate(findings, 1):
        console.print(Text.assemble((f"{place}. {finding['title']}", "bold"), ": ", (saving(finding), "green")))
        if place <= FIRST_SCREEN_FINDINGS:
            body = Text.assemble((visible(finding["evidence"]) + overlaps(finding), "dim"), "\n", finding["fix"])
            console.print(Padding(body, (0, 0, 0, 3), expand=False))
    if len(findings) > FIRST_SCREEN_FINDINGS:
        console.print(Text("   Details for all: --table findings", style="dim"))


def _show(console: Console, part: Excerpt) -> None:
    """Numbers are never cut. Names are shortened, and columns that still do not fit go in further grids."""
    console.print(Text(visible(part.title), style="bold"))
    longest = [
        max([*map(cell_len, title.split()), *(cell_len(row[index]) for row in part.rows)], default=1)
        for index, title in enumerate(part.headers)
    ]
    least = [
        width
        if is_number
        else min(width, 3 * _NARROWEST_TEXT if title in _PROSE else _NARROWEST_TEXT * (1 + (index == 0)))
        for index, (width, is_number, title) in enumerate(zip(longest, part.numeric, part.headers, strict=True))
    ]
    pages: list[list[int]] = [[0]]
    for index in range(1, len(least)):
        if len(pages[-1]) > 1 and sum(least[shown] + 2 for shown in [*pages[-1], index]) - 2 > console.width:
            pages.append([0])
        pages[-1].append(index)
    for page in pages:
        widths = {index: longest[index] for index in page}
        texts = [index for index in page if not part.numeric[index]]
        while texts and sum(widths.values()) + 2 * len(page) - 2 > console.width:
            widest = max(texts, key=widths.__getitem__)
            if widths[widest] <= 4:
                break
            widths[widest] -= 1
        grid = Grid(box=None, pad_edge=False, header_style="underline")
        for index, width in widths.items():
            wraps = part.headers[index] in _PROSE
            grid.add_column(
                Text(visible(part.headers[index])),
                justify="right" if part.numeric[index] else "left",
                width=width,
                overflow="fold" if wraps else "ellipsis",
            )
        for row in part.rows:
            grid.add_row(
                *(
                    Text(row[index] if part.headers[index] in _PROSE else _fit(row[index], widths[index]))
                    for index in page
                )
            )
        console.print(grid)
    if part.left_out or not part.rows:
        console.print(Text(part.left_out or "No rows.", style="dim"))


def _fit(text: str, width: int) -> str:
    """Paths and kernel names differ at their ends, so the middle goes."""
    if len(text) <= width:
        return text
    return f"{text[: (width - 1) // 2]}…{text[len(text) - width // 2 :]}"
