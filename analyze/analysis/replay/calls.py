"""The runtime calls that make something wait, with what the trace records of each."""

from bisect import bisect_right
from collections import defaultdict
from typing import NamedTuple

import polars as pl

from analyze.analysis.common import IS_KERNEL, LAUNCH_CALL_NS
from analyze.analysis.replay.queues import Queues
from analyze.analysis.replay.sample import Sample
from analyze.analysis.replay.threads import Threads
from analyze.analysis.scope import Scope, once_for_steps
from analyze.model.indices import as_index
from analyze.model.vocabulary import BLOCKING_CALLS

_STAGED_BYTES = 64 << 10  # an upload from pageable memory up to this size is copied aside, and does not block
_FEWEST_BLOCKED, _NEARLY_ALL = 8, 0.9  # a few launches outlast their kernels by chance
_kind = pl.col("kind")


class WaitingCall(NamedTuple):
    call: int
    kind: str  # of call; `blocking_copy` stands for every call that waits for its own work
    thread: int
    start: int
    end: int
    recorded_at: int  # when the event that it waits for was recorded; if unknown, the thread's last record before it
    stream: int | None = None  # in `Queues`: the one that waits, or that the host waits for
    awaited_stream: int | None = None  # the one on which the event was recorded
    is_idle: bool = False  # that stream has no work in the sample
    is_relayed: bool = False  # the event's stream has none, and may only pass on a wait of its own


def waiting_calls(scope: Scope, sample: Sample, queues: Queues, threads: Threads) -> list[WaitingCall]:
    """By start. Threads that launch nothing, such as NCCL's watchdog, do not hold the step up."""
    is_copy = pl.col("call_id").is_in(
        pl.concat([_pageable_copies(scope), blocking_launches(scope)["call_id"]]).implode()
    )
    calls = scope.linked.calls.filter(
        is_copy | _kind.is_in([*BLOCKING_CALLS, "free", "stream_wait", "event_record"]),
        pl.col("end") > sample.host_start,
        pl.col("start") < sample.host_end,
        pl.col("thread").is_in(threads.launching),
    ).sort("start")
    calls = calls.filter(~sample.skipped.contains(as_index(calls["start"])))
    waiting = calls.filter(_kind != "event_record").select(
        "call_id",
        pl.when(is_copy).then(pl.lit("blocking_copy")).otherwise(_kind.cast(pl.String)),
        "thread",
        pl.col("start").clip(sample.host_start),  # as launches are
        "end",
        "correlation",
    )
    if waiting.is_empty():
        return []
    records = _Records(scope, sample, calls, queues)
    return [records.described(*row) for row in waiting.rows()]


@once_for_steps
def blocking_launches(scope: Scope) -> pl.DataFrame:
    """All launches of kernels if the driver was told to wait for each, and otherwise none."""
    kernels = scope.launches.select("call_id", "launch_start", "launch_end", "end", "dur", "kind", "graph")
    kernels = kernels.filter(IS_KERNEL, ~pl.col("graph")).drop_nulls()
    telling = kernels.filter(pl.col("dur") > LAUNCH_CALL_NS)
    blocked = (telling["launch_end"] >= telling["end"]).sum()
    is_shown = telling.height >= _FEWEST_BLOCKED and blocked >= _NEARLY_ALL * telling.height
    # With a GPU's clock behind the host's, short kernels seem to end early too. Only long calls prove a wait.
    is_shown = (
        is_shown
        and (telling["launch_end"] - telling["launch_start"] >= telling["dur"]).sum() >= _NEARLY_ALL * telling.height
    )
    return kernels if is_shown or scope.linked.header.settings.launch_blocking else kernels.clear()


def _pageable_copies(scope: Scope) -> pl.Series:
    copies = scope.launches.select("call_id", "is_pageable", "graph", "direction", "bytes")
    is_staged = (pl.col("direction") == "host_to_device") & (pl.col("bytes") <= _STAGED_BYTES)
    return copies.filter(pl.col("is_pageable") & ~pl.col("graph") & ~is_staged.fill_null(False))["call_id"]


class _Records:
    """What the profiler's sync records, where they were switched on, say of each call."""

    def __init__(self, scope: Scope, sample: Sample, calls: pl.DataFrame, queues: Queues) -> None:
        self._round_ns = sample.host_end - sample.host_start
        self._streams = {ids: stream for stream, ids in enumerate(queues.stream_ids)}
        self._record_times: defaultdict[int, list[int]] = defaultdict(list)  # by thread
        for thread, time in calls.filter(_kind == "event_record").select("thread", "start").rows():
            self._record_times[thread].append(time)
        self._has_stream_waits = bool((scope.linked.syncs["kind"] == "stream_wait").any())
        self._by_call = {row[0]: row[1:] for row in self._completed(scope, calls["correlation"]).rows()}

    @staticmethod
    def _completed(scope: Scope, correlations: pl.Series) -> pl.DataFrame:
        """A wait that lacks its source gets it from the last record of the same event, if the trace has those."""
        syncs = scope.linked.syncs
        if syncs.is_empty():
            return syncs
        waits = syncs.filter(_kind.is_not_null(), pl.col("correlation").is_in(correlations.implode()))
        recorded = (
            syncs.filter(_kind.is_null())
            .select("device", "event_id", own_stream="stream", own_correlation="correlation")
            .drop_nulls()
            .sort("own_correlation")
        )
        waits = waits.sort("correlation").join_asof(
            recorded,
            left_on="correlation",
            right_on="own_correlation",
            by=["device", "event_id"],
            check_sortedness=False,
        )
        times = scope.linked.calls.filter(_kind == "event_record").select(record="correlation", recorded_at="start")
        waits = waits.with_columns(record=pl.coalesce("awaited_correlation", "own_correlation"))
        # For an event that is used again, Kineto can name a later record. One before the trace has no time.
        is_trusted = (pl.col("record") < pl.col("correlation")) & pl.col("recorded_at").is_not_null()
        source = pl.when(is_trusted).then(pl.coalesce("awaited_stream", "own_stream"))
        return waits.join(times, on="record", how="left").select(
            "correlation", "device", "stream", source, pl.when(is_trusted).then("recorded_at")
        )

    def _last_record(self, thread: int, time: int) -> int:
        times = self._record_times[thread]
        if before := bisect_right(times, time):
            return times[before - 1]
        return times[-1] - self._round_ns if times else time

    def described(self, call: int, kind: str, thread: int, start: int, end: int, correlation: int) -> WaitingCall:
        device, stream, awaited, recorded_at = self._by_call.get(correlation, (None, None, None, None))
        if recorded_at is None:
            recorded_at = self._last_record(thread, start)
        # Where the profiler records waits at all, it leaves out just those of streams with no work.
        is_dropped = kind == "stream_wait" and self._has_stream_waits and correlation not in self._by_call
        return WaitingCall(
            *(call, kind, thread, start, end, recorded_at),
            stream=self._streams.get((device, stream)),
            awaited_stream=self._streams.get((device, awaited)),
            is_idle=is_dropped or (stream is not None and (device, stream) not in self._streams),
            is_relayed=awaited is not None and (device, awaited) not in self._streams,
        )
