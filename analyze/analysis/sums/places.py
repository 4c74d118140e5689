"""The host's time by place in the model."""

import numpy as np
import polars as pl

from analyze.analysis.scope import Scope, once
from analyze.model.forest import Forest
from analyze.model.indices import as_index, exists, only_where, total_by

_PLACE = ("module_id", "layer_id", "phase")


@once
def place_totals(scope: Scope) -> pl.DataFrame:
    """Module `calls` and `cpu_ns` by module, layer and phase.

    Inside a module's call the call's own time counts, Python included. Elsewhere, backward above all, only the time
    inside ops is known.
    """
    ops, calls = scope.ops, Forest(scope.linked.module_calls)
    in_call = exists(as_index(ops.spans["module_call_id"]))
    # An op that holds a module call loses the call's time, and not that of the ops in the call a second time.
    held_calls = total_by(as_index(calls.spans["op_id"]), calls.end - calls.start, len(ops))
    held_ops = total_by(only_where(in_call, ops.parent), ops.end - ops.start, len(ops))
    own_time = np.maximum(ops.self_time() + held_ops - held_calls, 0)

    in_modules = calls.spans.select(*_PLACE, "step", "is_compiled").with_columns(cpu_ns=calls.self_time())
    elsewhere = ops.spans.select(*_PLACE, "step").with_columns(cpu_ns=own_time).filter(~in_call)
    time = pl.col("cpu_ns").sum()
    parts = [
        scope.summed(in_modules, _PLACE, time, (~pl.col("is_compiled")).sum().alias("calls")),
        scope.summed(elsewhere, _PLACE, time),
    ]
    return pl.concat(parts, how="diagonal")
