"""Memory in the summary, the verdict and the headline."""

from math import floor
from typing import Any

import numpy as np
import polars as pl
from msgspec.structs import asdict

from analyze.analysis.common import total
from analyze.analysis.memory.blocks import LARGEST_SLACK
from analyze.analysis.memory.demand import replays_graphs
from analyze.analysis.memory.failure import Failure, failed_bytes, failure_beyond_events, failure_of
from analyze.analysis.memory.growth import growth_of
from analyze.analysis.memory.limit import ASSUMED_OUTSIDE, MemoryLimit, limit_of
from analyze.analysis.memory.outlook import batch_size, outlook_of
from analyze.analysis.memory.tables import at_peak, gpu_at_peak, memory_kind_table
from analyze.analysis.memory.usage import gpu_usage, peak_position
from analyze.analysis.scope import Scope
from analyze.model.words import counted, kind_in_words, number, percent, sentences, size
from analyze.report.model import Figure

_NOTABLE = 0.1  # of the memory in use; smaller kinds are left to the table
_PHASE_WORDS = {"optimizer": "in the optimizer", "data": "while loading data", "other": None}


def memory_values(scope: Scope) -> dict[str, Any]:
    usage, position, outlook = gpu_usage(scope), peak_position(scope), outlook_of(scope)
    at = {}
    if failure := failure_beyond_events(scope):
        at = asdict(failure.request)
    elif usage and position is not None:
        event = usage.events("step", "phase", "op", "module_id", at=np.array([max(position, 0)]))
        at = event.with_columns(scope.linked.module()).row(0, named=True)
    factor, limit = outlook.largest_factor() if outlook else None, limit_of(scope)
    return {
        **{f"peak_{key}": at.get(key) for key in ("step", "phase", "op", "module")},
        "memory_growth_bytes": growth_of(scope),
        "out_of_memory_bytes": failed_bytes(scope),
        "needed_bytes": outlook.peak() if outlook and outlook.failure and not outlook.is_least else None,
        "memory_limit_bytes": limit and limit.bytes,
        "largest_batch_factor": factor,
        "largest_batch": largest_batch(batch_size(scope), factor),
    }


def largest_batch(batch: float | None, factor: float | None) -> int | None:
    return None if batch is None or factor is None else floor(round(batch * factor, 6))


def kinds_in_words(blocks: pl.DataFrame, column: str = "bytes") -> str | None:
    """As in `activations 62%, parameters 20%`."""
    kinds = blocks.group_by("kind").agg(share=pl.col(column).sum() / (blocks[column].sum() or 1))
    largest = kinds.filter(pl.col("share") >= _NOTABLE).sort("share", "kind", descending=[True, False])
    return ", ".join(f"{kind_in_words(kind)} {share:.0%}" for kind, share in largest.rows()) or None


def place_in_words(phase: str | None, op: str | None, module: str | None, line: str | None = None) -> str | None:
    """As in `in backward, in aten::mm of layers.0.mlp at train.py:9 in main`."""
    where = sentences(op and f"in {op}", module and f"{'of' if op else 'in'} {module}", line and f"at {line}")
    when = _PHASE_WORDS.get(phase or "other", f"in {phase}")
    return ", ".join(filter(None, (when, where))) or None


def failure_in_words(scope: Scope) -> str | None:
    """The verdict of a job that ran out of memory."""
    if (failure := failure_of(scope)) is None:
        return None
    request, held = failure.request, kinds_in_words(failure.held)
    when = "" if request.step is None else f" in step {request.step}"
    if scope.linked.header.stopped_by is None:
        when += ", after the traced steps" if when else " after the traced steps"
    if request.requested is None:
        return f"Out of memory{when}. The trace does not show the request: record memory to see what held the rest."
    asked = sentences(
        f"a request for {size(request.requested)}{' on the host' * request.is_of_host} failed",
        place_in_words(request.phase, request.op, request.module, request.line),
    )
    in_use = request.allocated is not None and f"{size(request.allocated)} was in use{f' ({held})' if held else ''}."
    return sentences(f"Out of memory{when}: {asked}.", in_use or None, _blame(scope, failure))


def _blame(scope: Scope, failure: Failure) -> str | None:
    outlook, unused = outlook_of(scope), size(failure.unused)
    if failure.unused is None:
        return None
    if not failure.has_much_unused:
        return f"Fragmentation is not the cause: the allocator held only {unused} more."
    if (limit := limit_of(scope)) and (failure.reached or 0) > max(limit.bytes, failure.request.reserved or 0):
        return f"Fragmentation is not the cause: the request would not fit with the {unused} of unused cache either."
    pieces = f"the allocator held another {unused}, in pieces too small for the request"
    if outlook is None or outlook.is_expandable or outlook.is_least:
        return f"Fragmentation may have a part: {pieces}."
    if outlook.is_fragmented:
        return f"Fragmentation is to blame: {pieces}."
    return (
        f"Fragmentation is not the cause: the step would not fit with the allocator's {unused} of unused pieces either."
    )


def memory_headline(scope: Scope, summary: dict[str, Any]) -> list[Figure]:
    """What follows the figure of the peak."""
    found, outlook = [], outlook_of(scope)
    if summary["peak_phase"] and (held := kinds_in_words(memory_kind_table(scope), "at_peak_bytes")):
        step = summary["peak_step"] is not None and f"of step {summary['peak_step']}"
        place = place_in_words(None, summary["peak_op"], summary["peak_module"])
        found.append(
            Figure("Peak is in", summary["peak_phase"], f"{sentences(step or None, place)}: {held}".lstrip(": "))
        )
    if outlook and outlook.limit and summary["largest_batch_factor"] is not None:
        found.append(batch_figure(summary["largest_batch_factor"], batch_size(scope), outlook.limit, outlook.is_rough))
    return found


def batch_figure(factor: float, batch: float | None, limit: MemoryLimit, is_rough: bool) -> Figure:
    basis = f"{'a rough' if is_rough else 'an'} estimate, for {limit}"
    samples = largest_batch(batch, factor)
    if not factor or samples == 0:
        return Figure("Batch that fits", "none", basis)
    if samples is None:
        return Figure("Batch that fits", f"≈ {number(factor)}×", f"the job's; {basis}")
    return Figure("Batch that fits", f"≈ {number(samples)}", f"from {number(batch)}; {basis}")


def memory_notes(scope: Scope, summary: dict[str, Any]) -> list[str]:
    linked, found = scope.linked, []
    inferred = (
        at_peak(scope).filter("is_inferred")["bytes"].sum() if gpu_usage(scope) and linked.census.is_empty() else 0
    )
    if inferred and summary["peak_allocated_bytes"]:
        found.append(
            f"{percent(inferred / summary['peak_allocated_bytes'])} of the memory peak is older than the recording, "
            "so its kinds are inferred from the ops. `capture` names it exactly."
        )
    if summary["largest_batch_factor"] is not None and linked.header.memory.outside is None:
        found.append(f"What fits assumes that {size(ASSUMED_OUTSIDE)} of the GPU is used outside torch's allocator.")
    if (excess := total(gpu_at_peak(scope), "bytes") - (summary["peak_allocated_bytes"] or 0)) > LARGEST_SLACK:
        found.append(
            f"The trace lacks some releases of memory, so the peak's holders add up to {size(excess)} too much."
        )
    if replays_graphs(scope) and summary["peak_allocated_bytes"] is not None:
        found.append(
            "CUDA graphs keep their activations in a pool, which is in the reserved peak and not the allocated."
        )
    if linked.out_of_memory.height and not linked.header.ran_out_of_memory:
        failed = counted(linked.out_of_memory.height, "request")
        found.append(f"{failed} for memory failed, and the job went on, as cuDNN does with less workspace.")
    return found
