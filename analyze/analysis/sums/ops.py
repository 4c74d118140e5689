"""Time by op."""

import numpy as np
import polars as pl

from analyze.analysis.scope import Scope, once
from analyze.model.forest import Forest
from analyze.model.indices import as_index, take, total_by


@once
def op_totals(scope: Scope) -> pl.DataFrame:
    """Calls, self and total time on the CPU, and total time on the GPU, by `op`, `inputs_id` and `class`."""
    linked = scope.linked
    tables = [_each_op(scope.ops, linked.launches, "op_id")]
    if linked.reference_ops.height:
        in_reference = _each_op(Forest(linked.reference_ops), linked.launches, "reference_op_id")
        tables.append(in_reference.filter("has_gpu_work"))  # the rest are there for their shapes alone
    times = pl.col("self_cpu_ns", "total_cpu_ns", "total_gpu_ns")
    totals = scope.summed(pl.concat(tables), ["name_id", "inputs_id", "class"], times.sum(), pl.len().alias("calls"))
    return totals.with_columns(op=linked.name())


def _each_op(ops: Forest, launches: pl.DataFrame, id_column: str) -> pl.DataFrame:
    total_gpu = ops.inclusive(total_by(as_index(launches[id_column]), launches["dur"].to_numpy(), len(ops)))
    name_id = ops.spans["name_id"].to_numpy()
    is_outermost = take(name_id, ops.parent) != name_id  # an op that calls itself is not counted twice
    return ops.spans.select("name_id", "inputs_id", "class", "step").with_columns(
        self_cpu_ns=ops.self_time(),
        total_cpu_ns=np.where(is_outermost, ops.end - ops.start, 0),
        total_gpu_ns=np.where(is_outermost, total_gpu, 0),
        has_gpu_work=total_gpu > 0,
    )
