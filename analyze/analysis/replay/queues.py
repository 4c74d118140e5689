"""The sample's GPU events, stream by stream, with the time at which the host handed each one over."""

from functools import cached_property

import numpy as np
import polars as pl
from msgspec import Struct

from analyze.analysis.common import LAUNCH_CALL_NS, LONGEST_DELAY_NS
from analyze.analysis.replay.sample import Sample
from analyze.analysis.scope import Scope
from analyze.model.fitted import KERNEL_GAP_NS, LAUNCH_LATENCY_NS
from analyze.model.indices import Floats, Index, Mask, as_index
from analyze.model.layout import in_order

_COLUMNS = ("device", "stream", "start", "end", "call_id", "launch_start", "launch_end", "is_pageable", "graph")


class Queues(Struct, frozen=True, dict=True):
    """An *event* is a row number of these arrays. Events are sorted by stream, and within it by launch."""

    launch: Index  # its row in `Scope.launches`
    stream: Index  # numbered from 0 over all devices
    stream_ids: list[tuple[int, int]]  # the device and the trace's number of each
    call: Index  # `NO_ROW` without a launch record
    issued: Index  # when the host had queued it
    start: Index  # no earlier than the end of the one before, so that overlap in a stream counts once
    end: Index
    is_replayed: Mask

    def __len__(self) -> int:
        return len(self.start)

    @cached_property
    def bounds(self) -> list[int]:
        """The first event of each stream, and then the number of events."""
        found: list[int] = self.stream.searchsorted(np.arange(len(self.stream_ids) + 1)).tolist()
        return found

    @cached_property
    def is_first(self) -> Mask:
        found = np.zeros(len(self), dtype=bool)
        found[self.bounds[:-1]] = True
        return found

    @cached_property
    def order(self) -> Index:
        """Events as they were launched. Each waits only for those before it."""
        return np.lexsort((self.start, self.issued))

    @cached_property
    def position(self) -> Index:
        """Each event's place in `order`."""
        places = np.empty(len(self), dtype=np.int64)
        places[self.order] = np.arange(len(self))
        return places

    @property
    def since_launch(self) -> Floats:
        """Infinite without a launch record."""
        return np.where(self.call >= 0, self.start - self.issued, np.inf)

    @property
    def since_previous(self) -> Floats:
        """Infinite for the first of a stream."""
        return np.where(self.is_first, np.inf, self.start - np.roll(self.end, 1))

    @cached_property
    def usual_latency(self) -> float:
        """From a launch to its start on a free stream."""
        latency = self.since_launch
        seen = latency[(latency < self.since_previous) & (latency < LONGEST_DELAY_NS)]
        return max(float(np.median(seen)), 0) if len(seen) else LAUNCH_LATENCY_NS

    @cached_property
    def usual_gap(self) -> float:
        """Between two events of a stream, when the second was long queued."""
        gap = self.since_previous
        was_queued = self.since_launch > gap + LONGEST_DELAY_NS
        seen = gap[was_queued & (gap < LONGEST_DELAY_NS)]
        return float(np.median(seen)) if len(seen) else KERNEL_GAP_NS

    @property
    def lateness(self) -> Floats:
        """How much later each event began than its launch and its stream explain."""
        late = np.minimum(self.since_launch - self.usual_latency, self.since_previous - self.usual_gap)
        return np.maximum(late, 0)


def line_up(scope: Scope, sample: Sample) -> Queues:
    """Events with no time are left out: `bad_time` has warned of them."""
    start, launch_start, launch_end = pl.col("start"), pl.col("launch_start"), pl.col("launch_end")
    blocking_copies = scope.linked.calls["call_id"].filter(scope.linked.calls["kind"] == "blocking_copy")
    may_block = pl.col("is_pageable") | pl.col("call_id").is_in(blocking_copies.implode())
    queued_by = pl.when(may_block).then(launch_start + LAUNCH_CALL_NS)
    issued = pl.max_horizontal(launch_start, pl.min_horizontal(queued_by, launch_end, start))
    events = (
        scope.launches.lazy()
        .select(*_COLUMNS, "step")
        .with_row_index("launch")
        .filter(pl.col("step").is_between(sample.steps[0], sample.steps[-1]), start.is_not_null())
        .with_columns(pl.col("device", "stream").fill_null(-1), issued=issued)
        .collect(engine="in-memory")
    )
    if events["graph"].any() or events["call_id"].has_nulls():
        events = _with_shared_launches(events)
    events = events.with_columns(pl.col("issued").clip(sample.host_start, sample.host_end))
    events = in_order(events, "device", "stream", "issued", "start")
    stream = as_index(events.select(pl.struct("device", "stream").rle_id()).to_series())
    firsts = np.flatnonzero(np.diff(stream, prepend=-1))
    starts, ends = _without_overlap(as_index(events["start"]), as_index(events["end"]), firsts)
    return Queues(
        launch=as_index(events["launch"]),
        stream=stream,
        stream_ids=events.select("device", "stream")[firsts].rows(),
        call=as_index(events["call_id"]),
        issued=as_index(events["issued"]),
        start=starts,
        end=ends,
        is_replayed=events["graph"].to_numpy(),
    )


def _with_shared_launches(events: pl.DataFrame) -> pl.DataFrame:
    """A graph's events are all queued at once. One with no launch record was queued before those that ran after it."""
    issued, has_launch = pl.col("issued"), pl.col("call_id").is_not_null()
    before_later_ones = issued.cum_min(reverse=True).over("device", "stream", order_by="start")
    return events.with_columns(
        issued=pl.when(has_launch).then(issued.min().over("call_id")).otherwise(before_later_ones)
    )


def _without_overlap(starts: Index, ends: Index, firsts: Index) -> tuple[Index, Index]:
    starts, ends = starts.copy(), ends.copy()
    for first, after in zip(firsts, np.append(firsts, len(starts))[1:], strict=True):
        np.maximum.accumulate(ends[first:after], out=ends[first:after])
        np.maximum(starts[first + 1 : after], ends[first : after - 1], out=starts[first + 1 : after])
    return starts, ends
