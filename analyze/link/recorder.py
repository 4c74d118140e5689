"""Leave out what `capture` itself does to start and stop the profiler: that is not the job's work."""

import polars as pl
from msgspec.structs import replace

from analyze.model.named import NamedTrace

_start, _end = pl.col("start"), pl.col("end")


def without_recorder(trace: NamedTrace) -> NamedTrace:
    """It waits for the GPU and sleeps before its first step and after its last, on the thread that marks them."""
    if not trace.header.from_capture or not (trace.has_ranges("step") or trace.has_unfinished_step):
        return trace
    marks = trace.ranges.filter(pl.col("kind").is_in(["step", "unfinished_step"]))
    first, last = marks.select(_start.min(), _end.max()).row(0)
    is_outside = (_end <= first) | (_start >= last)
    is_own_sync = pl.col("kind").eq_missing("device_sync") & pl.col("thread").is_in(marks["thread"].implode())
    # The frames that were open all along, such as the script's main function, lose the same time.
    frames, lines = (
        spans.filter(~is_outside).with_columns(_start.clip(first, last), _end.clip(first, last))
        for spans in (trace.frames, trace.lines)
    )
    return replace(trace, frames=frames, lines=lines, calls=trace.calls.filter(~(is_own_sync & is_outside)))
