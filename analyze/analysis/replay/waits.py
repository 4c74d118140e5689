"""What the host waited for in each sync, and each stream for another."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple

from analyze.analysis.replay.calls import WaitingCall
from analyze.analysis.replay.frontiers import Awaited, Frontiers
from analyze.analysis.replay.queues import LONGEST_DELAY_NS, Queues
from analyze.analysis.replay.sample import Sample
from analyze.analysis.replay.stream_waits import StreamWait, StreamWaits

_SILENT_SHARE = 0.1  # of a wait; if other threads launched work until its last tenth, it held only its own thread


class HostWait(NamedTuple):
    call_start: int
    blocked_from: int
    released: int  # when its sources were done. The rest of the call is the host's own time
    sources: list[Awaited]
    delays: list[int]  # from each one's end; negative where the call returned before it


@dataclass(frozen=True)
class Waits:
    of_host: list[HostWait]
    of_streams: list[StreamWait]
    inferred: int  # waits between streams that the trace does not record


def find_waits(calls: list[WaitingCall], queues: Queues, sample: Sample) -> Waits:
    if not calls and len(queues.stream_ids) < 2:
        return Waits([], [], 0)
    frontiers = Frontiers(queues, sample)
    streams, syncs = StreamWaits(queues, frontiers), _Syncs(queues, frontiers, sample)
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


class _Syncs:
    def __init__(self, queues: Queues, frontiers: Frontiers, sample: Sample) -> None:
        self._queues = queues
        self._frontiers = frontiers
        self._sample = sample
        self._launch_times: list[int] = queues.issued[queues.order].tolist()
        self._event_of = dict(zip(queues.call.tolist(), range(len(queues)), strict=True))
        self.inferred = 0

    def launches_between(self, start: int, end: int) -> bool:
        return bisect_right(self._launch_times, end) > bisect_right(self._launch_times, start)

    def wait(self, call: WaitingCall, joins: int) -> HostWait | None:
        """`joins` counts the waits of unknown streams just before the call, which gather other streams into its own."""
        sample, frontiers = self._sample, self._frontiers
        sources = self._sources(call)
        if call.kind in ("sync", "event_sync") and (shown := self._shown_by_timing(call, sources)):
            sources.append(shown)
        if not sources:
            return None
        if joins and call.kind == "sync":
            sources += self._joined(call, sources, joins)
        start, end = max(call.start, sample.host_start), min(call.end, sample.host_end)
        # Whatever blocked the host before the first step began was work of the step before.
        released = min(max(start, sample.earlier_done, *map(frontiers.end, sources)), end)
        if call.kind == "blocking_copy":
            start = frontiers.issued(sources[0])
            released = max(released, start)
        launched = bisect_right(self._launch_times, released)
        silent_from = max(start, self._launch_times[launched - 1]) if launched else start
        if released - silent_from < _SILENT_SHARE * (released - start):
            return None
        delays = [min(released - frontiers.end(source), 0) for source in sources]
        return HostWait(call.start, silent_from, released, sources, delays)

    def _sources(self, call: WaitingCall) -> list[Awaited]:
        frontiers = self._frontiers
        if call.kind == "blocking_copy":
            event = self._event_of.get(call.call)
            # An upload that the driver has copied aside returns before it runs.
            return [] if event is None or self._queues.start[event] > call.end + LONGEST_DELAY_NS else [Awaited(event)]
        if call.is_idle:
            return []
        if call.kind == "event_sync":
            return self._of_event(call)
        if call.stream is not None:
            return frontiers.at(call.stream, call.start)
        every = [frontiers.at(stream, call.start) for stream in frontiers.streams]
        done = [sources for sources in every if frontiers.are_done(sources[:1], call.end)]
        if call.kind == "free":  # cudaFree waits for the whole device, and other ways to free for nothing
            return [sources[0] for sources in done] if len(done) == len(every) else []
        if call.kind == "device_sync":
            has_one_device = len({device for device, _ in self._queues.stream_ids}) == 1
            return [sources[0] for sources in (every if has_one_device else done)]
        return every[0] if len(every) == 1 else self._of_unnamed_stream(call, done)

    def _of_unnamed_stream(self, call: WaitingCall, done: list[list[Awaited]]) -> list[Awaited]:
        """The stream that ended while the host waited; if none did, the one that got work last."""
        frontiers = self._frontiers
        ended = [sources for sources in done if frontiers.end(sources[0]) > call.start]
        found = max(ended or done, key=lambda own: (frontiers.end if ended else frontiers.issued)(own[0]), default=[])
        return [source for source in found if frontiers.are_done([source], call.end)]

    def _of_event(self, call: WaitingCall) -> list[Awaited]:
        frontiers = self._frontiers
        if call.awaited_stream is not None:
            return frontiers.of_event(call.awaited_stream, call.recorded_at)
        if call.start < self._sample.earlier_done <= call.end + LONGEST_DELAY_NS:  # it waited for the step before
            lasts = (frontiers.last(stream, self._sample.host_start - 1) for stream in frontiers.streams)
            return [max(lasts, key=frontiers.end)]
        return []

    def _shown_by_timing(self, call: WaitingCall, known: list[Awaited]) -> Awaited | None:
        """If the call blocked for longer than its known sources explain: the work that ended last within it."""
        frontiers = self._frontiers
        explained = max([call.start, *map(frontiers.end, known)])
        if call.end - explained <= LONGEST_DELAY_NS:
            return None
        found = filter(None, (frontiers.last_done(stream, call.start, call.end) for stream in frontiers.streams))
        return max((source for source in found if frontiers.end(source) > explained), key=frontiers.end, default=None)

    def _joined(self, call: WaitingCall, sources: list[Awaited], joins: int) -> list[Awaited]:
        frontiers = self._frontiers
        lasts = (frontiers.last(stream, call.start) for stream in frontiers.streams)
        others = [last for last in lasts if last not in sources and frontiers.are_done([last], call.end)]
        joined = sorted(others, key=frontiers.end, reverse=True)[:joins]
        self.inferred += len(joined)
        return joined
