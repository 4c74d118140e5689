"""Finding the tensors in a value, and where each one's bytes lie."""

from collections import deque
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

# Enough for a dict of lists of quantised tensors, whose scales are quantised in turn.
DEPTH = 5
# They lead to the rest of the program.
_NOT_ENTERED = (nn.Module, Optimizer, type, ModuleType, FunctionType)


class Piece(NamedTuple):
    """A tensor that has memory of its own, as opposed to one that wraps others."""

    device: torch.device
    address: int  # of its storage
    storage_bytes: int
    bytes: int
    shape: tuple[int, ...]
    dtype: str


def pieces_in(value: object, depth: int = DEPTH) -> Iterator[Piece]:
    return filter(None, map(_piece_of, tensors_in(value, depth)))


def tensors_in(value: Any, depth: int = DEPTH, seen: set[int] | None = None) -> Iterator[torch.Tensor]:
    """The value if it is a tensor, and those in its items and attributes, down to `depth` levels below it."""
    seen = set() if seen is None else seen
    if id(value) in seen:
        return
    seen.add(id(value))
    if issubclass(type(value), torch.Tensor):  # isinstance would wake lazy proxies
        yield value
    if depth:
        for part in _parts(value):
            yield from tensors_in(part, depth - 1, seen)


def attributes(value: object) -> dict[str, Any]:
    """Unlike `vars`, it runs no `__getattr__` of the job's, and allows for other threads."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _parts(value: Any) -> Iterable[object]:
    kind = type(value)
    if kind in (torch.Tensor, nn.Parameter):
        return (value._indices(), value._values()) if value.layout is torch.sparse_coo else ()
    if issubclass(kind, torch.Tensor) and hasattr(kind, "__tensor_flatten__"):
        inner = (getattr(value, name) for name in value.__tensor_flatten__()[0])
        return [part for part in inner if isinstance(part, torch.Tensor)]  # a DTensor also lists its mesh
    if issubclass(kind, dict):
        return list(dict.values(value))
    if issubclass(kind, (list, tuple, deque)):
        return list(value)
    return () if issubclass(kind, _NOT_ENTERED) else attributes(value).values()


def _piece_of(tensor: torch.Tensor) -> Piece | None:
    try:
        storage = tensor.untyped_storage()
        if storage.device.type == "meta" or not (address := storage.data_ptr()):  # fake, empty, or freed by FSDP
            return None
        size = min(tensor.numel() * tensor.element_size(), storage.nbytes())
        return Piece(storage.device, address, storage.nbytes(), size, tuple(map(int, tensor.shape)), dtype_name(tensor))
    except RuntimeError:  # a wrapper, a sparse tensor, or the output of a CUDA graph that has run again
        return None
