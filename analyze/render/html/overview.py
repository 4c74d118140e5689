"""The top of the page as plain markup, so that a mail preview with no script still shows the answer."""

import re
from xml.etree.ElementTree import Element, SubElement, tostring

from analyze.render.advice import ShownFinding, advice_of
from analyze.render.cells import code_parts, visible
from analyze.render.excerpts import Excerpt, viewed
from analyze.render.plan import Plan, plan_of
from analyze.render.views import CHANGES
from analyze.report.model import Report

_LONG_VALUE = 8  # characters; more do not fit the narrowest card in large type
_LONG_VERDICT = 240  # characters; more than about three lines of large type
_FLAG = re.compile(r"(?<!\S)(--[a-z][a-z-]{1,30})")  # as code, which no line break splits
_UNIT_SPACE = re.compile(r"(?<=\d) (?=\w)|(?<=[≈≥≤]) ")  # a number stays on one line with its unit and its sign


def overview(report: Report) -> str:
    root = Element("section", id="overview")
    _add(root, "h1", "title", report.title)
    if report.verdict:
        _verdict(root, report.verdict)
    plan = plan_of(report)
    if plan and report.kind == "trace":
        _plan(root, plan)
    for warning in report.warnings:
        line = _add(root, "p", "warning")
        _add(line, "strong", text=f"Warning ({warning.code}): ")
        _prose(line, warning.message)
    if report.headline:
        figures = _add(root, "dl", "figures")
        size = "value long" if any(len(figure.value) > _LONG_VALUE for figure in report.headline) else "value"
        for figure in report.headline:
            card = _add(figures, "div")
            _add(card, "dt", text=figure.label)
            _add(card, "dd", size, _UNIT_SPACE.sub("\N{NO-BREAK SPACE}", figure.value))
            _prose(_add(card, "dd", "detail"), figure.detail)
    if plan and report.kind == "whatif":
        if changes := viewed(report, CHANGES, top=0):  # that view is never trimmed
            _grid(root, "changes", changes)
        _plan(root, plan)
    if findings := advice_of(report):
        _add(root, "h2", text="What to fix")
        items = _add(root, "ol", "findings")
        for finding in findings:
            _finding(_add(items, "li", "planned" if finding.place else ""), finding, report)
    if report.notes:
        notes = _add(root, "ul", "notes")
        for note in report.notes:
            _prose(_add(notes, "li"), note)
    return tostring(root, encoding="unicode", method="html")


def _plan(root: Element, plan: Plan) -> None:
    if plan.stages:
        _grid(root, "plan", plan.excerpt())
    else:
        _prose(_add(root, "p", "note no-plan"), plan.if_empty)


def _grid(root: Element, name: str, part: Excerpt) -> None:
    card = _add(root, "div", f"card brief {name}")
    _add(card, "h2", text=part.title)
    table = _add(_add(card, "div", "scroll"), "table")
    looks = ["number" if heading.is_number else "prose" if heading.is_prose else "code" for heading in part.headings]
    head, body = _add(_add(table, "thead"), "tr"), _add(table, "tbody")
    for heading, look in zip(part.headings, looks, strict=True):
        _add(head, "th", look, heading.text)
    for row in part.rows:
        line = _add(body, "tr")
        for text, look, heading in zip(row, looks, part.headings, strict=True):
            cell = _add(line, "td", look, "" if look == "prose" else text)
            cell.set("data-heading", heading.text)  # a phone shows it beside the figure
            if look == "prose":
                _prose(cell, text)
    if part.left_out:
        _prose(_add(card, "p", "note"), part.left_out)


def _finding(item: Element, finding: ShownFinding, report: Report) -> None:
    head = _add(item, "div", "finding-head")
    _add(head, "h3", text=finding.title)
    if finding.saving:
        _add(head, "span", "saving", finding.saving)
    evidence, fix = _add(item, "p"), _add(item, "p")
    _prose(evidence, f"{finding.evidence} ")
    if table := report.tables.get(finding.evidence_table or ""):
        link = _add(evidence, "a", text=f"Evidence: {table.schema.title}")
        link.attrib |= {"href": f"#table-{table.schema.name}", "data-finding": finding.code}
    _add(fix, "strong", text="Fix: ")
    _prose(fix, finding.fix)


def _verdict(root: Element, text: str) -> None:
    first, stop, rest = text.partition(". ") if len(text) > _LONG_VERDICT else (text, "", "")
    verdict = _add(root, "p", "verdict")
    _prose(verdict, first + stop)
    if rest:
        _prose(_add(verdict, "span", "reasons"), rest)


def _prose(parent: Element, text: str) -> None:
    for part, is_code in code_parts(text):
        for place, piece in enumerate([part] if is_code else _FLAG.split(part)):
            _add(parent, "code" if is_code or place % 2 else "span", text=piece)


def _add(parent: Element, tag: str, css_class: str = "", text: str = "") -> Element:
    element = SubElement(parent, tag, {"class": css_class} if css_class else {})
    element.text = visible(text)
    return element
