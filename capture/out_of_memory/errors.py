"""Telling whether an error stems from a lack of GPU memory, and reading torch's message."""

import re
from typing import NamedTuple

import torch

from ..failures import name_of_failure

# From outside torch's allocator: the CUDA runtime, Triton, NCCL, cuBLAS and cuDNN.
_OTHER_SIGNS = re.compile(r"(CUDA|HIP|Cuda)[^\n]{0,20}out of memory|CU(BLAS|DNN)_STATUS_ALLOC_FAILED")
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_SIZE = rf"([\d.]+) ({'|'.join(_UNITS)})"
# torch prints two decimals of a number that is at least 1.
_ROUNDING = 0.005


class Message(NamedTuple):
    """The figures in the error's text, which are rounded."""

    requested: int | None
    allocated: int | None
    reserved: int | None
    free: int | None
    total: int | None

    def asks_for(self, size: int) -> bool:
        return self.requested is not None and abs(self.requested - size) <= _ROUNDING * size


def out_of_memory_behind(ending: BaseException | None) -> BaseException | None:
    """The error itself, or the latest one that led to it, if that is a lack of GPU memory and the job ends badly."""
    chain: list[BaseException] = []
    error = ending if name_of_failure(ending) else None
    while error is not None and not isinstance(error, KeyboardInterrupt) and all(error is not seen for seen in chain):
        chain.append(error)
        error = error.__cause__ or error.__context__
    from_torch = [error for error in chain if isinstance(error, torch.cuda.OutOfMemoryError)]
    # Only the first line counts, since further down a launcher quotes the errors of its ranks.
    others = [e for e in chain if isinstance(e, RuntimeError) and _OTHER_SIGNS.search(str(e).partition("\n")[0])]
    return next(iter([*from_torch, *others]), None)


def read_message(error: BaseException) -> Message:
    text = str(error)

    def size(pattern: str) -> int | None:
        found = re.search(pattern.format(_SIZE), text)
        return round(float(found[1]) * _UNITS[found[2]]) if found else None

    allocated, unused = size("{} is allocated by PyTorch"), size("{} is reserved by PyTorch but unallocated")
    return Message(
        requested=size("(?:Tried to allocate|Requested +:) {}"),
        allocated=allocated,
        reserved=None if allocated is None or unused is None else allocated + unused,
        free=size("{} is free"),
        total=size("total capacity of {}"),
    )
