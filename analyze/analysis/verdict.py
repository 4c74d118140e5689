"""What limits the step."""

from typing import NamedTuple

import polars as pl

from analyze.analysis.common import IS_COMMUNICATION, total
from analyze.analysis.lacks import lacks_of
from analyze.analysis.metrics.idle import idle_ns, steady_pieces
from analyze.analysis.metrics.rates import at_peak
from analyze.analysis.metrics.utilization import utilization
from analyze.analysis.replay.model import Unprofiled, step_model
from analyze.analysis.replay.work import step_work
from analyze.analysis.scope import Scope, once, once_for_steps
from analyze.analysis.serving.limits import has_many_rows
from analyze.model.fitted import RIDGE_SHARE
from analyze.model.intervals import Intervals
from analyze.model.vocabulary import HOST_COPIES, MATRIX_CLASSES
from analyze.model.words import counted, duration, percent, sentences

# Shares of the step. Waiting is the verdict when ending it would gain more than tuning kernels usually can.
_ONE_STALL = 0.3
_ALL_STALLS = 0.45
_WORTH_A_WORD = 0.15  # less waiting than this is not mentioned
_NOTABLE_OMISSION = 0.05  # if more of the step is left out of the verdict, it says so
_SLOWED_BY_PROFILER = ("host", "launch_latency", "optimizer", "sync", "profiler")  # causes of idle time
_NOT_THE_JOBS = ("unrecorded", "no_requests")  # the GPU was not free for it, or it had nothing to do


class _GpuTimes(NamedTuple):
    """Device time as traced, in nanoseconds."""

    copies: int  # to and from the host
    kernels: int  # all other work but communication
    idle: int


class _Waiting(NamedTuple):
    """Device time, in nanoseconds."""

    loading: float
    copies: float
    communication: float
    host: float
    whole: float  # the step without what says nothing about the job...
    whole_name: str  # ...and what to call that

    @property
    def by_bound(self) -> dict[str, float]:
        return {"input": self.loading + self.copies, "communication": self.communication, "host": self.host}

    @property
    def largest(self) -> str:
        return max(self.by_bound, key=self.by_bound.__getitem__)

    def in_words(self, bound: str) -> str:
        awaited = {
            "input": "data" if self.loading >= self.copies else "copies from the host",
            "communication": "communication",
            "host": "the host",
        }
        return f"waits for {awaited[bound]} for {percent(self.by_bound[bound] / self.whole)}"


@once_for_steps
def verdict(scope: Scope) -> tuple[str | None, str]:
    """The bound of the unprofiled step, and why. What the trace lacks comes first."""
    lacks = lacks_of(scope)
    if lacks.missing:
        return None, lacks.missing
    bound, reason = _of_whole_steps(scope)
    return bound, sentences(lacks.stop, lacks.stop and "The figures are those of its whole steps.", reason)


def _of_whole_steps(scope: Scope) -> tuple[str | None, str]:
    if not scope.workload.runs:
        return None, _of_capture(scope.linked.calls)
    if not scope.has_gpu:
        return _without_gpu(scope)
    model = step_model(scope)
    bound, reason = _bound(scope, model.likeliest)
    doubts = [
        f"{other}-bound if the unprofiled step is near {duration(end.step_ns / 1000)}"
        for end in model.extremes or ()
        if end.step_ns != model.unprofiled_ns and (other := _bound(scope, end)[0]) != bound
    ]
    if not doubts:
        return bound, f"{bound.capitalize()}-bound: {reason}"
    return bound, (
        f"Probably {bound}-bound: {reason} It is {', or '.join(doubts)}, rather than the estimated "
        f"{duration(model.unprofiled_ns / 1000)}. To settle it, time a few steps with no profiler, or record with "
        "`capture`, which measures the step."
    )


def _bound(scope: Scope, step: Unprofiled) -> tuple[str, str]:
    """What limits the job if that is its unprofiled step, and why."""
    waiting = _waiting(scope, step.step_ns)
    waits, whole, bound = waiting.by_bound, waiting.whole, waiting.largest
    is_long = waits[bound] >= _ONE_STALL * whole or sum(waits.values()) >= _ALL_STALLS * whole
    # A GPU that is mostly busy can still be waiting on every launch, and then faster kernels gain nothing.
    is_notable = bound != "communication" and waits["input"] + waits["host"] >= _WORTH_A_WORD * whole
    if is_long or (is_notable and not step_model(scope).needs_faster_gpu(step)):
        return bound, f"the GPU {waiting.in_words(bound)} of {waiting.whole_name}."

    busy = _gpu_times(scope).kernels
    computing, guessed = _compute_limited(scope)
    asides = (
        f"The GPU also {waiting.in_words(bound)}." if waits[bound] >= _WORTH_A_WORD * whole else None,
        "Without shapes, this is inferred from kernel names." if guessed > busy / 2 else None,
    )
    if computing >= busy / 2:
        reason = f"large matrix work takes {percent(computing / whole)}"
        return "compute", sentences(f"{reason} of {waiting.whole_name}.", *asides)
    reason = f"kernels limited by memory bandwidth take {percent((busy - computing) / whole)}"
    return "memory", sentences(f"{reason} of {waiting.whole_name}.", *asides)


def _of_capture(calls: pl.DataFrame) -> str:
    graphs = counted(calls.filter(kind="begin_capture").height, "graph")
    return (
        f"A recording of {graphs} being captured: that work does not run, so there is no step to judge. "
        "To explain a trace that replays it, run: analyze THAT_TRACE --graphs THIS_FILE"
    )


def _without_gpu(scope: Scope) -> tuple[str, str]:
    loading = Intervals.of(step_work(scope).stalls("dataloader")).length / (scope.available_ns or 1)
    if loading >= _ONE_STALL:
        return "input", f"Input-bound: loading data takes {percent(loading)} of the step. There is no GPU work."
    return "host", "Host-bound: the trace has no GPU work."


@once
def _gpu_times(scope: Scope) -> _GpuTimes:
    launches = scope.launches.select("direction", "class", scope.wall_ns)
    copies = total(launches.filter(pl.col("direction").is_in(HOST_COPIES)), "wall_ns")
    kernels = total(launches.filter(~IS_COMMUNICATION), "wall_ns") - copies
    return _GpuTimes(copies, kernels, idle=total(steady_pieces(scope)))


def _waiting(scope: Scope, unprofiled_ns: float) -> _Waiting:
    comm = sum(gpu.exposed_comm.length for gpu in scope.devices) + idle_ns(scope, "communication")
    behind_comm = idle_ns(scope, "stream_wait") if comm else 0
    # Idle time that the profiler made, or that the trace cannot explain, says nothing about the job.
    added = max(scope.device_ns - unprofiled_ns * scope.device_steps, 0)
    on_host = min(added, idle_ns(scope, *_SLOWED_BY_PROFILER))
    # A faster host is further ahead when it stops to load, so the GPU then waits less.
    loading = max(idle_ns(scope, "dataloader") - (added - on_host), 0)
    inflation = on_host + idle_ns(scope, "dataloader") - loading
    unexplained = idle_ns(scope, "unknown") if idle_ns(scope, "unknown") < scope.device_ns / 2 else 0
    unexplained += idle_ns(scope, *_NOT_THE_JOBS)
    whole = (scope.device_ns - inflation - unexplained) or 1
    noun = "step" if scope.workload.has_like_steps else "time"
    name = f"the {noun}"
    if inflation + unexplained > _NOTABLE_OMISSION * whole:
        mark = "" if scope.linked.header.unprofiled_step_us else " (an estimate)"
        name = f"the unprofiled {noun}{mark}" if inflation > unexplained else "the time that the trace explains"
    accounted = loading + idle_ns(scope, "communication") + behind_comm + inflation + unexplained
    return _Waiting(
        loading=loading,
        copies=_gpu_times(scope).copies,
        communication=comm + behind_comm,
        host=_gpu_times(scope).idle - accounted,
        whole=whole,
        whole_name=name,
    )


@once
def _compute_limited(scope: Scope) -> tuple[int, int]:
    """Wall time of matrix work above the roofline's ridge, and of matrix work that only names could place."""
    usage = utilization(scope)
    launches = scope.launches.select("is_thin_kernel", "class", "part", "iteration", "matrix_op", scope.wall_ns)
    above_ridge = at_peak("executed") >= RIDGE_SHARE * pl.col("bytes") / usage.peak_gbps
    matrix = launches.filter(pl.col("class").is_in(MATRIX_CLASSES)).join(
        usage.work.select("matrix_op", above_ridge=above_ridge), on="matrix_op", how="left"
    )
    # With no shapes, the size of the batch decides, or else that a kernel is one for a few rows.
    matrix = matrix.with_columns(is_large=pl.coalesce("above_ridge", has_many_rows(scope, usage)))
    computes = pl.col("is_large").fill_null(~pl.col("is_thin_kernel"))
    return total(matrix.filter(computes), "wall_ns"), total(matrix.filter(pl.col("is_large").is_null()), "wall_ns")
