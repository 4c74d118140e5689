"""The few shapes that charts of several kinds of report share."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from math import ceil

import polars as pl

from analyze.known.namesakes import rarest_words
from analyze.model.words import duration, percent, sentences, shortened
from analyze.render import palette
from analyze.render.charts.model import (
    LONGEST_LABEL,
    Axis,
    Bars,
    Columns,
    Places,
    Series,
    label,
    largest,
    series,
    time_axis,
)
from analyze.render.kernel_labels import bracketed

MOST_COLUMNS = 512  # each then still has a pixel or two
MOST_ROWS = 14  # bars that can be taken in at a glance
_LONGEST_MARK = 12  # characters


def row_labels(names: Iterable[object], longest: int = LONGEST_LABEL) -> list[str]:
    """Where names differ only in what is cut out of them, a word of that follows."""
    whole = list(names)
    labels, places = [label(name, longest) for name in whole], defaultdict(list)
    for place, text in enumerate(labels):
        places[text].append(place)
    for alike in places.values():
        if len({whole[place] for place in alike}) > 1:
            words = rarest_words([re.findall(r"[^\W_]+", str(whole[place])) for place in alike])
            marks = bracketed([shortened(word, _LONGEST_MARK) for word in words])
            for place, mark in zip(alike, marks, strict=True):
                labels[place] = label(whole[place], longest - len(mark)) + mark
    return labels


def stacked(frame: pl.DataFrame, colours: Mapping[str, str], axis: Axis) -> list[Series]:
    """A series for each column of `colours` that holds anything."""
    return [
        series(name, colour, axis.scaled(frame[name]))
        for name, colour in colours.items()
        if (frame[name].abs() > 0).any()
    ]


def stacked_bars(
    title: str, note: str, table: str, axis: Axis, frame: pl.DataFrame, colours: Mapping[str, str], texts: list[str]
) -> Bars:
    """A bar for each `label`, in which the columns of `colours` are stacked."""
    return Bars(title, note, table, axis, frame["label"].to_list(), stacked(frame, colours, axis), texts)


def first_rows(frame: pl.DataFrame, noun: str, longest: int = LONGEST_LABEL) -> pl.DataFrame:
    """The first rows of a `label` and numbers, and one more that sums the rest."""
    first = frame if frame.height <= MOST_ROWS else frame.head(MOST_ROWS - 1)
    first = first.with_columns(label=pl.Series(row_labels(first["label"], longest), dtype=pl.String))
    if (rest := frame.slice(first.height)).is_empty():
        return first
    total = rest.select(pl.selectors.numeric().sum()).with_columns(label=pl.lit(f"{rest.height:,} other {noun}"))
    return pl.concat([first, total], how="diagonal_relaxed")


def times(
    title: str, note: str, table: str, measure: str, bars: Sequence[tuple[object, float, str, str]]
) -> Bars | None:
    """A bar is a name, a time, a colour and a text."""
    if not bars:
        return None
    names, values, colours, texts = map(list, zip(*bars, strict=True))
    axis = time_axis(measure, largest(values))
    return Bars(title, note, table, axis, row_labels(names), [Series("", axis.scaled(values), colours)], texts)


def shares(
    title: str, note: str, table: str, measure: str, frame: pl.DataFrame, colours: Mapping[str, str]
) -> Bars | None:
    """A bar for each `label`, with its `time` and its share of all."""
    rows = frame.filter(pl.col("time") > 0).sort("time", descending=True, maintain_order=True)
    total = sum(rows["time"])
    bars = [
        (name, time, colours.get(name, palette.REST), f"{duration(time)} · {percent(time / total)}")
        for name, time in rows.select("label", "time").rows()
    ]
    return times(title, note, table, measure, bars)


def runs(labels: Sequence[str], most: int) -> tuple[int, list[str]]:
    """How many neighbours must share a place for there to be at most `most`, and the labels of those places."""
    length = max(ceil(len(labels) / most), 1)
    groups = (labels[start : start + length] for start in range(0, len(labels), length))
    return length, [group[0] if len(group) == 1 else f"{group[0]}–{group[-1]}" for group in groups]


def shared(places: Places) -> tuple[int, Places]:
    """The same for the places along the bottom of a chart."""
    length, labels = runs(places.labels, MOST_COLUMNS)
    sections = [(start // length, name) for start, name in places.sections]
    return length, Places(places.title, labels, sections, sorted({place // length for place in places.marked}))


def columns(
    title: str, note: str, table: str, axis: Axis, places: Places, frame: pl.DataFrame, colours: Mapping[str, str]
) -> Columns | None:
    """A column for each row of `frame`; too many are averaged with their neighbours."""
    length, places = shared(places)
    if length > 1:
        frame = frame.group_by(pl.int_range(pl.len()) // length, maintain_order=True).agg(pl.col(list(colours)).mean())
        note = sentences(note, f"Each column is the mean of {length} neighbours.")
    parts = stacked(frame, colours, axis)
    return Columns(title, note, table, axis, places, parts) if parts else None


def waterfall(
    title: str,
    note: str,
    table: str,
    axis: Axis,
    ends: Sequence[tuple[str, float, str]],
    moves: Sequence[tuple[str, float, str, str]],
    end_colour: str = palette.TOTAL,
) -> Bars:
    """From one total to another. An end is a label, value and text; a move has a colour too."""
    first, last = ends
    rows = [(*first, palette.TOTAL), *moves, (*last, end_colour)]
    labels, values, texts, colours = (list(column) for column in zip(*rows, strict=True))
    starts = [0, *accumulate(value / axis.scale for value in values[:-2]), 0]
    return Bars(title, note, table, axis, labels, [Series("", axis.scaled(values), colours)], texts, starts)
