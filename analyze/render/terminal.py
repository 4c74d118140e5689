"""The report in a terminal. Everything from a trace goes through `Text`, which rich does not parse."""

import textwrap
from dataclasses import replace

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from analyze.model.words import counted
from analyze.render.advice import Advice, advice_of
from analyze.render.cells import visible
from analyze.render.excerpts import Excerpt, Heading, excerpts, whole
from analyze.render.plan import Plan, plan_of
from analyze.report.model import Report, Table

FIRST_SCREEN_FINDINGS = 3
# Widths in characters. A column that would be narrower than this goes into a further grid.
_NARROWEST_TEXT, _NARROWEST_NAME, _NARROWEST_PROSE = 12, 24, 36
_NARROWEST_EVER = 4  # where even two columns do not fit
_NARROWEST_TITLE = 28  # of a fix in the plan; with less, most would take three lines
_GUTTER = 2
_INDENT = 3  # under a number such as "1. "


def show_report(console: Console, report: Report, top: int) -> None:
    console.print(Text(visible(report.title), style="dim"))
    console.print(Text(visible(report.verdict), style="bold"), end="\n\n")
    plan = plan_of(report)
    if plan and report.kind == "trace":
        _show_plan(console, plan)
        console.print()
    figures = Grid.grid(padding=(0, 2))
    figures.add_column(overflow="fold")
    figures.add_column(justify="right", style="bold cyan", overflow="fold")
    figures.add_column(style="dim", overflow="fold")
    for figure in report.headline:
        figures.add_row(*(Text(visible(text)) for text in (figure.label, figure.value, figure.detail)))
    console.print(figures)
    if report.kind == "trace":
        _show_findings(console, advice_of(report))
        if covered := _covered(report):
            console.print(Text(f"\nTables cover {covered} unless they say per step.", style="dim"))
    for part in excerpts(report, top):
        console.print()
        _show(console, part)
    console.print()
    if plan and report.kind == "whatif":
        _show_plan(console, plan)
        console.print()
    for note in report.notes:
        console.print(Text(visible(note), style="dim"))
    console.print(Text("More: --table NAME (`analyze tables` lists them), or -o report.html.", style="dim"))


def show_table(console: Console, table: Table, top: int | None) -> None:
    _show(console, whole(table, top))


def _covered(report: Report) -> str | None:
    """None if the tables' totals are one step's."""
    steps = report.summary["steps"]
    if report.summary["gpu_events"] != report.details.steady_totals["gpu_events"]:
        return f"{counted(steps, 'step')} and the work outside,"
    return f"all {steps} steps" if steps > 1 else None


def _show_plan(console: Console, plan: Plan) -> None:
    """Codes stay whole. Titles wrap; where they have no room, numbers and codes name the fixes."""
    if not plan.stages:
        console.print(Text(plan.if_empty))
        return
    part = plan.excerpt()
    widths = _needed(part)
    room = console.width - _width(widths[1:]) - _GUTTER
    if room >= min(widths[0], _NARROWEST_TITLE):
        rows = [[textwrap.fill(title, room, subsequent_indent=" " * _INDENT), *rest] for title, *rest in part.rows]
        _show(console, replace(part, rows=rows))
    else:
        names = [plan.start, *(f"{stage.place}. {stage.code}" for stage in plan.stages)]
        rows = [[name, *row[2:]] for name, row in zip(names, part.rows, strict=True)]
        _show(console, replace(part, headings=part.headings[1:], rows=rows))


def _show_findings(console: Console, findings: list[Advice]) -> None:
    if not findings:
        return
    console.print(Text("\nWhat to fix", style="bold"))
    items = Grid.grid(padding=(0, 1))
    items.add_column(justify="right", style="bold")
    items.add_column(overflow="fold")
    for index, finding in enumerate(findings):
        text = Text.assemble((visible(finding.title), "bold"), ": ", (finding.saving, "green"))
        if index < FIRST_SCREEN_FINDINGS:
            text = Text.assemble(text, "\n", (visible(finding.evidence), "dim"), "\n", visible(finding.fix))
        items.add_row(f"{finding.place}." if finding.place else "-", text)
    console.print(items)
    if len(findings) > FIRST_SCREEN_FINDINGS:
        console.print(Text("   Details for all: --table findings", style="dim"))


def _show(console: Console, part: Excerpt) -> None:
    """Numbers are never cut. Names are shortened, and columns that still do not fit go in further grids."""
    console.print(Text(visible(part.title), style="bold"))
    needed = _needed(part)
    for columns in _columns_by_grid(part.headings, needed, console.width):
        widths = _narrowed({index: needed[index] for index in columns}, part.headings, console.width)
        console.print(_grid(part, widths))
    if part.left_out or not part.rows:
        console.print(Text(part.left_out or "No rows.", style="dim"))


def _needed(part: Excerpt) -> list[int]:
    """Each column's width with no cell cut. A heading can wrap between its words."""
    columns = [
        [*heading.text.split(), *(line for row in part.rows for line in row[index].split("\n"))]
        for index, heading in enumerate(part.headings)
    ]
    return [max(map(cell_len, lines), default=1) for lines in columns]


def _columns_by_grid(headings: list[Heading], needed: list[int], room: int) -> list[list[int]]:
    """Every grid starts with the first column, which names the row."""

    def narrowest(index: int) -> int:
        if headings[index].is_number:
            return needed[index]
        if headings[index].is_prose:
            return min(needed[index], _NARROWEST_NAME if headings[index].is_short else _NARROWEST_PROSE)
        return min(needed[index], _NARROWEST_NAME if index == 0 else _NARROWEST_TEXT)

    grids = [[0]]
    for index in range(1, len(headings)):
        if len(grids[-1]) > 1 and _width([narrowest(shown) for shown in (*grids[-1], index)]) > room:
            grids.append([0])
        grids[-1].append(index)
    return grids


def _narrowed(widths: dict[int, int], headings: list[Heading], room: int) -> dict[int, int]:
    """Takes from the widest text column until the grid fits."""
    widths = {index: width if headings[index].is_number else min(width, room) for index, width in widths.items()}
    texts = [index for index in widths if not headings[index].is_number]
    while texts and _width(list(widths.values())) > room:
        widest = max(texts, key=widths.__getitem__)
        if widths[widest] <= _NARROWEST_EVER:
            break
        widths[widest] -= 1
    return widths


def _width(columns: list[int]) -> int:
    return sum(columns) + _GUTTER * (len(columns) - 1)


def _grid(part: Excerpt, widths: dict[int, int]) -> Grid:
    grid = Grid(box=None, pad_edge=False, header_style="underline")
    for index, width in widths.items():
        heading = part.headings[index]
        grid.add_column(
            Text(visible(heading.text)),
            justify="right" if heading.is_number else "left",
            width=width,
            overflow="fold" if heading.is_prose else "ellipsis",
        )
    for row in part.rows:
        cells = (row[index] if part.headings[index].is_prose else _fit(row[index], widths[index]) for index in widths)
        grid.add_row(*map(Text, cells))
    return grid


def _fit(text: str, width: int) -> str:
    """Paths and kernel names differ at their ends, so the middle goes."""
    if len(text) <= width:
        return text
    return f"{text[: (width - 1) // 2]}…{text[len(text) - width // 2 :]}"
