"""How much of the host's time in a trace is the profiler's. docs/replay.md gives the method and its error."""

from itertools import chain
from typing import NamedTuple

import numpy as np
import polars as pl

from analyze.analysis.replay.graph import StepGraph
from analyze.analysis.replay.host_events import HostEvents
from analyze.analysis.replay.queues import Floats
from analyze.model import fitted
from analyze.model.indices import Index, Mask, as_index
from analyze.model.vocabulary import OWN_PACE

# Each recorded event costs a multiple of what the trace's own trivial events take, which is nearly all recording.
_TRIVIAL_OPS, _TRIVIAL_FRAMES = 0.1, 0.25  # quantiles of the views' time, and of the Python calls'
_FEWEST_TRIVIAL = 20  # events; a few that run once a step are slow for their cold caches
_LONGEST_TRIVIAL_OP_NS = 25_000  # with the slowest clock that we have seen; whatever takes longer does real work
_LONGEST_TRIVIAL_FRAME_NS = 600  # any Python call may do real work, so these are trusted less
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

    op_ns = fitted.PROFILED_OP * _trivial(host.ops.filter("is_leaf", "is_view"), _TRIVIAL_OPS, _LONGEST_TRIVIAL_OP_NS)
    frame_ns = fitted.PROFILED_FRAME * _trivial(host.frames, _TRIVIAL_FRAMES, _LONGEST_TRIVIAL_FRAME_NS)
    recording = op_ns * _counts(host.ops, starts) + frame_ns * host.calls_per_frame * _counts(host.frames, starts)
    recorded = recording / np.maximum(ends - starts - graph.blocked.within(starts, ends), 1)
    eager = fitted.PROFILER_WITH_OPS if host.ops.height else fitted.PROFILER_WITH_CALLS_ALONE
    slowed = np.where(compiled.contains(starts), fitted.PROFILER_IN_COMPILED_CODE, eager)
    slowed *= ~unslowed.contains(starts) & bool(len(graph.queues))
    starting, share = host.starting_up
    slowed[starting.contains(starts)] = share
    shares = np.minimum(recorded + (1 - recorded) * slowed, _MOST)
    shares[graph_launches.contains(starts)] = fitted.PROFILER_IN_GRAPH_LAUNCH
    shares[flushing.contains(starts)] = 1
    return ProfilerCost(starts, shares, ~unslowed.contains(starts))


def _trivial(events: pl.DataFrame, quantile: float, longest_ns: int) -> float:
    lengths = as_index(events["end"] - events["start"])
    return min(float(np.quantile(lengths, quantile)), longest_ns) if len(lengths) >= _FEWEST_TRIVIAL else 0.0


def _counts(events: pl.DataFrame, starts: Index) -> Index:
    """Of the events that begin in each stretch from these starts on."""
    times = np.sort(as_index(events["start"]))
    return np.diff(times.searchsorted(starts), append=len(times))
