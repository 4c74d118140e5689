"""Labels for kernels whose short names are the same."""

import re
from collections import Counter

import polars as pl

from analyze.model.words import shortened

_WORD = re.compile(r"[^\W_]+")
_MOST_WORDS = 2  # a type and a size, say; more would crowd out the name
_LONGEST_WORD = 24


def distinct_labels(kernels: pl.DataFrame) -> pl.Expr:
    """`kernel`, with a few words of its full `name` where other kernels of this table have that short name too."""
    names = kernels.select("kernel", "name").drop_nulls().unique().sort("name")
    labels: dict[str, str] = {}
    for (kernel,), alike in names.filter(pl.col("kernel").is_duplicated()).group_by("kernel"):
        full_names = alike["name"].to_list()
        labels |= {name: f"{kernel} [{mark}]" for name, mark in zip(full_names, _marks(full_names), strict=True)}
    if not labels:
        return pl.col("kernel")
    return pl.col("name").replace_strict(labels, default=pl.col("kernel")).alias("kernel")


def _marks(names: list[str]) -> list[str]:
    """Each name's rarest words among these, and a number where those are still the same."""
    words = [list(dict.fromkeys(_WORD.findall(name))) for name in names]
    holders = Counter(word for own in words for word in own)
    marks = []
    for own in words:
        rarest = sorted((word for word in own if holders[word] < len(names)), key=holders.__getitem__)
        is_enough = bool(rarest) and holders[rarest[0]] == 1
        marks.append(" ".join(shortened(word, _LONGEST_WORD) for word in rarest[: 1 if is_enough else _MOST_WORDS]))
    uses = Counter(marks)
    return [mark if mark and uses[mark] == 1 else f"{mark} #{place}".strip() for place, mark in enumerate(marks, 1)]
