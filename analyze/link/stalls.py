"""Stretches in which the host does something that can leave the GPU waiting."""

import polars as pl

from analyze.link.context import Host
from analyze.model.intervals import Intervals
from analyze.model.linked import STALL_CAUSE, STALLS
from analyze.model.vocabulary import BLOCKING_CALLS

_kind = pl.col("kind")


def find_stalls(host: Host, launches: pl.DataFrame, no_requests: Intervals) -> pl.DataFrame:
    trace = host.trace
    # An "async" copy from or to pageable memory blocks all the same.
    pageable = launches["correlation"].filter(launches["is_pageable"] & ~launches["graph"])
    blocks = _kind.is_in(BLOCKING_CALLS) | pl.col("correlation").is_in(pageable.implode())
    on_launching_thread = pl.col("thread").is_in(launches["thread"].unique().implode())
    call_cause = _first_cause(
        compile=_kind == "load",
        allocator=_kind.is_in(["allocate", "free"]),
        sync=blocks & on_launching_thread,
        stream_wait=_kind == "stream_wait",
    )
    range_cause = _first_cause(
        dataloader=pl.col("is_loading_data"),
        compile=pl.col("is_compiling"),
        communication=_kind == "collective",
        scheduler=pl.col("is_scheduling"),
    )
    frame_cause = _first_cause(dataloader=pl.col("is_loading_data"), compile=pl.col("is_compiling"))
    overhead_cause = _first_cause(
        compile=_kind == "load", profiler=_kind == "profiler", queue_full=_kind == "queue_full"
    )

    def found_in(spans: pl.DataFrame, cause: pl.Expr, *details: pl.Expr | str) -> pl.DataFrame:
        return spans.select("name_id", "thread", "start", "end", *details, cause=cause).drop_nulls("cause")

    found = [
        found_in(trace.calls, call_cause, _kind.alias("call_kind")),
        found_in(trace.ranges, range_cause, "is_in_main_process"),
        found_in(host.optimizer.spans.spans, pl.lit("optimizer", STALL_CAUSE)),
        found_in(trace.frames, frame_cause),
        found_in(trace.ops, _first_cause(compile=pl.col("is_compiling"))),
        found_in(trace.overhead, overhead_cause),
        no_requests.frame().with_columns(cause=pl.lit("no_requests", STALL_CAUSE)),
    ]
    stalls = (
        pl.concat(found, how="diagonal")
        .with_columns(pl.col("is_in_main_process").fill_null(False), what=trace.name())
        .sort("start", "end", "cause", "what")
    )
    moments = host.at_middles(stalls["thread"], stalls["start"], stalls["end"])
    op = host.op_name(host.outer_op(moments.op))
    return STALLS.select(stalls.hstack(host.place(moments)).with_columns(op=op, line=host.line(moments)))


def _first_cause(**conditions: pl.Expr) -> pl.Expr:
    return pl.coalesce(pl.when(holds).then(pl.lit(cause, STALL_CAUSE)) for cause, holds in conditions.items())
