"""What torch's caching allocator holds on one GPU."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..private import find

_DEFAULT_POOL = (0, 0)


class Block(NamedTuple):
    address: int
    size: int
    requested: int | None  # before the allocator rounded it up


@dataclass(frozen=True)
class Snapshot:
    gpu: int
    blocks: list[Block] | None  # those in use, by address; None if the job has chosen another allocator
    allocated: int
    reserved: int
    largest_free: int | None
    in_private_pools: int | None
    is_expandable: bool | None
    total: int
    free: int
    allowed: int | None

    def facts(self) -> dict[str, Any]:
        return {
            "gpu": self.gpu,
            "total_bytes": self.total,
            "allowed_bytes": self.allowed,
            "outside_bytes": outside if (outside := self.total - self.free - self.reserved) >= 0 else None,
            "graph_pool_bytes": self.in_private_pools,
            "expandable_segments": self.is_expandable,
        }


def device_of(gpu: int) -> torch.device:
    return torch.device("cuda", gpu)


def allocated_and_peak(gpu: int) -> tuple[int, int]:
    """Several times quicker than `memory_allocated`, which flattens and sorts all of the statistics."""
    allocated = torch.cuda.memory_stats_as_nested_dict(gpu)["allocated_bytes"]["all"]
    return allocated["current"], allocated["peak"]


def take_snapshot(gpu: int) -> Snapshot:
    is_native = torch.cuda.get_allocator_backend() == "native"
    everywhere = torch.cuda.memory_snapshot() if is_native else []  # type: ignore[no-untyped-call]
    segments = [segment for segment in everywhere if segment["device"] == gpu]
    blocks, largest_free = [], 0
    for segment in segments:
        address = segment["address"]
        for block in segment["blocks"]:
            # A third state is that of a block which was freed, and waits for another stream.
            if block["state"] == "active_allocated":
                blocks.append(Block(address, block["size"], block.get("requested_size")))
            elif block["state"] == "inactive":
                largest_free = max(largest_free, block["size"])
            address += block["size"]
    private = (s["total_size"] for s in segments if tuple(s.get("segment_pool_id", _DEFAULT_POOL)) != _DEFAULT_POOL)
    free, total = torch.cuda.mem_get_info(gpu)
    fraction_of = find("cuda.get_per_process_memory_fraction")  # from torch 2.6
    fraction = fraction_of(gpu) if fraction_of and is_native else 1
    return Snapshot(
        gpu=gpu,
        blocks=sorted(blocks) if is_native else None,
        allocated=torch.cuda.memory_allocated(gpu),
        reserved=torch.cuda.memory_reserved(gpu),
        largest_free=largest_free if is_native else None,
        in_private_pools=sum(private) if is_native else None,
        is_expandable=any(segment.get("is_expandable") for segment in segments) if segments else None,
        total=total,
        free=free,
        allowed=int(fraction * total) if fraction < 1 else None,
    )
