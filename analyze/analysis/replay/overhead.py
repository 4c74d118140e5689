"""How much of the host's time in a trace is the profiler's. docs/replay.md gives the method and its error."""

import numpy as np
import polars as pl

from analyze.analysis.replay.changes import HostShares
from analyze.analysis.replay.graph import StepGraph
from analyze.analysis.replay.queues import Floats
from analyze.model.indices import Index, as_index
from analyze.model.intervals import Intervals
from analyze.model.linked import Linked

# Each recorded event costs a multiple of what the trace's own trivial events take, which is nearly all recording.
_TRIVIAL_OPS, _TRIVIAL_FRAMES = 0.1, 0.25  # quantiles of the views' time, and of the Python calls'
_FEWEST_TRIVIAL = 20  # events; a few that run once a step are slow for their cold caches
_LONGEST_TRIVIAL_NS = 25_000  # with the slowest clock that we have seen; whatever takes longer does real work
_OP_COST = 2  # half of it is inside the op, and half before its start
_FRAME_COST = 6  # as for an op, and each call that is kept stands for about two more of torch's plumbing

# Code that drives the GPU also runs slower as a whole. These shares of what is left are fitted to host-bound steps.
_WITH_CALLS_ALONE = 0.27
_WITH_OPS = 0.35
_IN_COMPILED_CODE = 0.5
_IN_GRAPH_LAUNCH = 0.97  # CUPTI prepares each node; without it, 300 nodes were launched in 5 µs
MOST = 0.9  # of any other stretch; some of it is always the job's own

_QUIET_NS = 500_000  # with no event for this long, the host sleeps or computes, and is no slower for being watched
_CPU_WORK_NS = 30_000  # an op that takes this long and calls nothing computes on the CPU
_NOT_SLOWED = ("dataloader", "compile", "allocator", "communication")
_LONGEST_START_NS = 5_000_000  # the profiler sets itself up within this, in the first step that it records
_start, _end = pl.col("start"), pl.col("end")


def profiler_shares(linked: Linked, graph: StepGraph) -> HostShares:
    host = _HostEvents(linked, graph)
    flushing, graph_launches = host.stalls("profiler"), host.graph_launches()
    compiled = Intervals.of(host.inside(linked.compiler_spans))
    unslowed = host.quiet | host.cpu_work() | host.stalls(*_NOT_SLOWED)
    cuts = [bound for spans in (unslowed, compiled, flushing, graph_launches) for bound in (spans.starts, spans.ends)]
    starts = np.unique(np.concatenate([graph.moments, *cuts]).clip(host.start, host.end))
    ends = np.append(starts[1:], host.end)

    recording = _OP_COST * _costs(host.ops, host.ops.filter("is_leaf", "is_view"), _TRIVIAL_OPS, starts)
    recording += _FRAME_COST * _costs(host.frames, host.frames, _TRIVIAL_FRAMES, starts)
    recorded = recording / np.maximum(ends - starts - graph.blocked.within(starts, ends), 1)
    slowed = np.where(compiled.contains(starts), _IN_COMPILED_CODE, _WITH_OPS if host.ops.height else _WITH_CALLS_ALONE)
    slowed *= ~unslowed.contains(starts) & bool(len(graph.queues))
    starting, share = host.starting_up()
    slowed[starting.contains(starts)] = share
    shares = np.minimum(recorded + (1 - recorded) * slowed, MOST)
    shares[graph_launches.contains(starts)] = _IN_GRAPH_LAUNCH
    shares[flushing.contains(starts)] = 1
    return HostShares(starts, shares)


class _HostEvents:
    """Those of the sample."""

    def __init__(self, linked: Linked, graph: StepGraph) -> None:
        self._linked, self._graph = linked, graph
        self.start, self.end = graph.sample.host_start, graph.sample.host_end
        self._calls = self.inside(linked.calls, "op_id", "kind")
        self._stalls = self.inside(linked.stalls, "cause")
        self.frames = self.inside(linked.frames if linked.has_stacks else linked.frames.clear())
        ops = self.inside(linked.ops, "op_id", "parent_id", "is_view")
        callers = np.concatenate([as_index(ops["parent_id"]), as_index(self._calls["op_id"])])
        self.ops = ops.with_columns(is_leaf=~np.isin(as_index(ops["op_id"]), callers, kind="table"))

        tables = (ops, self._calls, self.frames, self.inside(linked.ranges), self.inside(linked.module_calls))
        columns = (as_index(table[column]) for table in tables for column in ("start", "end"))
        times = np.sort(np.concatenate([[self.start, self.end], *columns]))
        long = np.flatnonzero(np.diff(times) >= _QUIET_NS)
        self.quiet = Intervals.union(times[long], times[long + 1]) - graph.blocked

    def inside(self, table: pl.DataFrame, *columns: str) -> pl.DataFrame:
        return table.select("start", "end", *columns).filter(_end > self.start, _start < self.end)

    def stalls(self, *causes: str) -> Intervals:
        return Intervals.of(self._stalls.filter(pl.col("cause").is_in(causes)))

    def cpu_work(self) -> Intervals:
        return Intervals.of(self.ops.filter("is_leaf", _end - _start > _CPU_WORK_NS))

    def graph_launches(self) -> Intervals:
        """ROCm's are slow with no profiler too."""
        has_cupti = not any(device.is_amd for device in self._linked.header.devices)
        return Intervals.of(self._calls.filter((pl.col("kind") == "graph_launch") & has_cupti))

    def starting_up(self) -> tuple[Intervals, float]:
        """The quiet stretches of the trace's first step, and the share of them that later steps do not have."""
        steps = self._linked.steps.head(len(self._graph.sample.steps))
        if steps.height < 2 or steps["step"][0] != self._graph.sample.steps[0]:
            return self.quiet - self.quiet, 0
        quiet = self.quiet - self.stalls(*_NOT_SLOWED)
        first, *later = quiet.within(as_index(steps["start"]), as_index(steps["end"])).tolist()
        excess = min(max(first - max(later), 0), _LONGEST_START_NS)
        return quiet & Intervals.of(steps.head(1)), excess / (first or 1)


def _costs(events: pl.DataFrame, trivial: pl.DataFrame, quantile: float, starts: Index) -> Floats:
    """For each stretch from these starts on: the events that begin in it, times what a trivial one takes."""
    lengths = as_index(trivial["end"] - trivial["start"])
    cost = float(np.quantile(lengths, quantile)) if len(lengths) >= _FEWEST_TRIVIAL else 0.0
    times = np.sort(as_index(events["start"]))
    counts = np.diff(times.searchsorted(starts), append=len(times))
    return counts * (cost if cost <= _LONGEST_TRIVIAL_NS else 0.0)
