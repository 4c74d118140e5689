"""Prepare a trace's work for `order.infer_layers`, and turn its answer into stretches of the host's time."""

import numpy as np
import polars as pl

from analyze.costs.ops import Formulas, counted_ops, with_costs
from analyze.link.classes import with_op_labels
from analyze.link.context import Host, Moments
from analyze.link.landmarks import time_embeddings, token_choices
from analyze.link.layers.order.infer import WORK, infer_layers
from analyze.link.layers.result import Layers, layers_at
from analyze.link.workload import trains
from analyze.model.forest import Forest
from analyze.model.indices import Index, Mask, as_index, exists, is_marked, no_rows, nullable, only_where, take
from analyze.model.linked import LAYERS
from analyze.model.named import PURPOSE
from analyze.model.vocabulary import FROM_ORDER
from analyze.names.rules import ClassRule

_OF_LAUNCHES = ("step", "phase", "class", "purpose", "kernel", "is_backward_kernel", "is_helper_kernel", "graph")


def layers_from_order(
    host: Host, launches: pl.DataFrame, among: Mask | None, rules: list[ClassRule]
) -> tuple[Layers, pl.Series]:
    """The layers among these launches, or all; and each launch's `width`, which distinguishes stacks."""
    formulas = Formulas(host.ops, host.trace.names, host.trace.inputs)
    counted = counted_ops(host.ops, formulas)
    work, moments = (
        (_with_time_steps(_with_one_embedding(launches)), host.launched)
        if launches.height
        else _cpu_work(host, counted, rules)
    )
    whole = _described(host, work[_OF_LAUNCHES], moments, counted, formulas)
    is_generating = launches.height and not trains(host, launches)
    whole = whole.with_columns(choices=np.cumsum(token_choices(launches)) if is_generating else 0)
    rows = np.arange(whole.height) if among is None else np.flatnonzero(among)
    work = whole if among is None else whole[rows]
    work = work.with_columns(is_structural=_is_structural(), row=rows)

    inference = infer_layers(WORK.select(work).filter(work["is_structural"]), host.steps.source is not None)
    layer_ids = no_rows(work.height)
    layer_ids[work["is_structural"].to_numpy()] = inference.layer_ids
    placed = _with_every_layer(work, layer_ids)

    spans = Forest.of(_host_spans(placed))
    of_launches = layers_at([spans], host, host.launched)
    if launches.height:  # the order of launches gives layers where the host's time cannot, as inside a graph
        by_order = ~_follows_origin(spans, placed)
        of_launches[rows[by_order]] = as_index(placed["layer_id"])[by_order]
    source = FROM_ORDER if inference.layers else None
    return Layers(LAYERS.from_rows(inference.layers), [spans], of_launches, source, inference.why_none), whole["width"]


def _with_one_embedding(launches: pl.DataFrame) -> pl.DataFrame:
    """Inductor looks the embedding up again in each kernel that needs it. Only the first opens a forward pass."""
    if not launches["is_triton_kernel"].any():
        return launches
    purpose = pl.col("purpose")
    looks_up = pl.col("is_triton_kernel") & purpose.is_in(["embedding", "embedding_with_norm"]).fill_null(False)
    is_first = looks_up.cum_sum().over(pl.when("graph").then("call_id"), "compiler_span") == 1
    is_repeat = looks_up & ~is_first & (pl.col("graph") | pl.col("compiler_span").is_not_null())
    without_lookup = pl.when(purpose == "embedding_with_norm").then(pl.lit("norm", PURPOSE))
    return launches.with_columns(purpose=pl.when(is_repeat).then(without_lookup).otherwise(purpose))


def _with_time_steps(launches: pl.DataFrame) -> pl.DataFrame:
    """A time step's embedding opens a forward pass as a lookup does."""
    openings = time_embeddings(launches)
    return (
        launches.with_columns(launches["purpose"].clone().scatter(openings, "embedding")) if len(openings) else launches
    )


def _cpu_work(host: Host, counted: Index, rules: list[ClassRule]) -> tuple[pl.DataFrame, Moments]:
    """With no GPU, the outermost aten ops that compute stand in for launches."""
    ops, every = host.ops, np.arange(len(host.ops))
    top = ops.outermost(ops.mask("is_aten") & ~ops.mask("holds_sublayers"))
    rows = np.flatnonzero((top == every) & ~ops.mask("is_view"))
    rows = rows[np.argsort(ops.start[rows], kind="stable")]
    # Where one holds matrix work, as aten::linear holds aten::addmm, that says more about it.
    main_op = every.copy()
    matrix_ops = np.flatnonzero((counted == every) & exists(top))
    main_op[top[matrix_ops]] = matrix_ops

    moments = host.at(ops.thread[rows], ops.start[rows], main_op[rows])
    work = host.place(moments).with_columns(
        op=host.op_name(moments.op), outer_op=host.op_name(host.outer_op(moments.op))
    )
    work = with_op_labels(work, rules)
    return work.with_columns(kernel=pl.lit(""), is_backward_kernel=False, is_helper_kernel=False, graph=False), moments


def _described(host: Host, work: pl.DataFrame, moments: Moments, counted: Index, formulas: Formulas) -> pl.DataFrame:
    """With the rest of `order.infer.WORK`, and where on the host each row's outer op is."""
    ops, calls = host.ops, host.trace.calls
    op = only_where(~work["graph"].to_numpy(), moments.op)  # the op around a graph's launch did not make its kernels
    outer_op = host.outer_op(op)
    origin = take(host.autograd.origin, take(host.autograd.node, moments.op))
    device_syncs = np.sort(calls["start"].filter(calls["kind"] == "device_sync").to_numpy())
    is_aten = is_marked(ops.mask("is_aten"), op)
    return work.with_columns(
        name=pl.coalesce(host.op_name(op), "kernel"),
        width=_widths(host, take(counted, moments.op), formulas),
        start=moments.time,
        origin_start=take(ops.start, origin),
        origin_end=take(ops.end, origin),
        syncs=device_syncs.searchsorted(moments.time),
        thread=nullable(moments.thread),
        op_id=moments.op,
        is_aten=is_aten,
        is_helper=pl.col("is_helper_kernel") & pl.Series(~is_aten),
        in_convolution=is_marked(ops.mask("is_convolution"), outer_op),
        outer_op_id=nullable(outer_op),
        outer_start=np.where(exists(outer_op), take(ops.start, outer_op), moments.time),
        outer_end=np.where(exists(outer_op), take(ops.end, outer_op), moments.time + 1),
    )


def _widths(host: Host, matrix_op: Index, formulas: Formulas) -> pl.Series:
    known = host.ops.spans["name_id", "inputs_id"][matrix_op[exists(matrix_op)]]
    widths = np.zeros(len(matrix_op), dtype=np.int64)
    widths[exists(matrix_op)] = with_costs(known, formulas)["width"].fill_null(0).to_numpy()
    return pl.Series(widths)


def _is_structural() -> pl.Expr:
    """The rows that show a model's structure: one for each op, and no copies, collectives or helper kernels."""
    work_class = pl.col("class")
    prepares_convolution = pl.col("in_convolution") & (work_class != "convolution")
    computes = ~work_class.is_in(["memory", "communication"]) & ~prepares_convolution & (pl.col("start") >= 0)
    previous_op = pl.when(computes).then("op_id").shift().forward_fill()
    repeats_op = pl.col("is_aten") & pl.col("op_id").eq_missing(previous_op)
    return computes & ~repeats_op & ~pl.col("is_helper")


def _with_every_layer(work: pl.DataFrame, layer_ids: Index) -> pl.DataFrame:
    """Adds `layer_id`. Any other row goes with the structural one of its op, or else with the next."""
    own_row = pl.when("is_structural").then(pl.int_range(pl.len()))
    previous_op = pl.when("is_structural").then("outer_op_id").forward_fill()
    goes_with = (
        pl.when((pl.col("outer_op_id") == previous_op) | pl.col("is_helper"))
        .then(own_row.forward_fill())
        .otherwise(pl.col("own_row").backward_fill().over("stretch"))
    )
    left_out_before = (pl.col("row") - pl.int_range(pl.len())).alias("left_out")
    work = work.with_columns(own_row=own_row, stretch=pl.struct("phase", "step", left_out_before).rle_id())
    return work.with_columns(layer_id=nullable(take(layer_ids, as_index(work.select(goes_with).to_series()))))


def _host_spans(placed: pl.DataFrame) -> pl.DataFrame:
    """A layer takes the host's time from the end of the op before it to the end of its own last op."""
    return (
        placed.filter(pl.col("phase").is_in(["forward", "recompute"]))
        .with_columns(previous_end=pl.col("outer_end").shift().over("stretch"))
        .group_by(run=pl.struct("stretch", "layer_id").rle_id())
        .agg(
            pl.col("thread", "layer_id").first(),
            start=pl.coalesce(pl.col("previous_end").first(), pl.col("outer_start").first()),
            end=pl.col("outer_end").max(),
            graph=pl.col("graph").any(),
        )
        .filter((pl.col("end") > pl.col("start")) & ~pl.col("graph"))
        .select("thread", "start", "end", "layer_id")
        .drop_nulls()
    )


def _follows_origin(spans: Forest, placed: pl.DataFrame) -> Mask:
    """Backward work whose forward op lies within one layer, so that its sequence number is all it takes."""
    start, end = placed["origin_start"].to_numpy(), placed["origin_end"].to_numpy()
    layer_ends = np.sort(spans.end)
    crosses_layers = layer_ends.searchsorted(end) > layer_ends.searchsorted(start, side="right")
    is_backward = placed["phase"].eq_missing("backward").to_numpy()
    follows: Mask = is_backward & exists(start) & ~crosses_layers & ~placed["graph"].to_numpy()
    return follows
