"""The request that ended a job, and what held the memory then."""

from dataclasses import asdict, replace
from typing import NamedTuple

import polars as pl

from analyze.analysis.memory.blocks import as_blocks
from analyze.analysis.memory.usage import gpu_usage, with_layers, with_rest
from analyze.analysis.scope import Scope, once
from analyze.model.header import OUT_OF_MEMORY, FailedRequest
from analyze.model.linked import Linked
from analyze.model.vocabulary import FROM_MARKERS


class Failure(NamedTuple):
    request: FailedRequest
    held: pl.DataFrame  # `BLOCKS`; none if nothing was recorded of them
    position: int | None  # the last before it, if the events show it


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
    census = with_layers(linked, linked.census.filter(moment="failure"))
    held = as_blocks(census.with_columns(pl.col("kind").fill_null("other")))
    return Failure(request, with_rest(held, request.allocated) if held.height else held, None)


def _from_events(linked: Linked) -> FailedRequest:
    event = linked.out_of_memory.with_columns(linked.module()).row(-1, named=True)
    follows = linked.step_source == FROM_MARKERS and event["start"] >= linked.steps["end"][-1]
    return FailedRequest(
        step=linked.steps["step"][-1] + 1 if follows else None,
        requested=event["change"],
        allocated=event["allocated"],
        reserved=event["reserved"],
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
