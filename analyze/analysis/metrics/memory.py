"""The allocator's peaks, its level over time, and who allocated how much."""

import polars as pl

from analyze.analysis.common import largest_first
from analyze.analysis.scope import Scope

_SLICES = 250  # of time: about as many as a chart has room for
_on_gpu = pl.col("device").is_not_null()
_change, _allocated = pl.col("change"), pl.col("allocated")


def peaks(scope: Scope) -> tuple[int | None, int | None]:
    """Allocated and reserved, on the fullest GPU."""
    events, header = scope.memory.filter(_on_gpu), scope.linked.header
    if header.failed_request:
        from analyze.analysis.memory.failure import failure_beyond_events

        if failure := failure_beyond_events(scope):
            return int(failure.held["bytes"].sum()), failure.request.reserved
        if events.is_empty() and header.peak_allocated_bytes is None:
            return header.failed_request.allocated, header.failed_request.reserved
    if header.is_cut:  # the peak can be among the events that are lost
        events = events.clear()
    # The level before a release is the level after it plus what was released.
    allocated, reserved = events.select((_allocated - _change.clip(None, 0)).max(), pl.col("reserved").max()).row(0)
    return (
        header.peak_allocated_bytes if allocated is None else allocated,
        header.peak_reserved_bytes if reserved is None else reserved,
    )


def shows_memory(scope: Scope) -> bool:
    """If not, the analysis of memory need not even be imported."""
    linked = scope.linked
    return linked.memory.height + linked.census.height > 0 or linked.header.ran_out_of_memory


def peak_bytes_by(scope: Scope, key: str) -> pl.DataFrame | None:
    """The GPU memory at the peak, as `at_peak_bytes` by a column of the blocks. None if it is unknown."""
    if not shows_memory(scope):
        return None
    from analyze.analysis.memory.tables import gpu_at_peak

    live = gpu_at_peak(scope)
    return live.group_by(key).agg(at_peak_bytes=pl.col("bytes").sum()) if live.height else None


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
