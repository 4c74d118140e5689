"""The step after any choice among some actions, and how sure that is."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from math import prod

import numpy as np

from analyze.analysis.findings.actions import Action
from analyze.analysis.forecast.kernels import Edit
from analyze.analysis.forecast.limit import all_at_limit
from analyze.analysis.forecast.model import Forecast
from analyze.analysis.replay.changes import Change
from analyze.analysis.replay.model import Replays, Touched, step_model
from analyze.analysis.replay.work import StepWork
from analyze.costs.hardware import Hardware
from analyze.model import fitted

SLOW, FAST = 1, -1  # the ends of a range, to which a prediction can lean


def batch_factor_of(actions: Iterable[Action]) -> float:
    return prod({action.spelling: action.batch_factor for action in actions}.values())


class Predictions:
    """Times are nanoseconds a step, without the profiler unless they say otherwise."""

    def __init__(self, work: StepWork, actions: Sequence[Action]) -> None:
        self._scope, self._model, self._forecast = work.scope, step_model(work.scope), Forecast(work)
        self._replays = Replays(self._model, [one.change for one in actions if one.change], [self._forecast.cuts])
        self._known: dict[tuple[frozenset[object], int], float] = {
            (frozenset(), lean): self._model.unprofiled_ns for lean in (FAST, 0, SLOW)
        }
        self._known_busy: dict[frozenset[object], float] = {}

    def changes(self, actions: Sequence[Action], lean: int = 0, more: Sequence[Edit] = ()) -> list[Change]:
        """An upper bound may gain nothing, and gains no more than it says."""
        if lean == SLOW:
            actions = [action for action in actions if not action.is_upper_bound]
        changes = [
            action.change.leaning(lean * fitted.CHANGE_ERROR)
            if lean and not (action.is_upper_bound or action.is_exact)
            else action.change
            for action in _once_each(actions)
            if action.change
        ]
        edits = [*(edit for action in actions for edit in action.edits), *more]
        return [*changes, self._forecast.change(edits, lean)] if edits else changes

    def step(self, actions: Sequence[Action] = (), lean: int = 0) -> float:
        """A `lean` is of the actions' own errors, on a host and a GPU as fast as they were."""
        key = _key(actions), lean
        if key not in self._known:
            self._known[key] = self._replays.unprofiled(self.changes(actions, lean))
        return self._known[key]

    def likely_range(self, actions: Sequence[Action]) -> tuple[float, float]:
        """In another run, so with the drift of the host's speed and of the GPU's clock."""
        step = self.step(actions)
        host, rest = self._host_range, np.log(fitted.STEP_RANGE) if any(one.edits for one in actions) else fitted.DRIFT
        changes, ends = self.changes(actions), []
        for lean in (FAST, SLOW):
            # The actions' errors and the host's speed are independent, so they add as squares.
            drifted = self._replays.unprofiled(changes, host**lean)
            errors = np.log(np.maximum([self.step(actions, lean), drifted], 1) / max(step, 1))
            ends.append(step * float(np.exp(lean * np.linalg.norm([*errors, rest]))))
        return ends[0], ends[1]

    @cached_property
    def _host_range(self) -> float:
        """A measurement says nothing of the host's speed where the GPU hides it."""
        model = self._model
        if not model.is_measured:
            return model.host_range
        return fitted.HOST_RANGE if model.needs_faster_gpu(model.likeliest) else fitted.HOST_BETWEEN_RUNS

    def traced(self, actions: Sequence[Action] = ()) -> float:
        return self._replays.traced(self.changes(actions))

    def gpu_busy(self, actions: Sequence[Action] = ()) -> float:
        """Of one device. Streams overlap as they did."""
        if (key := _key(actions)) not in self._known_busy:
            self._known_busy[key] = self._busy(self.changes(actions))
        return self._known_busy[key]

    def limit(self, actions: Sequence[Action], hardware: Hardware | None) -> float:
        """The step of a GPU that never waits, with each op at its roofline."""
        return self._busy(self.changes(actions, more=[all_at_limit(hardware)]))

    def _busy(self, changes: Sequence[Change]) -> float:
        scope, queues = self._scope, self._model.graph.queues
        wall = scope.wall_ns.to_numpy()[queues.launch]
        left = self._replays.variants.gpu_left(changes)
        share = float((wall * left).sum() / wall.sum()) if wall.sum() else 1
        return share * sum(gpu.busy.length for gpu in scope.devices) / scope.device_steps

    def most_saved(self, action: Action) -> float:
        """A bound that takes no replay. An edit can save more after another, so it has none."""
        return self._replays.most_saved(action.change) if action.change and not action.edits else np.inf

    def touched(self, action: Action, made: Sequence[Action] = ()) -> Touched:
        """What it acts on, alone or else after those that are `made` with it."""
        alone = self._replays.touched(sum(self.changes([action]), Change()))
        if alone.is_nothing and self.gpu_busy([*made, action]) != self.gpu_busy(made):
            return alone._replace(gpu_ns=abs(self.gpu_busy([*made, action]) - self.gpu_busy(made)))
        return alone


def _key(actions: Sequence[Action]) -> frozenset[object]:
    return frozenset((action.change, *(edit.name for edit in action.edits)) for action in actions)


def _once_each(actions: Sequence[Action]) -> list[Action]:
    """Two causes can have the same action."""
    return list({action.change: action for action in actions}.values())
