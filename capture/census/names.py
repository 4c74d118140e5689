"""The names that storages get from their tensors, and the blocks that they lie in."""

from bisect import bisect_right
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

    def add(self, value: object, kind: str, module: str | None, name: str | None, depth: int = DEPTH) -> None:
        for piece in pieces_in(value, depth):
            claim = _Claim(kind, module, name, piece)
            if piece.device == self.device:
                claims = self._claims.setdefault(piece.address, [])
                if not claims or claims[0].kind == kind:
                    claims.append(claim)
            elif piece.device.type == "cpu":
                self._on_host.setdefault(piece.address, claim)

    def bytes_on_host(self, kind: str) -> int:
        return sum(claim.piece.storage_bytes for claim in self._on_host.values() if claim.kind == kind)

    def rows(self, blocks: list[Block]) -> dict[Block, Row]:
        """In the order in which they were named, and then those without a name."""
        starts = [block.address for block in blocks]
        named: dict[Block, Row] = {}
        for address, claims in self._claims.items():
            index = bisect_right(starts, address) - 1
            if index >= 0 and address < starts[index] + blocks[index].size:
                named.setdefault(blocks[index], _row(blocks[index], claims))
        return named | {block: Row(block.address, block.size) for block in blocks if block not in named}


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
