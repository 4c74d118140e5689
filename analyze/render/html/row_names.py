"""Which columns name a table's rows. They stay in view while the others scroll, and start each part on paper."""

from collections.abc import Mapping, Sequence

import polars as pl

_NUMBERS_THAT_NAME = (
    *("rank", "stage", "device_id", "layer", "step", "iteration", "match"),
    *("size", "requests", "message_bytes", "start_us"),
)
_SENTENCES = ("evidence", "fix", "meaning")
_BROAD_GROUPS = ("group", "side", "stack")  # "class, class, class" names nothing, so these are tried last
_MOST_COLUMNS = 3  # more leave no room for the figures


def naming_columns(rows: pl.DataFrame) -> list[str]:
    """Those that say what a row is about, and not how much."""
    return [
        column.name
        for column in rows
        if (column.dtype == pl.String or column.name in _NUMBERS_THAT_NAME)
        and column.name not in _SENTENCES
        and not (column.name == "name" and "kernel" in rows.columns)  # the same kernel, at length
    ]


def name_columns(rows: pl.DataFrame, texts: Mapping[str, Sequence[str]]) -> list[str]:
    """From the left, each column that tells more rows apart as they are shown, less those that prove needless."""

    def told_apart(names: list[str]) -> int:
        return len(set(zip(*(texts[name] for name in names), strict=True))) or 1

    def without(name: str) -> int:
        return told_apart([other for other in chosen if other != name])

    candidates = sorted((name for name in naming_columns(rows) if rows[name].count()), key=_BROAD_GROUPS.__contains__)
    chosen: list[str] = []
    distinct = 1
    for name in candidates:
        if distinct < rows.height and (more := told_apart([*chosen, name])) > distinct:
            chosen, distinct = [*chosen, name], more
    while len(chosen) > 1:
        weakest = max(chosen[1:], key=without)  # the first says what kind of thing a row is, so it stays
        if len(chosen) <= _MOST_COLUMNS and without(weakest) < told_apart(chosen):
            break
        chosen.remove(weakest)
    return chosen or (candidates or rows.columns)[:1]
