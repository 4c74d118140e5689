"""What a chart shows, whoever draws it. Values are in the unit of their axis, and None is unknown."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

import polars as pl

from analyze.render.cells import NONE, visible

MARK = "▼"  # above a straggler
LONGEST_LABEL = 46
_LEAST_HEAT_SPAN = 0.25  # of the least value; steps differ by a few percent for no reason


@dataclass(frozen=True)
class Axis:
    label: str
    unit: str = ""
    scale: float = 1  # table units in one unit of the axis
    log: bool = False
    ticks: list[float] = field(default_factory=list)
    names: list[str] = field(default_factory=list)  # one for each tick, shown in place of its number

    @property
    def title(self) -> str:
        return f"{self.label} ({self.unit})" if self.unit else self.label

    def scaled(self, values: Iterable[float | None]) -> list[float | None]:
        return [None if value is None else value / self.scale for value in values]


@dataclass(frozen=True)
class Series:
    name: str  # empty if it is alone and the axis says it all
    values: list[float | None]
    colours: list[str]  # one for each value


@dataclass(frozen=True)
class Curve:
    name: str
    colour: str
    style: Literal["line", "level", "dots", "guide"]  # a level holds its value until the next point
    x: list[float]
    y: list[float]
    weights: list[float] = field(default_factory=list)  # a dot's area, from 0 to 1
    labels: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Places:
    """Layers, steps or ranks along an axis."""

    title: str
    labels: list[str]
    sections: list[tuple[int, str]] = field(default_factory=list)  # where each stack of layers starts
    marked: list[int] = field(default_factory=list)  # the stragglers' places

    def full_labels(self) -> list[str]:
        names, stack, starts = [], "", dict(self.sections)
        for index, label in enumerate(self.labels):
            stack = starts.get(index, stack)
            names.append(f"{stack} {label} {MARK if index in self.marked else ''}".strip())
        return names


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    table: str  # where the figures are


@dataclass(frozen=True)
class Bars(Chart):
    """A labelled row for each thing, series stacked. With `starts` it is a waterfall."""

    axis: Axis
    labels: list[str]
    series: list[Series]
    texts: list[str]
    starts: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Columns(Chart):
    """A column for each place, series stacked."""

    axis: Axis
    places: Places
    series: list[Series]


@dataclass(frozen=True)
class Curves(Chart):
    x: Axis
    y: Axis
    curves: list[Curve]


@dataclass(frozen=True)
class Band:
    name: str
    start: float
    end: float


@dataclass(frozen=True)
class Pin:
    """Words above a point. With a `rise`, a bar of that height stands on the point, and they are above the bar."""

    text: str
    x: float
    y: float
    rise: float = 0


@dataclass(frozen=True)
class Areas(Chart):
    """Levels over time, series stacked. A value holds from one of `edges` to the next."""

    x: Axis
    y: Axis
    edges: list[float]  # evenly spaced from 0, since Excel has no other areas
    series: list[Series]
    curves: list[Curve]  # with a point at each edge
    bands: list[Band]  # named stretches of the time
    pin: Pin


@dataclass(frozen=True)
class Heat(Chart):
    axis: Axis
    places: Places
    row_title: str
    rows: list[str]
    values: list[list[float | None]]  # by row, then place
    ends: tuple[float, float]  # the values of the palest colour and the darkest


@dataclass(frozen=True)
class Stretches:
    name: str
    colour: str
    spans: list[tuple[int, float, float]]  # the lane, the start and the length


@dataclass(frozen=True)
class Lanes(Chart):
    """A labelled row for each thing, with what it does when."""

    axis: Axis
    labels: list[str]
    parts: list[Stretches]
    end: float
    marked: list[int] = field(default_factory=list)  # the slow ones' lanes


@dataclass(frozen=True)
class Timeline(Chart):
    spans: pl.DataFrame  # see timeline.py
    steps: list[tuple[int, int]]  # number and start in ns
    window_ns: int


def time_axis(label: str, largest_us: float, log: bool = False) -> Axis:
    unit, scale = ("s", 1e6) if largest_us >= 5e6 else ("ms", 1e3) if largest_us >= 1e3 else ("µs", 1)
    return Axis(label, unit, scale, log)


def size_axis(label: str, largest_bytes: float, log: bool = False) -> Axis:
    power = sum(largest_bytes >= 1024**step for step in (1, 2, 3))
    return Axis(label, ("B", "KiB", "MiB", "GiB")[power], 1024**power, log)


def share_axis(label: str) -> Axis:
    return Axis(label, "%", 0.01)


def series(name: str, colour: str, values: list[float | None]) -> Series:
    return Series(name, values, [colour] * len(values))


def label(text: object, longest: int = LONGEST_LABEL) -> str:
    """A name from a trace, short enough for an axis. Paths differ at both ends, so the middle goes."""
    shown = NONE if text is None else visible(str(text))
    head = longest // 3
    return shown if len(shown) <= longest else f"{shown[:head]}…{shown[head + 1 - longest :]}"


def heat_ends(values: list[list[float | None]]) -> tuple[float, float]:
    """From the least to the most, but so wide that a little noise does not look like a large difference."""
    known = [value for row in values for value in row if value is not None]
    return min(known), max(*known, min(known) * (1 + _LEAST_HEAT_SPAN)) or 1


def largest(values: Iterable[float | None]) -> float:
    return max((abs(value) for value in values if value is not None), default=0)
