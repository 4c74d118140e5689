"""How far the host can run ahead: the driver holds only so many launches, and then a launch call blocks."""

from typing import NamedTuple

import numpy as np
import polars as pl

from analyze.analysis.common import LAUNCH_CALL_NS
from analyze.analysis.replay.sample import Sample
from analyze.analysis.scope import Scope
from analyze.model.fitted import LAUNCH_QUEUE_DEPTH
from analyze.model.indices import NO_ROW, as_index
from analyze.model.intervals import Intervals
from analyze.model.vocabulary import LEAST_QUEUE_DEPTH

_NEARLY_FULL = 0.9  # of the most that was ever queued
_SLOW_CALL = 3  # times a call's own cost; short of the usual depth, only such a call shows that it waited for room
_NOTABLE_WAIT = 0.02  # of the host's time; a few slow calls are no sign of a full queue


class LaunchQueue(NamedTuple):
    depth: int
    blocked: Intervals  # the host waited for room


def launch_queue(scope: Scope, sample: Sample) -> LaunchQueue:
    """The depth is the trace's own where it was reached."""
    launches = scope.linked.launches.select("launch_start", "launch_end", "end", "graph", "is_pageable")
    launches = launches.filter(~pl.col("graph"), ~pl.col("is_pageable")).drop_nulls("end")
    start, end = as_index(launches["launch_start"]), as_index(launches["launch_end"])
    # Work with no launch record counts from the start: it was mostly queued before the recording began.
    issued, ended = np.sort(end), np.sort(as_index(launches["end"]))
    queued = issued.searchsorted(end, side="right") - ended.searchsorted(end, side="right")
    is_sampled = (start >= sample.host_start) & (start < sample.host_end)
    most = int(queued[is_sampled].max(initial=0))
    if most < LEAST_QUEUE_DEPTH:
        return LaunchQueue(LAUNCH_QUEUE_DEPTH, Intervals.none())

    is_full = queued >= _NEARLY_FULL * most
    unhindered = (end - start)[~is_full & (start != NO_ROW)]
    own_cost = int(np.median(unhindered)) if len(unhindered) else LAUNCH_CALL_NS
    slow = own_cost if most >= _NEARLY_FULL * LAUNCH_QUEUE_DEPTH else _SLOW_CALL * own_cost
    is_blocked = is_sampled & is_full & (end - start > slow)
    blocked = Intervals.union(start[is_blocked] + own_cost, end[is_blocked])
    if blocked.length < _NOTABLE_WAIT * (sample.host_end - sample.host_start):
        return LaunchQueue(max(LAUNCH_QUEUE_DEPTH, most), Intervals.none())
    return LaunchQueue(int(np.median(queued[is_blocked])), blocked)
