"""The report in a terminal. Everything from a trace goes through `Text`, which rich does not parse."""

import textwrap
from dataclasses import replace

from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from analyze.model.words import counted
from analyze.render.advice import Advice, advice_of
from analyze.render.cells import visible
from analyze.render.excerpts import Excerpt, excerpts, main_excerpts, whole
from analyze.render.grids import GUTTER, needed_widths, show_excerpt, total_width
from analyze.render.plan import Plan, plan_of
from analyze.report.model import Report, Table

FIRST_SCREEN_FINDINGS = 3
_NARROWEST_TITLE = 28  # characters of a fix in the plan; with less, most would take three lines
_INDENT = 3  # under a number such as "1. "
_MORE = "--table NAME (`analyze tables` lists them), or -o report.html."


def show_report(console: Console, report: Report, top: int) -> None:
    _show_answer(console, report, excerpts(report, top), is_brief=False)
    for note in report.notes:
        console.print(Text(visible(note), style="dim"))
    console.print(Text(f"More: {_MORE}", style="dim"))


def show_brief(console: Console, report: Report, top: int) -> None:
    """What a screen has room for. If it has not, the verdict comes again at the end."""
    with console.capture() as captured:
        _show_answer(console, report, main_excerpts(report, top), is_brief=True)
        notes = f" and {counted(len(report.notes), 'note')} on these figures" if report.notes else ""
        console.print(Text(f"More: --all for further tables{notes}; {_MORE}", style="dim"))
    console.file.write(captured.get())
    if captured.get().count("\n") >= console.height:
        console.print(Text(visible(report.verdict), style="bold"))


def show_table(console: Console, table: Table, top: int | None) -> None:
    show_excerpt(console, whole(table.for_people, top))


def _show_answer(console: Console, report: Report, tables: list[Excerpt], is_brief: bool) -> None:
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
    _show_findings(console, advice_of(report), is_brief)
    for part in tables:
        console.print()
        show_excerpt(console, part)
    console.print()
    if plan and report.kind == "whatif":
        _show_plan(console, plan)
        console.print()


def _show_plan(console: Console, plan: Plan) -> None:
    """Codes stay whole. Titles wrap; where they have no room, numbers and codes name the fixes."""
    if not plan.stages:
        console.print(Text(plan.if_empty))
        return
    part = plan.excerpt()
    widths = needed_widths(part)
    room = console.width - total_width(widths[1:]) - GUTTER
    if room >= min(widths[0], _NARROWEST_TITLE):
        rows = [[textwrap.fill(title, room, subsequent_indent=" " * _INDENT), *rest] for title, *rest in part.rows]
        show_excerpt(console, replace(part, rows=rows))
    else:
        names = [plan.start, *(f"{stage.place}. {stage.code}" for stage in plan.stages)]
        rows = [[name, *row[2:]] for name, row in zip(names, part.rows, strict=True)]
        show_excerpt(console, replace(part, headings=part.headings[1:], rows=rows))


def _show_findings(console: Console, findings: list[Advice], is_brief: bool) -> None:
    """In brief, the plan has named the fixes already, and only the first is explained."""
    if not findings:
        return
    explained = 1 if is_brief else FIRST_SCREEN_FINDINGS
    console.print(Text("\nWhat to fix", style="bold"))
    items = Grid.grid(padding=(0, 1))
    items.add_column(justify="right", style="bold")
    items.add_column(overflow="fold")
    for index, finding in enumerate(findings):
        text = Text.assemble((visible(finding.title), "bold"), ": ", (finding.saving, "green"))
        if index < explained:
            text = Text.assemble(text, "\n", (visible(finding.evidence), "dim"), "\n", visible(finding.fix))
        elif is_brief and finding.place:
            continue
        items.add_row(f"{finding.place}." if finding.place else "-", text)
    console.print(items)
    if len(findings) > explained:
        console.print(Text("   Details for all: --table findings", style="dim"))
