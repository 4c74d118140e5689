"""How spans nest on their threads. Loops here run once per level of nesting, never once per span."""

from copy import copy
from functools import cached_property

import numpy as np
import polars as pl

from analyze.model.indices import NO_ROW, Index, Mask, as_index, exists, first_of, no_rows, only_where, total_by

_LEVELS_CLIMBED = 32  # one by one, which is quickest for the usual few; a search finds what lies further up
_OUTER_FIRST = [pl.col("thread"), pl.col("start"), -pl.col("end")]


class Forest:
    """`spans` is sorted so that each span comes before everything that it encloses."""

    def __init__(self, spans: pl.DataFrame) -> None:
        """Takes spans that are in that order already, as a linked table is. For others, use `of`."""
        self.spans = spans
        self.thread: Index = spans["thread"].to_numpy()
        self.start: Index = spans["start"].to_numpy()
        self.end: Index = spans["end"].to_numpy()
        self.parent = as_index(spans["parent_id"]) if "parent_id" in spans.columns else self._parents()

    @classmethod
    def of(cls, spans: pl.DataFrame, tie_break: pl.Expr | None = None) -> "Forest":
        """Of two spans with the same start and end, the one with the lower `tie_break` is the outer."""
        keys = _OUTER_FIRST if tie_break is None else [*_OUTER_FIRST, tie_break]
        return cls(spans.sort(keys, maintain_order=True) if spans.height else spans)

    def with_columns(self, **columns: pl.Series | pl.Expr) -> "Forest":
        """The same spans with more columns."""
        wider = copy(self)
        wider.spans = self.spans.with_columns(**columns)
        return wider

    def __len__(self) -> int:
        return len(self.start)

    def _parents(self) -> Index:
        parent = np.arange(len(self)) - 1  # a first guess: the span before
        parent[1:][self.thread[1:] != self.thread[:-1]] = NO_ROW
        return self._climb(parent, self.end, parent)

    def _climb(self, rows: Index, until: Index, parent: Index) -> Index:
        """Moves each of the rows, in place, up to the first span that lasts until then."""
        unsettled = np.flatnonzero(exists(rows))
        for _ in range(_LEVELS_CLIMBED):
            if not len(unsettled := unsettled[self.end[rows[unsettled]] < until[unsettled]]):
                return rows
            rows[unsettled] = parent[rows[unsettled]]
            unsettled = unsettled[exists(rows[unsettled])]
        found = _last_at_least(self.end, rows[unsettled], until[unsettled])
        rows[unsettled] = only_where(self.thread[found] == self.thread[rows[unsettled]], found)
        return rows

    @property
    def depth(self) -> Index:
        """How many spans enclose each."""
        depth, above = exists(self.parent).astype(np.int64), self.parent.copy()
        while len(climbing := np.flatnonzero(exists(above))):
            depth[climbing] += depth[above[climbing]]
            above[climbing] = above[above[climbing]]
        return depth

    @cached_property
    def levels(self) -> list[Index]:
        """Rows by depth, roots first."""
        depth = self.depth
        order = np.argsort(depth.astype(np.min_scalar_type(depth.max(initial=0))), kind="stable")  # a radix sort
        return np.split(order, np.flatnonzero(np.diff(depth[order])) + 1)

    @property
    def roots(self) -> Index:
        return np.flatnonzero(~exists(self.parent))

    def mask(self, column: str) -> Mask:
        found: Mask = self.spans[column].to_numpy()
        return found

    def innermost(self, thread: Index, time: Index) -> Index:
        """The innermost span that holds each moment on its thread. A moment with no thread is in none."""
        found = no_rows(len(time))
        for first, last in self._threads:
            asked = np.flatnonzero(thread == self.thread[first])
            begun = np.searchsorted(self.start[first:last], time[asked], side="right")
            found[asked] = only_where(begun > 0, first + begun - 1)
        return self._climb(found, time + 1, self.parent)

    @cached_property
    def _threads(self) -> list[tuple[int, int]]:
        """The rows at which each thread's spans begin and end."""
        changes = (np.flatnonzero(self.thread[1:] != self.thread[:-1]) + 1).tolist()
        return list(zip([0, *changes], [*changes, len(self)], strict=True)) if len(self) else []

    def nearest(self, marked: Mask) -> Index:
        """Each span's innermost marked ancestor, itself included."""
        found = only_where(marked, np.arange(len(self)))
        for level in self.levels[1:]:
            found[level] = first_of(found[level], found[self.parent[level]])
        return found

    def outermost(self, marked: Mask) -> Index:
        """Each span's outermost marked ancestor, itself included."""
        found = only_where(marked, np.arange(len(self)))
        for level in self.levels[1:]:
            found[level] = first_of(found[self.parent[level]], found[level])
        return found

    def inclusive(self, own: Index) -> Index:
        """Each span's value plus those of all that it encloses."""
        total = own.astype(np.int64)
        for level in reversed(self.levels[1:]):
            np.add.at(total, self.parent[level], total[level])
        return total

    def self_time(self) -> Index:
        length = self.end - self.start
        return np.maximum(length - total_by(self.parent, length, len(self)), 0)


def _last_at_least(values: Index, rows: Index, least: Index) -> Index:
    """The last row, up to each of `rows`, with such a value. It looks among the maxima of pairs, and so on up."""
    is_short = exists(rows) & (values[rows] < least)
    found: Index = rows - (is_short & (rows % 2 == 1))  # the other of its pair
    if len(further := np.flatnonzero(is_short & (values[found] < least))):
        maxima = np.maximum.reduceat(values, np.arange(0, len(values), 2))
        pair = _last_at_least(maxima, found[further] // 2 - 1, least[further])
        second = 2 * pair + 1
        found[further] = only_where(exists(pair), second - (values[second] < least[further]))
    return found
