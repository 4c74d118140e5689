"""How the step that ran out of memory differed from the whole one before it."""

from typing import NamedTuple

import numpy as np
import polars as pl

from analyze.analysis.memory.blocks import is_live
from analyze.analysis.memory.failure import failure_of
from analyze.analysis.memory.growth import leak_of
from analyze.analysis.memory.roles import with_roles
from analyze.analysis.memory.usage import Usage, gpu_usage
from analyze.analysis.scope import Scope, once_for_steps
from analyze.model.inputs import Inputs

_OPS_COMPARED = 200  # the batch is among the arguments of a forward pass's first few ops
_LARGER = 1.1  # times the memory of the step before
_born = pl.col("born")


class Difference(NamedTuple):
    """At the op that failed."""

    factor: float  # of all that grows with the batch
    added: int  # to all that does not
    shapes: str | None  # of the first arguments that differ...
    earlier_shapes: str | None  # ...and what they were


@once_for_steps
def difference_of(scope: Scope) -> Difference | None:
    """Against the fullest moment at which a whole step made the same request. None if the trace shows none."""
    failure, usage = failure_of(scope), gpu_usage(scope)
    if not (failure and usage and failure.position is not None and scope.linked.step_source):
        return None
    request, blocks = failure.request, usage.blocks
    run = int(usage.passes.run_at(np.array([failure.position]))[0])
    place = {"holder": request.op, "module": request.module, "phase": request.phase}
    alike = blocks.filter(pl.col(column).eq_missing(value) for column, value in place.items())
    done = alike.filter(pl.col("run") == run, _born <= failure.position, pl.col("step").is_null()).height
    earlier = alike.filter(pl.col("step").is_in(scope.slots["step"].implode()))
    # The same op in the same module can allocate several times in a pass.
    twins = earlier.group_by("run").agg(_born.head(done + 1).last()).sort("born")
    if twins.is_empty() or request.requested is None:
        return None
    twin_run, twin = max(reversed(twins.rows()), key=lambda row: usage.level(row[1]))
    (fixed, growing), (was_fixed, was_growing) = (_held(scope, usage, one) for one in (failure.position, twin))
    if request.phase in ("optimizer", "other") or not was_growing:
        return Difference(1, fixed + request.requested - was_fixed, None, None)
    return Difference(
        (growing + request.requested) / was_growing, fixed - was_fixed, *_shapes(scope, usage, run, twin_run)
    )


def had_larger_batch(scope: Scope) -> bool:
    """As the events show, or as is likely where several steps got through and nothing grew."""
    if difference := difference_of(scope):
        return difference.factor > _LARGER
    failure = failure_of(scope)
    return bool(failure and (failure.request.step or 0) > 1 and not leak_of(scope))


def _held(scope: Scope, usage: Usage, position: int) -> tuple[int, int]:
    """Bytes that do not grow with the batch, and bytes that do."""
    live = usage.blocks.filter(is_live(position))
    growing = int(with_roles(scope, live, usage.weights.hold_weights(live)).filter("grows")["bytes"].sum())
    return usage.level(position) - growing, growing


def _shapes(scope: Scope, usage: Usage, *runs: int) -> tuple[str | None, str | None]:
    linked, calls = scope.linked, []
    for run in runs:
        made = usage.blocks.filter(run=run, kind="activations")["start"]
        ops = linked.ops.select("name_id", "inputs_id", "start", "end", "is_aten")[scope.ops.roots]
        ops = ops.filter("is_aten", pl.col("end") >= pl.lit(made.min(), pl.Int64)).sort("start").head(_OPS_COMPARED)
        calls.append(ops.select("name_id", "inputs_id").rows())
    for (name, inputs_id), (earlier_name, earlier_id) in zip(*calls, strict=False):
        now, earlier = (Inputs.at(linked.inputs, one).shapes_text().split() for one in (inputs_id, earlier_id))
        if name == earlier_name and len(now) == len(earlier) and now != earlier:
            return next((one, other) for one, other in zip(now, earlier, strict=True) if one != other)
    return None, None
