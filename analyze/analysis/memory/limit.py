"""How much memory the allocator can have."""

from typing import NamedTuple

from analyze.analysis.memory.failure import failure_of
from analyze.analysis.memory.usage import gpu_usage
from analyze.analysis.scope import Scope
from analyze.costs.hardware import Hardware, identify
from analyze.model.fitted import NEAR_THE_LIMIT
from analyze.model.header import Device
from analyze.model.words import size

ASSUMED_OUTSIDE = 1 << 30  # the context and libraries' code took 0.7 GiB on an H200; NCCL's buffers add to that
_NO_CONTEXT = 4 << 30  # a job's own context and libraries take less, so more than this is a cap or another process


class MemoryLimit(NamedTuple):
    bytes: int  # that the allocator can reserve
    source: str

    def __str__(self) -> str:
        return f"{size(self.bytes)} ({self.source})"

    def is_nearly_taken(self, allocated: int) -> bool:
        return allocated > NEAR_THE_LIMIT * self.bytes


def traced_gpu(scope: Scope) -> Device | None:
    header, usage = scope.linked.header, gpu_usage(scope)
    used = [gpu.device for gpu in scope.devices]
    number = usage.device if usage else used[0] if used else header.memory.gpu
    return next((device for device in header.devices if device.id == number), next(iter(header.devices), None))


def total_bytes(scope: Scope) -> int | None:
    device = traced_gpu(scope)
    return scope.linked.header.memory.total or (device.memory_bytes if device else None) or None


def limit_of(scope: Scope, target: Hardware | None = None) -> MemoryLimit | None:
    """On the GPU that ran, or on `target`."""
    record, total, device = scope.linked.header.memory, total_bytes(scope), traced_gpu(scope)
    outside = ASSUMED_OUTSIDE if record.outside is None else record.outside
    if target:
        outside = outside if outside < _NO_CONTEXT else ASSUMED_OUTSIDE  # other processes do not come along
        is_same = total and device and (same := identify(device)) and same.name == target.name
        # Makers' sizes are more than CUDA offers, but never by more than a GiB is more than a GB.
        total = total if total and is_same else round(min(target.memory_gb, default=0) * 1e9)
        return MemoryLimit(total - outside, f"what is left of the {target.name}'s {size(total)}") if total else None
    limits = [MemoryLimit(record.allowed, "the job's own cap")] if record.allowed else []
    if total:
        limits.append(MemoryLimit(max(total - outside, 0), f"what is left of the GPU's {size(total)}"))
    if failure := failure_of(scope):
        request = failure.request
        if request.reserved and request.free is not None:
            limits.append(MemoryLimit(request.reserved + request.free, "all that the GPU had left"))
        if request.reserved and request.requested:
            refused = request.reserved + request.requested
            if all(limit.bytes > refused + _NO_CONTEXT for limit in limits):
                return MemoryLimit(
                    _most_reserved(scope, request.reserved), "or more, under a cap or beside another process"
                )
            limits.append(MemoryLimit(refused, "where it was refused"))
    return min(limits, default=None)


def _most_reserved(scope: Scope, at_failure: int) -> int:
    usage = gpu_usage(scope)
    return max(at_failure, int(usage.events("reserved")["reserved"].fill_null(0).to_numpy().max()) if usage else 0)
