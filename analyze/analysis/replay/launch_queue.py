"""How far the host can run ahead: the driver holds only so many launches, and then a launch call blocks."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from analyze.analysis.replay.queues import Queues
from analyze.analysis.scope import Scope
from analyze.model.indices import as_index
from analyze.model.intervals import Intervals

_USUAL_DEPTH = 1024  # launches of one stream, as measured with CUDA 13 on an H100
_LEAST_DEPTH = 256  # kernels with many arguments fill the queue sooner, but not before this
_NEARLY_FULL = 0.75  # of the most that was ever queued
_QUICK_CALLS = 0.1  # the quantile that is a launch call's own cost, even if most calls block
_SLOW_CALL = 3  # times that; a call that takes longer while the queue is nearly full waited for room
_NOTABLE_WAIT = 0.02  # of the host's time; a few slow calls are no sign of a full queue


@dataclass(frozen=True)
class LaunchQueue:
    depth: int
    blocked: Intervals  # the host waited for room


def launch_queue(scope: Scope, calls: pl.DataFrame, queues: Queues) -> LaunchQueue:
    """`calls` are the sample's. The depth is the trace's own where it was reached."""
    launching = calls.filter(pl.col("kind").is_in(["kernel_launch", "other_launch"]))
    start, end = as_index(launching["start"]), as_index(launching["end"])
    launches = scope.linked.launches.select("graph", "launch_end", "end").filter(~pl.col("graph")).drop_nulls("end")
    # Work with no launch record was mostly queued before the recording began.
    issued = np.sort(as_index(launches["launch_end"]))
    ended = np.sort(as_index(launches["end"]))
    queued = issued.searchsorted(end, side="right") - ended.searchsorted(end, side="right")
    if queued.max(initial=0) < _LEAST_DEPTH or not len(queues):
        return LaunchQueue(_USUAL_DEPTH, Intervals.union(start[:0], end[:0]))
    usual = int(np.quantile(end - start, _QUICK_CALLS))
    is_blocked = (end - start > _SLOW_CALL * usual) & (queued >= _NEARLY_FULL * queued.max())
    blocked = Intervals.union(start[is_blocked] + usual, end[is_blocked])
    if blocked.length < _NOTABLE_WAIT * (end.max() - start.min()):
        return LaunchQueue(max(_USUAL_DEPTH, int(queued.max())), blocked - blocked)
    return LaunchQueue(int(np.median(queued[is_blocked])), blocked)
