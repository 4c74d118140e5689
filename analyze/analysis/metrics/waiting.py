"""When a rank can do nothing but wait for a collective, on a GPU or on the host."""

import numpy as np
import polars as pl

from analyze.analysis.common import IS_COMPUTE
from analyze.analysis.devices import DeviceActivity
from analyze.analysis.scope import Scope
from analyze.model.indices import Index, as_index, exists, is_marked, take
from analyze.model.intervals import Intervals

# Work resumes this soon after the collective that it waited for: a fixed delay, or a share of a long wait.
_GPU_RESUMES_NS = 200_000
_HOST_RESUMES_NS = 500_000  # a sleeping thread must be woken
_RESUMES_SHARE = 0.25
SHORTEST_SILENCE_NS = 200_000  # between two ops for less than this, the host is just running Python
_LATE_RECORD_NS = 200_000  # a backend wakes the caller first, and closes its range afterwards


def held_gpu(scope: Scope, gpu: DeviceActivity) -> Intervals:
    """Exposed communication, but for the stretches in which the GPU would have waited for the host anyway."""
    exposed = gpu.exposed_comm
    if not exposed.length:
        return exposed
    work = gpu.events.select("start", "launch_start", "kind", "class").filter(IS_COMPUTE)
    following = as_index(work["start"]).searchsorted(exposed.ends)
    launched = np.append(as_index(work["launch_start"]), 0)[following]
    length, delay = exposed.ends - exposed.starts, launched - exposed.ends
    is_late = delay > np.maximum(_GPU_RESUMES_NS, _RESUMES_SHARE * length)
    is_late &= scope.blocked.within(exposed.starts, exposed.ends) == 0
    if is_late.any():  # a host that shows no work may have been waiting too
        is_late &= _host_work(scope).within(exposed.ends, np.maximum(launched, exposed.ends)) > _RESUMES_SHARE * delay
    return Intervals(exposed.starts[~is_late], exposed.ends[~is_late])


def _host_work(scope: Scope) -> Intervals:
    linked = scope.linked
    return Intervals.of(scope.outermost_ops) | Intervals.of(linked.ranges) | Intervals.of(linked.module_calls)


def held_host(scope: Scope) -> Intervals:
    """The host's waits for collectives that run on the CPU, while no GPU computes.

    A wait leaves no record. It is inferred: a silence of the job's threads that ends just after a collective does.
    """
    exchanges = scope.linked.exchanges.filter("is_on_host")
    if exchanges.is_empty():
        return Intervals.none()
    starts, ends = _silences(scope, exchanges)
    done = np.sort(as_index(exchanges["end"]))
    earliest = np.maximum(ends - np.maximum(_HOST_RESUMES_NS, _RESUMES_SHARE * (ends - starts)), starts)
    is_wait = done.searchsorted(ends + _LATE_RECORD_NS, side="right") > done.searchsorted(earliest)
    held = Intervals.union(starts[is_wait], ends[is_wait]) & Intervals.of(exchanges.with_columns(start="issued"))
    for gpu in scope.devices:
        held -= gpu.compute
    return held & scope.window


def _silences(scope: Scope, exchanges: pl.DataFrame) -> tuple[Index, Index]:
    """Stretches in which nothing begins or ends on the job's threads, and no op of torch's computes."""
    linked, ops = scope.linked, scope.ops
    busiest = linked.ops["thread"].mode().sort().head(1)
    callers = exchanges.filter(pl.col("thread") != pl.col("own_thread"))["thread"]
    backends = set(exchanges["own_thread"]) - {*callers, *busiest}
    is_jobs = ~pl.col("thread").is_in(list(backends))
    spans = [linked.ops, linked.module_calls, linked.ranges.filter(pl.col("kind").ne_missing("collective"))]
    bounds = pl.concat([table.select("thread", "start", "end").filter(is_jobs).drop("thread") for table in spans])
    bounds = pl.concat([bounds, linked.steps.select("start", "end")])
    moments = np.unique(np.concatenate([as_index(bounds["start"]), as_index(bounds["end"])]))
    is_long = np.diff(moments) >= SHORTEST_SILENCE_NS
    starts, ends = moments[:-1][is_long], moments[1:][is_long]
    computes = np.zeros(len(starts), dtype=bool)
    for thread in set(linked.ops["thread"].unique()) - backends:
        op = ops.innermost(np.full(len(starts), thread), starts)
        computes |= exists(op) & is_marked(ops.mask("is_aten"), op) & (take(ops.end, op) >= ends)
    return starts[~computes], ends[~computes]
