"""The batches whose masks `capture` read."""

import polars as pl

from analyze.analysis.common import share
from analyze.analysis.metrics.throughput import throughput_of
from analyze.analysis.scope import Scope

_COLUMNS = ("sequences", "padded_length", "shortest_length", "longest_length", "padded_tokens", "tokens")


def padding_table(scope: Scope) -> pl.DataFrame:
    rows = [
        (len(mask.lengths), mask.width, min(mask.lengths), max(mask.lengths), mask.tokens, sum(mask.lengths))
        for mask in throughput_of(scope).masks
    ]
    table = pl.DataFrame(rows, schema=dict.fromkeys(_COLUMNS, pl.Int64), orient="row")
    return table.with_columns(padding_share=1 - share("tokens", pl.col("padded_tokens")))
