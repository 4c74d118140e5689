"""The blank figure that every plot starts from, and how text gets onto it."""

import textwrap
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache
from io import BytesIO
from typing import Any

from matplotlib import font_manager, style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from analyze.render import palette
from analyze.render.cells import visible
from analyze.render.charts.model import Chart
from analyze.render.plots import SIGNATURE

WIDTH = 9.0  # inches, as are the sizes below
_MARGIN = 0.15
_LINE = 0.18
_NOTE_CHARACTERS = 125  # that fit the width
_FONT = "DejaVu Sans"  # ships with matplotlib, so pictures are the same everywhere
_STYLE = {
    "font.family": _FONT,
    "font.size": 9.5,
    "text.color": palette.INK,
    "axes.labelcolor": palette.MUTED,
    "axes.edgecolor": palette.REST,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": palette.RULE,
    "xtick.color": palette.REST,
    "ytick.color": palette.REST,
    "xtick.labelcolor": palette.INK,
    "ytick.labelcolor": palette.INK,
    "legend.frameon": False,
}


def house_style() -> AbstractContextManager[None]:
    """Ours for the duration, whatever the user's settings are."""
    return style.context(["default", _STYLE])


class Sheet(Figure):
    def png(self) -> bytes:
        file = BytesIO()
        with house_style():
            self.savefig(file, format="png", dpi=130, metadata={"Software": SIGNATURE})
        return file.getvalue()

    _repr_png_ = png  # a notebook shows it even if pyplot was never imported


def sheet(chart: Chart, height: float, note: str = "") -> tuple[Sheet, Axes]:
    """A figure with its title and note, and axes that get `height` inches."""
    lines = textwrap.wrap(note or chart.note, _NOTE_CHARACTERS)
    head = 0.42 + _LINE * len(lines)
    total = height + head
    figure = Sheet(figsize=(WIDTH, total))
    margins: dict[str, Any] = {"rect": (0, 0, 1, height / total), "w_pad": _MARGIN, "h_pad": 0.08}
    figure.set_layout_engine("constrained", **margins)
    left = _MARGIN / WIDTH
    figure.text(left, 1 - 0.13 / total, plain(chart.title), va="top", size=13, weight="bold")
    figure.text(left, 1 - 0.41 / total, "\n".join(map(plain, lines)), va="top", size=9, color=palette.MUTED)
    return figure, figure.add_subplot()


def legend(axes: Axes, handles: Sequence[Artist], names: Sequence[str], is_low: bool = False) -> None:
    # Names are set afterwards, because matplotlib hides those that start with an underscore.
    corner: dict[str, Any] = {
        "loc": "lower left" if is_low else "upper left",
        "bbox_to_anchor": (1.01, 0 if is_low else 1),
    }
    box = axes.legend(handles, ["x"] * len(names), borderaxespad=0, **corner)
    for text, name in zip(box.get_texts(), names, strict=True):
        text.set_text(plain(name))


def plain(text: str) -> str:
    """Text that matplotlib prints as it is: no math, and an escape where the font would draw an empty box."""
    glyphs = _glyphs()
    return "".join(char if ord(char) in glyphs else ascii(char)[1:-1] for char in visible(text)).replace("$", r"\$")


@cache
def _glyphs() -> frozenset[int]:
    return frozenset(font_manager.get_font(font_manager.findfont(_FONT)).get_charmap())
