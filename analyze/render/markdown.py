"""A summary for a run folder or a pull request."""

import re

from analyze.model.words import sentences
from analyze.render.advice import ShownFinding, advice_of
from analyze.render.cells import code_parts, visible
from analyze.render.excerpts import Excerpt, Heading, excerpts, whole
from analyze.render.plan import Plan, plan_of
from analyze.report.model import Report, Table

_OPEN_TABLES = 2  # the rest are folded, so that a pull request stays readable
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
    figures = [[figure.label, figure.value, figure.detail] for figure in report.headline]
    headings = [Heading("Figure"), Heading("Value", is_number=True), Heading("Detail")]
    plan = _plan(found) if (found := plan_of(report)) else []
    blocks = [
        f"## {escaped(report.title)}",
        f"**{escaped(report.verdict)}**",
        *(plan if report.kind == "trace" else []),
        *([_grid(Excerpt("", headings, figures))] if figures else []),
        *(f"> **Warning ({escaped(warning.code)}):** {_prose(warning.message)}" for warning in report.warnings),
    ]
    if findings := advice_of(report):
        blocks += ["### What to fix", "\n".join(map(_finding, findings))]
    for index, part in enumerate(excerpts(report, top)):
        if index < _OPEN_TABLES:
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


def _finding(finding: ShownFinding) -> str:
    bullet = f"{finding.place}." if finding.place else "-"
    text = sentences(finding.saving and f"{finding.saving}.", finding.evidence, None if finding.place else finding.fix)
    return f"{bullet} **{escaped(finding.title)}**: {_prose(text)}"


def _grid(part: Excerpt) -> str:
    rule = ["---:" if heading.is_number else "---" for heading in part.headings]
    rows = [[escaped(heading.text) for heading in part.headings], rule, *(list(map(escaped, row)) for row in part.rows)]
    grid = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return f"{grid}\n\n{escaped(part.left_out)}" if part.left_out else grid
