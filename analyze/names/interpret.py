"""Give every event of a trace the columns that follow from its name."""

from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl
from msgspec.structs import asdict

from analyze.model import named
from analyze.model.layout import Layout
from analyze.model.named import NamedTrace
from analyze.model.trace import RANGES, Trace
from analyze.names.kernel_names import short_name
from analyze.names.patterns import data_file, traits
from analyze.names.privacy import without_private_paths


def interpret(trace: Trace) -> NamedTrace:
    host = data_file("host")

    def on_host(events: pl.DataFrame, section: str, layout: Layout) -> pl.DataFrame:
        return _by_name(events, trace.names, lambda names: traits(names, host["any"] | host[section], layout))

    ops, ranges = on_host(trace.ops, "op", named.OP_TRAITS), trace.ranges
    if ops["is_range"].any():
        ranges = pl.concat([ranges, RANGES.select(ops.filter("is_range"))])
        ops = ops.filter(~pl.col("is_range"))
    interpreted: dict[str, Any] = {
        "ops": ops,
        "ranges": on_host(ranges, "range", named.RANGE_TRAITS),
        "frames": on_host(trace.frames, "frame", named.FRAME_TRAITS),
        "calls": on_host(trace.calls, "call", named.CALL_TRAITS),
        "overhead": on_host(trace.overhead, "overhead", named.OVERHEAD_TRAITS),
        "syncs": on_host(trace.syncs, "sync", named.SYNC_TRAITS),
        "gpu": interpret_gpu_events(trace.gpu, trace.names),
    }
    # Last, since a frame's folders show whether it is a library's.
    return without_private_paths(NamedTrace(**(asdict(trace) | interpreted)))


def interpret_gpu_events(events: pl.DataFrame, names: pl.Series) -> pl.DataFrame:
    return _by_name(events, names, _gpu_traits).with_columns(
        direction=pl.when(pl.col("kind") == "copy").then("direction"),
        is_pageable=pl.col("is_pageable") & (pl.col("kind") == "copy"),
    )


def _gpu_traits(names: list[str]) -> pl.DataFrame:
    patterns, short_names = data_file("gpu"), [short_name(name) for name in names]
    return pl.DataFrame(
        [
            *traits(names, patterns["full_name"], named.GPU_NAME_TRAITS),
            *traits(short_names, patterns["short_name"], named.KERNEL_TRAITS),
            pl.Series("name", names, dtype=pl.String),
            pl.Series("kernel", short_names, dtype=pl.String),
        ]
    )


def _by_name(events: pl.DataFrame, names: pl.Series, read: Callable[[list[str]], pl.DataFrame]) -> pl.DataFrame:
    """`read` sees each of the events' names once, and each event gets its name's row."""
    name_ids = events["name_id"].to_numpy()
    is_used = np.zeros(len(names), dtype=bool)
    is_used[name_ids] = True
    row_of_name = (np.cumsum(is_used) - 1).astype(np.uint32)
    return events.hstack(read(names.filter(is_used).to_list())[row_of_name[name_ids]])
