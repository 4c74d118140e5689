"""Declare the columns of a table of events."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import starmap
from typing import Any

import numpy as np
import polars as pl

DataType = pl.DataType | type[pl.DataType]
Field = tuple[DataType, str]  # a column's type, and what it means

ID = pl.UInt32  # a row of another table; null where there is none
TIME = pl.Int64  # nanoseconds
LARGEST = 1 << 62  # a larger size or cost comes from damaged input, and would overflow a sum
NEVER = LARGEST  # a time after all others


class Layout:
    """The columns of `bases`, then its own."""

    def __init__(self, *bases: "Layout", **fields: Field) -> None:
        self.fields: dict[str, Field] = {name: field for base in bases for name, field in base.fields.items()} | fields

    @property
    def schema(self) -> pl.Schema:
        return pl.Schema({name: dtype for name, (dtype, _) in self.fields.items()})

    def only(self, *names: str) -> "Layout":
        return Layout(**{name: self.fields[name] for name in names})

    def select(self, frame: pl.DataFrame) -> pl.DataFrame:
        """The declared columns, without the scratch ones that were needed to make them."""
        return pl.DataFrame([frame.get_column(name) for name in self.fields])

    def from_rows(self, rows: Iterable[Sequence[Any]]) -> pl.DataFrame:
        if not (columns := list(zip(*rows, strict=True))):
            return pl.DataFrame([_no_values(dtype).alias(name) for name, (dtype, _) in self.fields.items()])
        fields = zip(self.fields.items(), columns, strict=True)
        return pl.DataFrame([pl.Series(name, values, dtype) for (name, (dtype, _)), values in fields])

    def for_rows(self, table: pl.DataFrame, describe: Callable[..., Sequence[Any]], *keys: str) -> pl.DataFrame:
        """A row for each of the table's. `describe` is called with the values of each distinct one, once.

        If some of its columns decide the rest, only those `keys` need comparing.
        """
        if table.is_empty():
            return self.from_rows([])
        first_alike = pl.col("index").first().over(keys or table.columns)
        firsts = table.with_row_index().select(first_alike).to_series().to_numpy()
        is_first = firsts == np.arange(table.height, dtype=np.uint32)
        described = self.from_rows(starmap(describe, table[np.flatnonzero(is_first)].rows()))
        return described[pl.Series(np.cumsum(is_first, dtype=np.uint32)[firsts] - 1)]


@cache
def _no_values(dtype: DataType) -> pl.Series:
    """Most traces have many empty tables, and naming a column is quicker than making one."""
    return pl.Series(dtype=dtype)


def joined(tables: list[pl.DataFrame]) -> pl.DataFrame:
    """One below the other, in one piece. It empties `tables` and copies a column at a time, to bound the memory."""
    columns = pl.concat(tables, rechunk=False).get_columns()
    tables.clear()
    return pl.DataFrame([columns.pop(0).rechunk() for _ in range(len(columns))])


def compact(table: pl.DataFrame) -> pl.DataFrame:
    """Each column that is all null becomes a literal, which takes no memory, in a filtered or sorted copy either."""
    counts = zip(table.schema.items(), table.null_count().row(0), strict=True)
    return table.with_columns(pl.lit(None, dtype).alias(name) for (name, dtype), nulls in counts if nulls == len(table))


def in_order(table: pl.DataFrame, *keys: str | pl.Expr) -> pl.DataFrame:
    """A stable sort, which copies nothing if the rows are in that order already."""
    order = table.select(pl.arg_sort_by(keys, maintain_order=True)).to_series()
    return table if order.is_sorted() else table[order]


def look_up(values: pl.Series, id_column: str) -> pl.Expr:
    """Follow a column of ids into a column of the table that they point to."""
    return pl.lit(values).gather(pl.col(id_column)).alias(values.name)


def between_equals(column: str, within: str) -> pl.Expr:
    """The column, with each run of nulls filled if the values on both sides of it agree."""
    before, after = (pl.col(column).fill_null(strategy=side).over(within) for side in ("forward", "backward"))
    return pl.when(before == after).then(before)


def first_that_holds(*cases: tuple[pl.Expr, str], otherwise: str | None = None) -> pl.Expr:
    """The label of the first case whose condition is true."""
    return pl.coalesce(*(pl.when(holds).then(pl.lit(label)) for holds, label in cases), pl.lit(otherwise, pl.String))
