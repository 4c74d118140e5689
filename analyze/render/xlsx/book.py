"""An XlsxWriter workbook with our styles, valid sheet names, and text that stays text."""

import re
from io import BytesIO
from typing import Any

import xlsxwriter

from analyze.render import palette
from analyze.render.cells import visible

Sheet = Any  # XlsxWriter has no type annotations
Format = Any

_LONGEST_NAME = 31  # Excel's limit for a sheet
_STYLES: dict[str, dict[str, Any]] = {
    "plain": {},
    "title": {"bold": True, "font_size": 16, "font_color": palette.INK},
    "verdict": {"bold": True, "font_size": 12, "text_wrap": True, "valign": "top"},
    "section": {"bold": True, "font_size": 13, "font_color": palette.INK},
    "bold": {"bold": True, "valign": "top", "text_wrap": True},
    "wrapped": {"text_wrap": True, "valign": "top"},
    "muted": {"font_color": palette.MUTED, "text_wrap": True, "valign": "top"},
    "caption": {"font_color": palette.MUTED},
    "warning": {"bg_color": "#FFF4DC", "text_wrap": True, "valign": "top"},
    "link": {"font_color": "#1D4F9C", "underline": 1, "valign": "top"},
    "header": {"bold": True, "font_color": "#FFFFFF", "bg_color": palette.INK, "text_wrap": True, "valign": "top"},
}


class Book:
    def __init__(self, file: BytesIO, streams: bool) -> None:
        """One that `streams` keeps a row in memory at a time, so rows must be written in order."""
        self.native = xlsxwriter.Workbook(file, {"constant_memory": streams, "in_memory": not streams})
        if streams:
            self.native.use_zip64()
        self._formats: dict[tuple[Any, ...], Format] = {}
        self._names = {"history"}  # Excel keeps that one for itself

    def style(self, name: str = "plain", **more: Any) -> Format:
        key = (name, *more.items())
        if key not in self._formats:
            self._formats[key] = self.native.add_format(_STYLES[name] | more)
        return self._formats[key]

    def sheet(self, wanted: str) -> Sheet:
        name = stem = re.sub(r"[\[\]:*?/\\']", "_", wanted)[:_LONGEST_NAME]
        copy = 1
        while name.lower() in self._names:
            copy += 1
            suffix = f" ({copy})"
            name = stem[: _LONGEST_NAME - len(suffix)] + suffix
        self._names.add(name.lower())
        sheet = self.native.add_worksheet(name)
        sheet.set_landscape()
        sheet.fit_to_pages(1, 0)
        return sheet


def write_text(sheet: Sheet, row: int, column: int, text: str, style: Format = None) -> None:
    """Never `sheet.write`, which would take a name for a formula or a link."""
    text = visible(text)
    if text.startswith("<r>") and text.endswith("</r>"):  # XlsxWriter 3.2 would paste this in as XML
        sheet.write_rich_string(row, column, text[0], text[1], text[2:], *([style] if style else []))
    else:
        sheet.write_string(row, column, text, style)
