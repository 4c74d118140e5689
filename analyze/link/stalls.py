"""Stretches in which the host does something that can leave the GPU waiting."""

from collections.abc import Iterator

import polars as pl

from analyze.link.context import Host
from analyze.link.first_calls import slow_first_calls
from analyze.model.intervals import Intervals
from analyze.model.layout import Layout
from analyze.model.linked import STALL_CAUSE, STALLS
from analyze.model.trace import SPANS
from analyze.model.vocabulary import BLOCKING_CALLS

_FOUND = Layout(SPANS, STALLS.only("cause", "call_kind", "is_in_main_process"))
_kind = pl.col("kind")


def find_stalls(host: Host, launches: pl.DataFrame, no_requests: Intervals) -> pl.DataFrame:
    trace = host.trace
    # An "async" copy from or to pageable memory blocks all the same.
    pageable = launches["correlation"].filter(launches["is_pageable"] & ~launches["graph"])
    blocks = _kind.is_in(BLOCKING_CALLS) | pl.col("correlation").is_in(pageable.implode())
    on_launching_thread = pl.col("thread").is_in(pl.lit(launches["thread"]).unique().implode())
    call_causes = {
        "compile": _kind == "load",
        "allocator": _kind.is_in(["allocate", "free"]),
        "sync": blocks & on_launching_thread,
        "stream_wait": _kind == "stream_wait",
    }
    named_causes = {"dataloader": pl.col("is_loading_data"), "compile": pl.col("is_compiling")}
    frame_causes = {**named_causes, "garbage_collection": pl.col("is_collecting")}
    range_causes = {**named_causes, "communication": _kind == "collective", "scheduler": pl.col("is_scheduling")}
    overhead_causes = {kind: _kind == kind for kind in ("profiler", "queue_full", "garbage_collection")}
    overhead_causes["compile"] = _kind == "load"
    always = pl.lit(True)
    found = [
        _FOUND.from_rows([]),
        *_found_in(trace.calls, call_causes, _kind.alias("call_kind")),
        *_found_in(slow_first_calls(trace, launches), {"compile": always}),
        *_found_in(trace.ranges, range_causes, "is_in_main_process"),
        *_found_in(host.optimizer.spans.spans, {"optimizer": always}),
        *_found_in(trace.frames, frame_causes),
        *_found_in(SPANS.select(trace.ops).filter(trace.ops["is_compiling"]), {"compile": always}),
        *_found_in(trace.overhead, overhead_causes),
        *_found_in(no_requests.frame(), {"no_requests": always}),
    ]
    stalls = pl.concat(found, how="diagonal")
    stalls = stalls.with_columns(pl.col("is_in_main_process").fill_null(False), what=trace.name())
    stalls = stalls.sort("start", "end", "cause", "what")
    moments = host.at_middles(stalls["thread"], stalls["start"], stalls["end"])
    context = [host.op_name(host.outer_op(moments.op)).alias("op"), host.line(moments).alias("line")]
    return STALLS.select(stalls.hstack([*host.place(moments), *context]))


def _found_in(spans: pl.DataFrame, causes: dict[str, pl.Expr], *details: pl.Expr | str) -> Iterator[pl.DataFrame]:
    """Each span with the first of these causes that holds for it."""
    if spans.height:
        cause = pl.coalesce(pl.when(holds).then(pl.lit(cause, STALL_CAUSE)) for cause, holds in causes.items())
        yield spans.select(*SPANS.fields.keys() & spans.columns, *details, cause=cause).drop_nulls("cause")
