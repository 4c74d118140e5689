"""Time by call stack, for the flame graph: frames, then the op, then the kernel. Backward sits under its forward."""

import numpy as np
import polars as pl

from analyze.analysis.scope import Scope
from analyze.model.forest import Forest
from analyze.model.indices import Index, as_index, exists, first_of, no_rows, nullable, take, total_by
from analyze.model.layout import look_up

_SEPARATOR = ";"
_BREAKS_FORMAT = r"[;\r\n]"
# Each row spells out its stack, so with no bound a recursion would take the square of its depth.
_MOST_CALLERS = 250
_LEFT_OUT = "(deeper callers)"


def flame_table(scope: Scope) -> pl.DataFrame:
    ops, frames = scope.ops, Forest(scope.linked.frames)
    labels = scope.linked.labels.str.replace_all(_BREAKS_FORMAT, " ")
    chain_ids, chains = _chains(frames, labels.to_list())

    def summed(rows: pl.DataFrame, parts: list[str], time: str) -> pl.DataFrame:
        rows = rows.with_columns(chain_id=look_up(nullable(chain_ids), "frame_id"))
        return scope.summed(rows, ["chain_id", *parts], pl.col(time).sum())

    phase = pl.when(pl.col("phase").is_in(["backward", "recompute"])).then("phase")
    # An aten op is shown whole, without the ops inside it.
    outer_aten = ops.outermost(ops.mask("is_aten"))
    shown = first_of(outer_aten, np.arange(len(ops)))
    op_time = np.where(exists(outer_aten), ops.end - ops.start, ops.self_time())
    in_ops = ops.spans.select("frame_id", "step", phase, "name_id").with_columns(cpu_ns=op_time)
    op_name = look_up(ops.spans["name_id"].gather(shown), "op_id")
    # No frame is around a replayed kernel's own op, so its module stands in for them.
    in_reference = {
        "reference_module": pl.when("has_reference").then(scope.linked.module()),
        "reference_op": pl.when("has_reference").then("op"),
    }
    on_gpu = scope.launches.select("frame_id", "step", phase, op_name, "kernel", **in_reference, gpu_ns="dur")
    between_ops = frames.spans.select("frame_id", "step").with_columns(cpu_ns=_between_ops(frames, ops))
    sums = [
        summed(on_gpu, ["phase", "name_id", *in_reference, "kernel"], "gpu_ns"),
        summed(in_ops.filter(shown == np.arange(len(ops))), ["phase", "name_id"], "cpu_ns"),
        summed(between_ops, [], "cpu_ns"),
    ]

    call_stack = pl.concat_str(
        look_up(chains, "chain_id"),
        "[" + pl.col("phase").cast(pl.String) + "]",
        look_up(labels, "name_id"),
        pl.col(*in_reference, "kernel").str.replace_all(_BREAKS_FORMAT, " "),
        separator=_SEPARATOR,
        ignore_nulls=True,
    )
    return (
        pl.concat(sums, how="diagonal")
        .group_by(call_stack=call_stack.fill_null(""))
        .agg(pl.col("gpu_ns", "cpu_ns").sum())
        .filter(pl.col("gpu_ns") + pl.col("cpu_ns") > 0)
        .sort("call_stack")
    )


def _between_ops(frames: Forest, ops: Forest) -> Index:
    """Each frame's own time outside ops. Inside an op, the op has it already."""
    roots = ops.roots
    holder = frames.innermost(ops.thread[roots], ops.start[roots])
    between = frames.self_time() - total_by(holder, ops.end[roots] - ops.start[roots], len(frames))
    between[exists(ops.innermost(frames.thread, frames.start))] = 0
    return between.clip(0)


def _chains(frames: Forest, labels: list[str]) -> tuple[Index, pl.Series]:
    """For each frame, the id of the chain of names that leads to it; and each chain's text."""
    name_ids, chain_ids = as_index(frames.spans["name_id"]), no_rows(len(frames))
    callers = no_rows(len(frames))  # the chain that each frame's name is added to
    texts: list[str] = []
    known: dict[tuple[int, int], int] = {}  # among the deep ones
    for depth, level in enumerate(frames.levels):
        is_deep = depth > _MOST_CALLERS
        above = callers[level] = take(callers if is_deep else chain_ids, frames.parent[level])
        pairs = above * len(labels) + name_ids[level]  # one number for each pair, which is quicker to sort
        _, firsts, ids = np.unique(pairs, return_index=True, return_inverse=True)
        new_ids = []
        for chain_id, name_id in zip(above[firsts].tolist(), name_ids[level[firsts]].tolist(), strict=True):
            new_ids.append(known.setdefault((chain_id, name_id), len(texts)) if is_deep else len(texts))
            if new_ids[-1] == len(texts):
                before = [texts[chain_id]] if depth else []
                texts.append(_SEPARATOR.join([*before, *[_LEFT_OUT] * is_deep, labels[name_id]]))
        chain_ids[level] = np.array(new_ids, dtype=np.int64)[ids]
    return chain_ids, pl.Series("chain", texts, dtype=pl.String)
