"""The names that storages get from their tensors, and the blocks that they lie in."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

import torch

from ..paths import common_ancestor
from .allocator import Block
from .tensors import DEPTH, Piece, pieces_in

PARAMETERS, GRADIENTS, OPTIMIZER_STATE = "parameters", "gradients", "optimizer_state"
BUFFERS, ACTIVATIONS, TEMPORARIES = "buffers", "activations", "temporaries"

T = TypeVar("T")


class Row(NamedTuple):
    """A block as the header has it."""

    address: int
    bytes: int
    kind: str | None = None
    module: str | None = None
    name: str | None = None
    shape: tuple[int, ...] | None = None
    dtype: str | None = None


class _Claim(NamedTuple):
    kind: str
    module: str | None
    name: str | None
    piece: Piece


class Names:
    """A storage has the kind that it is given first."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._claims: dict[int, list[_Claim]] = {}  # by the address of the storage
        self._on_host: dict[int, _Claim] = {}
        self._bucket_sizes: list[int] = []
        self._buckets_hold_gradients = False

    def add(self, value: object, kind: str, module: str | None, name: str | None, depth: int = DEPTH) -> None:
        for piece in pieces_in(value, depth):
            claim = _Claim(kind, module, name, piece)
            if piece.device == self.device:
                claims = self._claims.setdefault(piece.address, [])
                if not claims or claims[0].kind == kind:
                    claims.append(claim)
            elif piece.device.type == "cpu":
                self._on_host.setdefault(piece.address, claim)

    def add_buckets(self, sizes: Iterable[int], *, hold_gradients: bool) -> None:
        """DDP keeps its buckets out of Python's reach, so only their sizes tell them."""
        self._bucket_sizes += sizes
        self._buckets_hold_gradients |= hold_gradients

    def bytes_on_host(self, kind: str) -> int:
        return sum(claim.piece.storage_bytes for claim in self._on_host.values() if claim.kind == kind)

    def rows(self, blocks: list[Block]) -> list[Row]:
        """In the order in which they were named, and then those without a name."""
        starts = [block.address for block in blocks]
        named: dict[Block, Row] = {}
        for address, claims in self._claims.items():
            index = bisect_right(starts, address) - 1
            if index >= 0 and address < starts[index] + blocks[index].size:
                named.setdefault(blocks[index], _row(blocks[index], claims))
        rows = named | {block: Row(block.address, block.size) for block in blocks if block not in named}
        buckets = Counter[int | None](self._bucket_sizes)
        for block, row in rows.items():
            is_plain = row.kind is None or (row.kind == TEMPORARIES and len(row.shape or ()) == 1)
            if buckets[block.requested] and (is_plain or (row.kind == GRADIENTS and self._buckets_hold_gradients)):
                buckets[block.requested] -= 1
                rows[block] = row._replace(kind=GRADIENTS, name="ddp_bucket")
        return list(rows.values())


def _row(block: Block, claims: list[_Claim]) -> Row:
    """The first tensor that fills the storage speaks for it. Otherwise it has what its tensors have in common."""
    claims = [claim for claim in claims if claim.piece.bytes == claim.piece.storage_bytes][:1] or claims
    return Row(
        block.address,
        block.size,
        claims[0].kind,
        common_ancestor(claim.module for claim in claims if claim.module is not None) or None,
        _shared(claim.name for claim in claims),
        claims[0].piece.shape if len(claims) == 1 else None,
        _shared(claim.piece.dtype for claim in claims),
    )


def _shared(values: Iterable[T]) -> T | None:
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None
