"""What limits the step."""

from typing import NamedTuple

import polars as pl

from analyze.analysis.common import IS_COMMUNICATION, total
from analyze.analysis.lacks import lacks_of
from analyze.analysis.metrics.idle import steady_pieces
from analyze.analysis.metrics.rates import at_peak
from analyze.analysis.metrics.utilization import utilization
from analyze.analysis.occasions.usual import occasions_in_words, usual_of
from analyze.analysis.replay.model import Unprofiled, step_model
from analyze.analysis.replay.work import step_work
from analyze.analysis.scope import Scope, once, once_for_steps
from analyze.analysis.serving.limits import has_many_rows
from analyze.model.fitted import RIDGE_SHARE
from analyze.model.indices import as_index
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
    """Device time as traced, in nanoseconds, without warm-up and other occasions."""

    whole: int
    copies: int  # to and from the host
    communication: int  # exposed
    kernels: int  # all other work
    idle_by_cause: dict[str, int]

    def idle(self, *causes: str) -> int:
        return sum(self.idle_by_cause.get(cause, 0) for cause in causes)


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
            "input": "data" if self.loading >= self.copies else "copies to or from the host",
            "communication": "communication",
            "host": "the host",
        }
        return f"waits for {awaited[bound]} for {percent(self.by_bound[bound] / self.whole)}"


@once_for_steps
def verdict(scope: Scope) -> tuple[str | None, str]:
    """The bound of the unprofiled step, and why. Running out of memory, and what the trace lacks, come first."""
    lacks = lacks_of(scope)
    if scope.linked.header.ran_out_of_memory:
        from analyze.analysis.memory.figures import failure_in_words

        if lacks.missing:
            return None, sentences(
                failure_in_words(scope), lacks.gpu_work or "No whole step was traced, so none is timed."
            )
        return _of_whole_steps(scope)[0], sentences(failure_in_words(scope), "The times are those of its whole steps.")
    if lacks.missing:
        return None, lacks.missing
    bound, reason = _of_whole_steps(scope)
    occasions = occasions_in_words(scope) if scope.workload.runs else None
    left_out = occasions and f"That leaves out {occasions}."
    return bound, sentences(lacks.stop, lacks.stop and "The figures are those of its whole steps.", reason, left_out)


def _of_whole_steps(scope: Scope) -> tuple[str | None, str]:
    if not scope.workload.runs:
        return None, _of_capture(scope.linked.calls)
    if not scope.has_gpu:
        return _without_gpu(scope)
    model = step_model(scope)
    bound, reason = _bound(scope, model.likeliest)
    doubts = [
        f"{other}-bound if the unprofiled step is near {_in_words(scope, end)}"
        for end in model.extremes or ()
        if end.step_ns != model.unprofiled_ns and (other := _bound(scope, end)[0]) != bound
    ]
    if not doubts:
        return bound, f"{bound.capitalize()}-bound: {reason}"
    return bound, (
        f"Probably {bound}-bound: {reason} It is {', or '.join(doubts)}, rather than the estimated "
        f"{_in_words(scope, model.likeliest)}. To settle it, time a few steps with no profiler, or record with "
        "`capture`, which measures the step."
    )


def _in_words(scope: Scope, step: Unprofiled) -> str:
    """Without any occasions, as the verdict has it."""
    usual = usual_of(scope)
    if not usual.apart.length:
        return duration(step.step_ns / 1000)
    device_steps = (scope.steps - usual.slow_first_steps) * len(scope.devices)
    return duration(_waiting(scope, step.step_ns).whole / device_steps / 1000)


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
    apart = usual_of(scope).apart
    loading = (Intervals.of(step_work(scope).stalls("dataloader")) - apart).length / (
        (scope.window - apart).length or 1
    )
    if loading >= _ONE_STALL:
        return "input", f"Input-bound: loading data takes {percent(loading)} of the step. There is no GPU work."
    return "host", "Host-bound: the trace has no GPU work."


@once
def _gpu_times(scope: Scope) -> _GpuTimes:
    usual, pieces = usual_of(scope), steady_pieces(scope)
    window = scope.window - usual.apart
    if usual.apart.length:
        pieces = pieces.select("cause", dur=window.within(as_index(pieces["start"]), as_index(pieces["end"])))
    launches = scope.launches.select("direction", "class", scope.wall_ns).filter(~usual.is_apart)
    copies = total(launches.filter(pl.col("direction").is_in(HOST_COPIES)), "wall_ns")
    kernels = total(launches.filter(~IS_COMMUNICATION), "wall_ns") - copies
    communication = sum((gpu.exposed_comm & window).length for gpu in scope.devices)
    idle = dict(pieces.group_by("cause").agg(pl.col("dur").sum()).rows())
    return _GpuTimes(window.length * len(scope.devices), copies, communication, kernels, idle)


def _added_by_profiler(scope: Scope, unprofiled_ns: float) -> float:
    """To the usual steps. An estimate takes it out of all work, and a measurement out of each step alike."""
    usual = usual_of(scope)
    apart = usual.is_apart.sum() / max(usual.is_apart.size, 1)
    if scope.linked.header.unprofiled_step_us:
        apart = usual.slow_first_steps / scope.steps
    return max(scope.device_ns - unprofiled_ns * scope.device_steps, 0) * (1 - float(apart))


def _waiting(scope: Scope, unprofiled_ns: float) -> _Waiting:
    times = _gpu_times(scope)
    comm = times.communication + times.idle("communication")
    behind_comm = times.idle("stream_wait") if comm else 0
    # Idle time that the profiler made, or that the trace cannot explain, says nothing about the job.
    added = _added_by_profiler(scope, unprofiled_ns)
    on_host = min(added, times.idle(*_SLOWED_BY_PROFILER))
    # A faster host is further ahead when it stops to load, so the GPU then waits less.
    loading = max(times.idle("dataloader") - (added - on_host), 0)
    inflation = on_host + times.idle("dataloader") - loading
    unexplained = times.idle("unknown") if times.idle("unknown") < times.whole / 2 else 0
    unexplained += times.idle(*_NOT_THE_JOBS)
    whole = (times.whole - inflation - unexplained) or 1
    noun = "step" if scope.workload.has_like_steps else "time"
    name = f"the {noun}"
    if inflation + unexplained > _NOTABLE_OMISSION * whole:
        mark = "" if scope.linked.header.unprofiled_step_us else " (an estimate)"
        name = f"the unprofiled {noun}{mark}" if inflation > unexplained else "the time that the trace explains"
    accounted = loading + times.idle("communication") + behind_comm + inflation + unexplained
    return _Waiting(
        loading=loading,
        copies=times.copies,
        communication=comm + behind_comm,
        host=times.idle(*times.idle_by_cause) - accounted,
        whole=whole,
        whole_name=name,
    )


@once
def _compute_limited(scope: Scope) -> tuple[int, int]:
    """Wall time of matrix work above the roofline's ridge, and of matrix work that only names could place."""
    usage = utilization(scope)
    launches = scope.launches.select("is_thin_kernel", "class", "part", "iteration", "matrix_op", scope.wall_ns)
    launches = launches.filter(~usual_of(scope).is_apart)
    above_ridge = at_peak("executed") >= RIDGE_SHARE * pl.col("bytes") / usage.peak_gbps
    matrix = launches.filter(pl.col("class").is_in(MATRIX_CLASSES)).join(
        usage.work.select("matrix_op", above_ridge=above_ridge), on="matrix_op", how="left"
    )
    # With no shapes, the size of the batch decides, or else that a kernel is one for a few rows.
    matrix = matrix.with_columns(is_large=pl.coalesce("above_ridge", has_many_rows(scope, usage)))
    computes = pl.col("is_large").fill_null(~pl.col("is_thin_kernel"))
    return total(matrix.filter(computes), "wall_ns"), total(matrix.filter(pl.col("is_large").is_null()), "wall_ns")
