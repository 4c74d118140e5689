"""Lines of text that fit a width. rich only measures them: its tables take longer than reading a small trace."""

import textwrap
from collections.abc import Sequence
from itertools import chain, repeat, zip_longest
from typing import Literal

from msgspec import Struct, field
from rich.cells import cell_len, chop_cells

Emphasis = Literal["", "bold", "dim", "underline", "figure"]
_ANSI = {"bold": "1", "dim": "2", "underline": "4", "figure": "1"}
_IN_COLOUR = _ANSI | {"figure": "1;36"}


class Screen(Struct):
    width: int
    height: int | None = None  # None for a file or a pipe
    is_styled: bool = False
    has_colour: bool = False
    lines: list[str] = field(default_factory=list)

    def text(self) -> str:
        return "".join(f"{line.rstrip()}\n" for line in self.lines)

    def say(self, text: str = "", emphasis: Emphasis = "") -> None:
        self.lines += [self.marked(line, emphasis) for line in wrapped(text, self.width)]

    def row(self, cells: Sequence[str], widths: Sequence[int], is_right: Sequence[bool], *emphases: Emphasis) -> None:
        """Cells wrap within their widths, and are two spaces apart."""
        columns = []
        for cell, width, right, emphasis in zip(cells, widths, is_right, chain(emphases, repeat("")), strict=False):
            pads = [(" " * (width - cell_len(line)), self.marked(line, emphasis)) for line in wrapped(cell, width)]
            columns.append([pad + line if right else line + pad for pad, line in pads])
        for lines in zip_longest(*columns):
            self.lines.append("  ".join(line or " " * width for line, width in zip(lines, widths, strict=True)))

    def marked(self, text: str, emphasis: str) -> str:
        code = (_IN_COLOUR if self.has_colour else _ANSI).get(emphasis)
        return f"\x1b[{code}m{text}\x1b[0m" if code and text and self.is_styled else text


def wrapped(text: str, width: int) -> list[str]:
    """Between words where it can. Some characters take two cells."""
    if "\n" in text:
        return [line for paragraph in text.split("\n") for line in wrapped(paragraph, width)]
    if cell_len(text) <= width:
        return [text]
    lines = textwrap.wrap(text, max(width, 1), break_on_hyphens=False, break_long_words=False)
    return [piece for line in lines for piece in chop_cells(line, max(width, 2))] or [""]
