"""The entries of names/habits.toml."""

import polars as pl

from analyze.names.patterns import compiled, data_file, searched


def launches_with(sign: str, kernels: pl.Series) -> int:
    """How many of these kernels' names show it."""
    search = compiled(data_file("habits")["kernel"][sign]).search
    return sum(count for name, count in kernels.value_counts().rows() if search(searched(name)))


def fixable(group: str) -> list[str]:
    found: list[str] = data_file("habits")["fixable"][group]
    return found
