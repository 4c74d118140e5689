"""What the host waited for in each sync, and each stream for another."""

from typing import NamedTuple

from analyze.analysis.replay.calls import WaitingCall
from analyze.analysis.replay.frontiers import Frontiers
from analyze.analysis.replay.queues import Queues
from analyze.analysis.replay.sample import Sample
from analyze.analysis.replay.stream_waits import StreamWait, StreamWaits
from analyze.analysis.replay.syncs import HostWait, Syncs
from analyze.analysis.replay.threads import Threads


class Waits(NamedTuple):
    of_host: list[HostWait]
    of_streams: list[StreamWait]
    inferred: int  # waits for streams and events that the trace does not record


def find_waits(calls: list[WaitingCall], queues: Queues, sample: Sample, threads: Threads) -> Waits:
    if not calls and len(queues.stream_ids) < 2:
        return Waits([], [], 0)
    frontiers = Frontiers(queues, sample)
    streams, syncs = StreamWaits(queues, frontiers), Syncs(queues, frontiers, sample, threads)
    of_host, joins = [], 0
    for call, next_sync in zip(calls, _next_syncs(calls), strict=True):
        if call.kind != "stream_wait":
            if wait := syncs.wait(call, joins):
                of_host.append(wait)
            joins = 0
        elif call.stream is None and next_sync is not None and not syncs.launches_between(call.start, next_sync):
            joins += not streams.add_if_shown(call)
        else:
            streams.add(call)
    of_streams = streams.finish()
    return Waits(of_host, of_streams, streams.inferred + syncs.inferred)


def _next_syncs(calls: list[WaitingCall]) -> list[int | None]:
    """For each call, when the host next waits for a stream."""
    found: list[int | None] = []
    for call in reversed(calls):
        found.append(call.start if call.kind == "sync" else found[-1] if found else None)
    return found[::-1]
