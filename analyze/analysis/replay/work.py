"""The steps' work in the terms that a `Change` takes: launches by their row, and stretches of the host's time."""

from functools import cached_property

import numpy as np
import polars as pl

from analyze.analysis.common import total
from analyze.analysis.replay.model import step_model
from analyze.analysis.replay.sample import host_end, joined_steps
from analyze.analysis.scope import Scope, once_for_steps
from analyze.model.fitted import PAUSE_NS
from analyze.model.indices import as_index
from analyze.model.intervals import Intervals
from analyze.model.vocabulary import OWN_PACE


class StepWork:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    @cached_property
    def launches(self) -> pl.DataFrame:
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
        """Long stretches with no launch, for which the trace shows no reason."""
        between = _long((Intervals.of(joined_steps(self.scope)) & self.host_time) - calls_of(self.scope.launches))
        return _long(between - Intervals.of(self.scope.linked.stalls))

    @cached_property
    def not_launching(self) -> Intervals:
        return self.pauses | step_model(self.scope).host.own_work | self.scope.stalled(*OWN_PACE)

    def launched_in(self, spans: Intervals) -> pl.DataFrame:
        return self.launches.filter(spans.contains(as_index(self.launches["launch_start"])))

    def leading_to(self, launches: pl.DataFrame) -> Intervals:
        """The host's work to make these launches."""
        return Intervals.of(launches.select(start="lead_start", end="launch_end")) - self.not_launching

    def stalls(self, cause: str) -> pl.DataFrame:
        return self._stalls.filter(cause=cause)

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


def _long(spans: Intervals) -> Intervals:
    is_long = spans.ends - spans.starts > PAUSE_NS
    return Intervals(spans.starts[is_long], spans.ends[is_long])


def calls_of(launches: pl.DataFrame) -> Intervals:
    return Intervals.of(launches.select(start="launch_start", end="launch_end"))
