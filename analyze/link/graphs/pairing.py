"""Pair each of a graph's kernels with one of as many launches."""

from collections import Counter, defaultdict, deque
from itertools import groupby, pairwise
from typing import NamedTuple

from analyze.link.graphs.nodes import Node, Replayed, is_matrix
from analyze.model.vocabulary import MATRIX_CLASSES
from analyze.names.kernel_names import is_named_after

Pairs = dict[int, Node]  # by the event's place in its graph

_WAYS_KEPT = 16  # of interleaving the streams so far; a wrong one soon meets a launch that it cannot pair
_LEAST_ALIKE = 0.5  # of pairs; a name and an op often give different classes, as for a cast or a softmax
_MOST_STEPS_BACK = 0.25  # of kernels; a fork of a few kernels causes one
_VAGUE_CLASSES = ("other", "optimizer")  # work of these may run any kernel
# What speaks for a pair. The first three are evidence, and the last two only break ties.
_SAME_NAME, _SAME_GRID, _SAME_CLASS = 4, 2, 2
_SAME_STREAM_AS_LAST, _IN_TIME_ORDER = 1, 0.5


class _Way(NamedTuple):
    """One way to pair the launches so far."""

    score: float
    stream: int | None  # of the last event
    event: int | None
    before: "_Way | None"


def pair_all(events: list[Replayed], nodes: list[Node]) -> Pairs:
    """Empty if they do not fit."""
    kernels = [at for at, event in enumerate(events) if event.is_kernel]
    launches = [node for node in nodes if node.is_kernel]
    if len(kernels) != len(launches):
        return {}
    pairs = _in_stream_order(events, kernels, launches) or _by_name(events, kernels, launches)
    return with_copies(events, nodes, pairs) if pairs and _is_credible(events, pairs) else {}


def in_time_order(events: list[Replayed]) -> list[int]:
    return sorted(range(len(events)), key=lambda at: events[at].start)


def steps_back(events: list[Replayed], pairs: Pairs) -> int:
    """How often a kernel was launched before the one that it follows on its stream."""
    kernels = [(events[at].stream, pairs[at].row) for at in sorted(pairs) if events[at].is_kernel]
    return sum(stream == next_stream and row > next_row for (stream, row), (next_stream, next_row) in pairwise(kernels))


def with_copies(events: list[Replayed], nodes: list[Node], pairs: Pairs) -> Pairs:
    """Copies and memsets have no names to go by, so each goes with the kernel after it, or else the graph's end."""
    waiting: defaultdict[int | None, list[Node]] = defaultdict(list)
    following: int | None = None
    for node in reversed(nodes):
        if node.is_kernel:
            following = node.row
        else:
            waiting[following].append(node)
    pairs = dict(pairs)
    for _, places in groupby(reversed(range(len(events))), key=lambda at: events[at].stream):
        queue = waiting[None]
        for at in places:
            if events[at].is_kernel:
                queue = waiting[pairs[at].row] if at in pairs else []
            elif queue:
                pairs[at] = queue.pop(0)
    return pairs


def _in_stream_order(events: list[Replayed], kernels: list[int], launches: list[Node]) -> Pairs:
    """Each stream keeps the order of the launches. How the streams interleave is found by a beam search.

    Parallel branches that run the same kernels can change places, which leaves the totals right.
    """
    queues = [list(places) for _, places in groupby(kernels, key=lambda at: events[at].stream)]
    ways = {(0,) * len(queues): _Way(0, None, None, None)}  # by how many each stream has given
    for launch in launches:
        longer: dict[tuple[int, ...], _Way] = {}
        for taken, way in ways.items():
            heads = {stream: queue[taken[stream]] for stream, queue in enumerate(queues) if taken[stream] < len(queue)}
            earliest = min(events[at].start for at in heads.values())
            for stream, at in heads.items():
                if not _can_be(events[at], launch):
                    continue
                score = way.score + _likeness(events[at], launch)
                score += _SAME_STREAM_AS_LAST * (stream == way.stream) + _IN_TIME_ORDER * (events[at].start == earliest)
                state = (*taken[:stream], taken[stream] + 1, *taken[stream + 1 :])
                if state not in longer or score > longer[state].score:
                    longer[state] = _Way(score, stream, at, way)
        if not longer:
            return {}
        ways = dict(sorted(longer.items(), key=lambda item: -item[1].score)[:_WAYS_KEPT])

    pairs, (way,) = {}, ways.values()
    for launch in reversed(launches):
        assert way.event is not None and way.before is not None
        pairs[way.event], way = launch, way.before
    return pairs


def _by_name(events: list[Replayed], kernels: list[int], launches: list[Node]) -> Pairs:
    """A trace can show parallel branches on one stream, in any order. Kernels of one name still keep theirs."""
    if Counter(events[at].name for at in kernels) != Counter(launch.name for launch in launches):
        return {}
    by_name: defaultdict[str | None, deque[Node]] = defaultdict(deque)
    for launch in launches:
        by_name[launch.name].append(launch)
    pairs = {at: by_name[events[at].name].popleft() for at in in_time_order(events) if events[at].is_kernel}
    return pairs if steps_back(events, pairs) <= _MOST_STEPS_BACK * len(pairs) else {}


def _can_be(event: Replayed, node: Node) -> bool:
    if node.name is not None:
        return event.name == node.name
    if node.is_generated:
        return (node.op or "").startswith(event.name)  # older releases call every such kernel "triton_"
    if not node.is_aten:
        return True  # another library's op can launch anything
    return not event.is_generated and (not is_matrix(event) or node.work_class in (*MATRIX_CLASSES, *_VAGUE_CLASSES))


def _likeness(event: Replayed, node: Node) -> int:
    has_its_name = event.name == node.name or is_named_after(event.name, node.op or "")
    has_its_grid = node.blocks is not None and event.blocks == node.blocks
    return _SAME_NAME * has_its_name + _SAME_GRID * has_its_grid + _SAME_CLASS * (event.work_class == node.work_class)


def _is_credible(events: list[Replayed], pairs: Pairs) -> bool:
    """Where only ops are known: each matrix op has a kernel that could do its work, and most others look right."""
    unnamed = [(events[at], node) for at, node in pairs.items() if node.name is None]
    matrix_ops = {node.op_id for _, node in unnamed if is_matrix(node) and node.is_aten}
    served = {node.op_id for event, node in unnamed if is_matrix(event) or event.work_class == "other"}
    are_alike = [
        _likeness(event, node) > 0
        for event, node in unnamed
        if not is_matrix(node) and event.work_class not in _VAGUE_CLASSES and node.work_class not in _VAGUE_CLASSES
    ]
    has_ops = any(node.op is not None for node in pairs.values())
    return has_ops and matrix_ops <= served and sum(are_alike) >= _LEAST_ALIKE * len(are_alike)
