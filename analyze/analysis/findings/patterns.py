"""Launches, stalls and patterns of them that the rules of several topics look for."""

from collections import Counter

import numpy as np
import polars as pl

from analyze.analysis.common import IS_GEMM, IS_KERNEL, IS_OPTIMIZER, total
from analyze.analysis.metrics.idle import steady_pieces
from analyze.analysis.replay.work import StepWork, calls_of
from analyze.analysis.scope import Scope, once
from analyze.model.indices import Mask, as_index
from analyze.model.inputs import Inputs
from analyze.model.intervals import Intervals
from analyze.model.layout import look_up
from analyze.model.vocabulary import FROM_OPS_AND_KERNELS, MATRIX_CLASSES

_FEWEST_EXPERTS = 4  # fewer MLPs in a row may be a dense model's
_GEMMS_IN_EXPERT = 2  # at least: up and down
_ROUTER_KERNELS = 6  # some routers take the softmax last, within this many kernels of their top-k
_TIMING_SYNCS = 2  # a bare synchronize before and after a step is how people time it
_LITTLE_MATRIX_WORK = 0.1  # of a line's GPU time
FUSED_UPDATE_LAUNCHES = 4  # in a step; an update with fewer has nothing to fuse
SMALL_KERNEL_NS = 20_000  # on average; larger ones keep the GPU busy, however they are launched
IS_BARE_SYNC = pl.col("op").is_null() & pl.col("call_kind").eq_missing("device_sync")
_launched = pl.col("launch_start")


def is_made_in(spans: Intervals, rows: pl.DataFrame) -> Mask:
    """Rows launched within these stretches of host time, or that are the backward of an op within them."""
    is_backward = rows["phase"].eq_missing("backward").to_numpy()
    return spans.contains(np.where(is_backward, as_index(rows["origin_time"]), as_index(rows["launch_start"])))


def idle(work: StepWork, *causes: str) -> pl.DataFrame:
    pieces = steady_pieces(work.scope).filter(pl.col("cause").is_in(causes))
    if not work.claimed.length:
        return pieces
    claimed = pl.Series(work.claimed.within(as_index(pieces["start"]), as_index(pieces["end"])))
    return pieces.with_columns(dur=pl.col("dur") - claimed).filter(pl.col("dur") > 0)


def is_uncached(scope: Scope) -> bool:
    """Iterations that nothing marks count as generation if they decode, or else only if they run the text again."""
    linked = scope.linked
    is_inferred = linked.iteration_source == FROM_OPS_AND_KERNELS and not linked.engine
    return is_inferred and scope.iterations.height > 1 and not (linked.iterations["kind"] == "decode").any()


def streaming_lines(work: StepWork) -> list[str]:
    """The user's lines that mainly move data. One that calls a layer or a whole model has much matrix work too."""
    if not work.scope.linked.has_exact_lines:
        return []
    in_matrix_work = pl.col("dur").filter(pl.col("class").is_in(MATRIX_CLASSES)).sum() / pl.col("dur").sum()
    lines = work.all_launches.group_by("line").agg(in_matrix_work).drop_nulls("line")
    return lines.filter(pl.col("dur") < _LITTLE_MATRIX_WORK)["line"].to_list()


def backward_passes(work: StepWork) -> pl.DataFrame:
    """When each had `begun`, its number as `pass`, and the number of the optimizer's `update` that it leads to."""
    phase, ops = pl.col("phase"), work.scope.linked.ops
    # Hooks and a backend's threads run ops between backward's nodes. Only a new forward pass makes nodes.
    makes_node = pl.col("op_id").is_in(ops["origin_id"].drop_nulls().implode())
    shows_phase = ((phase == "forward") & makes_node) | phase.is_in(["backward", "optimizer"])
    marks = ops.select("op_id", "start", "phase").filter(shows_phase).sort("start")
    runs = marks.filter(phase.ne_missing(phase.shift())).with_columns(update=(phase == "optimizer").cum_sum())
    return runs.filter(phase == "backward").select("update", begun="start").with_row_index("pass")


def pageable_uploads(work: StepWork) -> Intervals:
    return calls_of(work.launches.filter("is_pageable", ~pl.col("graph"), direction="host_to_device"))


def avoidable_syncs(work: StepWork) -> pl.DataFrame:
    syncs = work.stalls("sync")
    if syncs.filter(IS_BARE_SYNC).height <= _TIMING_SYNCS * work.scope.steps:
        syncs = syncs.filter(~IS_BARE_SYNC)
    # A large upload from pageable memory blocks however it is asked for, and is a cause of its own.
    return syncs.filter(~pageable_uploads(work).contains(as_index(syncs["start"]))) if syncs.height else syncs


@once
def optimizer_is_unfused(scope: Scope) -> bool:
    update = scope.launches.filter(IS_OPTIMIZER, IS_KERNEL, ~pl.col("graph"))
    fused = update.filter(pl.col("is_fused_kernel") | pl.col("is_update_kernel"))
    if total(update.filter(IS_GEMM)) > total(update) / 2:
        return False  # an optimizer such as Muon, which has no fused form
    return update.height >= FUSED_UPDATE_LAUNCHES * scope.steps and total(fused) < total(update) / 2


def math_attentions(scope: Scope) -> tuple[bool, bool]:
    """Whether attention falls back to its math path, and whether that is for grouped heads in fp32."""
    ops = scope.in_steps(scope.linked.ops.select("step", "inputs_id", "is_math_attention")).filter("is_math_attention")
    if ops.is_empty():
        return False, False
    inputs = Inputs.at(scope.linked.inputs, ops["inputs_id"][0])
    return True, inputs.dtype(0) == "float" and inputs.shape(0)[-3:-2] != inputs.shape(1)[-3:-2]


@once
def _forward_kernels(scope: Scope) -> pl.DataFrame:
    """Those launched one by one, with `op_start`: just after the launch before, which is when their op can begin."""
    launches, ops = scope.launches, scope.linked.ops
    is_forward = pl.col("phase").is_in(["forward", "recompute"]) | pl.col("phase").is_null()
    in_op = look_up(ops["is_aten"], "op_id"), look_up(ops["start"], "op_id").alias("own_start")
    after_last = (_launched.shift() + 1).fill_null(_launched)
    return (
        launches.select("purpose", "class", "kind", "phase", "graph", "launch_start", "is_grouped_kernel", *in_op)
        .drop_nulls("launch_start")
        .with_columns(op_start=pl.min_horizontal(after_last, "own_start"))  # its op may have launched a memset first
        .filter(IS_KERNEL & ~pl.col("graph") & is_forward)
    )


def _has_purpose(*purposes: str) -> pl.Expr:
    return pl.col("purpose").is_in(purposes).fill_null(False)


@once
def expert_loops(scope: Scope) -> pl.DataFrame:
    """After a router's top-k and before the next attention: many GEMM-activation-GEMM groups, one per expert."""
    routes = _has_purpose("routing", "choice")  # not a sort, which each expert's indexing may run too
    if not scope.launches.select(routes.any()).item():
        return Intervals.none().frame()
    leaves_experts = _has_purpose(
        "attention", "convolution", "sequence_convolution", "softmax", "log_softmax", "embedding"
    )
    changes_phase = (pl.col("phase") != pl.col("phase").shift()).fill_null(False)
    kernels = _forward_kernels(scope).with_columns(
        block=(routes | leaves_experts | changes_phase).cum_sum(),
        follows_router=routes.cast(pl.Int8).rolling_max(_ROUTER_KERNELS, min_samples=1) > 0,
        gemms_so_far=IS_GEMM.cum_sum(),
    )
    # An expert is known by the count of GEMMs at its activation, which can take several kernels.
    # One that no GEMM follows, such as a soft cap on the logits, is no expert's.
    gemms_so_far = pl.col("gemms_so_far")
    experts = gemms_so_far.filter(_has_purpose("activation") & (gemms_so_far < gemms_so_far.max()))
    in_loop = IS_GEMM & gemms_so_far.is_between(experts.min(), experts.max() + 1)
    blocks = kernels.group_by("block").agg(
        pl.col("follows_router").first(),
        is_grouped=(IS_GEMM & pl.col("is_grouped_kernel")).any(),
        experts=experts.n_unique(),
        gemms=in_loop.sum(),
        start=pl.col("op_start").filter(in_loop).min(),
        end=_launched.filter(in_loop).max() + 1,
    )
    is_loop = (pl.col("experts") >= _FEWEST_EXPERTS) & (pl.col("gemms") >= _GEMMS_IN_EXPERT * pl.col("experts"))
    return blocks.filter("follows_router", is_loop, ~pl.col("is_grouped"))


@once
def unfused_attentions(scope: Scope) -> Intervals:
    """From a batched matmul over an eager softmax to the next batched matmul, with the copies that lay them out."""
    if not scope.launches.select(_has_purpose("softmax").any()).item():
        return Intervals.none()
    is_batched = pl.when(IS_GEMM).then(_has_purpose("batched_gemm"))
    is_copy = (pl.col("class") == "memory") & pl.col("is_aten")
    first_copy = pl.when(~is_copy.shift().fill_null(False)).then("own_start").forward_fill()
    last_copy = pl.when(~is_copy.shift(-1).fill_null(False)).then(_launched + 1).backward_fill()
    found = _forward_kernels(scope).with_columns(
        after_bmm=is_batched.forward_fill(),
        before_bmm=is_batched.backward_fill(),
        start=pl.when(IS_GEMM).then(pl.min_horizontal(first_copy, "op_start")).forward_fill(),
        end=pl.when(IS_GEMM).then(last_copy).backward_fill(),
    )
    return Intervals.of(found.filter("after_bmm", "before_bmm", "is_aten", _has_purpose("softmax")))


@once
def calls_by_inputs(scope: Scope, *names: str) -> list[tuple[Inputs, int]]:
    """The arguments that these ops have in the steps, and how often each."""
    linked = scope.linked
    is_named = np.array([name in names for name in linked.names], dtype=bool)[linked.ops["name_id"].to_numpy()]
    calls = scope.in_steps(linked.ops.select("step", "inputs_id").filter(is_named))
    counts = Counter(calls["inputs_id"].drop_nulls())
    return [(Inputs.at(linked.inputs, inputs_id), count) for inputs_id, count in counts.items()]


def inputs_by_shape(scope: Scope, launches: pl.DataFrame) -> dict[tuple[int, ...], list[int]]:
    """Each shape among these launches' arguments, and the `inputs_id`s that have it."""
    found: dict[tuple[int, ...], list[int]] = {}
    for inputs_id in launches["inputs_id"].drop_nulls().unique():
        for shape in Inputs.at(scope.linked.inputs, inputs_id).shapes():
            found.setdefault(tuple(shape), []).append(inputs_id)
    return found
