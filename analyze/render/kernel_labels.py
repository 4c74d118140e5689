"""Labels for kernels whose short names are the same."""

from collections import Counter

import polars as pl

from analyze.known.namesakes import marks_of


def distinct_labels(kernels: pl.DataFrame, shown: pl.DataFrame | None = None) -> pl.Expr:
    """`kernel`, with a few words of its full `name` where other kernels of this table have that short name too.

    With `shown`, it is only for those rows, which is quicker.
    """
    names = kernels.select("kernel", "name").drop_nulls().unique().sort("name")
    if shown is not None:
        names = names.filter(pl.col("kernel").is_in(shown["kernel"].implode()))
    labels: dict[str, str] = {}
    for (kernel,), alike in names.filter(pl.col("kernel").is_duplicated()).group_by("kernel"):
        full_names = alike["name"].to_list()
        marks = bracketed(marks_of(full_names))
        labels |= {name: kernel + mark for name, mark in zip(full_names, marks, strict=True)}
    if not labels:
        return pl.col("kernel")
    return pl.col("name").replace_strict(labels, default=pl.col("kernel")).alias("kernel")


def bracketed(marks: list[str]) -> list[str]:
    """To follow names that are the same. Marks that are the same too get a number."""
    uses, seen, texts = Counter(marks), Counter[str](), []
    for mark in marks:
        seen[mark] += 1
        text = mark if uses[mark] == 1 else f"{mark} #{seen[mark]}".strip()
        texts.append(text and f" [{text}]")
    return texts
