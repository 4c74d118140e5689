"""Load the data files, and apply their patterns to names."""

import re
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

import polars as pl
import tomli

from analyze.model.layout import Layout
from analyze.model.words import shortened

IGNORE_CASE = "(?i)"
_NEEDS_CAPITALS = re.compile(r"\(\?(-i|P)|\\[A-Z]")  # a part that minds case, a named group, or an escape such as \W
_LONGEST_SEARCHED = 32_000  # characters; the longest real kernel names have a third of that


@cache
def data_file(name: str) -> dict[str, Any]:
    return tomli.loads(Path(__file__).with_name(f"{name}.toml").read_text(encoding="utf-8"))


def compiled(pattern: str | list[str], flags: int = 0) -> re.Pattern[str]:
    """Call it where the pattern is applied: compiling takes longer than searching all the names of a small trace."""
    return _compiled(pattern if isinstance(pattern, str) else "|".join(pattern), flags)


_compiled = cache(re.compile)  # re's own cache holds too few


def searched(name: str) -> str:
    """As much of a name as patterns look at, so that a runaway one cannot stall them."""
    return shortened(name, _LONGEST_SEARCHED)


def finder(pattern: str | list[str]) -> Callable[[str], bool]:
    """Says whether one of our own patterns is found in a name."""
    return _finder(pattern if isinstance(pattern, str) else "|".join(pattern))


@cache
def _finder(pattern: str) -> Callable[[str], bool]:
    if pattern.startswith(IGNORE_CASE) and not _NEEDS_CAPITALS.search(pattern):
        # With both in lower case, `re` compiles twice and searches three times as fast as when it ignores case.
        search = compiled(pattern.removeprefix(IGNORE_CASE).lower()).search
        return lambda name: search(searched(name).lower()) is not None
    search = compiled(pattern).search
    return lambda name: search(searched(name)) is not None


def matching(pattern: str | list[str], names: pl.Series) -> pl.Series:
    """For each name, whether the pattern is found in it."""
    is_found = finder(pattern)
    return names.is_in([name for name in names.unique() if name is not None and is_found(name)]).fill_null(False)


def first_label(labels: dict[str, Any], names: Iterable[str]) -> list[str | None]:
    """For each name, the first label whose pattern is found in it."""
    finders = {label: finder(pattern) for label, pattern in labels.items()}
    return [next((label for label, is_found in finders.items() if is_found(name)), None) for name in names]


def traits(names: list[str], patterns: dict[str, Any], layout: Layout) -> pl.DataFrame:
    """A row for each name. A flag has one pattern; a column of labels has a table of them."""
    if not names:  # no need to compile anything
        return layout.from_rows([])
    columns = []
    for column, (dtype, _) in layout.fields.items():
        values: list[Any]
        if dtype == pl.Boolean:
            values = list(map(finder(patterns[column]), names))
        else:
            values = first_label(patterns[column], names)
        columns.append(pl.Series(column, values, dtype=dtype))
    return pl.DataFrame(columns)
