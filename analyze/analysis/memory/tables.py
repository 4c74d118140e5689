"""The tables of what holds the memory."""

import numpy as np
import polars as pl

from analyze.analysis.common import largest_first, share, total
from analyze.analysis.memory.blocks import BEFORE, NOT_FREED, as_blocks, is_live
from analyze.analysis.memory.failure import failure_beyond_events, failure_of
from analyze.analysis.memory.kinds import STATE_KINDS
from analyze.analysis.memory.shapes import shape_texts
from analyze.analysis.memory.usage import (
    chosen_positions,
    counted_blocks,
    gpu_usage,
    layers_of,
    peak_position,
    usage_of,
    with_rest,
)
from analyze.analysis.scope import Scope, once
from analyze.known.memory import generic_paths
from analyze.model.layout import look_up
from analyze.model.trace import MEMORY_KIND
from analyze.model.vocabulary import MEMORY_KINDS

BEFORE_RECORDING = "(allocated before recording)"
_bytes = pl.col("bytes")
_LIVE = {"blocks": pl.col("address").count(), "live_bytes": _bytes.sum(), "is_inferred": pl.col("is_inferred").any()}


@once
def at_peak(scope: Scope) -> pl.DataFrame:
    """`BLOCKS`, which add up to the peak."""
    usage, position = usage_of(scope), peak_position(scope)
    if failure := failure_beyond_events(scope):
        return failure.held
    if _has_only_census(scope):
        counted = counted_blocks(scope.linked, "before")
        is_state = pl.col("kind").is_in(STATE_KINDS)
        counted = counted.with_columns(kind=pl.when(is_state).then("kind").otherwise(pl.lit("other", MEMORY_KIND)))
        return with_rest(counted, scope.linked.header.peak_allocated_bytes)
    return as_blocks() if usage is None or position is None else usage.live_at(position)


def gpu_at_peak(scope: Scope) -> pl.DataFrame:
    is_of_gpu = gpu_usage(scope) or failure_beyond_events(scope) or _has_only_census(scope)
    return at_peak(scope) if is_of_gpu else as_blocks()


def _has_only_census(scope: Scope) -> bool:
    """A step that a graph replays allocates nothing, so what was there before it is all that it holds."""
    linked = scope.linked
    return "before" in linked.census["moment"] and not (linked.memory["device"].count() or linked.header.is_cut)


@once
def memory_kind_table(scope: Scope) -> pl.DataFrame:
    live, usage, position, failure = gpu_at_peak(scope), gpu_usage(scope), peak_position(scope), failure_of(scope)
    unknown = pl.lit(None, pl.Int64)
    peak, most = _by_kind(live), unknown
    if usage and position is not None:
        chosen = np.append(chosen_positions(scope, usage), position) + 1
        there, highest = zip(*((level[position + 1], level[chosen].max()) for _, level in usage.by_kind()), strict=True)
        peak = peak if failure_beyond_events(scope) else pl.Series(there)
        most = pl.max_horizontal(pl.Series(highest), peak)
    on_host = scope.linked.header.memory.on_host
    table = pl.DataFrame({"kind": MEMORY_KINDS, "at_peak_bytes": peak}).with_columns(
        most_bytes=most,
        peak_share=share("at_peak_bytes", int(peak.sum())),
        inferred_bytes=_by_kind(live.filter("is_inferred")),
        at_failure_bytes=_by_kind(failure.held) if failure and failure.held.height else unknown,
        offloaded_bytes=pl.Series([on_host.get(kind) for kind in MEMORY_KINDS], dtype=pl.Int64),
    )
    return table if live.height else table.clear()


def _by_kind(blocks: pl.DataFrame) -> pl.Series:
    sums = dict(blocks.group_by("kind").agg(_bytes.sum()).rows())
    return pl.Series([sums.get(kind, 0) for kind in MEMORY_KINDS], dtype=pl.Int64)


@once
def memory_holder_table(scope: Scope) -> pl.DataFrame:
    failure = failure_of(scope)
    live = failure.held if failure and failure.held.height else at_peak(scope)
    live = live.with_columns(generic_paths(live["module"]), shape_texts(live))
    line = pl.col("line").sort_by(_bytes, "line").last()
    table = live.group_by("kind", "module", "holder", "shape").agg(line, **_LIVE)
    return _ranked(table, "kind", "module", "holder", "shape")


def memory_peak_table(scope: Scope) -> pl.DataFrame:
    live, layers = at_peak(scope), layers_of(scope.linked)
    is_unexplained = (pl.col("born") == BEFORE) & (pl.col("kind") == "other") & pl.col("module").is_null()
    is_unexplained &= pl.col("holder").is_null()
    is_unexplained &= pl.lit(usage_of(scope) is not None)
    module = pl.when(is_unexplained).then(pl.lit(BEFORE_RECORDING)).otherwise("module").alias("module")
    table = live.group_by(module, "phase", "kind", "layer_id").agg(**_LIVE)
    table = table.with_columns(look_up(layers[column], "layer_id") for column in layers.columns)
    return _ranked(table, "module", "phase", "kind", "layer_id")


def _ranked(table: pl.DataFrame, *keys: str) -> pl.DataFrame:
    blocks = pl.col("blocks")
    table = table.with_columns(
        pl.when(blocks > 0).then(blocks), live_share=share("live_bytes", total(table, "live_bytes"))
    )
    return largest_first(table, "live_bytes", ties=keys)


def memory_block_table(scope: Scope) -> pl.DataFrame:
    usage, position, layers = usage_of(scope), peak_position(scope), layers_of(scope.linked)
    if not gpu_usage(scope) and gpu_at_peak(scope).height:
        usage, position = None, None
    blocks = usage.blocks if usage else at_peak(scope)
    times = pl.Series(usage.times - scope.origin if usage else [], dtype=pl.Int64)
    born, freed = pl.col("born"), pl.col("freed")
    if usage and len(chosen := chosen_positions(scope, usage)):
        blocks = blocks.filter(born <= chosen[-1], freed >= chosen[0])
    return blocks.with_columns(
        shape_texts(blocks),
        *(look_up(layers[column], "layer_id") for column in layers.columns),
        start_ns=pl.lit(times).gather(pl.when(born != BEFORE).then(born)),
        end_ns=pl.lit(times).gather(pl.when(freed != NOT_FREED).then(freed)),
        is_at_peak=pl.lit(True) if position is None else is_live(position),
    )
