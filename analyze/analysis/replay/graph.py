"""The dependencies of the sample's steps, with the durations that the trace gives them."""

from typing import NamedTuple

import numpy as np

from analyze.analysis.common import LONGEST_DELAY_NS
from analyze.analysis.replay.calls import waiting_calls
from analyze.analysis.replay.launch_queue import launch_queue
from analyze.analysis.replay.queues import Queues, line_up
from analyze.analysis.replay.sample import Sample, choose_sample
from analyze.analysis.replay.stream_waits import StreamWait
from analyze.analysis.replay.syncs import HostWait
from analyze.analysis.replay.threads import find_threads
from analyze.analysis.replay.waits import find_waits
from analyze.analysis.scope import Scope
from analyze.model.indices import NO_ROW, Floats, Index, Mask, exists
from analyze.model.intervals import Intervals

_QUEUE_STRIDE = 32  # launches between two checks for room in the queue: 3% of its depth


class Dependencies(NamedTuple):
    """Each makes a target wait for the end of a GPU event."""

    source: Index
    target: Index
    delay: Floats
    crosses_rounds: Mask
    call_start: Index  # of the sync; `NO_ROW` if no change to the code can remove the wait

    @classmethod
    def of(cls, rows: list[tuple[int, int, float, bool, int]]) -> "Dependencies":
        source, target, delay, crosses_rounds, call_start = zip(*rows, strict=True) if rows else ((),) * 5
        return cls(
            np.array(source, dtype=np.int64),
            np.array(target, dtype=np.int64),
            np.array(delay, dtype=np.float64),
            np.array(crosses_rounds, dtype=bool),
            np.array(call_start, dtype=np.int64),
        )


class StepGraph(NamedTuple):
    """The host is one chain of *moments*: its start, each launch, the end of each wait, and its end.

    All threads that launch work are in that chain, in their traced order. That holds the hand-over between the main
    thread and autograd's, and Python threads take turns in any case.
    """

    sample: Sample
    queues: Queues
    moments: Index  # when each was in the trace
    blocked: Intervals  # the host waited for the GPU, or was in steps that are left out; all its other time is work
    launched_at: Index  # the moment of each event
    latency: Floats  # from that to its start; minus infinity without a launch record
    gap: Floats  # from the end of the event before it in its stream
    stream_waits: Dependencies  # whose targets are events
    host_waits: Dependencies  # whose targets are moments
    inferred_waits: int

    @property
    def unexplained_ns(self) -> float:
        """The most that one stream waits for nothing that the trace shows."""
        waits = np.where(self.gap > LONGEST_DELAY_NS, self.gap, 0)
        return float(np.bincount(self.queues.stream, waits).max(initial=0))


def step_graph(scope: Scope) -> StepGraph:
    sample = choose_sample(scope)
    queues = line_up(scope, sample)
    threads = find_threads(scope, queues)
    waits = find_waits(waiting_calls(scope, sample, queues, threads), queues, sample, threads)
    queue = launch_queue(scope, sample)

    launch_times = np.unique(queues.issued[exists(queues.call)])
    wait_times = np.array([wait.released for wait in waits.of_host], dtype=np.int64)
    times = np.concatenate([[sample.host_start], launch_times, wait_times, [sample.host_end]])
    order = np.argsort(times, kind="stable")  # a copy's launch stays before the wait for it
    place = np.argsort(order)
    launched_at = place[launch_times.searchsorted(queues.issued, side="right")]

    host_waits = [
        *_syncs(waits.of_host, place[1 + len(launch_times) : -1].tolist()),
        *_room_in_queue(queues, launched_at, queue.depth),
        *((after - 1, len(times) - 1, 0.0, False, NO_ROW) for after in queues.bounds[1:] if sample.stands_alone),
    ]
    blocked_from = np.array([wait.blocked_from for wait in waits.of_host], dtype=np.int64)
    latency, gap, stream_waits = _delays(queues, sample, waits.of_streams)
    return StepGraph(
        sample=sample,
        queues=queues,
        moments=times[order],
        blocked=Intervals.union(blocked_from, wait_times) | queue.blocked | sample.skipped,
        launched_at=launched_at,
        latency=latency,
        gap=gap,
        stream_waits=stream_waits,
        host_waits=Dependencies.of(host_waits),
        inferred_waits=waits.inferred,
    )


def _syncs(waits: list[HostWait], moments: list[int]) -> list[tuple[int, int, float, bool, int]]:
    return [
        (source.event, moment, delay, source.is_earlier_round, wait.call_start)
        for wait, moment in zip(waits, moments, strict=True)
        for source, delay in zip(wait.sources, wait.delays, strict=True)
    ]


def _room_in_queue(queues: Queues, launched_at: Index, depth: int) -> list[tuple[int, int, float, bool, int]]:
    """A queue that holds a whole round of a stream's launches never limits the loop."""
    found = []
    for first, after in zip(queues.bounds, queues.bounds[1:], strict=False):
        # A graph takes one place, which its last event gives back.
        lasts = first + np.flatnonzero(np.diff(launched_at[first:after], append=NO_ROW))
        for launch in range(0, len(lasts), _QUEUE_STRIDE) if len(lasts) > depth else ():
            holder = launch - depth // _QUEUE_STRIDE * _QUEUE_STRIDE - 1
            found.append((int(lasts[holder]), int(launched_at[lasts[launch]]), 0.0, holder < 0, NO_ROW))
    return found


def _delays(queues: Queues, sample: Sample, waits: list[StreamWait]) -> tuple[Floats, Floats, Dependencies]:
    """An event starts the usual delay after each thing that it waits for, and exactly as traced after the last."""
    found = Dependencies.of([(source, target, 0.0, crosses, NO_ROW) for source, target, crosses in waits])
    since_source = np.where(found.crosses_rounds, np.inf, queues.start[found.target] - queues.end[found.source])
    since_launch, since_previous = queues.since_launch, queues.since_previous
    latency = np.minimum(since_launch, queues.usual_latency)
    gap = np.minimum(since_previous, queues.usual_gap)
    delay = np.minimum(since_source, queues.usual_gap)

    after_launch, after_previous = since_launch - latency, since_previous - gap
    late = np.minimum(after_launch, after_previous)
    np.minimum.at(late, found.target, since_source - delay)
    # A stream's first event of a run may have waited for the step before, for which the replay has another.
    run = sample.run_at(queues.issued)
    after_earlier = np.maximum(queues.start - sample.run_earlier_done[run] - queues.usual_gap, 0)
    late = np.where(queues.is_first | (run != np.roll(run, 1)), np.minimum(late, after_earlier), late)
    # A long wait for nothing that the trace shows stays, whatever else gets faster.
    unexplained = np.where(late > LONGEST_DELAY_NS, late, 0)
    latency += np.where(after_launch == late, late, unexplained)
    gap += np.where(after_previous == late, late, unexplained)
    delay += np.where(since_source - delay == late[found.target], late[found.target], unexplained[found.target])
    latency[~exists(queues.call)] = -np.inf
    return latency, gap, Dependencies(found.source, found.target, delay, found.crosses_rounds, found.call_start)
