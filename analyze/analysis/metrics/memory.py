"""Memory over time, who allocated it, and what was live at the peak."""

import polars as pl

from analyze.analysis.common import largest_first, share, total
from analyze.analysis.scope import Scope

BEFORE_RECORDING = "(allocated before recording)"
_SLICES = 250  # of time: about as many as a chart has room for
_on_gpu = pl.col("device").is_not_null()
_change, _allocated = pl.col("change"), pl.col("allocated")


def peaks(scope: Scope) -> tuple[int | None, int | None]:
    """Allocated and reserved, on the fullest GPU."""
    events, header = scope.memory.filter(_on_gpu), scope.linked.header
    if header.is_cut:  # the peak can be among the events that are lost
        events = events.clear()
    # The level before a release is the level after it plus what was released.
    allocated, reserved = events.select((_allocated - _change.clip(None, 0)).max(), pl.col("reserved").max()).row(0)
    return (
        header.peak_allocated_bytes if allocated is None else allocated,
        header.peak_reserved_bytes if reserved is None else reserved,
    )


def memory_op_table(scope: Scope) -> pl.DataFrame:
    return _allocated_by(scope, "op")


def memory_module_table(scope: Scope) -> pl.DataFrame:
    return _allocated_by(scope, "module")


def _allocated_by(scope: Scope, key: str) -> pl.DataFrame:
    allocations = scope.memory.filter(_change > 0).with_columns(scope.linked.module())
    table = allocations.group_by(key).agg(
        allocations=pl.len(),
        gpu_allocated_bytes=_change.filter(_on_gpu).sum(),
        host_allocated_bytes=_change.filter(~_on_gpu).sum(),
    )
    return largest_first(table, "gpu_allocated_bytes", "host_allocated_bytes", ties=(key,))


def memory_timeline(scope: Scope) -> pl.DataFrame:
    events = scope.memory.select("device", "start", "allocated", "reserved").drop_nulls("allocated")
    start = pl.col("start")
    time_slice = (start - start.min()) // ((start.max() - start.min()) // _SLICES + 1)
    extremes = (
        events.with_row_index()
        .group_by("device", time_slice)
        .agg(low=pl.col("index").get(_allocated.arg_min()), high=pl.col("index").get(_allocated.arg_max()))
    )
    kept = events[pl.concat([extremes["low"], extremes["high"].alias("low")]).unique().sort()]
    return kept.sort("device", nulls_last=True, maintain_order=True).select(
        device_id="device",
        start_ns=start - scope.origin,
        allocated_bytes="allocated",
        reserved_bytes=pl.when(_on_gpu).then("reserved"),
    )


def memory_peak_table(scope: Scope) -> pl.DataFrame:
    chosen = scope.memory.drop_nulls("allocated")
    if chosen["device"].count():
        chosen = chosen.filter(_on_gpu)
    peak = chosen.filter(_allocated == _allocated.max()).head(1)
    device, moment, level = peak.select("device", "start", "allocated").row(0) if peak.height else (None, None, 0)
    live = (
        scope.linked.memory.filter(pl.col("device").eq_missing(device) & (pl.col("start") <= pl.lit(moment, pl.Int64)))
        .drop_nulls("address")
        .unique("address", keep="last")
        .filter(_change > 0)
        .group_by(scope.linked.module(), "phase")
        .agg(blocks=pl.len(), live_bytes=_change.sum())
    )
    if (older := level - total(live, "live_bytes")) > 0:
        live = pl.concat([live, pl.DataFrame({"module": [BEFORE_RECORDING], "live_bytes": [older]})], how="diagonal")
    return largest_first(
        live.with_columns(live_share=share("live_bytes", level)), "live_bytes", ties=("module", "phase")
    )
