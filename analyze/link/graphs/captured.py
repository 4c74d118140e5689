"""The launch calls that were recorded into graphs.

A capture fits no graph unless the profiler recorded all of them.
"""

import polars as pl
from msgspec.structs import replace

from analyze.model.forest import Forest
from analyze.model.indices import as_index, nullable
from analyze.model.named import NamedTrace
from analyze.model.trace import GPU_EVENTS, GPU_KIND
from analyze.model.vocabulary import LAUNCHING_CALLS
from analyze.names.interpret import interpret_gpu_events

_kind = pl.col("kind")


def captured_calls(calls: pl.DataFrame, gpu: pl.DataFrame) -> pl.DataFrame:
    """In order, with `capture`: the number of their graph. A capture that the trace cuts is left out."""
    edges = calls.filter(_kind.is_in(["begin_capture", "end_capture"])).sort("start")
    is_whole = (_kind == "begin_capture") & (_kind.shift(-1) == "end_capture")
    edges = edges.select("start", capture=pl.when(is_whole).then(pl.int_range(pl.len())))
    if edges.is_empty():
        return calls.clear().with_columns(capture=pl.lit(None, pl.Int64))
    # Other threads may go on launching meanwhile, and what they launch runs.
    silent = calls.filter(_kind.is_in(LAUNCHING_CALLS), ~pl.col("correlation").is_in(gpu["correlation"].implode()))
    # A driver call inside a runtime call is the same launch.
    is_nested = (pl.col("end") <= pl.col("end").cum_max().shift().over("thread")).fill_null(False)
    return silent.sort("start", -pl.col("end")).filter(~is_nested).join_asof(edges, on="start").drop_nulls("capture")


def with_captured_events(trace: NamedTrace, captured: pl.DataFrame) -> NamedTrace:
    """Each call gets a GPU event of no length. On CUDA the kernel's name is unknown, so it is named after its op."""
    ops = Forest.of(trace.ops.select("name_id", "thread", "start", "end"))
    op = nullable(ops.innermost(as_index(captured["thread"]), as_index(captured["start"])))
    is_kernel = _kind.is_in(["kernel_launch", "multi_device_launch"])
    events = captured.select(
        "start",
        "correlation",
        name_id=pl.coalesce("kernel_name_id", ops.spans["name_id"].gather(op), "name_id"),
        kind=pl.when(is_kernel).then(pl.lit("kernel")).otherwise(pl.lit("copy")).cast(GPU_KIND),
        end="start",
        **{column: pl.lit(0, pl.Int64) for column in ("dur", "device", "stream")},
    )
    events = pl.concat([GPU_EVENTS.from_rows([]), events], how="diagonal")
    replays = trace.calls.filter(_kind == "graph_launch")["correlation"]  # their kernels have no ops
    ran = trace.gpu.filter(~pl.col("correlation").is_in(replays.implode()).fill_null(False))
    return replace(trace, gpu=pl.concat([ran, interpret_gpu_events(events, trace.names)]))
