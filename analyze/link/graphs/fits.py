"""Find the places in the references that fit a graph, at a cost that does not grow with the places that do not."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property

from analyze.link.graphs.nodes import Node, Reference, Replayed, is_matrix
from analyze.link.graphs.pairing import Pairs, in_time_order, pair_all, steps_back
from analyze.link.graphs.search import EagerRun
from analyze.link.graphs.shortlist import Mark, MarkIndex, marks_of_launch, marks_of_replayed
from analyze.link.graphs.sizes import agreement, grids_of_replayed, without_odd_ops
from analyze.model.indices import Index
from analyze.names.kernel_names import is_named_after
from analyze.names.rules import ClassRule

# Marks only approximate the checks, so places with fewer get a try too: this many from each tier, until this many
# tiers have had nothing as good.
_SAMPLED, _TIERS_IN_VAIN = 3, 3


@dataclass(frozen=True)
class Fit:
    reference: int
    pairs: Pairs
    batch_size: int | None
    merit: tuple[int, int]  # the kernels that it pairs, and how few of them are out of order
    agreement: float
    has_shapes: bool = True  # False if other batch sizes fit as well

    @cached_property
    def reference_rows(self) -> list[int]:
        return [node.row for node in self.pairs.values()]

    @cached_property
    def place(self) -> tuple[int, int]:
        return self.reference, min(self.reference_rows)


class FitFinder:
    """Searches some of the references, given by their index."""

    def __init__(self, references: dict[int, Reference], rules: list[ClassRule]) -> None:
        self._references = references
        self._runs = [(index, EagerRun(reference, rules)) for index, reference in references.items() if reference.run]
        self._run_marks = MarkIndex(run.marks for _, run in self._runs)
        self._known: set[Mark] = {mark for _, run in self._runs for mark in run.marks}
        self._graphs: defaultdict[int, list[tuple[int, list[Node]]]] = defaultdict(list)  # by their count of kernels
        marks: defaultdict[int, list[list[Mark]]] = defaultdict(list)
        unnamed: set[tuple[str, bool]] = set()
        for index, reference in references.items():
            for graph in reference.graphs:
                kernels = [node for node in graph if node.is_kernel]
                each = [[is_matrix(node), *marks_of_launch(node, reference)] for node in kernels]
                self._graphs[len(kernels)].append((index, graph))
                marks[len(kernels)].append(_with_positions(each))
                self._known.update(*each)
                unnamed.update((node.op or "", node.is_generated) for node in kernels if node.name is None)
        self._graph_marks = {count: MarkIndex(alike) for count, alike in marks.items()}
        self._generated_ops = sorted(op for op, is_generated in unnamed if is_generated)
        self._other_ops = [op for op, is_generated in unnamed if not is_generated]
        self._names_seen: dict[str, Hashable] = {}

    def fits(self, events: list[Replayed]) -> list[Fit]:
        """The places that pair most of its kernels, in the references' order."""
        fits = [*self._in_captures(events), *self._in_runs(events)]
        best = max((fit.merit for fit in fits), default=None)
        return sorted((fit for fit in fits if fit.merit == best), key=lambda fit: fit.place)

    def outline(self, events: list[Replayed]) -> Hashable:
        """The graph without the names and grids that no reference can check. Equal outlines have equal fits."""
        names: dict[str, int] = {}
        streams: dict[int, int] = {}
        has_grids = any(event.blocks is not None for event in events) and all(run.has_grids for _, run in self._runs)
        return tuple(in_time_order(events)), tuple(
            (
                self._seen_of(event.name),
                event._replace(name="", blocks=None, stream=0, start=0, dur=0),
                names.setdefault(event.name, len(names)),
                streams.setdefault(event.stream, len(streams)),
                event.blocks is None or tuple(mark for mark in grids_of_replayed(event) if mark in self._known),
                event.dur if self._runs and not has_grids else None,  # time then stands in for grids
            )
            for event in events
        )

    def _seen_of(self, name: str) -> Hashable:
        """A kernel's name if a launch has it, or else the ops that it is named after."""
        if name not in self._names_seen:
            at = bisect_left(self._generated_ops, name)
            is_known = name in self._known or any(op.startswith(name) for op in self._generated_ops[at : at + 1])
            seen = name if is_known else tuple(op for op in self._other_ops if is_named_after(name, op))
            self._names_seen[name] = seen
        return self._names_seen[name]

    def _in_captures(self, events: list[Replayed]) -> list[Fit]:
        kernels = [events[at] for at in in_time_order(events) if events[at].is_kernel]
        if len(kernels) not in self._graphs:
            return []

        def in_graph(number: int) -> list[Fit]:
            index, graph = self._graphs[len(kernels)][number]
            return self._checked(index, events, pair_all(events, graph))

        marks = _with_positions([[is_matrix(event), *marks_of_replayed(event)] for event in kernels])
        return _likeliest(self._graph_marks[len(kernels)].tiers((mark, 0) for mark in marks), in_graph)

    def _in_runs(self, events: list[Replayed]) -> list[Fit]:
        def in_run(number: int) -> list[Fit]:
            index, run = self._runs[number]
            tiers, pairs_at = run.look_for(events)
            return _likeliest(tiers, lambda offset: self._checked(index, events, pairs_at(offset)))

        marks = ((mark, 0) for event in events for mark in marks_of_replayed(event))
        return _likeliest(self._run_marks.tiers(marks), in_run) if self._runs else []

    def _checked(self, index: int, events: list[Replayed], found: Pairs) -> list[Fit]:
        reference = self._references[index]
        agreeing = agreement(events, found, reference) if reference.number is None else 1
        if agreeing is None or not (pairs := without_odd_ops(events, found)):
            return []
        merit = sum(node.is_kernel for node in pairs.values()), -steps_back(events, pairs)
        return [Fit(index, pairs, reference.batch_size(list(pairs.values())), merit, agreeing)]


def _with_positions(kernels: list[list[Mark]]) -> list[Mark]:
    """Each mark also without its position, which parallel streams change."""
    return [(position, mark) for at, marks in enumerate(kernels) for mark in marks for position in (at, None)]


def _likeliest(tiers: Iterator[Index], fits_at: Callable[[int], list[Fit]]) -> list[Fit]:
    """Tries all places of the first tier, and all of a later one whose sample is as good as anything before."""
    fits: list[Fit] = []
    in_vain = 0
    for rank, tier in enumerate(tiers):
        sample = [fit for place in tier[:_SAMPLED].tolist() for fit in fits_at(place)]
        is_promising = rank == 0 or (sample and (not fits or _best(sample) >= _best(fits)))
        fits += sample
        if is_promising:
            fits += [fit for place in tier[_SAMPLED:].tolist() for fit in fits_at(place)]
        elif (in_vain := in_vain + 1) == _TIERS_IN_VAIN:
            break
    return fits


def _best(fits: list[Fit]) -> tuple[tuple[int, int], float]:
    return max((fit.merit, fit.agreement) for fit in fits)
