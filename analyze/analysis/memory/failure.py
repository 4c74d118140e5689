"""The request that ended a job, and what held the memory then."""

from typing import NamedTuple

import polars as pl
from msgspec.structs import asdict, replace

from analyze.analysis.common import total
from analyze.analysis.memory.blocks import LARGEST_SLACK
from analyze.analysis.memory.growth import leak_of, left_behind
from analyze.analysis.memory.state import workspace_bytes
from analyze.analysis.memory.usage import counted_blocks, gpu_usage, with_rest
from analyze.analysis.scope import Scope, once
from analyze.model.header import OUT_OF_MEMORY, FailedRequest
from analyze.model.layout import first_that_holds
from analyze.model.linked import Linked
from analyze.model.trace import MEMORY_KIND
from analyze.model.vocabulary import FROM_MARKERS

STRANDED = 0.05  # of the reserved memory; when a request fails, a healthy cache has less that it cannot use
_THREADS = 2  # forward's and backward's
_MANY_STEPS = 3  # two tensors of one shape are common in any step


class Failure(NamedTuple):
    request: FailedRequest
    held: pl.DataFrame  # `BLOCKS`; none if nothing was recorded of them
    position: int | None  # the last before it, if the events show it

    @property
    def reached(self) -> int | None:
        """The level that the request would have made."""
        allocated, requested = self.request.allocated, self.request.requested
        return None if allocated is None or requested is None else allocated + requested

    @property
    def unused(self) -> int | None:
        """What the allocator had reserved and could not use for the request."""
        allocated, reserved = self.request.allocated, self.request.reserved
        return None if allocated is None or reserved is None else max(reserved - allocated, 0)

    @property
    def has_much_unused(self) -> bool:
        return (self.unused or 0) > STRANDED * (self.request.reserved or 0)


def failure_of(scope: Scope) -> Failure | None:
    return once(_failure)(scope.whole) if scope.linked.header.ran_out_of_memory else None


def failure_beyond_events(scope: Scope) -> Failure | None:
    """One outside the traced steps, if more was allocated then than in them. It is then the job's peak."""
    failure, usage = failure_of(scope), gpu_usage(scope)
    if not failure or failure.position is not None or failure.held.is_empty() or scope.options.steps:
        return None
    traced = int(usage.allocated.max()) if usage else scope.linked.header.peak_allocated_bytes or 0
    return failure if failure.held["bytes"].sum() >= traced else None


def _failure(scope: Scope) -> Failure:
    linked, usage = scope.linked, gpu_usage(scope)
    request = linked.header.failed_request or FailedRequest()
    if linked.header.stopped_by == OUT_OF_MEMORY and linked.out_of_memory.height:
        shown = {name: value for name, value in asdict(_from_events(linked)).items() if value not in (None, [])}
        request = replace(replace(request, **shown), step=shown.get("step") if request.step is None else request.step)
    if usage and usage.stop is not None:
        return Failure(request, usage.live_at(usage.stop - 1), usage.stop - 1)
    held = _with_kinds(scope, counted_blocks(linked, "failure"))
    return Failure(request, with_rest(held, request.allocated) if held.height else held, None)


def _with_kinds(scope: Scope, held: pl.DataFrame) -> pl.DataFrame:
    """What no tensor in Python names is a library's workspace, or is in flight in the op that failed."""
    kind, size, leak = pl.col("kind"), pl.col("bytes"), leak_of(scope)
    may_be_workspace = kind.is_null() & (size == workspace_bytes(scope))
    is_workspace = may_be_workspace & (may_be_workspace.cum_sum() <= _THREADS)
    is_kept = pl.lit(False)
    if leak:  # the same tensor from many steps
        is_kept = (kind == "temporaries") & (pl.len().over("kind", "dims", "dtype") >= _MANY_STEPS)
        is_kept = (is_kept & (size <= leak + LARGEST_SLACK)).fill_null(False)
    return held.with_columns(
        kind=pl.when(is_workspace | is_kept)
        .then(pl.lit("other", MEMORY_KIND))
        .otherwise(kind.fill_null("temporaries")),
        holder=pl.coalesce(
            first_that_holds((is_workspace, "cuBLAS workspace"), (is_kept, "kept from earlier steps")), "holder"
        ),
        is_inferred=kind.is_null() | is_kept,
        is_kept=is_kept,
    )


def built_up(scope: Scope) -> int:
    """What growth had added by the time that the job ran out of memory, as far as the trace shows."""
    failure, usage = failure_of(scope), gpu_usage(scope)
    if not (failure and leak_of(scope)):
        return 0
    levels = failure.request.allocated_after_steps
    first = int(usage.allocated[0]) if usage else next(iter(levels), 0)
    kept = left_behind(scope) if failure.position is not None else failure.held.filter("is_kept")
    return max(total(kept, "bytes"), levels[-1] - first if levels else 0)


def _from_events(linked: Linked) -> FailedRequest:
    event = linked.out_of_memory.with_columns(linked.module()).row(-1, named=True)
    follows = linked.step_source == FROM_MARKERS and event["start"] >= linked.steps["end"][-1]
    return FailedRequest(
        step=linked.steps["step"][-1] + 1 if follows else None,
        requested=event["change"],
        is_of_host=(is_of_host := event["device"] is None),
        allocated=None if is_of_host else event["allocated"],
        reserved=None if is_of_host else event["reserved"],
        phase=event["phase"],
        op=event["op"],
        module=event["module"],
        line=event["line"],
    )


def failed_bytes(scope: Scope) -> int | None:
    """Of the request that ended the job, or else of the largest that it got over."""
    if failure := failure_of(scope):
        return failure.request.requested
    return max(scope.linked.out_of_memory["change"].drop_nulls(), default=None)
