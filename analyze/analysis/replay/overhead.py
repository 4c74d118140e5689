"""How much of the host's time in a trace is the profiler's. docs/replay.md gives the estimate's error.

Each recorded event has a cost, and of the rest of the time that drives the GPU a fitted share is the profiler's too.
Loading, compiling, allocating and computing on the CPU lose only their events' cost. Kernels are taken to be no slower.
"""

from itertools import chain
from typing import NamedTuple

import numpy as np
import polars as pl

from analyze.analysis.replay.graph import StepGraph
from analyze.analysis.replay.host_events import HostEvents
from analyze.model import fitted
from analyze.model.indices import Floats, Index, Mask, as_index
from analyze.model.vocabulary import OWN_PACE

# Each recorded event costs a multiple of what the trace's own trivial events take, which is nearly all recording.
_TRIVIAL_OPS, _TRIVIAL_FRAMES = 0.1, 0.25  # quantiles of the views' time, and of the Python calls'
_CLOSE_MEMORY_EVENTS = 0.1  # a quantile of their gaps: tensors are often freed in a row, with nothing in between
_FEWEST_TRIVIAL = 20  # events; a few that run once a step are slow for their cold caches
_LONGEST_TRIVIAL_OP_NS = 25_000  # with the slowest clock that we have seen; whatever takes longer does real work
_LONGEST_TRIVIAL_FRAME_NS = 600  # any Python call may do real work, so these are trusted less
_LONGEST_MEMORY_GAP_NS = 3000  # the most that we saw is 2.5 µs; if all gaps are longer, there is work in them
_MOST = 0.9  # of any other stretch; some of it is always the job's own


class ProfilerCost(NamedTuple):
    """For each stretch of the host's time."""

    starts: Index
    shares: Floats  # that are the profiler's
    is_slowed: Mask  # the host drives the GPU there, and does not go at its own pace


def profiler_cost(host: HostEvents, graph: StepGraph) -> ProfilerCost:
    flushing, graph_launches = host.stalls("profiler"), host.graph_launches()
    compiled = host.compiled()
    unslowed = host.own_work | host.stalls(*OWN_PACE)
    cuts = chain(unslowed, compiled, flushing, graph_launches, graph.sample.skipped)  # the starts and ends of each
    starts = np.unique(np.concatenate([graph.moments, *cuts]).clip(host.start, host.end))
    ends = np.append(starts[1:], host.end)

    drives_gpu = ~unslowed.contains(starts) & bool(len(graph.queues))
    is_compiled = compiled.contains(starts)
    op_ns, frame_ns, memory_ns = _event_costs(host)
    # Compiled code has too few views to show what an op costs, so its share covers its ops.
    recording = op_ns * _counts(host.ops, starts) * ~(is_compiled & drives_gpu)
    recording += frame_ns * _counts(host.frames, starts) + memory_ns * _counts(host.memory, starts)
    recorded = recording / np.maximum(ends - starts - graph.blocked.within(starts, ends), 1)
    eager = fitted.PROFILER_WITH_OPS if host.ops.height else fitted.PROFILER_WITH_CALLS_ALONE
    own = (1 - np.where(is_compiled, fitted.PROFILER_IN_COMPILED_CODE, eager)) * _left_by_slow_launches(host)
    slowed = (1 - own) * drives_gpu
    starting, share = host.starting_up
    slowed[starting.contains(starts)] = share
    shares = np.minimum(recorded + (1 - recorded) * slowed, _MOST)
    shares[graph_launches.contains(starts)] = fitted.PROFILER_IN_GRAPH_LAUNCH
    shares[flushing.contains(starts)] = 1
    return ProfilerCost(starts, shares, ~unslowed.contains(starts))


def _event_costs(host: HostEvents) -> tuple[float, float, float]:
    """What it takes to record an op, a Python call and a memory event."""
    views = host.ops.filter("is_leaf", "is_view")
    op = _trivial(as_index(views["end"] - views["start"]), _TRIVIAL_OPS, _LONGEST_TRIVIAL_OP_NS)
    frame = _trivial(as_index(host.frames["end"] - host.frames["start"]), _TRIVIAL_FRAMES, _LONGEST_TRIVIAL_FRAME_NS)
    gaps = as_index(host.memory["start"].sort().diff().drop_nulls())
    memory = _trivial(gaps, _CLOSE_MEMORY_EVENTS, _LONGEST_MEMORY_GAP_NS)
    return (
        fitted.PROFILED_OP * op,
        fitted.PROFILED_FRAME * frame * host.calls_per_frame,
        fitted.PROFILED_MEMORY_EVENT * memory,
    )


def _left_by_slow_launches(host: HostEvents) -> float:
    """A launch call is the same work in every job, so a slow one shows a host that was held up while it was traced."""
    call_ns = min(max(host.launch_call_ns(), fitted.USUAL_LAUNCH_CALL_NS), fitted.LONGEST_LAUNCH_CALL_NS)
    return float((fitted.USUAL_LAUNCH_CALL_NS / call_ns) ** fitted.SLOW_LAUNCH_POWER)


def _trivial(lengths: Index, quantile: float, longest_ns: int) -> float:
    return float(min(np.quantile(lengths, quantile), longest_ns)) if len(lengths) >= _FEWEST_TRIVIAL else 0.0


def _counts(events: pl.DataFrame, starts: Index) -> Index:
    """Of the events that begin in each stretch from these starts on."""
    times = np.sort(as_index(events["start"]))
    return np.diff(times.searchsorted(starts), append=len(times))
