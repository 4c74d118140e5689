"""Spell the work in launch order, and split it where its phase or step changes."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import polars as pl

from analyze.link.layers.order.letters import ADD, CONV, COUNTER, EMBEDDING, HEAVY, NORM, PRODUCTS, Alphabet, count
from analyze.model.indices import Index
from analyze.model.layout import Layout

_SPELLING = Layout(letters=(pl.String, "one or two of the legend's"))
_OPENING = 12  # ops that identify the start of a forward pass: enough to reach into the first layer


class Stretch(NamedTuple):
    """Consecutive work of one phase."""

    phase: str
    text: str
    rows: Index  # for each letter, its row of the work
    widths: list[int]  # for each letter; 0 if unknown

    def rows_of(self, letters: str) -> Index:
        return self.rows[[at for at, letter in enumerate(self.text) if letter in letters]]


def find_stretches(work: pl.DataFrame, separators: list[str]) -> list[Stretch]:
    """A stretch ends where any of the `separators` columns changes."""
    alphabet = Alphabet()
    work = work.hstack(_SPELLING.for_rows(work["purpose", "name"], lambda *names: [alphabet.spell(*names)]))
    if work["phase"].null_count() == work.height:
        work = work.with_columns(phase=_phases_from_kernels(work))

    text = "".join(work["letters"].to_list())
    rows = np.repeat(np.arange(work.height), work["letters"].str.len_chars().to_numpy())  # a row can have two letters
    widths = work["width"].to_numpy()[rows]
    stretch_ids = work.select(pl.struct(separators).rle_id()).to_series().to_numpy()[rows]
    edges = [0, *(np.flatnonzero(np.diff(stretch_ids)) + 1), len(rows)]
    return [
        Stretch(
            phase=work["phase"][int(rows[start])] or "other",
            text=_without_counters(text[start:end]),
            rows=rows[start:end],
            widths=widths[start:end].tolist(),
        )
        for start, end in pairwise(edges)
        if end > start
    ]


def _without_counters(text: str) -> str:
    """In a convolutional network, an add before every norm is batch norm's counter and joins no residual stream."""
    are_counters = text.count(ADD + NORM) == text.count(NORM) and text.count(CONV) > count(text, PRODUCTS)
    return text.replace(ADD + NORM, COUNTER + NORM) if are_counters else text


def _phases_from_kernels(work: pl.DataFrame) -> pl.Series:
    """With no ops: backward runs from the first kernel that says so until forward opens again as it first did."""
    is_backward = work["is_backward_kernel"].to_list()
    letters, classes = work["letters"].to_list(), work["class"].to_list()
    opening, phase, phases = letters[:_OPENING], "forward", []
    for at, letter in enumerate(letters):
        if is_backward[at]:
            phase = "backward"
        elif phase != "forward":
            if letters[at : at + _OPENING] == opening or (phase == "optimizer" and letter in HEAVY + EMBEDDING):
                phase = "forward"
            elif classes[at] == "optimizer":
                phase = "optimizer"
        phases.append(phase)
    return pl.Series(phases, dtype=pl.String)
