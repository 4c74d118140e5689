"""A change to the step, and the durations that several of them give together."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl
from msgspec import Struct
from msgspec.structs import replace

from analyze.analysis.replay.graph import StepGraph
from analyze.analysis.replay.network import Durations
from analyze.model.fitted import KERNEL_FIXED_NS
from analyze.model.indices import NO_ROW, Floats, Index, Mask, as_index, exists, no_rows
from analyze.model.intervals import Intervals


class HostShares(NamedTuple):
    """A factor for each stretch of the host's time."""

    starts: Index  # the first is the host's start
    shares: Floats

    def at(self, times: Index) -> Floats:
        return self.shares[np.maximum(self.starts.searchsorted(times, side="right") - 1, 0)]

    def within(self, spans: Intervals) -> Floats:
        """What is left of each of these."""
        reached = np.append(0, np.cumsum(np.diff(self.starts) * self.shares[:-1]))
        before, after = (np.interp(times - self.starts[0], self.starts - self.starts[0], reached) for times in spans)
        left: Floats = (
            after - before + np.maximum(spans.ends - np.maximum(spans.starts, self.starts[-1]), 0) * self.shares[-1]
        )
        return left


class Change(Struct, frozen=True, eq=False, weakref=True):
    """What is left of some times, as factors. Where changes meet, their factors multiply."""

    # Rows of `Scope.launches`, with what is left of their time and of the gap before each.
    gpu: tuple[tuple[Index, Floats | float, Floats | float], ...] = ()
    host: tuple[tuple[Intervals, float], ...] = ()
    unblocked: tuple[Intervals, ...] = ()  # the host no longer waits for the GPU in calls that begin there
    host_rates: tuple[HostShares, ...] = ()  # as `host`, with a factor of its own for each stretch

    def __add__(self, other: "Change") -> "Change":
        return Change(
            self.gpu + other.gpu,
            self.host + other.host,
            self.unblocked + other.unblocked,
            self.host_rates + other.host_rates,
        )

    def leaning(self, error: float) -> "Change":
        """Slower by this share of what it saves or adds, or if that is negative, faster."""

        def leant(left: Any) -> Any:
            return np.maximum(left + error * np.abs(left - 1), 0)

        gpu = tuple((rows, leant(left), leant(count)) for rows, left, count in self.gpu)
        return replace(self, gpu=gpu, host=tuple((spans, leant(left)) for spans, left in self.host))


def on_gpu(launches: pl.DataFrame, time: pl.Expr | float, count: float = 1) -> Change:
    """`launches` has their row numbers as `launch`. `count` is the share of them that is still launched."""
    left = launches.select(time.cast(pl.Float64)).to_series().to_numpy() if isinstance(time, pl.Expr) else time
    return Change(gpu=((as_index(launches["launch"]), left, count),))


def beyond_fixed_cost(launches: pl.DataFrame, time: pl.Expr | float) -> Change:
    """`on_gpu` for a change in the amount or the speed of work, which leaves each kernel's fixed cost."""
    fixed = (KERNEL_FIXED_NS / pl.col("dur").clip(1)).clip(0, 1)
    return on_gpu(launches, fixed + (1 - fixed) * time)


def on_host(spans: Intervals, time: float) -> Change:
    return Change(host=((spans, time),))


def without_waits(spans: Intervals) -> Change:
    return Change(unblocked=(spans,))


class _Factors(NamedTuple):
    """None where a change leaves that side alone."""

    host: Floats | None
    gpu: Floats | None
    gap: Floats | None
    waits: Mask | None


class Variants:
    """The durations under any choice of some changes. The host's time is cut into *pieces* that none of them splits."""

    def __init__(self, graph: StepGraph, changes: Sequence[Change], cuts: Iterable[Index] = ()) -> None:
        self.graph = graph
        spans = [spans for change in changes for spans, _ in change.host]
        cuts = [*cuts, *(rates.starts for change in changes for rates in change.host_rates)]
        bounds = np.concatenate([graph.moments, *cuts, *(s.starts for s in spans), *(s.ends for s in spans)])
        bounds = bounds[(bounds >= graph.moments[0]) & (bounds <= graph.moments[-1])]
        self.bounds = np.unique(bounds)
        self.starts, self.ends = self.bounds[:-1], self.bounds[1:]
        self.work: Floats = (self.ends - self.starts - graph.blocked.within(self.starts, self.ends)).astype(np.float64)
        self._moment_bounds = self.bounds.searchsorted(graph.moments)
        self._gpu = (graph.queues.end - graph.queues.start).astype(np.float64)
        self._factors: WeakKeyDictionary[Change, _Factors] = WeakKeyDictionary()

    def host_work(self, work: Floats, chosen: Sequence[Change]) -> Floats:
        """`work` is each piece's before the changes: as traced, or without the profiler."""
        for change in chosen:
            if (factor := self._factors_of(change).host) is not None:
                work = work * factor
        return work

    def durations(self, work: Floats, chosen: Sequence[Change] = ()) -> Durations:
        gpu, gap, waits = self._gpu, self.graph.gap, np.ones(len(self.graph.host_waits.source), dtype=bool)
        for factors in map(self._factors_of, chosen):
            gpu = gpu if factors.gpu is None else gpu * factors.gpu
            gap = gap if factors.gap is None else gap * factors.gap
            waits = waits if factors.waits is None else waits & factors.waits
        host = np.concatenate([[0], np.cumsum(self.host_work(work, chosen))])
        return Durations(host[self._moment_bounds], gpu, gap, waits)

    def gpu_left(self, chosen: Sequence[Change]) -> Floats:
        """Of each event's time."""
        factors = (self._factors_of(change).gpu for change in chosen)
        left: Floats = np.prod([np.ones(len(self._gpu)), *(one for one in factors if one is not None)], axis=0)
        return left

    def _factors_of(self, change: Change) -> _Factors:
        if change not in self._factors:
            self._factors[change] = _Factors(self._on_host(change), *self._on_gpu(change), self._waits(change))
        return self._factors[change]

    def _on_host(self, change: Change) -> Floats | None:
        factor = np.ones(len(self.starts))
        for spans, left in change.host:
            factor[spans.contains(self.starts)] *= left
        for rates in change.host_rates:
            factor *= rates.at(self.starts)
        return factor if change.host or change.host_rates else None

    def _on_gpu(self, change: Change) -> tuple[Floats | None, Floats | None]:
        if not change.gpu:
            return None, None
        time, gap = np.ones(len(self._gpu) + 1), np.ones(len(self._gpu) + 1)  # `NO_ROW` indexes the spare last slot
        for rows, left, count in change.gpu:
            events = self._events(rows)
            time[events] *= left
            gap[events] *= count
        return time[:-1], gap[:-1]

    def time_removed(self, work: Floats, change: Change) -> float:
        """From the host's and the GPU's work together. A change that lifts no wait cannot save more."""
        factors = self._factors_of(change)
        parts = ((work, factors.host), (self._gpu, factors.gpu), (self.graph.gap, factors.gap))
        return sum(float((times * (1 - left)).sum()) for times, left in parts if left is not None)

    def count_events(self, change: Change) -> int:
        """Those of the sample that it acts on."""
        return len({event for rows, _, _ in change.gpu for event in self._events(rows).tolist()} - {NO_ROW})

    def _events(self, rows: Index) -> Index:
        return self._event_of[np.minimum(rows, len(self._event_of) - 1)]

    @cached_property
    def _event_of(self) -> Index:
        """By row of `Scope.launches`. The last stands for all rows after the sample."""
        launch = self.graph.queues.launch
        events = no_rows(launch.max(initial=0) + 2)
        events[launch] = np.arange(len(launch))
        return events

    def _waits(self, change: Change) -> Mask | None:
        call_start = self.graph.host_waits.call_start
        holds = np.ones(len(call_start), dtype=bool)
        for spans in change.unblocked:
            holds &= ~(spans.contains(call_start) & exists(call_start))
        return holds if change.unblocked else None
