"""Columns that follow from a collective's name."""

from collections.abc import Callable

import polars as pl

from analyze.model.layout import DataType
from analyze.model.linked import OPERATION
from analyze.model.vocabulary import POINT_TO_POINT
from analyze.names.collectives import operation_of

IS_POINT_TO_POINT = pl.col("operation").is_in(POINT_TO_POINT).fill_null(False)


def labelled(names: pl.Series, label: Callable[[str], str | bool | None], dtype: DataType) -> pl.Series:
    """`label` sees each name once."""
    labels = {name: label(name) for name in names.drop_nulls().unique()}
    return pl.Series([labels.get(name) for name in names], dtype=dtype)


def operation(names: pl.Series) -> pl.Series:
    return labelled(names, operation_of, OPERATION).alias("operation")
