"""Time in which the GPU must be running something that the file does not have.

A trace that is cut from a running job begins behind work that was launched before it. Another process on the same GPU,
and kernels that the profiler lost, look the same: work or the host waits, and nothing shows.
"""

import numpy as np
import polars as pl

from analyze.model.indices import as_index
from analyze.model.intervals import Intervals
from analyze.model.named import NamedTrace

LONGEST_LAUNCH_NS = 200_000  # work starts on a free GPU within tens of microseconds; much later, the GPU was not free
_LONGEST_LATER_NS = 1_000_000  # once the trace is under way, a shorter wait may be for another stream or a slow wake-up
_SMALL_COPY_BYTES = 1 << 20  # staging a larger one can keep the host busy before the GPU shows anything
_SYNCS = ("device_sync", "event_sync", "sync")
_start = pl.col("start")


def main_stream(work: pl.DataFrame) -> pl.DataFrame:
    """The work on the stream that has the most kernels that compute."""
    if work["device"].n_unique() == work["stream"].n_unique() == 1:
        return work
    computes = (pl.col("kind") == "kernel") & (pl.col("class") != "communication")
    streams = work.group_by("device", "stream").agg(kernels=computes.sum())
    main = streams.sort("kernels", "device", "stream", descending=[True, False, False]).head(1)
    return work.join(main, on=["device", "stream"], how="semi")


def unrecorded_work(trace: NamedTrace, launches: pl.DataFrame) -> Intervals:
    columns = ["device", "stream", "kind", "class", "bytes", "start", "end", "thread", "launch_start", "launch_end"]
    work = launches[columns].drop_nulls("start")
    if work.is_empty():
        return Intervals.none()
    busy = Intervals.of(work)
    # The call of a blocking copy returns only after the copy, so the wait is inside it. A first one is slow anyway.
    is_small_copy = (pl.col("kind") == "copy") & (pl.col("bytes").fill_null(0) <= _SMALL_COPY_BYTES)
    waits_in_call = (pl.col("launch_end") > _start) & (_start - pl.col("launch_start") > _LONGEST_LATER_NS)
    queued = pl.when(is_small_copy & waits_in_call).then("launch_start").otherwise("launch_end")
    syncs = trace.calls.filter(pl.col("kind").is_in(_SYNCS), pl.col("thread").is_in(work["thread"].unique().implode()))
    own_work = Intervals.of(trace.overhead.filter(pl.col("kind").is_in(["load", "profiler"])))
    waits = (Intervals.of(work.select(start=queued, end="start")) | Intervals.of(syncs)) - busy - own_work

    under_way = int(as_index(main_stream(work)["start"]).min())
    is_early = waits.ends <= under_way
    is_long = waits.ends - waits.starts > np.where(is_early, LONGEST_LAUNCH_NS, _LONGEST_LATER_NS)
    # What was running when the file's first work had to wait for it had been running since the file began.
    inferred = Intervals.union(np.where(is_early, 0, waits.starts)[is_long], waits.ends[is_long])
    left_out = Intervals.union(*np.array(trace.header.earlier_work, dtype=np.int64).reshape(-1, 2).T)
    return (inferred | left_out) - busy


def after_waiting(unrecorded: Intervals, starts: pl.Series, first_work: pl.Series) -> pl.Series:
    """Each start, or the end of the last such wait between it and its first work: that belongs to what came before."""
    ends = pl.Series(np.append(0, unrecorded.ends))
    last_wait = ends[unrecorded.ends.searchsorted(as_index(first_work), side="right")]
    return last_wait.zip_with(last_wait > starts, starts)
