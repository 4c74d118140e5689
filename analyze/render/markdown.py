"""A summary for a run folder or a pull request."""

import re

from analyze.model.words import duration, sentences
from analyze.render.advice import ShownFinding, advice_of
from analyze.render.cells import code_parts, visible
from analyze.render.excerpts import Excerpt, Heading, excerpts, whole
from analyze.render.plan import Plan, plan_of
from analyze.report.model import GATE, Report, Table

_OPEN_TABLES = 2  # the rest are folded, as are all of a diff, so that a pull request stays readable
_MOST_CHANGED_FINDINGS = 3  # the folded table has all
_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;", "|": "&#124;", "\u200b": "&#8203;"}
# An underscore inside a word is inert. The rest would start markup, math, a link, a mention or an emoji.
_SYNTAX = re.compile(r"[<>&|\\`*\[\]~$#\u200b]|(?<![^\W_])_|_(?![^\W_])")
_AUTOMATIC = re.compile(r"(?<=@)(?=\w)|(?<=#)(?=\d)|(?<=:)(?=//)|(?<=www)(?=\.)|(?<=(?<![:\w]):)(?=\w+:)")


def escaped(text: str) -> str:
    unlinked = _AUTOMATIC.sub("\u200b", visible(text))
    return _SYNTAX.sub(lambda found: _ENTITIES.get(found[0], f"\\{found[0]}"), unlinked)


def _prose(text: str) -> str:
    return "".join(f"`{part}`" if is_code else escaped(part) for part, is_code in code_parts(text))


def report_markdown(report: Report, top: int) -> str:
    figures = [list(figure) for figure in report.headline if figure.label != GATE]
    headings = [Heading("Figure"), Heading("Value", is_number=True), Heading("Detail")]
    plan = _plan(found) if (found := plan_of(report)) else []
    blocks = [
        f"## {escaped(report.title)}",
        *(f"**Gate: {one.value}.** {_prose(one.detail)}" for one in report.headline if one.label == GATE),
        f"**{escaped(report.verdict)}**",
        *(plan if report.kind == "trace" else []),
        *(_came_and_went(report) if report.kind == "diff" and report.is_whole else []),
        *([_grid(Excerpt("", headings, figures))] if figures else []),
        *(f"> **Warning ({escaped(warning.code)}):** {_prose(warning.message)}" for warning in report.warnings),
    ]
    if findings := advice_of(report):
        blocks += ["### What to fix", "\n".join(map(_finding, findings))]
    for index, part in enumerate(excerpts(report, top)):
        if index < _OPEN_TABLES and report.kind != "diff":
            blocks += [f"### {part.title}", _grid(part)]
        else:
            blocks += [f"<details><summary>{part.title}</summary>", _grid(part), "</details>"]
    if report.kind == "whatif":
        blocks += plan
    return "\n\n".join([*blocks, *map(_prose, report.notes)]) + "\n"


def table_markdown(table: Table, top: int | None) -> str:
    part = whole(table.for_people, top)
    return (f"### {part.title}\n\n" if table.per_step else "") + _grid(part) + "\n"


def _plan(plan: Plan) -> list[str]:
    return [f"### {plan.heading}", _grid(plan.excerpt())] if plan.stages else [plan.if_empty]


def _came_and_went(diff: Report) -> list[str]:
    """Only the first is explained, and only if it is there to be fixed."""
    changed = [row for row in diff.frame("findings").rows(named=True) if row["status"] != "stayed"]
    time = "unprofiled_us" if diff.summary["basis"] == "unprofiled" else "us"
    lines: list[str] = []
    for row in changed[:_MOST_CHANGED_FINDINGS]:
        has_come = row["status"] == "came"
        cost_us = row[f"{'new' if has_come else 'base'}_{time}"]
        advice = (row["evidence"], row["fix"]) if has_come and not lines else ()
        text = sentences(f"About {duration(cost_us)} a step." if cost_us else None, *advice)
        lines.append(f"- **{'New' if has_come else 'Gone'}: {escaped(row['title'])}.** {_prose(text)}".rstrip())
    if more := len(changed) - len(lines):
        lines.append(f"- {more} more came or went.")
    return ["\n".join(lines)] if lines else []


def _finding(finding: ShownFinding) -> str:
    bullet = f"{finding.place}." if finding.place else "-"
    text = sentences(finding.saving and f"{finding.saving}.", finding.evidence, None if finding.place else finding.fix)
    return f"{bullet} **{escaped(finding.title)}**: {_prose(text)}"


def _grid(part: Excerpt) -> str:
    rule = ["---:" if heading.is_number else "---" for heading in part.headings]
    rows = [[escaped(heading.text) for heading in part.headings], rule, *(list(map(escaped, row)) for row in part.rows)]
    grid = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return f"{grid}\n\n{escaped(part.left_out)}" if part.left_out else grid
