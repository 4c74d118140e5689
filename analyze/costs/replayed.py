"""The FLOPs and bytes of replayed kernels, from their ops in a reference trace."""

from dataclasses import replace

import polars as pl

from analyze.costs.work import OwnRules, Work, cost_work
from analyze.model.forest import Forest
from analyze.model.linked import Linked


def with_reference_work(own: Work, linked: Linked, rules: OwnRules) -> Work:
    """In `matrix_op`, the reference's ops follow the trace's own."""
    if linked.reference_ops.is_empty():
        return own
    launches = linked.launches.with_columns(
        pl.when("has_reference").then("inputs_id"), op_id="reference_op_id", graph=~pl.col("has_reference")
    )
    ops = linked.reference_ops
    replayed = cost_work(replace(linked, ops=ops, launches=launches), Forest(ops), rules)
    first_id = linked.ops.height
    return replace(
        own,
        matrix_op=(replayed.matrix_op + first_id).zip_with(linked.launches["has_reference"], own.matrix_op),
        matrix=pl.concat([own.matrix, replayed.matrix.with_columns(pl.col("matrix_op") + first_id)]),
        streaming=pl.concat([own.streaming, replayed.streaming]),
    )
