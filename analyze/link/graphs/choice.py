"""For each replay, choose one of the places in the references that fit its graph."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from itertools import pairwise
from operator import attrgetter

import polars as pl

from analyze.link.graphs.fits import Fit, FitFinder
from analyze.link.graphs.nodes import Reference, Replayed, replayed_graphs
from analyze.model.vocabulary import MATRIX_CLASSES
from analyze.names.rules import ClassRule

_MOST_PADDING = 2  # engines capture sizes at most this factor apart, and pad a batch to the next
_SMALLEST_GRAPH = 8  # tokens; some engines capture none for fewer
_place = attrgetter("place")


class _Fitting:
    """The places that fit one graph, of the batch sizes that its grids agree with best."""

    def __init__(self, fits: list[Fit]) -> None:
        best = max((fit.agreement for fit in fits), default=None)
        sizes = {fit.batch_size for fit in fits if fit.agreement == best}
        self.fits = [replace(fit, has_shapes=len(sizes) == 1) for fit in fits if fit.batch_size in sizes]
        self._known_sizes = sorted(size for size in sizes if size)
        self._of_size: defaultdict[int | None, list[Fit]] = defaultdict(list)
        for fit in self.fits:
            self._of_size[fit.batch_size].append(fit)
        self._chosen: dict[tuple[int, bool], list[Fit]] = {}

    def for_tokens(self, tokens: int | None) -> list[Fit]:
        """Of several sizes, the least that holds the engine's tokens."""
        if not tokens or not self._known_sizes:
            return self.fits
        # One piece of a graph can have fewer rows than tokens, as the output layer of a prefill does.
        size = self._known_sizes[min(bisect_left(self._known_sizes, tokens), len(self._known_sizes) - 1)]
        is_sure = tokens <= size <= max(_MOST_PADDING * tokens, _SMALLEST_GRAPH)
        if (size, is_sure) not in self._chosen:
            self._chosen[size, is_sure] = [replace(fit, has_shapes=is_sure) for fit in self._of_size[size]]
        return self._chosen[size, is_sure]

    def of_size(self, size: int | None, tokens: int | None) -> list[Fit]:
        """Those that `for_tokens` has of this size."""
        allowed = self.for_tokens(tokens)
        return self._of_size[size] if allowed is self.fits or allowed[0].batch_size == size else []


class _References:
    def __init__(self, references: list[Reference], rules: list[ClassRule]) -> None:
        by_number: defaultdict[int | None, dict[int, Reference]] = defaultdict(dict)
        for index, reference in enumerate(references):
            by_number[reference.number][index] = reference
        self._finders = {number: FitFinder(own, rules) for number, own in by_number.items()}
        self._found: dict[tuple[int | None, Hashable], _Fitting] = {}

    def fitting(self, events: list[Replayed], number: int | None) -> _Fitting:
        """The graph's own capture if `capture` kept it; else what the other references have."""
        for asked in (number, None):
            if finder := self._finders.get(asked):
                key = asked, finder.outline(events)
                if key not in self._found:
                    self._found[key] = _Fitting(finder.fits(events))
                if self._found[key].fits:
                    return self._found[key]
        return _Fitting([])


def choose_fits(
    launches: pl.DataFrame, replays: pl.DataFrame, references: list[Reference], rules: list[ClassRule]
) -> list[Fit | None]:
    """`replays` is from `replay_table`, with each one's `tokens` and the `number` of its capture, where known."""
    finder, keys = _References(references, rules), ["signature", "number"]
    distinct = replays.unique(keys, keep="first", maintain_order=True)
    graphs = zip(distinct.select(keys).rows(), replayed_graphs(launches, distinct["rows"], rules), strict=True)
    fitting = {key: finder.fitting(events, key[1]) for key, events in graphs}
    each, tokens = [fitting[key] for key in replays.select(keys).rows()], replays["tokens"].to_list()
    chosen = _with_neighbours_sizes(_in_turn(list(map(_Fitting.for_tokens, each, tokens))), each, tokens)
    used: defaultdict[int, dict[tuple[int, int], Fit]] = defaultdict(dict)
    for fit in filter(None, chosen):
        used[fit.reference][fit.place] = fit
    deeper = {index for index, fits in used.items() if _is_deeper(references[index], list(fits.values()))}
    return [fit if fit and fit.reference not in deeper else None for fit in chosen]


def _in_turn(options: list[list[Fit]]) -> list[Fit | None]:
    """The pieces of a step, one for each layer, are alike. They are replayed in the order that the reference has them.

    A trace can begin in the middle of a step, so counting starts at the graph with the fewest places.
    """
    chosen: list[Fit | None] = [None] * len(options)
    fitting = [at for at, fits in enumerate(options) if fits]
    if not fitting:
        return chosen
    first = min(fitting, key=lambda at: len(options[at]))
    chosen[first] = options[first][0]
    for is_onward in (True, False):
        place = options[first][0].place
        for at in [at for at in fitting if at > first] if is_onward else [at for at in fitting[::-1] if at < first]:
            fits = options[at]
            index = bisect_right(fits, place, key=_place) if is_onward else bisect_left(fits, place, key=_place) - 1
            fit = chosen[at] = fits[index % len(fits)]
            place = fit.place
    return chosen


def _with_neighbours_sizes(
    chosen: list[Fit | None], fitting: list[_Fitting], tokens: list[int | None]
) -> list[Fit | None]:
    """A piece that shows no batch size has that of the piece beside it, if the same iteration has a place for it."""
    chosen = list(chosen)
    for at, beside in [*pairwise(range(len(chosen))[::-1]), *pairwise(range(len(chosen)))]:
        sure, unsure = chosen[at], chosen[beside]
        if sure and unsure and sure.has_shapes and not unsure.has_shapes:
            fits, place = fitting[beside].of_size(sure.batch_size, tokens[beside]), sure.place
            index = bisect_right(fits, place, key=_place) if beside > at else bisect_left(fits, place, key=_place) - 1
            if 0 <= index < len(fits) and fits[index].reference == sure.reference:
                chosen[beside] = replace(fits[index], has_shapes=True)
    return chosen


def _is_deeper(reference: Reference, used: list[Fit]) -> bool:
    """In a run without graphs, a deeper model's last layers hold all the kernels of a shallower one."""
    if not reference.run:
        return False
    rows = {row for fit in used for row in fit.reference_rows}
    linked = reference.linked
    layers = linked.launches[sorted(rows)].filter(pl.col("class").is_in(MATRIX_CLASSES)).select(linked.layer())
    return bool(layers.drop_nulls().group_by("stack").agg(pl.col("layer").min())["layer"].max())
