"""The graph as weighted edges, and the loop that runs it."""

from typing import NamedTuple

import numpy as np

from analyze.analysis.replay.graph import StepGraph
from analyze.model.indices import Floats, Index, Mask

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
        edges = [
            (np.roll(hosts, 1), hosts, hosts == 0),
            (previous, runs, queues.is_first[self._firsts]),
            (self._junction[self._firsts], runs, np.zeros(len(runs), dtype=bool)),
            (node_of[between.source], node_of[between.target], between.crosses_rounds),
            (node_of[syncs.source], junction_of[syncs.target], syncs.crosses_rounds),
        ]
        source, target, crosses = (np.concatenate(column) for column in zip(*edges, strict=True))
        kind = np.repeat(np.arange(len(edges)), [len(part[0]) for part in edges])
        # Edges from the round before come first, and then all by the time at which their target was launched.
        moment = np.concatenate([self.junctions, graph.launched_at[self.lasts]])
        position = np.concatenate([np.full(len(hosts), -1), queues.position[self.lasts]])
        self._order = np.lexsort((position[target], moment[target], ~crosses))
        self.source, self.target, self.kind = source[self._order], target[self._order], kind[self._order]
        self.crossing = int(crosses.sum())
        self._sources: list[int] = self.source.tolist()
        self._targets: list[int] = self.target.tolist()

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
            np.maximum.reduceat(launched + graph.latency + left, firsts) if len(firsts) else left,
            left[graph.stream_waits.target] + graph.stream_waits.delay,
            np.where(durations.waits, graph.host_waits.delay, -np.inf),
        ]
        return np.concatenate(weights)[self._order]

    def next_round(self, before: list[float], weights: list[float]) -> list[float]:
        """When each node is done, given when it was in the round before."""
        times, crossing = [-np.inf] * self.nodes, self.crossing
        for source, target, weight in zip(self._sources[:crossing], self._targets, weights, strict=False):
            times[target] = max(times[target], before[source] + weight)
        edges = zip(self._sources[crossing:], self._targets[crossing:], weights[crossing:], strict=True)
        for source, target, weight in edges:
            time = times[source] + weight
            if time > times[target]:  # twice as quick as max()
                times[target] = time
        return times

    def steady_rounds(self, weights: Floats) -> tuple[float, list[Floats]]:
        """The time of a round once the loop has settled, and the times of the rounds that were run."""
        listed, times = weights.tolist(), [0.0] * self.nodes
        rounds: list[Floats] = []
        while len(rounds) < _WARM_ROUNDS + _MEASURED_ROUNDS:
            times = self.next_round(times, listed)
            rounds.append(np.array(times))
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
        before = [0.0] * len(self.junctions) + (backlog + ended).tolist()
        return max(self.next_round(before, self.weights(durations).tolist())) - backlog
