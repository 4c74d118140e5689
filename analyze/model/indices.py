"""Row numbers as numpy arrays, and their way to and from polars.

Numpy has no null, so `NO_ROW` stands for it. It is below every row number and every time.
"""

from collections.abc import Iterable, Iterator, MutableSequence
from typing import Any, Final, cast

import numpy as np
import polars as pl
from numpy.typing import NDArray

Index = NDArray[np.int64]
Mask = NDArray[np.bool_]
Floats = NDArray[np.float64]

NO_ROW: Final = -1


def no_rows(count: int) -> Index:
    return np.full(count, NO_ROW)


def exists(rows: Index) -> Mask:
    found: Mask = rows != NO_ROW
    return found


def only_where(condition: Mask, rows: Index) -> Index:
    return np.where(condition, rows, NO_ROW)


def first_of(rows: Index, fallback: Index) -> Index:
    return np.where(exists(rows), rows, fallback)


def take(values: Index, rows: Index) -> Index:
    """`values[rows]`, and `NO_ROW` where there is no row."""
    if not len(values):
        return no_rows(len(rows))
    return only_where(exists(rows), values[rows].astype(np.int64, copy=False))


def is_marked(marked: Mask, rows: Index) -> Mask:
    """`marked[rows]`, and False where there is no row."""
    if not len(marked):
        return np.zeros(len(rows), dtype=bool)
    return exists(rows) & marked[rows]


def rows_between(sorted_times: Index, start: int, end: int) -> slice:
    """Those from `start` on and before `end`."""
    return slice(*sorted_times.searchsorted([start, end]).tolist())


def stretch_at(times: Index, starts: Index, ends: Index) -> Index:
    """For each moment, which of these stretches it lies in. They are in order, and do not overlap."""
    begun = starts.searchsorted(times, side="right") - 1
    return only_where(exists(times) & (times < take(ends, begun)), begun)


def total_by(rows: Index, values: Index, count: int) -> Index:
    """The sum of the values for each of `count` rows. Values with no row are left out."""
    total = np.zeros(count + 1, dtype=np.int64)  # `NO_ROW` indexes the spare last slot
    np.add.at(total, rows, values)
    return total[:-1]


def nullable(rows: Index) -> pl.Series:
    """Rows as a polars column of ids."""
    return pl.Series(rows).cast(pl.UInt32, strict=False)


def pick(values: pl.Series, rows: Index) -> pl.Series:
    """`values[rows]`, and null where there is no row."""
    return values[nullable(rows)]


def as_list(values: NDArray[Any]) -> MutableSequence[Any]:
    """A view for a loop in Python: as quick to read and write as a list, and with no object kept for each value."""
    return cast(MutableSequence[Any], values.data)


def rows_of(*columns: NDArray[Any]) -> Iterator[tuple[Any, ...]]:
    return zip(*map(as_list, columns), strict=True)


def median_low(values: Iterable[int]) -> int:
    """As in `statistics`, whose import takes longer than finding a small trace's steps."""
    ordered = sorted(values)
    return ordered[(len(ordered) - 1) // 2]


def as_index(column: pl.Series) -> Index:
    column = column.cast(pl.Int64)
    rows: Index = (column.fill_null(NO_ROW) if column.null_count() else column).to_numpy()
    return rows
