"""The numbers in the names of ranges."""

import re

import polars as pl

from analyze.names.modules import without_category

_LAYER_INDEX = re.compile("[0-9]{1,6}")
_PUNCTUATION = " ._-#[/"  # between a stack's name and the index


def range_numbers(range_names: pl.Series) -> pl.Series:
    """From `ProfilerStep#N`, and capture's `compiled/N` and `graph/N`."""
    return range_names.str.extract("[#/]([0-9]+)").cast(pl.Int64)


def layers_by_pattern(names: pl.Series, pattern: str) -> list[tuple[str, int] | None]:
    """For each name that a user's pattern finds an index in: the text before it, and the index."""
    matches = [re.search(pattern, name) for name in names]
    matches = [found if found and _LAYER_INDEX.fullmatch(found[1] or "") else None for found in matches]
    before = [found.string[: found.start(1)] if found else "" for found in matches]
    stacks = without_category(pl.Series(before, dtype=pl.String)).str.strip_chars(_PUNCTUATION)
    return [(stack, int(found[1])) if found else None for found, stack in zip(matches, stacks, strict=True)]


def matching_names(names: pl.Series, pattern: str) -> pl.Series:
    """The ids of the names in which a user's pattern is found."""
    search = re.compile(pattern).search
    return pl.Series([name_id for name_id, name in enumerate(names) if search(name)], dtype=pl.UInt32)
