"""What the host does only the first time: compiling, loading kernels, first allocations, plans and autotuning."""

from typing import NamedTuple

import numpy as np
import polars as pl

from analyze.analysis.compiled_code import compiled_code
from analyze.analysis.occasions.signs import seen, signs_of
from analyze.analysis.scope import Scope, once_for_steps
from analyze.known.catalogue import known_causes
from analyze.model.fitted import PAUSE_NS
from analyze.model.indices import as_index
from analyze.model.intervals import Intervals

_COLD, _COLD_NS = 0.1, 50_000_000  # of the first step, or in all; a warm job spends next to none of it loading kernels
_EARLY_CALLS = 3  # TorchScript profiles a function in its first runs, and compiles it in the next
_MUCH_SLOWER = 10  # times an op's later calls
WARM_STEP = 3  # a job that has counted this many steps is past its first calls


class Warmup(NamedTuple):
    loading: Intervals  # compiling, loading kernels and starting libraries
    allocating: Intervals
    planning: Intervals  # the first calls of ops, with any autotuning
    set_up: Intervals  # other host work of a job that has only just begun

    @property
    def spans(self) -> Intervals:
        return self.loading | self.allocating | self.planning | self.set_up


@once_for_steps
def warmup_of(scope: Scope) -> Warmup:
    first_step = Intervals.of(scope.slots.head(1))
    loading = scope.stalled("compile")
    if loading.length:
        loading -= Intervals.of(compiled_code(scope).recompilations)  # a cause of its own
    allocating = _first_allocations(scope)
    planning, recurring = plans_of(scope)
    planning |= _slow_early_calls(scope, first_step)
    set_up = _set_up(scope, first_step) if is_cold(scope) else Intervals.none()
    return Warmup(*(spans - recurring for spans in (loading, allocating, planning, set_up)))


@once_for_steps
def is_cold(scope: Scope) -> bool:
    """Whether the recording began with the job."""
    first_step = Intervals.of(scope.slots.head(1))
    return (scope.stalled("compile") & first_step).length > min(_COLD * first_step.length, _COLD_NS)


def _first_allocations(scope: Scope) -> Intervals:
    """The cache of memory fills in the first steps. Libraries call cudaFree as they start, which frees nothing."""
    calls = scope.stalls.filter(cause="allocator")
    if calls.is_empty():
        return Intervals.none()
    frees = calls.filter(call_kind="free")
    emptying = frees.filter(pl.col("op").is_null()) if scope.linked.ops.height else frees.clear()  # by empty_cache()
    if scope.steps == 1:
        return Intervals.of(calls.filter(pl.col("start") < emptying["start"].min()) if emptying.height else calls)
    frees_again = emptying.height or (frees["step"] > scope.slots["step"][0]).any()
    return Intervals.none() if frees_again or calls["step"].n_unique() > scope.steps / 2 else Intervals.of(calls)


@once_for_steps
def plans_of(scope: Scope) -> tuple[Intervals, Intervals]:
    """Plans and searches that are made once, and those that are made again as shapes change."""
    once, again = Intervals.none(), Intervals.none()
    first_step = Intervals.of(scope.slots.head(1))
    has_run_before = not is_cold(scope) and scope.linked.step_source is not None and scope.slots["step"][0] >= WARM_STEP
    for cause in known_causes():
        if cause.may_be_warmup and (found := seen(scope, cause)):
            spans = Intervals.of(pl.concat(one.spans for one in found))
            if (Intervals.of(found[0].spans) - first_step).length or (scope.steps == 1 and has_run_before):
                again |= spans
            else:
                once |= spans
    return once, again


def _slow_early_calls(scope: Scope, first_step: Intervals) -> Intervals:
    """Ops that launch work and are slow on the host only at first. In a cold job, also those that run just once."""
    own_ns, ops = signs_of(scope).own_ns, scope.linked.ops
    if not scope.has_gpu or not len(slow := np.flatnonzero(own_ns > PAUSE_NS)):
        return Intervals.none()
    namesakes = ops.select("name_id", "start", "end", own_ns=own_ns).filter(
        pl.col("name_id").is_in(ops["name_id"].gather(slow).implode())
    )
    is_slow, is_early = pl.col("own_ns") > PAUSE_NS, pl.col("is_early")
    namesakes = namesakes.sort("start").with_columns(
        is_early=(pl.int_range(pl.len()).over("name_id") < _EARLY_CALLS)
        & (pl.col("end") <= first_step.ends.max(initial=0))
    )
    later = pl.col("own_ns").filter(~is_early).max().over("name_id")
    early = namesakes.filter(is_slow, is_early, (pl.col("own_ns") > _MUCH_SLOWER * later).fill_null(is_cold(scope)))
    early = early.filter(signs_of(scope).launch_any(early))
    return Intervals.of(early) - scope.stalled("garbage_collection")


def _set_up(scope: Scope, first_step: Intervals) -> Intervals:
    """All before the first kernel, when the model is made and uploaded. Without ops, pauses cannot be told apart."""
    launches = scope.launches.select("kind", start="launch_start", end="launch_end").drop_nulls()
    first_kernel = as_index(launches.filter(kind="kernel")["start"].head(1))
    found = Intervals.union(first_step.starts[: len(first_kernel)], first_kernel[: len(first_step.starts)])
    if scope.linked.ops.is_empty():
        found |= ((first_step - Intervals.of(launches)) - scope.blocked).longer_than(PAUSE_NS)
    return found
