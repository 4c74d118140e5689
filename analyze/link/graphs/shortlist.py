"""Rank a reference's places by what they share with a graph, so that only the likeliest need to be paired in full."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

import numpy as np

from analyze.link.graphs.nodes import Node, Reference, Replayed
from analyze.link.graphs.sizes import grids_of_launch, grids_of_replayed
from analyze.model.indices import Index

Mark = Hashable  # something that a kernel and its launch have in common, such as a name or a grid

_MARKS_COUNTED = 64  # of a graph's, the rarest; the common ones cost the most and say the least


def marks_of_replayed(event: Replayed) -> list[Mark]:
    return [event.name, *grids_of_replayed(event)]


def marks_of_launch(node: Node, reference: Reference) -> list[Mark]:
    name = node.op if node.name is None and node.is_generated else node.name
    return [*([name] if name else []), *grids_of_launch(node, reference)]


class MarkIndex:
    """For each mark, the places that have it. Places are numbered from 0."""

    def __init__(self, places: Iterable[Iterable[Mark]]) -> None:
        having: defaultdict[Mark, list[int]] = defaultdict(list)
        self._count = 0
        for marks in places:
            for mark in set(marks):
                having[mark].append(self._count)
            self._count += 1
        self._having = {mark: np.array(numbers) for mark, numbers in having.items() if len(numbers) < self._count}

    def tiers(self, wanted: Iterable[tuple[Mark, int]], among: Index | None = None) -> Iterator[Index]:
        """The places, in groups that have equally many of the marks, most first.

        Each mark comes with how many places further on it is wanted, for a graph that spans several.
        """
        known = [(self._having[mark], further) for mark, further in dict.fromkeys(wanted) if mark in self._having]
        scores = np.zeros(self._count, dtype=np.int8)
        for having, further in sorted(known, key=lambda pair: len(pair[0]))[:_MARKS_COUNTED]:
            scores[having[having.searchsorted(further) :] - further] += 1
        places = np.arange(self._count) if among is None else among
        scores = scores[places]
        for score in np.flatnonzero(np.bincount(scores))[::-1]:
            yield places[scores == score]
