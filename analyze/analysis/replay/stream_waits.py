"""Which stream waits for which: as the trace records it, else as its timing shows, else by a guess."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from analyze.analysis.common import LONGEST_DELAY_NS
from analyze.analysis.replay.calls import WaitingCall
from analyze.analysis.replay.frontiers import CLOCK_SLACK_NS, Awaited, Frontiers
from analyze.analysis.replay.queues import Queues
from analyze.model.indices import NO_ROW, no_rows

_LATE_NS = 10_000  # the way from a launch to its start varies by less, so work that is later waited for something
_MAIN_SHARE = 0.6  # of all launches; a stream with more is the main one, which the others fork from and rejoin


class StreamWait(NamedTuple):
    source: int  # an event
    target: int  # the first event of another stream that cannot start before it has ended
    crosses_rounds: bool


class StreamWaits:
    """Takes the calls in the order in which they were made."""

    def __init__(self, queues: Queues, frontiers: Frontiers) -> None:
        self._queues = queues
        self._frontiers = frontiers
        self._seen = _seen_in_timing(queues)  # by target, until a call accounts for it
        self._found: set[StreamWait] = set()
        self._known: defaultdict[int, dict[int, int]] = defaultdict(dict)  # the latest that a stream awaited of another
        self._has_main_stream = np.diff(queues.bounds).max(initial=0) > _MAIN_SHARE * len(queues)
        self.inferred = 0

    def add(self, call: WaitingCall) -> None:
        frontiers = self._frontiers
        if call.is_idle or len(frontiers.streams) < 2:
            return
        if call.stream is not None and (sources := self._recorded(call, call.stream)) is not None:
            self._link(call.stream, call.start, sources)
        elif not self.add_if_shown(call):
            self._infer(call, self._guessed(call))

    def add_if_shown(self, call: WaitingCall) -> bool:
        """Only if the trace's timing shows what waited for what."""
        return self._infer(call, self._shown_by_timing(call))

    def _infer(self, call: WaitingCall, found: tuple[int, list[Awaited]] | None) -> bool:
        if found is None:
            return False
        stream, sources = found
        self._link(stream, call.start, sources)
        self.inferred += 1
        return True

    def finish(self) -> list[StreamWait]:
        """With those that no call accounts for: inside graphs, or in a trace that lacks such calls."""
        unaccounted = {StreamWait(source, target, False) for target, source in self._seen.items()}
        unaccounted |= _graph_joins(self._queues)
        self.inferred += len(unaccounted)
        return sorted(self._found | unaccounted)

    def _link(self, stream: int, time: int, sources: list[Awaited]) -> None:
        self._frontiers.make_wait(stream, time, sources)
        following = self._frontiers.following(stream, time)
        target = self._queues.bounds[stream] if following is None else following
        for event, is_earlier_round in sources:
            source_stream = int(self._queues.stream[event])
            if source_stream == stream or (is_earlier_round and following is None):
                continue
            self._found.add(StreamWait(event, target, is_earlier_round or following is None))
            if not is_earlier_round:
                self._known[stream][source_stream] = max(event, self._known[stream].get(source_stream, NO_ROW))
                if self._seen.get(target) == event:
                    del self._seen[target]

    def _recorded(self, call: WaitingCall, stream: int) -> list[Awaited] | None:
        """With two streams, the one that waits settles the other, unless the timing says otherwise."""
        frontiers = self._frontiers
        if call.awaited_stream is not None:
            return frontiers.of_event(call.awaited_stream, call.recorded_at)
        if len(frontiers.streams) > 2 or call.is_relayed:
            return None
        sources = frontiers.at(1 - stream, call.recorded_at)
        return sources if frontiers.are_done(sources, frontiers.next_start(stream, call.start)) else None

    def _waiting_streams(self, call: WaitingCall) -> list[int]:
        """Those that may be the one that waits, the one that gets work soonest first."""
        if call.stream is not None:
            return [call.stream]
        following = ((self._frontiers.following(stream, call.start), stream) for stream in self._frontiers.streams)
        soon = sorted((self._queues.position[event], stream) for event, stream in following if event is not None)
        return [stream for _, stream in soon]

    def _shown_by_timing(self, call: WaitingCall) -> tuple[int, list[Awaited]] | None:
        frontiers = self._frontiers
        for stream in self._waiting_streams(call) if self._seen else ():
            following = frontiers.following(stream, call.start)
            event = None if following is None else self._seen.get(following)
            if event is not None and frontiers.issued(Awaited(event)) <= call.start:
                awaited = frontiers.at(int(self._queues.stream[event]), call.recorded_at)
                fits = awaited[0] == Awaited(event) and frontiers.are_done(awaited, frontiers.end(Awaited(event)))
                return stream, awaited if fits else [Awaited(event)]
        return None

    def _guessed(self, call: WaitingCall) -> tuple[int, list[Awaited]] | None:
        """Code waits just before it uses a stream: for the one that it has just used, or to rejoin the main one."""
        frontiers = self._frontiers
        for stream in self._waiting_streams(call)[:1]:
            began = frontiers.next_start(stream, call.start)
            latest_first = sorted(
                (frontiers.at(other, call.recorded_at) for other in frontiers.streams),
                key=lambda sources: -frontiers.issued(sources[0]),
            )
            is_open = call.stream is not None or self._has_main_stream
            for sources in latest_first if is_open else latest_first[:1]:
                if frontiers.are_done(sources, began) and self._is_new(stream, sources[0]):
                    return stream, sources
        return None

    def _is_new(self, stream: int, source: Awaited) -> bool:
        """The stream does not follow it already."""
        source_stream = int(self._queues.stream[source.event])
        known = self._known[stream].get(source_stream, NO_ROW)
        return source_stream != stream and (known == NO_ROW if source.is_earlier_round else known < source.event)


def _graph_joins(queues: Queues) -> set[StreamWait]:
    """A branch of a graph that held nothing up has joined the others by the graph's last event at the latest."""
    is_last = (np.diff(queues.call, append=NO_ROW) != 0) | np.roll(queues.is_first, -1)
    branches: defaultdict[int, list[int]] = defaultdict(list)  # the last event of each, by call
    for event in np.flatnonzero(is_last & queues.is_replayed).tolist():
        branches[int(queues.call[event])].append(event)
    joins = set()
    for lasts in branches.values():
        final = max(lasts, key=lambda event: queues.position[event])
        joins |= {
            StreamWait(last, final, False)
            for last in lasts
            if last != final and queues.end[last] <= queues.start[final]
        }
    return joins


def _seen_in_timing(queues: Queues) -> dict[int, int]:
    """For each event that began late, and just as one of another stream ended: that one."""
    lateness = queues.lateness
    late = np.flatnonzero(lateness > _LATE_NS)
    start, best, best_end = queues.start[late], no_rows(len(late)), np.zeros(len(late), dtype=np.int64)
    earliest = start - np.minimum(lateness[late], LONGEST_DELAY_NS).astype(np.int64)
    for stream, (first, after) in enumerate(zip(queues.bounds, queues.bounds[1:], strict=False)):
        ended = queues.end[first:after].searchsorted(start + CLOCK_SLACK_NS // 2, side="right")
        launched = queues.position[first:after].searchsorted(queues.position[late])
        event = first + np.minimum(ended, launched) - 1
        end = queues.end[event]
        is_better = (event >= first) & (queues.stream[late] != stream) & (end > np.maximum(earliest, best_end))
        best, best_end = np.where(is_better, event, best), np.where(is_better, end, best_end)
    is_found = best != NO_ROW
    return dict(zip(late[is_found].tolist(), best[is_found].tolist(), strict=True))
