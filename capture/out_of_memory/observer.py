"""Hearing from torch's allocator at the moment when a request fails, before the error unwinds anything."""

from collections.abc import Callable
from contextlib import suppress

import torch

from ..dynamo import call_uncompiled, never_compile
from ..private import find

_COST = "a job that runs out of memory leaves less to explain it"

# Each gets the GPU, the bytes that were asked of the device, and the most that the process may reserve.
listeners: list[Callable[[int, int, int], None]] = []
_is_asked_for = False


def listen(listener: Callable[[int, int, int], None]) -> None:
    """torch cannot detach an observer, so the process gets one, which stays. It waits for the job to start CUDA."""
    global _is_asked_for
    listeners.append(listener)
    if _is_asked_for or not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        return
    _is_asked_for = True
    attach, once_started = (
        find("_C._cuda_attach_out_of_memory_observer", cost=_COST),
        find("cuda._lazy_call", cost=_COST),
    )

    def attach_if_possible() -> None:
        with suppress(RuntimeError):  # only torch's own allocator takes observers
            attach(_observe)

    if attach and once_started:
        never_compile(_observe.__code__, attach_if_possible.__code__)
        once_started(attach_if_possible)


def _observe(gpu: int, requested: int, allowed: int, _free: int) -> None:
    for listener in listeners[:]:
        call_uncompiled(listener, gpu, requested, allowed)
