"""Nesting, against a search through every span."""

import random

import numpy as np
import polars as pl
import pytest

from analyze.model.forest import Forest
from analyze.model.indices import NO_ROW


def random_spans(rng, count):
    """Deep climbs and long falls on two threads, some spans overlapping their neighbours."""
    spans = []
    for thread in (0, 1):
        now, opened = 0, []
        for _ in range(count):
            opened.append(now := now + 1)
            for _ in range(rng.choice([0] * 99 + [1] * 30 + [rng.randrange(300)])):
                if opened:
                    spans.append((thread, opened.pop(), (now := now + 2) + rng.choice([0] * 9 + [5])))
        spans += [(thread, start, now + 9) for start in opened[:2]]
    return pl.DataFrame(spans, schema=["thread", "start", "end"], orient="row")


@pytest.mark.parametrize("seed", range(6))
def test_parents_and_innermost_spans_at_any_depth(seed):
    forest = Forest.of(random_spans(random.Random(seed), 900))
    assert len(forest.levels) > 64

    def last(fits):
        return np.flatnonzero(fits).max(initial=NO_ROW)

    thread, start, end = forest.thread, forest.start, forest.end
    parents = [last(((thread == thread[row]) & (end >= end[row]))[:row]) for row in range(len(forest))]
    assert forest.parent.tolist() == parents
    times = np.arange(end.max() + 2)
    for asked in (0, 1):
        expected = [last((thread == asked) & (start <= time) & (time < end)) for time in times]
        assert forest.innermost(np.full(len(times), asked), times).tolist() == expected


class Counting(np.ndarray):
    reads = 0

    def __getitem__(self, rows):
        Counting.reads += np.size(rows)
        return np.asarray(self)[rows]


def test_moments_after_a_deep_nest_do_not_each_climb_all_of_it(monkeypatch):
    depth = 5000
    rows = np.arange(depth)
    forest = Forest(pl.DataFrame({"thread": 0 * rows, "start": rows, "end": 2 * depth - rows}))
    forest.end = forest.end.view(Counting)
    monkeypatch.setattr(Counting, "reads", 0)
    assert set(forest.innermost(0 * rows, 3 * depth + rows)) == {NO_ROW}
    assert depth <= Counting.reads <= 100 * depth
