"""The host's events in the sample, and the stretches in which it does other things than drive the GPU."""

from functools import cached_property

import numpy as np
import polars as pl

from analyze.analysis.replay.graph import StepGraph
from analyze.model.indices import as_index
from analyze.model.intervals import Intervals
from analyze.model.linked import Linked
from analyze.model.vocabulary import OWN_PACE

_QUIET_NS = 500_000  # with no event for this long, the host sleeps or computes, and is no slower for being watched
_CPU_WORK_NS = 30_000  # an op that takes this long and calls nothing computes on the CPU
_LONGEST_START_NS = 5_000_000  # the profiler sets itself up within this, in the first step that it records
_start, _end = pl.col("start"), pl.col("end")


class HostEvents:
    def __init__(self, linked: Linked, graph: StepGraph) -> None:
        self._linked, self._graph = linked, graph
        self.start, self.end = graph.sample.host_start, graph.sample.host_end
        self._calls = self.inside(linked.calls, "op_id", "kind")
        self._stalls = self.inside(linked.stalls, "cause")
        self.frames = self.inside(linked.frames if linked.has_stacks else linked.frames.clear())
        self.memory = linked.memory.select("start").filter(_start.is_between(self.start, self.end))
        self.calls_per_frame = linked.recorded_frames / max(linked.frames.height, 1)  # each also stands for plumbing
        ops = self.inside(linked.ops, "op_id", "parent_id", "is_view")
        callers = np.concatenate([as_index(ops["parent_id"]), as_index(self._calls["op_id"])])
        self.ops = ops.with_columns(is_leaf=~np.isin(as_index(ops["op_id"]), callers, kind="table"))

        tables = (ops, self._calls, self.frames, self.inside(linked.ranges), self.inside(linked.module_calls))
        columns = (as_index(table[column]) for table in tables for column in ("start", "end"))
        times = np.sort(np.concatenate([[self.start, self.end], *columns]))
        long = np.flatnonzero(np.diff(times) >= _QUIET_NS)
        self.quiet = Intervals.union(times[long], times[long + 1]) - graph.blocked

    def inside(self, table: pl.DataFrame, *columns: str) -> pl.DataFrame:
        return table[["start", "end", *columns]].filter(_end > self.start, _start < self.end)

    def stalls(self, *causes: str) -> Intervals:
        return Intervals.of(self._stalls.filter(pl.col("cause").is_in(causes)))

    @cached_property
    def own_work(self) -> Intervals:
        """The host sleeps or computes, and is not busy launching."""
        return self.quiet | Intervals.of(self.ops.filter("is_leaf", _end - _start > _CPU_WORK_NS))

    def compiled(self) -> Intervals:
        return Intervals.of(self.inside(self._linked.compiler_spans))

    def launch_call_ns(self) -> float:
        """The median time of a call that launches a kernel, apart from its wait for room in the queue; 0 with none."""
        calls = self._calls.filter(kind="kernel_launch")
        starts, ends = as_index(calls["start"]), as_index(calls["end"])
        return float(np.median(ends - starts - self._graph.blocked.within(starts, ends))) if calls.height else 0.0

    def graph_launches(self) -> Intervals:
        """ROCm's are slow with no profiler too."""
        has_cupti = not any(device.is_amd for device in self._linked.header.devices)
        return Intervals.of(self._calls.filter((pl.col("kind") == "graph_launch") & has_cupti))

    @property
    def starting_up(self) -> tuple[Intervals, float]:
        """The quiet stretches of the trace's first step, and the share of them that later steps do not have."""
        steps = self._linked.steps.head(len(self._graph.sample.steps))
        if steps.height < 2 or steps["step"][0] != self._graph.sample.steps[0]:
            return Intervals.none(), 0
        quiet = self.quiet - self.stalls(*OWN_PACE)
        first, *later = quiet.within(as_index(steps["start"]), as_index(steps["end"])).tolist()
        excess = min(max(first - max(later), 0), _LONGEST_START_NS)
        return quiet & Intervals.of(steps.head(1)), excess / (first or 1)
