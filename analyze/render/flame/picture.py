"""A flame graph as a plain SVG file: no script, and a tooltip on every box."""

from xml.etree.ElementTree import Element, SubElement, tostring

from analyze.model.words import counted, duration, percent
from analyze.render import palette
from analyze.render.cells import visible
from analyze.render.flame.stacks import boxes
from analyze.report.model import Report
from analyze.report.per_step import extent_of

_WIDTH, _MARGIN, _HEAD, _ROW = 1400, 12, 78, 18  # pixels
_CHARACTER = 6.7  # its width in the monospace font
_THINNEST = 0.1  # a thinner box cannot be seen
_GAP, _THINNEST_WITH_GAP = 0.6, 2  # between boxes; a thin one would be all gap
_SHORTEST_NAME = 3  # characters; fewer say nothing
_MOST_BOXES = 20_000  # browsers slow down beyond this


def svg(report: Report, measure: str) -> bytes:
    table = report.table("flame").for_people
    every, left_out = boxes(report, table, measure, _MOST_BOXES)
    total = every[0].width_ns if every else 0
    per_ns = (_WIDTH - 2 * _MARGIN) / (total or 1)
    shown = [box for box in every if box.width_ns * per_ns >= _THINNEST]
    left_out += len(every) - len(shown)
    bottom = _HEAD + _ROW * (max((box.depth for box in shown), default=0) + 1)
    height = bottom + _ROW * len(report.warnings) + _MARGIN
    size = {"width": str(_WIDTH), "height": str(height), "viewBox": f"0 0 {_WIDTH} {height}"}
    root = Element("svg", size | {"font-family": "monospace", "font-size": "11"}, xmlns="http://www.w3.org/2000/svg")
    SubElement(root, "rect", width="100%", height="100%", fill="#FFFFFF")
    _text(root, _MARGIN, 26, f"{measure.upper()} time by call stack: {report.title}", palette.INK).set(
        "font-size", "16"
    )
    note = f"{duration(total / 1000)} {extent_of(report, table)}. Callers are above what they call, widest first."
    if left_out:
        note += f" {counted(left_out, 'frame')} too thin to draw: the time stays in the callers."
    _text(root, _MARGIN, 46, note, palette.MUTED)
    _legend(root, {box.colour for box in shown} if measure == "gpu" else set())
    for box in shown:
        x, y, width = _MARGIN + box.start_ns * per_ns, _HEAD + box.depth * _ROW, box.width_ns * per_ns
        group = SubElement(root, "g")
        share = percent(box.width_ns / total)
        SubElement(group, "title").text = f"{box.name}: {duration(box.width_ns / 1000)}, {share}"
        inked = f"{width - _GAP if width > _THINNEST_WITH_GAP else width:.2f}"
        SubElement(group, "rect", x=f"{x:.2f}", y=str(y), width=inked, height=str(_ROW - 1), fill=box.colour)
        if (room := int((width - 6) / _CHARACTER)) >= _SHORTEST_NAME:
            name = box.name if len(box.name) <= room else f"{box.name[: room - 1]}…"
            _text(group, x + 3, y + 12.5, name, palette.text_on(box.colour))
    for line, warning in enumerate(report.warnings, 1):
        _text(root, _MARGIN, bottom + _ROW * line, f"Warning ({warning.code}): {warning.message}", palette.WORSE)
    return bytes(tostring(root, encoding="utf-8", xml_declaration=True)) + b"\n"


def _legend(root: Element, used: set[str]) -> None:
    x: float = _MARGIN
    for name, colour in palette.CLASS.items():
        if colour in used:
            SubElement(root, "rect", x=f"{x:.0f}", y="56", width="10", height="10", fill=colour)
            _text(root, x + 14, 65, name, palette.INK)
            x += 30 + _CHARACTER * len(name)


def _text(parent: Element, x: float, y: float, text: str, colour: str) -> Element:
    element = SubElement(parent, "text", x=f"{x:.1f}", y=f"{y:.1f}", fill=colour)
    element.text = visible(text)
    return element
