"""The entries of names/habits.toml."""

import polars as pl

from analyze.names.patterns import data_file, matching


def launches_with(sign: str, kernels: pl.Series) -> int:
    """How many of these kernels' names show it."""
    return int(matching(data_file("habits")["kernel"][sign], kernels).sum())


def fixable(group: str) -> list[str]:
    found: list[str] = data_file("habits")["fixable"][group]
    return found
