"""Runtime calls that were slow because the driver did something for the first time."""

import numpy as np
import polars as pl

from analyze.model.indices import as_index
from analyze.model.intervals import Intervals
from analyze.model.named import NamedTrace
from analyze.model.trace import SPANS
from analyze.model.vocabulary import LEAST_QUEUE_DEPTH

_SLOW_CALL_NS = 2_000_000  # a hundred times a usual launch
_start, _end = pl.col("start"), pl.col("end")


def slow_first_calls(trace: NamedTrace, launches: pl.DataFrame) -> pl.DataFrame:
    """Calls that start CUDA or a library, and launches that had to load their kernel. Inferred from their length."""
    slow = trace.calls.filter(pl.col("kind").is_in(["set_up", "kernel_launch"]), _end - _start > _SLOW_CALL_NS)
    if slow.is_empty():
        return SPANS.select(slow)
    firsts = launches.select("name_id", "correlation", kernel_start="start").unique("name_id", keep="first")
    loading = slow.filter(kind="kernel_launch").join(firsts.drop("name_id"), on="correlation")
    # A launch that blocks is slow for its kernel's time. A full queue and the profiler's buffers hold launches up too.
    loading = loading.with_columns(end=pl.min_horizontal("end", "kernel_start")).filter(_end - _start > _SLOW_CALL_NS)
    starts, ends = as_index(loading["start"]), as_index(loading["end"])
    issued, done = (np.sort(as_index(launches[column])) for column in ("launch_end", "end"))
    has_room = issued.searchsorted(starts) - done.searchsorted(starts) < LEAST_QUEUE_DEPTH
    flushing = Intervals.of(trace.overhead.filter(kind="profiler")).within(starts, ends)
    loading = loading.filter(has_room & (ends - starts - flushing > _SLOW_CALL_NS))
    # From just after its start, so that the launch itself is not taken for a part of the loading.
    return pl.concat([SPANS.select(slow.filter(kind="set_up")), SPANS.select(loading.with_columns(_start + 1))])
