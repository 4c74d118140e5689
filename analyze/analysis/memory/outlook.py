"""The peak after changes to the job, and whether it fits.

The blocks of the fullest step are rescaled and moved as each change would, and added up again. A workspace is taken to
scale too, though cuDNN may choose another algorithm for another batch.
"""

from collections.abc import Iterable
from functools import cached_property
from math import floor, inf, log10
from typing import Literal, NamedTuple

import polars as pl

from analyze.analysis.memory.changes import MemoryChange, batch_times, with_lasting
from analyze.analysis.memory.demand import Demand, traced_demand
from analyze.analysis.memory.difference import difference_of
from analyze.analysis.memory.failure import Failure, failure_of
from analyze.analysis.memory.growth import leak_of
from analyze.analysis.memory.limit import MemoryLimit, limit_of
from analyze.analysis.memory.unfinished import completed, is_foreseeable
from analyze.analysis.scope import Scope, once
from analyze.costs.hardware import Hardware
from analyze.model import fitted

# What a step's demand rests on: a whole step that was traced, one completed from its start, or only the least it needs.
Basis = Literal["traced", "completed", "least"]


class _Room(NamedTuple):
    """A peak fits if it is within `proven`, or else within `most` and, with the `gap`, within `usable`."""

    usable: float
    gap: float  # for the largest block
    most: float = inf
    proven: float = 0

    @property
    def peak(self) -> float:
        return max(min(self.usable - self.gap, self.most), self.proven)


class Outlook:
    """For a job that ran out of memory, it starts from what the step that failed would have needed."""

    def __init__(self, scope: Scope, demand: Demand, basis: Basis, target: Hardware | None) -> None:
        self.demand, self.is_rough, self.is_least = demand, basis != "traced", basis == "least"
        self.limit: MemoryLimit | None = None if self.is_least else limit_of(scope, target)
        self.failure: Failure | None = None if target else failure_of(scope)
        self.is_expandable = scope.linked.header.memory.expandable_segments is True
        self._is_proven = not (target or self.failure)  # the traced peak did fit

    def peak(self, changes: Iterable[MemoryChange] = ()) -> int:
        return self.demand.after(changes).peak

    def judge(self, changes: Iterable[MemoryChange], expandable: bool = False) -> tuple[int, bool]:
        """The peak, and whether it fits. Where the limit is unknown, all does."""
        after = self.demand.after(changes)
        room = self._room(after, expandable)
        return after.peak, room is None or after.peak <= room.peak

    def fits(self, changes: Iterable[MemoryChange] = ()) -> bool:
        return self.judge(changes)[1]

    @cached_property
    def is_fragmented(self) -> bool:
        """The job failed, and its step would fit if the allocator's unused memory were in one piece."""
        may_be = self.failure and self.failure.has_much_unused and self.limit and not self.is_expandable
        return bool(may_be and self.judge([], expandable=True)[1])

    @property
    def is_tight(self) -> bool:
        return bool(self.failure or (self.limit and self.limit.is_nearly_taken(self.demand.peak)))

    def spare(self) -> float | None:
        """How much more could be allocated all the time."""
        room = self._room(self.demand, False)
        return None if room is None else max(room.peak - self.demand.peak, 0)

    def largest_factor(self, changes: Iterable[MemoryChange] = (), expandable: bool = False) -> float | None:
        """Of the batch, to three digits, rounded down. None if it is unknown or makes no difference."""
        after = self.demand.after(changes)
        room = None if self.is_fragmented and not expandable else self._room(after, expandable)
        if room is None or (factor := after.largest_factor(room.usable, room.gap)) is None:
            return None
        factor = max(min(factor, after.largest_factor(room.most) or 0), after.largest_factor(room.proven) or 0)
        scale = 10.0 ** (2 - floor(log10(factor))) if factor else 1
        return float(f"{floor(round(factor * scale, 3)) / scale:.3g}")

    def layers_to_checkpoint(self) -> list[int]:
        """Those whose activations the trace shows, and that are not run again already."""
        saved = self.demand.blocks.filter("grows", ~pl.col("is_checkpointed"), kind="activations")
        return sorted(saved["layer_id"].drop_nulls().unique())

    def checkpointed_layers(self) -> list[int]:
        return sorted(self.demand.blocks.filter("is_checkpointed")["layer_id"].drop_nulls().unique())

    def _room(self, demand: Demand, expandable: bool) -> _Room | None:
        """What is freed and allocated again in each step leaves gaps in the allocator's cache."""
        if self.limit is None:
            return None
        if not expandable and self.is_fragmented:
            return _Room(0, 0)  # how much smaller a step would have to be to avoid it, the trace cannot show
        headroom = 1 + fitted.MEMORY_HEADROOM + fitted.UNFINISHED_STEP_ERROR * self.is_rough
        usable = min(demand.lasting + (self.limit.bytes - demand.lasting) / headroom, self.limit.bytes)
        room = _Room(usable, 0 if expandable or self.is_expandable else demand.largest_block / headroom)
        if self.failure and (self.is_expandable or not expandable):  # what failed once fails again
            return room._replace(most=(self.failure.reached or inf) - 1)
        return room._replace(proven=self.demand.peak) if self._is_proven else room


def outlook_of(scope: Scope, target: Hardware | None = None) -> Outlook | None:
    """On the GPU that ran, or on `target`. None where the trace does not show what a step allocates."""
    found = once(_demand)(scope.steady)
    return found and Outlook(scope.steady, *found, target)


def _demand(scope: Scope) -> tuple[Demand, Basis] | None:
    failure, traced = failure_of(scope), traced_demand(scope)
    if failure is None:
        return (traced, "traced") if traced else None
    reached = failure.reached or 0
    if traced and failure.position is None and leak_of(scope):
        return traced.after([with_lasting(max(reached - traced.peak, 0))]), "traced"
    if traced and (difference := difference_of(scope)):
        grown = traced.after([batch_times(difference.factor), with_lasting(max(difference.added, 0))])
        return grown.reaching(max(grown.peak, reached)), "traced"
    foresees = is_foreseeable(scope, failure)
    demand = completed(scope, failure, foresees)
    return (demand, "completed" if foresees else "least") if demand else None


def batch_size(scope: Scope) -> int | None:
    """As `capture` saw it on the DataLoader."""
    header = scope.linked.header
    stated = (loader.batch_size for loader in header.settings.loaders[:1])
    return (header.failed_request and header.failed_request.batch_size) or next(stated, None)
