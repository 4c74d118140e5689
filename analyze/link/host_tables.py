"""The linked tables of what the host did."""

import numpy as np
import polars as pl

from analyze.link.context import MOMENTS_AT_ONCE, Host, middles
from analyze.link.layers.result import Layers, layers_at
from analyze.model import linked
from analyze.model.forest import Forest
from analyze.model.indices import NO_ROW, as_index, exists, no_rows, nullable, only_where, take
from analyze.model.layout import Layout, joined
from analyze.model.named import NamedTrace
from analyze.model.trace import SPANS
from analyze.model.vocabulary import RECORDER_RANGES


def call_stack(trace: NamedTrace) -> Forest:
    """What a flame graph shows above the ops: Python frames if the trace has them, else modules and ranges."""
    if not trace.frames["is_plumbing"].all():
        return Forest.of(SPANS.select(trace.frames).filter(~trace.frames["is_plumbing"]))
    is_shown = ~pl.col("kind").is_in(["step", *RECORDER_RANGES]).fill_null(False)
    return Forest.of(SPANS.select(trace.ranges.filter(is_shown)))


def own_ranges(trace: NamedTrace) -> Forest:
    """All but steps and modules, which have tables of their own."""
    return Forest.of(trace.ranges.filter(~pl.col("kind").is_in(["step", "module", *RECORDER_RANGES]).fill_null(False)))


def compiler_spans(trace: NamedTrace) -> Forest:
    """The time in compiled functions. Releases of torch differ in which of its spans are ops and which are ranges."""
    tables = (table[[*SPANS.fields, "compiler_kind"]] for table in (trace.ops, trace.ranges))
    return Forest.of(pl.concat(table.drop_nulls("compiler_kind") for table in tables))


def launch_table(host: Host, launches: pl.DataFrame, ranges: Forest, frames: Forest) -> pl.DataFrame:
    """Each launch gets the ranges and the frame that it belongs to."""
    launched, in_node = host.launched, host.launched.in_node
    # A range around loss.backward() is on the thread that waits for it, which is the one that ran forward.
    forward_threads = launched.origin_thread[exists(launched.origin_thread)]
    waiting_thread = np.bincount(forward_threads).argmax() if len(forward_threads) else NO_ROW
    links = {
        "range_id": host.owner(ranges, launched, reruns_inherit=True),
        "origin_range_id": ranges.innermost(only_where(in_node, launched.origin_thread), launched.origin_time),
        "waiting_range_id": ranges.innermost(np.where(in_node, waiting_thread, NO_ROW), launched.time),
        "frame_id": host.owner(frames, launched),
    }
    return linked.LAUNCHES.select(launches.hstack([nullable(rows).alias(name) for name, rows in links.items()]))


def op_table(host: Host, layers: Layers, frames: Forest, classes: pl.Series | pl.Expr) -> pl.DataFrame:
    ops, calls = host.ops, host.modules.calls
    slices = []
    for moments in host.at_every_op():
        call = calls.innermost(moments.thread, moments.time)
        links = {
            "layer_id": layers_at(layers.spans, host, moments),
            "frame_id": host.owner(frames, moments),
            "module_call_id": only_where(take(calls.end, call) >= ops.end[moments.op], call),
        }
        slices.append(host.place(moments).hstack([nullable(rows).alias(name) for name, rows in links.items()]))
    table = _with_ids(ops, "op_id").hstack(joined(slices))
    return linked.OPS.select(
        table.with_columns(
            classes.alias("class"), node_id=nullable(host.autograd.node), origin_id=nullable(host.autograd.origin)
        )
    )


def call_table(host: Host, calls: pl.DataFrame) -> pl.DataFrame:
    moments = as_index(calls["thread"]), middles(calls["start"], calls["end"])
    op_id = nullable(host.ops.innermost(*moments)).alias("op_id")
    return linked.CALLS.select(calls.hstack([op_id, host.steps.at(*moments)]))


def span_table(host: Host, spans: Forest, layout: Layout, id_column: str = "row") -> pl.DataFrame:
    """Of ranges, frames, lines or the compiler's spans, each in its step."""
    if not len(spans):
        return layout.from_rows([])
    return layout.select(_with_ids(spans, id_column).hstack([host.steps.at(spans.thread, spans.start)]))


def module_call_table(host: Host, layers: Layers) -> pl.DataFrame:
    ops, calls = host.ops, host.modules.calls
    if not len(calls):
        return linked.MODULE_CALLS.from_rows([])
    roots = calls.roots
    before = ops.innermost(calls.thread[roots], calls.start[roots] - 1)  # an op that starts with the call is inside it
    holder = no_rows(len(calls))
    holder[roots] = only_where(take(ops.end, before) >= calls.end[roots], before)
    moments = host.at(calls.thread, calls.start)
    return linked.MODULE_CALLS.select(
        _with_ids(calls, "module_call_id").with_columns(
            step=host.steps.at(calls.thread, calls.start),
            phase=moments.phase_labels(),
            layer_id=nullable(layers_at(layers.spans, host, moments)),
            op_id=nullable(holder),
        )
    )


def rerun_table(host: Host) -> pl.DataFrame:
    autograd = host.autograd
    nodes = np.flatnonzero(exists(autograd.rerun_end))
    return pl.DataFrame(
        {"node_id": nullable(nodes), "start": autograd.rerun_start[nodes], "end": autograd.rerun_end[nodes]}
    )


def memory_table(host: Host, layers: Layers, events: pl.DataFrame, layout: Layout) -> pl.DataFrame:
    """Of allocations and releases, or of the allocations that failed."""
    if events.is_empty():
        return layout.from_rows([])
    events = events.sort("start", "change", pl.col("^address$"))
    slices = []
    for first in range(0, events.height, MOMENTS_AT_ONCE):
        some = events.slice(first, MOMENTS_AT_ONCE)
        moments = host.at(as_index(some["thread"]), as_index(some["start"]))
        slices.append(
            host.place(moments).with_columns(
                op=host.op_name(host.outer_op(moments.op)),
                op_id=nullable(moments.op),
                layer_id=nullable(layers_at(layers.spans, host, moments)),
                line=host.line(moments),
            )
        )
    return layout.select(events.hstack(joined(slices)))


def _with_ids(spans: Forest, id_column: str) -> pl.DataFrame:
    return spans.spans.with_row_index(id_column).hstack([nullable(spans.parent).alias("parent_id")])
