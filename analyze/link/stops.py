"""Detect that a job ran out of memory where its header does not say so, and mark that as `capture` would have."""

import polars as pl
from msgspec.structs import replace

from analyze.model.header import OUT_OF_MEMORY
from analyze.model.named import NamedTrace
from analyze.model.vocabulary import KERNEL_LAUNCHES


def with_stop(trace: NamedTrace) -> NamedTrace:
    header = trace.header
    if header.stopped_by:
        return trace
    stopped = replace(trace, header=replace(header, stopped_by=OUT_OF_MEMORY))
    if header.from_capture:
        return stopped if trace.has_unfinished_step and header.failed_allocations else trace
    if (failed_at := _fatal_allocation(trace)) is None:
        return trace
    # The profiler ends the open marker as the exception passes, so it looks like any other.
    kind = pl.col("kind")
    is_unfinished = (kind == "step") & (pl.col("end") >= failed_at)
    kinds = pl.when(is_unfinished).then(pl.lit("unfinished_step", trace.ranges.schema["kind"])).otherwise(kind)
    return replace(stopped, ranges=trace.ranges.with_columns(kind=kinds))


def _fatal_allocation(trace: NamedTrace) -> int | None:
    """When one failed after the last launch. A job that recovers, as cuDNN does with less workspace, launches again."""
    if (failed_at := max(trace.out_of_memory["start"].to_list(), default=None)) is None:
        return None
    launches = trace.calls.filter(pl.col("kind").is_in(KERNEL_LAUNCHES))["start"]
    return int(failed_at) if launches.len() and (launches < failed_at).all() else None
