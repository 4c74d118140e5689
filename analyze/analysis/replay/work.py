"""The steps' work in the terms that a `Change` takes: launches by their row, and stretches of the host's time."""

from collections.abc import Callable
from copy import copy
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import polars as pl

from analyze.analysis.common import total
from analyze.analysis.replay.changes import Change
from analyze.analysis.replay.model import step_model
from analyze.analysis.replay.sample import host_end, joined_steps
from analyze.analysis.scope import Scope, once_for_steps
from analyze.model.fitted import PAUSE_NS
from analyze.model.indices import Mask, as_index
from analyze.model.intervals import Intervals
from analyze.model.vocabulary import OWN_PACE

Value = TypeVar("Value")


class Claim(NamedTuple):
    """What a cause encloses. Any sync, pause, allocation or launch in it is that cause's."""

    host: Intervals = Intervals.none()
    launches: pl.DataFrame | None = None


class StepWork:
    """`launches`, `stalls` and `pauses` leave out what is claimed."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.claimed = Intervals.none()
        self.is_claimed = np.zeros(scope.launches.height, dtype=bool)
        self.gpu_left = np.ones(scope.launches.height)  # of each launch's time, after the changes so far
        self._known: dict[object, Any] = {}

    def after(self, change: Change | None, claim: Claim | None) -> "StepWork":
        """What is left for the next rule to explain."""
        rest = copy(self)
        if change and change.gpu:
            rest.gpu_left = self.gpu_left.copy()
            for rows, left, _ in change.gpu:
                rest.gpu_left[rows] *= left
        rest._known = {} if claim else self._known
        if claim and claim.host.length:
            rest.claimed, rest.not_launching = self.claimed | claim.host, self.not_launching | claim.host
            rest.pauses = (self.pauses - claim.host).longer_than(PAUSE_NS)
            rest._stalls = self._stalls.filter(~self._is_enclosed(claim.host))
        if claim and claim.launches is not None and claim.launches.height:
            rest.is_claimed = self.is_claimed.copy()
            rest.is_claimed[claim.launches["launch"].to_numpy()] = True
            rest.launches = self.all_launches.filter(~rest.is_claimed)
        return rest

    def _is_enclosed(self, spans: Intervals) -> Mask:
        starts, ends = as_index(self._stalls["start"]), as_index(self._stalls["end"])
        found: Mask = 2 * spans.within(starts, ends) > ends - starts
        return found

    @cached_property
    def launches(self) -> pl.DataFrame:
        return self.all_launches

    @cached_property
    def all_launches(self) -> pl.DataFrame:
        """With `is_compiled`, each one's row as `launch`, and `lead_start`: when the launch before it returned."""
        launches = self.scope.launches
        # An engine replays compiled code with no mark around it, and then only its kernels' names show it.
        is_compiled = pl.col("compiler_kind").is_not_null() | pl.col("is_triton_kernel")
        if launches["graph"].any():
            is_compiled = is_compiled.any().over("call_id")
        lead_start = pl.col("launch_end").cum_max().shift().fill_null(self.scope.slots["start"][0])
        return launches.with_row_index("launch").with_columns(is_compiled=is_compiled, lead_start=lead_start)

    @cached_property
    def host_time(self) -> Intervals:
        return Intervals.union(self.scope.slots["start"][:1].to_numpy(), np.array([host_end(self.scope)]))

    @cached_property
    def pauses(self) -> Intervals:
        """Stretches with no launch, for which the trace shows no reason, and that are long without the profiler too."""
        between = (Intervals.of(joined_steps(self.scope)) & self.host_time) - calls_of(self.scope.launches)
        found = (between.longer_than(PAUSE_NS) - Intervals.of(self.scope.linked.stalls)).longer_than(PAUSE_NS)
        if not found.length:
            return found
        model = step_model(self.scope)
        is_sampled = (found.starts >= model.host.start) & (found.ends <= model.host.end)
        is_long = model.own_shares.within(found) > PAUSE_NS / 2
        is_kept = np.where(is_sampled, is_long, is_long[is_sampled].any())  # the sample's steps stand for all
        return Intervals(found.starts[is_kept], found.ends[is_kept])

    @cached_property
    def not_launching(self) -> Intervals:
        return self.pauses | step_model(self.scope).host.own_work | self.scope.stalled(*OWN_PACE)

    def launched_in(self, spans: Intervals) -> pl.DataFrame:
        return self.launches.filter(spans.contains(as_index(self.launches["launch_start"])))

    def leading_to(self, launches: pl.DataFrame) -> Intervals:
        """The host's work to make these launches."""
        return Intervals.of(launches.select(start="lead_start", end="launch_end")) - self.not_launching

    def in_ops_of(self, launches: pl.DataFrame) -> Intervals:
        """The host's time inside the ops that made these launches."""
        return Intervals.of(self.scope.linked.ops.select("start", "end")[launches["op_id"].drop_nulls().unique()])

    def stalls(self, cause: str) -> pl.DataFrame:
        return self._stalls.filter(cause=cause)

    def stalls_in(self, cause: str, spans: Intervals) -> pl.DataFrame:
        stalls = self.stalls(cause)
        return stalls.filter(spans.contains(as_index(stalls["start"])))

    @cached_property
    def _stalls(self) -> pl.DataFrame:
        stalls = self.scope.stalls
        inside = (self.scope.window | self.host_time).within(stalls["start"].to_numpy(), stalls["end"].to_numpy())
        return stalls.with_columns(dur=inside).filter(inside > 0)

    def per_step(self, device_ns: float) -> float:
        return device_ns / self.scope.device_steps

    def host_per_step(self, spans: Intervals) -> float:
        return (spans & self.host_time).length / self.scope.steps

    def count(self, rows: pl.DataFrame) -> float:
        return rows.height / self.scope.steps

    def load(self, launches: pl.DataFrame) -> dict[str, float]:
        """How many these are in a step, and their time."""
        return {"launches": self.count(launches), "gpu_ns": self.per_step(total(launches))}


step_work = once_for_steps(StepWork)


def once_for_claims(compute: Callable[[StepWork], Value]) -> Callable[[StepWork], Value]:
    """Keeps a result until more is claimed. It must not depend on `gpu_left`."""

    def read(work: StepWork) -> Value:
        if compute not in work._known:
            work._known[compute] = compute(work)
        value: Value = work._known[compute]
        return value

    return read


def calls_of(launches: pl.DataFrame) -> Intervals:
    return Intervals.of(launches.select(start="launch_start", end="launch_end"))
