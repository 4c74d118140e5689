"""What the host waited for in a sync, a blocking copy or a free."""

from bisect import bisect_right
from functools import cached_property
from typing import NamedTuple

from analyze.analysis.common import LONGEST_DELAY_NS
from analyze.analysis.replay.calls import WaitingCall
from analyze.analysis.replay.frontiers import Awaited, Frontiers
from analyze.analysis.replay.queues import Queues
from analyze.analysis.replay.sample import Sample
from analyze.analysis.replay.threads import Threads
from analyze.model.indices import as_list


class HostWait(NamedTuple):
    call_start: int
    blocked_from: int
    released: int  # when its sources were done. The rest of the call is the host's own time
    sources: list[Awaited]
    delays: list[int]  # from each one's end; negative where the call returned before it


class Syncs:
    """Takes the calls in the order in which they were made."""

    def __init__(self, queues: Queues, frontiers: Frontiers, sample: Sample, threads: Threads) -> None:
        self._queues, self._frontiers, self._sample, self._threads = queues, frontiers, sample, threads
        self._launch_times = as_list(queues.issued[queues.order])
        self._run_starts: list[int] = sample.run_starts.tolist()
        self._has_one_device = len({device for device, _ in queues.stream_ids}) == 1
        self.inferred = 0

    def launches_between(self, start: int, end: int) -> bool:
        return bisect_right(self._launch_times, end) > bisect_right(self._launch_times, start)

    def wait(self, call: WaitingCall, joins: int) -> HostWait | None:
        """`joins` counts the waits of unknown streams just before the call, which gather other streams into its own."""
        frontiers = self._frontiers
        sources = self._sources(call)
        if call.kind in ("sync", "event_sync") and (shown := self._shown_by_timing(call, sources)):
            sources.append(shown)
        if not sources:
            return None
        if joins and call.kind == "sync":
            sources += self._joined(call, sources, joins)
        start = frontiers.issued(sources[0]) if call.kind == "blocking_copy" else call.start
        # Whatever blocked the host before a run's first step began was work of the step before.
        last_done = max(self._earlier_done(call), *map(frontiers.end, sources))
        released = max(min(last_done, call.end, self._sample.host_end), start)
        if call.thread in self._threads.aside:
            if all(self._threads.of_events[source.event] == call.thread for source in sources):
                return None  # a prefetcher that waits for its own copy holds up nothing but itself
            # A scheduler that waits for a worker's results holds it up, once that has run out of work.
            launched = bisect_right(self._launch_times, released)
            start = max(start, self._launch_times[launched - 1]) if launched else start
        delays = [min(released - frontiers.end(source), 0) for source in sources]
        return HostWait(call.start, start, released, sources, delays)

    @cached_property
    def _event_of(self) -> dict[int, int]:
        """By call."""
        return dict(zip(self._queues.call.tolist(), range(len(self._queues)), strict=True))

    def _run(self, call: WaitingCall) -> int:
        return bisect_right(self._run_starts, call.start) - 1

    def _earlier_done(self, call: WaitingCall) -> int:
        return int(self._sample.run_earlier_done[self._run(call)])

    def _sources(self, call: WaitingCall) -> list[Awaited]:
        frontiers = self._frontiers
        if call.kind == "blocking_copy":
            return self._of_copy(call)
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
            return [sources[0] for sources in (every if self._has_one_device else done)]
        return every[0] if len(every) == 1 else self._of_unnamed_stream(call, done)

    def _of_copy(self, call: WaitingCall) -> list[Awaited]:
        """An upload that the driver has copied aside returns before it runs."""
        event = self._event_of.get(call.call)
        return [] if event is None or self._queues.start[event] > call.end + LONGEST_DELAY_NS else [Awaited(event)]

    def _of_unnamed_stream(self, call: WaitingCall, done: list[list[Awaited]]) -> list[Awaited]:
        """The stream that ended while the host waited; if none did, the one that got work last."""
        frontiers = self._frontiers
        ended = [sources for sources in done if frontiers.end(sources[0]) > call.start]
        found = max(ended or done, key=lambda own: (frontiers.end if ended else frontiers.issued)(own[0]), default=[])
        return [source for source in found if frontiers.are_done([source], call.end)]

    def _of_event(self, call: WaitingCall) -> list[Awaited]:
        """Without a record: the thread's last event, on the stream that got work before it, if done in time."""
        frontiers = self._frontiers
        if call.awaited_stream is not None:
            return frontiers.of_event(call.awaited_stream, call.recorded_at)
        recorded = filter(None, (frontiers.of_event(stream, call.recorded_at) for stream in frontiers.streams))
        guess = max(recorded, key=lambda sources: frontiers.issued(sources[0]), default=[])
        if guess and frontiers.are_done(guess, call.end):
            self.inferred += call.recorded_at >= self._sample.host_start  # no trace records what came before it
            return guess
        if call.start < self._earlier_done(call) <= call.end + LONGEST_DELAY_NS:  # it waited for the step before
            before = self._run_starts[self._run(call)] - 1
            return [max((frontiers.last(stream, before) for stream in frontiers.streams), key=frontiers.end)]
        return []

    def _shown_by_timing(self, call: WaitingCall, known: list[Awaited]) -> Awaited | None:
        """If the call blocked for longer than its known sources explain: the work that ended last within it."""
        frontiers, shown = self._frontiers, None
        explained = max([call.start, *map(frontiers.end, known)])
        for done_by in (call.end, call.end + LONGEST_DELAY_NS):  # the second for a GPU whose clock is late
            if call.end - explained > LONGEST_DELAY_NS:
                found = filter(None, (frontiers.last_done(stream, call.start, done_by) for stream in frontiers.streams))
                if (latest := max(found, key=frontiers.end, default=None)) and frontiers.end(latest) > explained:
                    shown, explained = latest, frontiers.end(latest)
        return shown

    def _joined(self, call: WaitingCall, sources: list[Awaited], joins: int) -> list[Awaited]:
        frontiers = self._frontiers
        lasts = (frontiers.last(stream, call.start) for stream in frontiers.streams)
        others = [last for last in lasts if last not in sources and frontiers.are_done([last], call.end)]
        joined = sorted(others, key=frontiers.end, reverse=True)[:joins]
        self.inferred += len(joined)
        return joined
