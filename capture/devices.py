"""The GPUs this process uses, and a clock that follows their work."""

import time
from dataclasses import dataclass

import torch


def gpus_in_use() -> list[int]:
    """The GPUs on which this process holds memory, the current one first. Starts no CUDA context."""
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return []
    used = [gpu for gpu in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(gpu)]
    return sorted(used, key=lambda gpu: gpu != torch.cuda.current_device())


def main_gpu() -> int | None:
    return next(iter(gpus_in_use()), None)


def synchronize() -> None:
    for gpu in gpus_in_use():
        torch.cuda.synchronize(gpu)


def capturing_graph() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class Mark:
    """A moment on the host and, with a GPU, the moment when the work queued before it is done."""

    host_s: float
    event: torch.cuda.Event | None

    def ms_until(self, later: "Mark") -> float:
        if self.event is None or later.event is None:
            return (later.host_s - self.host_s) * 1e3
        self.event.synchronize()
        later.event.synchronize()
        return float(self.event.elapsed_time(later.event))


class Clock:
    """Sets marks without waiting for the GPU, so that host and device overlap as they do unobserved."""

    def __init__(self) -> None:
        self.gpu = main_gpu()

    def mark(self) -> Mark:
        if self.gpu is None:
            self.gpu = main_gpu()
        event = None
        if self.gpu is not None:
            event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
            event.record(torch.cuda.current_stream(self.gpu))
        return Mark(time.perf_counter(), event)
