"""Places in the user's code, from the names of capture's lines and of stack frames."""

import polars as pl

from analyze.model.linked import SOURCE_PLACE

_LINE = r"(?s)^(?<file>.*):(?<line_number>[0-9]{1,9}) in (?<function>.*)$"
_FRAME = r"(?s)^(.*)\(([0-9]{1,9})\): (.*)$"


def exact_places(names: pl.Series) -> pl.DataFrame:
    """From names such as `train.py:84 in main`."""
    parts = names.str.extract_groups(_LINE).struct.unnest()
    return SOURCE_PLACE.select(parts.with_columns(pl.col("line_number").cast(pl.Int64), line=names))


def function_places(names: pl.Series) -> pl.DataFrame:
    """From frames such as `train.py(80): main`. torch records where a function begins, and not the line that ran."""
    return pl.DataFrame({"line": names.str.replace(_FRAME, "${1} in ${3} (defined at line ${2})")}).with_columns(
        pl.lit(None, SOURCE_PLACE.schema[column]).alias(column) for column in ("file", "line_number", "function")
    )
