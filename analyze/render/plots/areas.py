"""Stacked levels over time, with named bands above them and a pin on them."""

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from analyze.render import palette
from analyze.render.charts.model import Areas, Pin
from analyze.render.plots.sheet import plain

_CHARACTERS = 85  # that fit along the axes
_HEADROOM = 1.12  # for the words above the highest point
_MOST_BAND_LINES = 40  # more would cover the picture
_NEAR_AN_EDGE = 0.15  # of the width; words that were centred there would cross it
_BEHIND_WORDS = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1}


def draw_areas(axes: Axes, chart: Areas) -> dict[str, Artist]:
    """What the legend lists, from the top down."""
    edges, tops = chart.edges, np.zeros(len(chart.edges) - 1)
    handles: dict[str, Artist] = {}
    for part in chart.series:
        bottoms, tops = tops, tops + np.array([value or 0.0 for value in part.values])
        handles[part.name] = axes.stairs(tops, edges, baseline=bottoms, fill=True, color=part.colours[0], linewidth=0)
    for curve in chart.curves:
        dashes = "--" if curve.style == "guide" else "-"
        handles[curve.name] = axes.step(curve.x, curve.y, dashes, where="post", color=curve.colour, linewidth=1)[0]
    _pin(axes, chart.pin, edges[-1])
    highest = max(tops.max(), chart.pin.y + chart.pin.rise, *(max(curve.y) for curve in chart.curves))
    axes.set(xlim=(0, edges[-1]), ylim=(0, highest * _HEADROOM))
    _bands(axes, chart)
    return dict(reversed(handles.items()))


def _pin(axes: Axes, pin: Pin, end: float) -> None:
    colour = palette.WORSE if pin.rise else palette.INK
    if pin.rise:
        axes.vlines(pin.x, pin.y, pin.y + pin.rise, color=colour, linewidth=6, zorder=4)
    else:
        axes.plot(pin.x, pin.y, "o", color=colour, markersize=5, clip_on=False, zorder=5)
    side = "right" if pin.x > (1 - _NEAR_AN_EDGE) * end else "left" if pin.x < _NEAR_AN_EDGE * end else "center"
    offset = {"right": -6, "center": 0, "left": 6}[side], 5
    words = axes.annotate(plain(pin.text), (pin.x, pin.y + pin.rise), offset, textcoords="offset points", ha=side)
    words.set(color=colour, weight="bold", size=9, bbox=_BEHIND_WORDS, zorder=6)


def _bands(axes: Axes, chart: Areas) -> None:
    """The longest bands get their names first, and a name that would touch another is left out."""
    for band in chart.bands[1:] if len(chart.bands) <= _MOST_BAND_LINES else []:
        axes.axvline(band.start, color=palette.MUTED, linewidth=0.6)
    named: list[tuple[float, float, str]] = []
    for band in sorted(chart.bands, key=lambda band: band.start - band.end):
        middle, half = (band.start + band.end) / 2, (len(band.name) + 1) / _CHARACTERS * chart.edges[-1] / 2
        if band.name and all(abs(middle - other) > half + its_half for other, its_half, _ in named):
            named.append((middle, half, band.name))
    above = axes.secondary_xaxis("top")
    above.set_xticks([middle for middle, _, _ in named], [plain(name) for _, _, name in named])
    above.tick_params(length=0)
    above.spines[:].set_visible(False)
