"""Find a graph within a run without graphs.

Matrix kernels are the anchors: they stay the same when an optimizer is made capturable, or a model is compiled.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from difflib import SequenceMatcher
from functools import cached_property
from itertools import pairwise

import numpy as np

from analyze.link.graphs.nodes import Node, Reference, Replayed
from analyze.link.graphs.pairing import Pairs, in_time_order, pair_all, with_copies
from analyze.link.graphs.shortlist import Mark, MarkIndex, marks_of_launch, marks_of_replayed
from analyze.model.indices import Index
from analyze.model.vocabulary import MATRIX_CLASSES
from analyze.names.rules import ClassRule, classify

_LEAST_SAME = 0.9  # of anchors; a library may pick another kernel for a shape or two while it is captured
_LEAST_IN_PLACE = 0.5  # of anchors; parallel streams change their order
_STRAY_KERNELS = 8  # that may lie, beyond as many as the graph has there, before its first anchor or after its last


class EagerRun:
    def __init__(self, reference: Reference, rules: list[ClassRule]) -> None:
        self._nodes = nodes = reference.run
        self._place = {node.row: at for at, node in enumerate(nodes)}
        self._kernels = [node for node in nodes if node.is_kernel]
        self._ids = {name: number for number, name in enumerate({node.name for node in self._kernels})}
        self._name_ids = np.array([self._ids[node.name] for node in self._kernels], dtype=np.int64)
        # By the name alone, as a replayed kernel is.
        is_matrix = np.array([classify(None, name or "", False, rules) in MATRIX_CLASSES for name in self._ids], bool)
        self._anchors = np.flatnonzero(is_matrix[self._name_ids])
        self._marks = [marks_of_launch(node, reference) for node in self._kernels]
        self.marks = {mark for marks in self._marks for mark in marks}
        self.has_grids = any(node.blocks is not None for node in self._kernels)

    @cached_property
    def _by_anchor(self) -> MarkIndex:
        return MarkIndex(_from_anchor_to_anchor(self._marks, self._anchors.tolist()))

    @cached_property
    def _by_kernel(self) -> MarkIndex:
        return MarkIndex(_from_anchor_to_anchor(self._marks, list(range(len(self._kernels)))))

    def look_for(self, events: list[Replayed]) -> tuple[Iterator[Index], Callable[[int], Pairs]]:
        """The offsets at which the anchors fit, likeliest first, and what pairs the graph at one of them.

        An offset counts the run's anchors before the graph's first.
        """
        kernels = [at for at in in_time_order(events) if events[at].is_kernel]
        if anchors := [index for index, at in enumerate(kernels) if events[at].work_class in MATRIX_CLASSES]:
            own_anchors, marks = self._anchors, self._by_anchor
        else:
            anchors, own_anchors, marks = list(range(len(kernels))), np.arange(len(self._kernels)), self._by_kernel
        wanted = np.array([self._ids.get(events[kernels[index]].name, -1) for index in anchors], dtype=np.int64)

        def pairs_at(offset: int) -> Pairs:
            found = own_anchors[offset : offset + len(anchors)].tolist()
            names = self._name_ids[found]
            if (Counter(wanted.tolist()) & Counter(names.tolist())).total() < _LEAST_SAME * len(wanted):
                return {}
            first = max(found[0] - anchors[0], 0)
            if pairs := pair_all(events, self._with_copies(first, first + len(kernels))):
                return pairs
            is_in_place = np.count_nonzero(names == wanted) >= _LEAST_SAME * len(wanted)
            return self._pair_between(events, kernels, anchors, found) if is_in_place else {}

        stretches = _from_anchor_to_anchor([marks_of_replayed(events[at]) for at in kernels], anchors)
        wanted_marks = ((mark, further) for further, stretch in enumerate(stretches) for mark in stretch)
        return marks.tiers(wanted_marks, _best_offsets(wanted, self._name_ids[own_anchors])), pairs_at

    def _pair_between(self, events: list[Replayed], kernels: list[int], anchors: list[int], found: list[int]) -> Pairs:
        """The anchors pair by place, and the kernels between them by name, as far as they are the same."""
        earlier = self._anchors[: self._anchors.searchsorted(found[0])][-1:]
        later = self._anchors[self._anchors.searchsorted(found[-1], side="right") :][:1]
        first = max(found[0] - anchors[0] - _STRAY_KERNELS, int(earlier.max(initial=-1)) + 1)
        end = min(found[-1] + len(kernels) - anchors[-1] + _STRAY_KERNELS, int(later.min(initial=len(self._kernels))))
        pairs = {kernels[index]: self._kernels[own] for index, own in zip(anchors, found, strict=True)}
        edges = zip(pairwise([-1, *anchors, len(kernels)]), pairwise([first - 1, *found, end]), strict=True)
        for (left, right), (own_left, own_right) in edges:
            places, nodes = kernels[left + 1 : right], self._kernels[own_left + 1 : own_right]
            if left < 0:  # what is nearest to the anchor is the surest
                places, nodes = places[::-1], nodes[::-1]
            names = [events[at].name for at in places]
            matcher = SequenceMatcher(None, names, [node.name or "" for node in nodes], autojunk=False)
            for start, own_start, length in matcher.get_matching_blocks():
                pairs |= zip(places[start : start + length], nodes[own_start : own_start + length], strict=True)
        return with_copies(events, self._with_copies(first, end), pairs)

    def _with_copies(self, first: int, end: int) -> list[Node]:
        """These kernels, with the copies before, between and after them."""
        start = self._place[self._kernels[first - 1].row] + 1 if first else 0
        stop = self._place[self._kernels[end].row] if end < len(self._kernels) else len(self._nodes)
        return self._nodes[start:stop]


def _from_anchor_to_anchor(marks: list[list[Mark]], anchors: list[int]) -> Iterator[list[Mark]]:
    """The marks before the first anchor, and from each to the next; those also with their distance from it."""
    for stretch, (first, end) in enumerate(pairwise([0, *anchors, len(marks)])):
        plain = [(distance, mark) for distance, own in enumerate(marks[first:end]) for mark in own]
        yield [*((None, mark) for _, mark in plain), *(plain if stretch else [])]


def _best_offsets(wanted: Index, names: Index) -> Index:
    """Those at which most of the names are in place, if that is enough."""
    offsets = len(names) - len(wanted) + 1
    if offsets < 1 or not len(wanted):
        return np.arange(0)
    in_place = np.zeros(offsets, dtype=np.int32)
    for index, name in enumerate(wanted):
        in_place += names[index : index + offsets] == name
    return np.flatnonzero(in_place >= max(in_place.max(), _LEAST_IN_PLACE * len(wanted)))
