"""What each exchange costs. Where several run at once they share the time evenly, so that the shares add up."""

from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from analyze.analysis.common import IS_COMMUNICATION, IS_COMPUTE, summable
from analyze.analysis.metrics.waiting import held_gpu, held_host
from analyze.analysis.scope import Scope, once
from analyze.model.indices import as_index
from analyze.model.intervals import Intervals
from analyze.model.layout import look_up

_TIMES = ("wall_ns", "exposed_ns", "host_wait_ns")


class Exposure:
    """`exchanges` has all of the trace's, since one from a step that was not chosen can be exposed in one that was.

    Each has `is_chosen`, its group's `role`, and these times: `wall_ns`, `exposed_ns` on a GPU, and `host_wait_ns` if
    it runs on the CPU. `on_gpus` and `on_host` are the times in which the rank could do nothing but wait for one.
    """

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.on_host = held_host(scope)
        linked = scope.linked
        times = pl.concat([self._host_times(), *self._gpu_times()], how="diagonal")
        totals = times.group_by("exchange_id").agg(summable(pl.col(_TIMES)).sum())
        self.exchanges = linked.exchanges.join(
            totals, on="exchange_id", how="left", maintain_order="left"
        ).with_columns(
            pl.col(_TIMES).fill_null(0),
            look_up(linked.groups["role"], "group_id"),
            is_chosen=pl.col("exchange_id").is_in(scope.exchanges["exchange_id"].implode()),
        )

    @cached_property
    def on_gpus(self) -> list[Intervals]:
        return [held_gpu(self.scope, gpu) for gpu in self.scope.devices]

    @property
    def chosen(self) -> pl.DataFrame:
        return self.exchanges.filter("is_chosen")

    def _gpu_times(self) -> list[pl.DataFrame]:
        tables = []
        for gpu in self.scope.devices:
            events = gpu.events.select("exchange_id", "start", "end", "class").filter(IS_COMMUNICATION)
            spans = {"wall_ns": Intervals.of(events), "exposed_ns": gpu.exposed_comm}
            tables.append(events.select("exchange_id", **{name: _shares(events, time) for name, time in spans.items()}))
        return tables

    def _host_times(self) -> pl.DataFrame:
        running = self.scope.linked.exchanges.filter("is_on_host")
        waited = _shares(running.with_columns(start="issued"), self.on_host)
        return running.select("exchange_id").with_columns(
            wall_ns=_shares(running, Intervals.of(running)), exposed_ns=0.0, host_wait_ns=waited
        )

    def waiting_work(self) -> pl.DataFrame:
        """The exchanges, with the `phase` and `module_id` of the work that follows each; failing that, their own."""
        linked = self.scope.linked
        place = ("start", "phase", "module_id")
        after_gpu = linked.launches.select(*place, "kind", "class").filter(IS_COMPUTE).select(place)
        parts = []
        for is_on_host, work in ((False, after_gpu), (True, linked.ops.select(*place, "is_aten", "thread"))):
            exchanges = self.exchanges.filter(is_on_host=is_on_host)
            if is_on_host:
                work = work.filter("is_aten", pl.col("thread").is_in(exchanges["thread"].unique().implode()))
            following = work.select(pl.col(place).name.prefix("next_")).drop_nulls("next_start").sort("next_start")
            exchanges = exchanges.with_columns(pl.col("end").fill_null(0)).sort("end")
            parts.append(exchanges.join_asof(following, left_on="end", right_on="next_start", strategy="forward"))
        is_followed = pl.col("next_start").is_not_null()
        return pl.concat(parts).with_columns(
            pl.when(is_followed).then(f"next_{name}").otherwise(name).alias(name) for name in ("phase", "module_id")
        )


exposure_of = once(Exposure)


def _shares(events: pl.DataFrame, time: Intervals) -> pl.Series:
    """Each event's part of `time`."""
    starts, ends = as_index(events["start"]), as_index(events["end"])
    moments = np.unique(np.concatenate([starts, ends]))
    running = np.sort(starts).searchsorted(moments, side="right") - np.sort(ends).searchsorted(moments, side="right")
    each: NDArray[np.float64] = time.within(moments[:-1], moments[1:]) / np.maximum(running[:-1], 1)
    so_far = np.concatenate([[0.0], np.cumsum(each)])
    return pl.Series(so_far[moments.searchsorted(ends)] - so_far[moments.searchsorted(starts)], dtype=pl.Float64)
