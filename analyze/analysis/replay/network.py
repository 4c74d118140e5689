"""The graph as weighted edges, and the loop that runs it."""

from typing import NamedTuple

import numpy as np

from analyze.analysis.replay.graph import StepGraph
from analyze.model.indices import NO_ROW, Floats, Index, Mask, as_list, rows_of

HOST, STREAM, LAUNCH, STREAM_WAIT, HOST_WAIT = range(5)  # the kinds of edge, in the order in which they are laid out
_WARM_ROUNDS = 2  # the first fills the queues, and the second shows whether all is steady
_MEASURED_ROUNDS = 4  # otherwise; even, since a loop with two buffers repeats every other round
_STEADY = 1e-4  # of a round


class Durations(NamedTuple):
    host: Floats  # the host's work from its start until each moment
    gpu: Floats  # of each event
    gap: Floats  # before each event
    waits: Mask  # which of `StepGraph.host_waits` still hold


class Network:
    """Its nodes are the moments at which the host may wait, and the ends of *runs* of events.

    Nothing enters or leaves a run in its middle except by a launch, so numpy can sum it up, and the loop in Python has
    few edges left. With `every_event`, each moment and each event is a node.
    """

    def __init__(self, graph: StepGraph, every_event: bool = False) -> None:
        self._graph = graph
        queues, between, syncs = graph.queues, graph.stream_waits, graph.host_waits
        is_junction = np.full(len(graph.moments), every_event)
        is_junction[[0, -1]] = is_junction[syncs.target] = True
        self.junctions = np.flatnonzero(is_junction)
        junction_of = np.cumsum(is_junction) - 1
        self._junction = junction_of[graph.launched_at]  # of each event: the last one up to its launch

        opens = queues.is_first | (np.diff(self._junction, prepend=0) != 0) | every_event
        opens[between.target] = True
        closes = np.roll(opens, -1)
        closes[between.source] = closes[syncs.source] = True
        self.lasts = np.flatnonzero(closes)
        self._firsts = np.concatenate([[0], self.lasts + 1])[:-1]
        self._run = np.cumsum(closes) - closes

        hosts, runs = np.arange(len(self.junctions)), len(self.junctions) + np.arange(len(self.lasts))
        self.nodes = len(hosts) + len(runs)
        node_of = runs[self._run]
        previous = runs - 1
        previous[queues.is_first[self._firsts]] = node_of[np.array(queues.bounds[1:], dtype=np.int64) - 1]
        self._launched = np.flatnonzero(np.logical_or.reduceat(_may_wait_for_launch(graph), self._firsts))  # runs
        edges = [
            (np.roll(hosts, 1), hosts, hosts == 0),
            (previous, runs, queues.is_first[self._firsts]),
            (self._junction[self._firsts[self._launched]], runs[self._launched], np.zeros(len(self._launched), bool)),
            (node_of[between.source], node_of[between.target], between.crosses_rounds),
            (node_of[syncs.source], junction_of[syncs.target], syncs.crosses_rounds),
        ]
        source, target, crosses = (np.concatenate(column) for column in zip(*edges, strict=True))
        kind = np.repeat(np.arange(len(edges), dtype=np.int8), [len(part[0]) for part in edges])
        # Edges from the round before come first, and then all by the time at which their target was launched.
        moment = np.concatenate([self.junctions, graph.launched_at[self.lasts]])
        position = np.concatenate([np.full(len(hosts), -1), queues.position[self.lasts]])
        self._order = np.lexsort((position[target], moment[target], ~crosses))
        self.source, self.target, self.kind = source[self._order], target[self._order], kind[self._order]
        self.crossing = int(crosses.sum())

    def weights(self, durations: Durations) -> Floats:
        """How long after its source each edge's target can be done."""
        graph, firsts, lasts = self._graph, self._firsts, self.lasts
        at_junctions = durations.host[self.junctions]
        done = np.cumsum(durations.gpu + durations.gap)
        left = done[lasts][self._run] - done + durations.gpu  # from each event's start to its run's end
        launched = durations.host[graph.launched_at] - at_junctions[self._junction]
        weights = [
            np.diff(at_junctions, prepend=0),
            left[firsts] + durations.gap[firsts],
            np.maximum.reduceat(launched + graph.latency + left, firsts)[self._launched],
            left[graph.stream_waits.target] + graph.stream_waits.delay,
            np.where(durations.waits, graph.host_waits.delay, -np.inf),
        ]
        return np.concatenate(weights)[self._order]

    def next_round(self, before: Floats, weights: Floats) -> Floats:
        """When each node is done, given when it was in the round before."""
        done, crossing, rest = np.full(self.nodes, -np.inf), slice(self.crossing), slice(self.crossing, None)
        np.maximum.at(done, self.target[crossing], before[self.source[crossing]] + weights[crossing])
        times = as_list(done)
        for source, target, weight in rows_of(self.source[rest], self.target[rest], weights[rest]):
            time = times[source] + weight
            if time > times[target]:  # twice as quick as max()
                times[target] = time
        return done

    def steady_rounds(self, weights: Floats) -> tuple[float, list[Floats]]:
        """The time of a round once the loop has settled, and the times of the rounds that were run."""
        times = np.zeros(self.nodes)
        rounds: list[Floats] = []
        while len(rounds) < _WARM_ROUNDS + _MEASURED_ROUNDS:
            times = self.next_round(times, weights)
            rounds.append(times)
            if len(rounds) >= _WARM_ROUNDS:
                advance = rounds[-1] - rounds[-2]
                if advance.max() - advance.min() <= _STEADY * advance.max():
                    return float(advance.max()), rounds
        # A host that nothing holds back runs ever further ahead, so the slowest part sets the pace.
        return float((rounds[-1] - rounds[_WARM_ROUNDS - 1]).max() / _MEASURED_ROUNDS), rounds

    def period(self, durations: Durations) -> float:
        return self.steady_rounds(self.weights(durations))[0]

    def once(self, durations: Durations) -> float:
        """One round, from the state in which the trace has the sample begin."""
        sample, queues = self._graph.sample, self._graph.queues
        backlog = float(sample.earlier_done - sample.host_start)
        # The step before is taken to have ended as the sample's last does.
        ended: Index = np.minimum(queues.end[self.lasts] - sample.done, 0)
        before = np.concatenate([np.zeros(len(self.junctions)), backlog + ended], dtype=np.float64)
        return float(self.next_round(before, self.weights(durations)).max()) - backlog


def _may_wait_for_launch(graph: StepGraph) -> Mask:
    """All events but those, as in a graph, that the same launch lets start no later than the one before them."""
    is_other_launch = np.diff(graph.launched_at, prepend=NO_ROW) != 0
    found: Mask = graph.queues.is_first | is_other_launch | (graph.latency > np.roll(graph.latency, 1))
    return found
