"""The host's time in compiled functions."""

import polars as pl

from analyze.model.forest import Forest
from analyze.model.named import NamedTrace
from analyze.model.trace import SPANS


def compiler_spans(trace: NamedTrace) -> Forest:
    """Releases of torch differ in which of them are ops and which are ranges."""
    tables = (table[[*SPANS.fields, "compiler_kind"]] for table in (trace.ops, trace.ranges))
    return Forest.of(pl.concat(table.drop_nulls("compiler_kind") for table in tables))
