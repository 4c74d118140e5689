"""The step under any choice of changes, as traced and without the profiler."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from analyze.analysis.replay.changes import Change, HostShares, Variants
from analyze.analysis.replay.graph import StepGraph, step_graph
from analyze.analysis.replay.network import Network
from analyze.analysis.replay.overhead import MOST, profiler_shares
from analyze.analysis.replay.queues import Floats
from analyze.analysis.scope import Scope

_RUN_TO_RUN = 0.02  # of the step; a measurement this close to the estimate says nothing new about the host
_SLOWEST_HOST, _FASTEST_HOST = -0.5, 6.0  # as `_fitted` takes them; the first allows a run slower than the trace
_HALVINGS = 9  # of that range, which leaves the step within about 0.5%


class StepModel:
    """Steps are nanoseconds, for the trace's mean step."""

    def __init__(self, scope: Scope) -> None:
        self.graph: StepGraph = step_graph(scope)
        self.network = Network(self.graph)
        self._estimate = profiler_shares(scope.linked, self.graph)
        self._plain = Variants(self.graph, [], [self._estimate.starts])
        measured_us = scope.linked.header.unprofiled_step_us
        self.own_shares = self._own_shares(1)  # of the host's traced time: what is left without the profiler
        self.unprofiled_ns = self._step(self.own_shares)
        self.drift = 1.0  # what the host cannot explain of a measured step, such as the GPU's clock
        if measured_us and self.unprofiled_ns:
            self.own_shares = self._own_shares(_fitted(lambda power: self._step(self._own_shares(power)), measured_us))
            self.drift = measured_us * 1000 / self._step(self.own_shares)
            self.unprofiled_ns = measured_us * 1000

    @cached_property
    def replayed_ns(self) -> float:
        """The traced steps, run once from the state in which they began."""
        return self.network.once(self._plain.durations(self._plain.work)) * self.graph.sample.weight

    def _own_shares(self, power: float) -> HostShares:
        """A power keeps each share between 0 and 1, and leaves alone what the profiler does not slow."""
        estimate = self._estimate
        is_certain = estimate.shares > MOST
        fitted = np.maximum((1 - np.minimum(estimate.shares, MOST)) ** power, 1 - MOST)
        return HostShares(estimate.starts, np.where(is_certain, 1 - estimate.shares, fitted))

    def _step(self, own: HostShares) -> float:
        work = self._plain.work * own.at(self._plain.starts)
        return self.network.period(self._plain.durations(work)) * self.graph.sample.weight


def _fitted(step_at: Callable[[float], float], measured_us: float) -> float:
    """The power nearest to 1 at which the step is as close to the measured one as the host can bring it."""
    measured, estimate = measured_us * 1000, step_at(1)
    if abs(estimate - measured) <= _RUN_TO_RUN * measured:
        return 1
    near, far = 1.0, _FASTEST_HOST if estimate > measured else _SLOWEST_HOST
    limit = step_at(far)
    sign = 1 if estimate > measured else -1
    # Where the GPU sets the step before the measurement is reached, the host need only stop being the limit.
    target = measured if sign * (limit - measured) < 0 else limit + sign * _RUN_TO_RUN * measured / 2
    if sign * (estimate - target) <= 0:
        return 1
    for _ in range(_HALVINGS):
        middle = (near + far) / 2
        near, far = (middle, far) if sign * (step_at(middle) - target) > 0 else (near, middle)
    return (near + far) / 2


@dataclass(frozen=True)
class Touched:
    """What a change acts on, per step."""

    launches: float
    gpu_ns: float
    host_ns: float
    waits: float

    @property
    def is_nothing(self) -> bool:
        return not (self.launches or self.host_ns or self.waits)


class Replays:
    """Remembers the step for each choice among some changes."""

    def __init__(self, model: StepModel, changes: Iterable[Change]) -> None:
        self._model = model
        self.variants = Variants(model.graph, changes, [model.own_shares.starts])
        self.own_work: Floats = self.variants.work * model.own_shares.at(self.variants.starts)
        self._known: dict[frozenset[Change], float] = {frozenset(): model.unprofiled_ns}

    def traced(self, chosen: Sequence[Change] = ()) -> float:
        return self._step(self.variants.work, chosen)

    def unprofiled(self, chosen: Sequence[Change] = ()) -> float:
        if (key := frozenset(chosen)) not in self._known:
            self._known[key] = self._step(self.own_work, chosen) * self._model.drift
        return self._known[key]

    def _step(self, work: Floats, chosen: Sequence[Change]) -> float:
        return self._model.network.period(self.variants.durations(work, chosen)) * self._model.graph.sample.weight

    def most_saved(self, change: Change) -> float:
        """A bound that takes no replay."""
        removed = (
            self.variants.time_removed(self.own_work, change) * self._model.graph.sample.weight * self._model.drift
        )
        return np.inf if change.unblocked else removed

    def touched(self, change: Change) -> Touched:
        sample = self._model.graph.sample
        wholly = Change(
            tuple((rows, 0.0, 0.0) for rows, _, _ in change.gpu),
            tuple((spans, 0.0) for spans, _ in change.host),
            change.unblocked,
        )
        before, after = (self.variants.durations(self.own_work, chosen) for chosen in ((), [wholly]))
        return Touched(
            launches=self.variants.count_events(change) / len(sample.steps),
            gpu_ns=float((before.gpu - after.gpu).sum()) * sample.weight,
            host_ns=float(before.host[-1] - after.host[-1]) * sample.weight,
            waits=int((~after.waits).sum()) / len(sample.steps),
        )
