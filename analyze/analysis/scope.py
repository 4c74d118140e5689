"""The context of one trace: the steps that a report covers, what each device did in them, and all that is known so far.

Every table and shared figure is a function of a `Scope`. Those marked `once` are computed when first read.
"""

from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property
from threading import Lock
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
import polars as pl

from analyze.analysis.common import BLOCKS_HOST
from analyze.analysis.devices import DeviceActivity, device_activities, wall_times
from analyze.costs.work import OwnRules, cost_work
from analyze.model.errors import UnreadableError
from analyze.model.forest import Forest
from analyze.model.indices import Mask
from analyze.model.inputs import Inputs
from analyze.model.intervals import Intervals
from analyze.model.layout import look_up
from analyze.model.linked import Linked
from analyze.model.options import Options
from analyze.model.vocabulary import FROM_MARKERS
from analyze.model.workloads import WORKLOADS

Value = TypeVar("Value")
Keys = ParamSpec("Keys")


class Scope:
    """Its own tables hold the chosen steps only. `linked` and `work` are the whole trace's."""

    def __init__(self, linked: Linked, options: Options, chosen: list[tuple[int, float]], rules: OwnRules) -> None:
        self.linked, self.options, self.workload = linked, options, WORKLOADS[linked.workload]
        self._whole: Scope | None = None
        self._known: dict[object, Any] = {}  # shared with `steady`
        self._locks: dict[object, Lock] = {}
        self.ops = Forest(linked.ops)
        self.has_gpu = linked.launches.height > 0
        self.work = cost_work(linked, self.ops, rules)
        everything = _whole_window(linked)
        self.origin = int(everything.starts[0]) if everything.length else 0
        activities = device_activities(linked.launches, everything)
        if chosen:
            is_chosen = _is_chosen(linked, chosen)
            self._cover(is_chosen, _slots(linked.steps.filter(is_chosen)), activities)
        else:
            self._cover(None, everything, activities)

    @property
    def whole(self) -> "Scope":
        """All that was chosen, which totals cover."""
        return self._whole or self

    @property
    def steady(self) -> "Scope":
        """The steps alone: without a backlog, a step that was cut short, time outside the steps, or a stray GPU."""
        return once(Scope._steady)(self.whole)

    def forget(self) -> None:
        """What is known refers back to the scope, so its memory would otherwise wait for the garbage collector."""
        self._known.clear()

    def _steady(self) -> "Scope":
        window = _slots(self.slots)
        if window.length == self.window.length and not self.has_events_outside_steps:
            return self
        steady = copy(self)
        steady._whole = self
        is_in_step = pl.col("step").is_not_null() if self._is_chosen is None else self._is_chosen
        working = [gpu for gpu in self.devices if gpu.device not in self.linked.stray_devices]
        steady._cover(is_in_step if self.has_events_outside_steps else self._is_chosen, window, working)
        return steady

    def _cover(self, is_chosen: pl.Expr | None, window: Intervals, devices: list[DeviceActivity]) -> None:
        linked = self.linked
        self._is_chosen = is_chosen
        self.window = window
        self.slots = self.in_steps(linked.steps)
        self.steps = self.slots.height
        self.devices = [gpu.within(window) for gpu in devices]
        self.device_ns = window.length * len(devices)
        self.device_steps = self.steps * max(len(devices), 1)

        self.launches = self.in_steps(linked.launches.with_columns(self.work.matrix_op))
        self.matrix_work = self.in_steps(self.work.matrix)
        self._covers = pl.lit(True) if is_chosen is None else is_chosen
        self.streaming_work = self.in_steps(self.work.streaming)
        if linked.stray_devices and not any(gpu.device in linked.stray_devices for gpu in devices):
            self.launches = self.launches.filter("is_steady")
            self._covers &= pl.col("is_steady")
            self.matrix_work = self.matrix_work.join(self.launches, on="matrix_op", how="semi")
        self.iterations = self.in_steps(linked.iterations)
        self.exchanges = self.in_steps(linked.exchanges)
        self.stalls = self.in_steps(linked.stalls)
        self.memory = self.in_steps(linked.memory)
        # The host waits for the GPU in a sync, or because the launch queue is full.
        self.blocked = Intervals.of(linked.stalls.filter(BLOCKS_HOST)) & window
        self.wall_ns = wall_times(self.launches, self.devices)

    @property
    def available_ns(self) -> int:
        """The time that MFU and savings are shares of: that of all devices, or the window if there are none."""
        return self.device_ns or self.window.length

    @property
    def has_events_outside_steps(self) -> bool:
        host_tables = (self.linked.ops, self.linked.module_calls) if self._is_chosen is None else ()
        return not self.launches["is_steady"].all() or any(table["step"].has_nulls() for table in host_tables)

    @property
    def is_covered(self) -> Mask:
        """Which of `linked.launches` are in `launches`."""
        launches = self.linked.launches.select("step", "is_steady")
        return launches.with_columns(is_covered=self._covers.fill_null(False))["is_covered"].to_numpy()

    def in_steps(self, table: pl.DataFrame) -> pl.DataFrame:
        """The rows whose `step` was chosen."""
        return table if self._is_chosen is None else table.filter(self._is_chosen)

    def summed(self, events: pl.DataFrame, keys: Sequence[str], *sums: pl.Expr) -> pl.DataFrame:
        """Groups the chosen steps' rows of a table that can have millions, a slice at a time to bound the memory."""
        return self.in_steps(events).lazy().group_by(keys).agg(sums).collect(engine="streaming")

    @cached_property
    def outermost_ops(self) -> pl.DataFrame:
        """`start`, `end` and `phase`, over the whole trace."""
        return self.linked.ops.select("start", "end", "phase")[self.ops.roots]

    def stalled(self, *causes: str) -> Intervals:
        """The host's time in stalls of these causes, over the whole trace."""
        if self._stall_causes.isdisjoint(causes):
            return Intervals.none()
        stalls = self.linked.stalls["cause", "start", "end"].filter(pl.col("cause").is_in(causes))
        # Collectives on the CPU run beside backward; only while no op runs does the host wait for them.
        is_collective = (stalls["cause"] == "communication").to_numpy()
        if not is_collective.any():
            return Intervals.of(stalls)
        waiting = Intervals.of(stalls.filter(is_collective)) - Intervals.of(self.outermost_ops)
        return Intervals.of(stalls.filter(~is_collective)) | waiting

    @cached_property
    def _stall_causes(self) -> set[str]:
        return set(self.linked.stalls["cause"].unique())

    def of_iteration(self, column: str) -> pl.Expr:
        """That column of a launch's iteration."""
        return look_up(self.linked.iterations[column], "iteration")

    def shapes(self) -> pl.Expr:
        """The `shapes` of a row's `inputs_id`, as people read them."""
        return look_up(self.shape_texts, "inputs_id")

    def by_step(self, intervals: Intervals) -> pl.Series:
        """Length in each step's slot, and last what is left outside the steps."""
        inside = intervals.within(self.slots["slot_start"].to_numpy(), self.slots["slot_end"].to_numpy())
        return pl.Series(np.append(inside, intervals.length - inside.sum()))

    @cached_property
    def shape_texts(self) -> pl.Series:
        """By `inputs_id`."""
        return pl.Series("shapes", [Inputs.from_json(text).shapes_text() for text in self.linked.inputs], pl.String)


def once(compute: Callable[Concatenate[Scope, Keys], Value]) -> Callable[Concatenate[Scope, Keys], Value]:
    """Keeps the result in the scope, for all who ask. They must not change it."""

    def read(scope: Scope, /, *keys: Keys.args, **named: Keys.kwargs) -> Value:
        key = compute, scope is scope.whole, *keys, *named.items()
        with scope._locks.setdefault(key, Lock()):  # two threads can ask at once
            if key not in scope._known:
                scope._known[key] = compute(scope, *keys, **named)
            value: Value = scope._known[key]
        return value

    return read


def once_for_steps(compute: Callable[[Scope], Value]) -> Callable[[Scope], Value]:
    """The same for what is always of the steps alone, as MFU, the replay and findings are."""
    return lambda scope: once(compute)(scope.steady)


def _whole_window(linked: Linked) -> Intervals:
    """With the profiler's markers, host work outside them is left out."""
    tables = [linked.steps, linked.launches]
    if linked.step_source != FROM_MARKERS:
        tables += [linked.ops, linked.ranges, linked.module_calls]
    bounds = pl.col("start").min(), pl.col("end").max()
    return Intervals.of(pl.concat(table.select(bounds) for table in tables).select(bounds))


def _slots(steps: pl.DataFrame) -> Intervals:
    return Intervals.of(steps.select(start="slot_start", end="slot_end"))


def _is_chosen(linked: Linked, chosen: list[tuple[int, float]]) -> pl.Expr:
    numbers = linked.steps["step"].to_list()
    for first, last in chosen:
        if not any(first <= number <= last for number in numbers):
            has = f"steps {numbers[0]} to {numbers[-1]}" if linked.step_source else "no step markers"
            raise UnreadableError(f"--steps asks for step {first}, but the trace has {has}. Change or drop --steps.")
    return pl.any_horizontal(pl.col("step").is_between(first, last) for first, last in chosen)
