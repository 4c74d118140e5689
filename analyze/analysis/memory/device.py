"""The table of what uses the GPU's memory: tensors, the allocator's cache, and all else."""

import polars as pl

from analyze.analysis.common import share
from analyze.analysis.memory.failure import failure_of
from analyze.analysis.memory.limit import total_bytes
from analyze.analysis.memory.usage import gpu_usage, peak_position
from analyze.analysis.scope import Scope

_MEANINGS = {
    "allocated": "Tensors hold it.",
    "graph_pools": "CUDA graphs keep it for their replays, though no tensor holds it.",
    "cached": "The allocator has reserved it, and uses it again where it fits.",
    "outside_torch": "The CUDA context, libraries such as NCCL, and other processes use it.",
    "free": "The allocator can still reserve it.",
    "beyond_cap": "The job's own cap keeps it from this.",
}
_UNMEASURED = " Only `capture` measures it."


def memory_device_table(scope: Scope) -> pl.DataFrame:
    allocated, reserved = _levels(scope)
    uses = {} if allocated is None or reserved is None else _uses(scope, allocated, reserved)
    rows = [(use, size, _MEANINGS[use] + _UNMEASURED * (size is None)) for use, size in uses.items()]
    table = pl.DataFrame(rows, {"use": pl.String, "bytes": pl.Int64, "meaning": pl.String}, orient="row")
    return table.with_columns(device_share=share("bytes", total_bytes(scope)))


def _levels(scope: Scope) -> tuple[int | None, int | None]:
    """Allocated and reserved: as the job failed, or else at its peak."""
    header, failure, usage, position = scope.linked.header, failure_of(scope), gpu_usage(scope), peak_position(scope)
    if failure and failure.request.reserved:
        return failure.request.allocated, failure.request.reserved
    if usage and position is not None:
        return usage.level(position), usage.events("reserved")["reserved"][max(position, 0)]
    return header.peak_allocated_bytes, header.peak_reserved_bytes


def _uses(scope: Scope, allocated: int, reserved: int) -> dict[str, int | None]:
    record, whole, unused = scope.linked.header.memory, total_bytes(scope), max(reserved - allocated, 0)
    uses: dict[str, int | None] = {"allocated": allocated}
    pools = min(record.graph_pools or 0, unused)
    if pools or (record.graph_pools is None and scope.launches["graph"].any()):
        uses["graph_pools"] = pools or None
    uses |= {"cached": unused - pools, "outside_torch": record.outside}
    if whole and record.outside is not None:
        left = max(whole - reserved - record.outside, 0)
        uses["free"] = free = min(left, max((record.allowed or whole) - reserved, 0))
        if left > free:
            uses["beyond_cap"] = left - free
    return uses
