"""The step under any choice of changes, as traced and without the profiler."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from analyze.analysis.occasions.usual import usual_of
from analyze.analysis.replay.changes import Change, HostShares, Variants
from analyze.analysis.replay.fit import AS_ESTIMATED, Factors, fitted_factors
from analyze.analysis.replay.graph import StepGraph, step_graph
from analyze.analysis.replay.host_events import HostEvents
from analyze.analysis.replay.network import Network
from analyze.analysis.replay.overhead import profiler_cost
from analyze.analysis.scope import Scope, once_for_steps
from analyze.model import fitted
from analyze.model.indices import Floats, Index

# Beyond these, a measured step is hardly of the same work as the traced ones.
_FAR_DRIFT = 0.1
_FAR_HOST = 2.5
_NOTABLE_OUTLIERS = 0.01  # of the step; a measurement is no more exact


class Unprofiled(NamedTuple):
    """The step without the profiler, at one speed of the host."""

    step_ns: float
    factors: Factors


class StepModel:
    """Steps are nanoseconds, for the trace's mean step."""

    def __init__(self, scope: Scope) -> None:
        self.graph: StepGraph = step_graph(scope)
        self.network = Network(self.graph)
        self.host = HostEvents(scope.linked, self.graph)
        self._cost = profiler_cost(self.host, self.graph)
        self._plain = Variants(self.graph, [], [self._cost.starts])
        self.traced_ns = scope.window.length / scope.steps
        self._apart_ns = usual_of(scope).apart.length / scope.steps
        measured_ns = (scope.linked.header.unprofiled_step_us or 0) * 1000
        # A measurement is the median of warm steps, so it lacks what makes some traced ones much slower.
        self.outliers_ns = _outliers(scope, self.traced_ns) if measured_ns else 0
        measured_ns += self.outliers_ns
        factors = self._fitted(measured_ns) if measured_ns else AS_ESTIMATED
        self._factors, self.is_measured = factors, bool(measured_ns)
        self.own_shares = self._own_shares(factors)  # of the host's traced time: what is left without the profiler
        replayed_ns = self._step(factors)
        self.unprofiled_ns = measured_ns or min(replayed_ns, self.traced_ns)
        # What the host cannot explain of a measured step, such as the GPU's clock.
        self.drift = self.unprofiled_ns / replayed_ns if replayed_ns else 1
        is_far = abs(self.drift - 1) > _FAR_DRIFT or any(not 1 / _FAR_HOST < factor < _FAR_HOST for factor in factors)
        self.fits_measurement = not (measured_ns and is_far)

    @cached_property
    def replayed_ns(self) -> float:
        """The traced steps, run once from the state in which they began."""
        return self.network.once(self._plain.durations(self._plain.work)) * self.graph.sample.weight

    @property
    def likeliest(self) -> Unprofiled:
        return Unprofiled(self.unprofiled_ns, self._factors)

    @property
    def host_range(self) -> float:
        """How many times faster or slower than estimated the host can be."""
        return fitted.HOST_RANGE_WITH_STACKS if self.host.frames.height else fitted.HOST_RANGE

    @cached_property
    def extremes(self) -> tuple[Unprofiled, Unprofiled] | None:
        """The ends of the estimate's range, with a faster host and a slower one. A measured step has none."""
        if self.is_measured:
            return None
        slowed = self.host_range
        faster, slower = (1 / slowed, 1 / fitted.OWN_HOST_RANGE), (slowed, fitted.OWN_HOST_RANGE)
        low_ns, high_ns = min(self._step(faster), self.unprofiled_ns), self._step(slower)
        # Warm-up can be most of the trace, and its drift would swamp the range of the rest.
        low_ns -= fitted.DRIFT * max(low_ns - self._apart_ns, 0)
        high_ns = min(high_ns + fitted.DRIFT * max(high_ns - self._apart_ns, 0), self.traced_ns)
        return Unprofiled(low_ns, faster), Unprofiled(high_ns, slower)

    def needs_faster_gpu(self, step: Unprofiled) -> bool:
        """Whether it would gain more from half the GPU's time than from half the host's."""
        now = self._plain.durations(self._work(self._own_shares(step.factors)))
        faster_gpu, faster_host = now._replace(gpu=now.gpu / 2), now._replace(host=now.host / 2)
        return self.network.period(faster_gpu) <= self.network.period(faster_host)

    def _own_shares(self, factors: Factors) -> HostShares:
        return HostShares(self._cost.starts, (1 - self._cost.shares) * np.where(self._cost.is_slowed, *factors))

    def _work(self, shares: HostShares) -> Floats:
        return self._plain.work * shares.at(self._plain.starts)

    def _step(self, factors: Factors) -> float:
        durations = self._plain.durations(self._work(self._own_shares(factors)))
        return self.network.period(durations) * self.graph.sample.weight

    def _fitted(self, measured_ns: float) -> Factors:
        slowed, own = (float(self._work(self._own_shares(only)).sum()) for only in ((1, 0), (0, 1)))
        return fitted_factors(self._step, slowed, own, measured_ns)


step_model = once_for_steps(StepModel)


def _outliers(scope: Scope, traced_ns: float) -> float:
    """What occasions and much slower steps add to the mean."""
    added = traced_ns - usual_of(scope).step_ns
    return added if added > _NOTABLE_OUTLIERS * traced_ns else 0


class Touched(NamedTuple):
    """What a change acts on, per step."""

    launches: float
    gpu_ns: float
    host_ns: float
    waits: float

    @property
    def is_nothing(self) -> bool:
        return not (self.launches or self.host_ns or self.waits)


class Replays:
    """The step under any choice among some changes, and others that split the host's time only at the `cuts`."""

    def __init__(self, model: StepModel, changes: Sequence[Change], cuts: Iterable[Index] = ()) -> None:
        self._model = model
        self.variants = Variants(model.graph, changes, [model.own_shares.starts, *cuts])
        self.own_work: Floats = self.variants.work * model.own_shares.at(self.variants.starts)

    def traced(self, chosen: Sequence[Change] = ()) -> float:
        return self._step(self.variants.work, chosen)

    def unprofiled(self, chosen: Sequence[Change] = (), slowdown: float = 1) -> float:
        """On a host that takes `slowdown` times as long."""
        return self._step(self.own_work * slowdown, chosen) * self._model.drift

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
            tuple(rates._replace(shares=(rates.shares == 1) * 1.0) for rates in change.host_rates),
        )
        before, after = (self.variants.durations(self.own_work, chosen) for chosen in ((), [wholly]))
        return Touched(
            launches=self.variants.count_events(change) / len(sample.steps),
            gpu_ns=float((before.gpu - after.gpu).sum()) * sample.weight,
            host_ns=float(before.host[-1] - after.host[-1]) * sample.weight,
            waits=int((~after.waits).sum()) / len(sample.steps),
        )
