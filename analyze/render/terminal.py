"""The report in a terminal."""

from itertools import takewhile

from rich.cells import cell_len

from analyze.model.words import counted
from analyze.render.advice import ShownFinding, advice_of
from analyze.render.cells import visible
from analyze.render.excerpts import Excerpt, excerpts, main_excerpts
from analyze.render.grids import GUTTER, show_excerpt, total_width
from analyze.render.plan import Plan, plan_of
from analyze.render.screen import Emphasis, Screen, wrapped
from analyze.report.model import Report

FIRST_SCREEN_FINDINGS = 3
_MORE = "--table NAME (`analyze tables` lists them), or -o report.html."


def show_report(screen: Screen, report: Report, top: int) -> None:
    _show_answer(screen, report, excerpts(report, top), is_brief=False)
    for note in report.notes:
        screen.say(visible(note), "dim")
    screen.say(f"More: {_MORE}", "dim")


def show_brief(screen: Screen, report: Report, top: int) -> None:
    """What a screen has room for. If it has not, the verdict comes again at the end."""
    _show_answer(screen, report, main_excerpts(report, top), is_brief=True)
    notes = f" and {counted(len(report.notes), 'note')} on these figures" if report.notes else ""
    screen.say(f"More: --all for further tables{notes}; {_MORE}", "dim")
    if screen.height and len(screen.lines) >= screen.height:
        screen.say(visible(report.verdict), "bold")


def _show_answer(screen: Screen, report: Report, tables: list[Excerpt], is_brief: bool) -> None:
    screen.say(visible(report.title), "dim")
    screen.say(f"{visible(report.verdict)}\n", "bold")
    plan = plan_of(report)
    if plan and report.kind == "trace":
        _show_plan(screen, plan)
    _show_headline(screen, report)
    _show_findings(screen, advice_of(report), is_brief)
    for table in tables:
        screen.say()
        show_excerpt(screen, table)
    screen.say()
    if plan and report.kind == "whatif":
        _show_plan(screen, plan)


def _show_headline(screen: Screen, report: Report) -> None:
    rows = [[visible(text) for text in (figure.label, figure.value, figure.detail)] for figure in report.headline]
    widths = [min(max(cell_len(row[index]) for row in rows), screen.width // 3) for index in (0, 1) if rows]
    widths.append(screen.width - total_width(widths) - GUTTER)
    for row in rows:
        screen.row(row, widths, (False, True, False), "", "figure", "dim")


def _show_plan(screen: Screen, plan: Plan) -> None:
    """The figures first, and then the changes, which need the screen's whole width."""
    if not plan.stages:
        screen.say(f"{plan.if_empty}\n")
        return
    table = plan.excerpt()
    names = [plan.start, *(f"{stage.place}. {stage.name}" for stage in plan.stages)]
    rows = [[name, *row[2:]] for name, row in zip(names, table.rows, strict=True)]
    show_excerpt(screen, table._replace(headings=table.headings[1:], rows=rows, left_out=""))
    for stage in plan.stages:
        _show_item(screen, stage.place, len(f"{len(plan.stages)}. "), [(stage.change, "")])
    screen.say(plan.notes, "dim")
    screen.say()


def _show_item(screen: Screen, place: int | None, indent: int, paragraphs: list[tuple[str, Emphasis]]) -> None:
    first, *rest = (
        screen.marked(line, emphasis) for text, emphasis in paragraphs for line in wrapped(text, screen.width - indent)
    )
    number = f"{place}. " if place else "- "
    screen.lines += [number.rjust(indent) + first, *(" " * indent + line for line in rest)]


def _show_findings(screen: Screen, findings: list[ShownFinding], is_brief: bool) -> None:
    """The plan has given its fixes already. In brief, only the first finding is explained, after any alarm."""
    if not findings:
        return
    alarms = len(list(takewhile(lambda finding: finding.is_alarm and not finding.place, findings)))
    explained = alarms + (1 if is_brief else FIRST_SCREEN_FINDINGS)
    screen.say("\nWhat to fix", "bold")
    indent = len(f"{max(finding.place or 0 for finding in findings)}. ")
    for index, finding in enumerate(findings):
        paragraphs: list[tuple[str, Emphasis]] = [
            (": ".join(filter(None, (visible(finding.title), finding.saving))), "bold")
        ]
        if index < explained:
            paragraphs.append((visible(finding.evidence), "dim"))
            paragraphs += [] if finding.place else [(visible(finding.fix), "")]
        elif is_brief and finding.place:
            continue
        _show_item(screen, finding.place, indent, paragraphs)
    if len(findings) > explained:
        screen.say("   Details for all: --table findings", "dim")
