"""What a stream has to finish before it reaches a given point of the host's time."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from analyze.analysis.replay.queues import Queues
from analyze.analysis.replay.sample import Sample
from analyze.model.indices import as_list

CLOCK_SLACK_NS = 2000  # the host's and the GPU's clocks differ by this much, and old traces round to microseconds


class Awaited(NamedTuple):
    """An event that something waits for."""

    event: int
    is_earlier_round: bool = False


class Frontiers:
    """A stream's frontier is its last event, and whatever it has since been made to wait for."""

    def __init__(self, queues: Queues, sample: Sample) -> None:
        self._sample = sample
        self._bounds = queues.bounds
        self._issued: Sequence[int] = as_list(queues.issued)
        self._start: Sequence[int] = as_list(queues.start)
        self._end: Sequence[int] = as_list(queues.end)
        # By a stream's last event: from when on it also awaits which event of each other stream.
        self._awaited: defaultdict[Awaited, list[tuple[int, dict[int, Awaited]]]] = defaultdict(list)
        self.streams = range(len(queues.stream_ids))

    def last(self, stream: int, time: int) -> Awaited:
        """The last event that was launched on it by then."""
        first, after = self._bounds[stream], self._bounds[stream + 1]
        following = bisect_right(self._issued, time, first, after)
        return Awaited(following - 1) if following > first else Awaited(after - 1, is_earlier_round=True)

    def following(self, stream: int, time: int) -> int | None:
        """The first event that is launched on it afterwards; None if that is in the next round."""
        first, after = self._bounds[stream], self._bounds[stream + 1]
        found = bisect_right(self._issued, time, first, after)
        return found if found < after else None

    def at(self, stream: int, time: int) -> list[Awaited]:
        last = self.last(stream, time)
        changes = self._awaited.get(last, [])
        made = bisect_right(changes, time, key=lambda change: change[0])
        return [last, *changes[made - 1][1].values()] if made else [last]

    def of_event(self, stream: int, recorded_at: int) -> list[Awaited]:
        """What an event stands for. One from before the sample stands for the same place in the round before."""
        start, end = self._sample.host_start, self._sample.host_end
        if recorded_at >= start:
            return self.at(stream, recorded_at)
        last = self.last(stream, recorded_at + end - start)
        return [] if last.is_earlier_round else [Awaited(last.event, is_earlier_round=True)]

    def make_wait(self, stream: int, time: int, sources: list[Awaited]) -> None:
        changes = self._awaited[self.last(stream, time)]
        latest = dict(changes[-1][1]) if changes else {}
        for source in sources:
            if (other := bisect_right(self._bounds, source.event) - 1) != stream:
                latest[other] = max(source, latest.get(other, source), key=self.issued)
        changes.append((time, latest))

    def end(self, source: Awaited) -> int:
        """When it ended in the trace. Of the round before, we know only when all of it was done."""
        if source.is_earlier_round:
            return min(self._end[source.event] - self._sample.length, self._sample.earlier_done)
        return self._end[source.event]

    def issued(self, source: Awaited) -> int:
        return self._issued[source.event] - (self._sample.length if source.is_earlier_round else 0)

    def next_start(self, stream: int, time: int) -> int:
        """When the work that is launched on it afterwards began."""
        found = self.following(stream, time)
        return self._start[self._bounds[stream]] + self._sample.length if found is None else self._start[found]

    def are_done(self, sources: list[Awaited], time: int) -> bool:
        return all(self.end(source) <= time + CLOCK_SLACK_NS for source in sources)

    def last_done(self, stream: int, launched_by: int, done_by: int) -> Awaited | None:
        """The last event of this round that was launched by the one time, and had ended by the other."""
        first, after = self._bounds[stream], self._bounds[stream + 1]
        launched = bisect_right(self._issued, launched_by, first, after)
        done = bisect_right(self._end, done_by + CLOCK_SLACK_NS, first, launched)
        return Awaited(done - 1) if done > first else None
