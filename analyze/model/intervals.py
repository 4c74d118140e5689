"""Sets of half-open time intervals."""

from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

Times = NDArray[np.int64]
_EVER = np.iinfo(np.int64)


class Intervals(NamedTuple):
    """Sorted, not empty and not touching."""

    starts: Times
    ends: Times

    @classmethod
    def none(cls) -> "Intervals":
        return cls(np.zeros(0, dtype=np.int64), np.zeros(0, dtype=np.int64))

    @classmethod
    def union(cls, starts: Times, ends: Times) -> "Intervals":
        real = ends > starts
        order = np.argsort(starts[real], kind="stable")
        starts, reach = starts[real][order], np.maximum.accumulate(ends[real][order])
        opens = np.ones(len(starts), dtype=bool)
        opens[1:] = starts[1:] > reach[:-1]
        return cls(starts[opens], reach[np.roll(opens, -1)])

    @classmethod
    def of(cls, frame: pl.DataFrame) -> "Intervals":
        """The union of a table's `start` to `end`."""
        if frame.is_empty():
            return cls.none()
        if frame["start"].null_count() or frame["end"].null_count():
            frame = frame["start", "end"].drop_nulls()
        return cls.union(frame["start"].cast(pl.Int64).to_numpy(), frame["end"].cast(pl.Int64).to_numpy())

    @property
    def length(self) -> int:
        return int((self.ends - self.starts).sum())

    def frame(self) -> pl.DataFrame:
        return pl.DataFrame({"start": self.starts, "end": self.ends})

    def __or__(self, other: "Intervals") -> "Intervals":
        return Intervals.union(np.concatenate([self.starts, other.starts]), np.concatenate([self.ends, other.ends]))

    def __and__(self, other: "Intervals") -> "Intervals":
        if len(other.starts) < len(self.starts):  # search for the few among the many
            return other & self
        first = np.searchsorted(other.ends, self.starts, side="right")
        counts = np.searchsorted(other.starts, self.ends) - first
        ours = np.repeat(np.arange(len(counts)), counts)
        theirs = np.arange(len(ours)) + np.repeat(first + counts - np.cumsum(counts), counts)
        return Intervals(
            np.maximum(self.starts[ours], other.starts[theirs]), np.minimum(self.ends[ours], other.ends[theirs])
        )

    def __sub__(self, other: "Intervals") -> "Intervals":
        return self & Intervals(np.append(_EVER.min, other.ends), np.append(other.starts, _EVER.max))

    def longer_than(self, length: int) -> "Intervals":
        is_long = self.ends - self.starts > length
        return Intervals(self.starts[is_long], self.ends[is_long])

    def contains(self, times: Times) -> NDArray[np.bool_]:
        opened: Times = np.searchsorted(self.starts, times, side="right")
        return opened > np.searchsorted(self.ends, times, side="right")

    def within(self, starts: Times, ends: Times) -> Times:
        """How much of this set lies in each of the given intervals."""
        return self._length_before(ends) - self._length_before(starts)

    def _length_before(self, times: Times) -> Times:
        if not len(self.starts):
            return np.zeros(len(times), dtype=np.int64)
        whole = np.concatenate([[0], np.cumsum(self.ends - self.starts)])
        opened = np.searchsorted(self.starts, times, side="right")
        overhang = np.where(opened > 0, np.maximum(self.ends[opened - 1] - times, 0), 0)
        length: Times = whole[opened] - overhang
        return length
