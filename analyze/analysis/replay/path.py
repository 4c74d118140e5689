"""The critical path of the loop once it is steady, and the slack of all that is off it."""

import numpy as np
from msgspec import Struct

from analyze.analysis.replay.graph import StepGraph
from analyze.analysis.replay.network import HOST, HOST_WAIT, LAUNCH, Durations, Network
from analyze.model.indices import Floats, Index, as_list, rows_of

_BACKWARD_ROUNDS = 2  # slack can lie in the next round, as when the host is ahead at the end of this one


class CriticalPath(Struct, frozen=True):
    """Shares are 1 on the path and 0 off it, and between if the path takes turns over several rounds."""

    host: Floats  # the share of the stretch that ends at each moment
    gpu: Floats  # of each event
    delay: Floats  # before each event: the path's time on its way there, which is no one's work
    after_launch: Floats  # the part of that which followed the event's launch
    host_slack: Floats  # how much longer each could take in every step, and the loop take no longer
    gpu_slack: Floats


def critical_path(network: Network, graph: StepGraph, durations: Durations, with_slack: bool) -> CriticalPath:
    """The network has a node for every event. Without slack, which takes as long as all the rest, that is 0."""
    weights = network.weights(durations)
    period, rounds = network.steady_rounds(weights)
    before, times = rounds[-2:]
    crosses = np.arange(len(weights)) < network.crossing
    arrival = np.where(crosses, before[network.source], times[network.source]) + weights
    cycle = _slowest_cycle(network, arrival, int((times - before).argmax()))
    share = 1 / max(int(crosses[cycle].sum()), 1)

    moments = len(graph.moments)
    kind, target = network.kind[cycle], network.target[cycle]
    on_gpu = (kind != HOST) & (kind != HOST_WAIT)
    events = target[on_gpu] - moments
    delays = (weights[cycle][on_gpu] - durations.gpu[events]) * share

    def by_event(values: Floats | float) -> Floats:
        found = np.zeros(len(graph.queues))
        found[events] = values
        return found

    host = np.zeros(moments)
    host[target[kind == HOST]] = share
    slack = np.zeros(network.nodes)
    if with_slack:
        spare, is_host = times[network.target] - arrival, network.kind == HOST
        slack = _slack(network, spare, target)
        slack[network.target[is_host]] += spare[is_host]  # work that ends in a sync can also grow by that wait
        slack = np.minimum(slack, _unused(graph, durations, period))
    after_launch = by_event(np.where(kind[on_gpu] == LAUNCH, delays, 0))
    return CriticalPath(host, by_event(share), by_event(delays), after_launch, slack[:moments], slack[moments:])


def _slowest_cycle(network: Network, arrival: Floats, node: int) -> Index:
    """Goes back from a node along what held each one up, until it comes round. Returns the edges of that circle."""
    by_arrival = np.lexsort((-network.kind, arrival, network.target))  # of equals, the node's own chain
    last = by_arrival[np.diff(network.target[by_arrival], append=network.nodes) != 0]
    previous, visits = as_list(network.source[last]), bytearray(network.nodes)
    while visits[node] < 2:  # the way to the circle is walked once, and the circle twice
        visits[node] += 1
        node = previous[node]
    circle: Index = last[np.asarray(visits) == 2]
    return circle


def _unused(graph: StepGraph, durations: Durations, period: float) -> Floats:
    """For each node, the time per step that its own chain has to spare. A delay in every step would use that up."""
    stream = graph.queues.stream
    busy = np.bincount(stream, durations.gpu + durations.gap)[stream]
    chains: Floats = np.concatenate([np.full(len(graph.moments), durations.host[-1]), busy])
    return (period - chains) / len(graph.sample.steps)


def _slack(network: Network, spare: Floats, on_path: Index) -> Floats:
    """The least spare time on any way from each node to the path."""
    slack = np.full(network.nodes, np.inf)
    slack[on_path] = 0
    found = as_list(slack)
    for _ in range(_BACKWARD_ROUNDS):
        for source, target, wait in rows_of(network.source[::-1], network.target[::-1], spare[::-1]):
            through = found[target] + wait
            if through < found[source]:
                found[source] = through
    return slack
