"""Peaks of GPU memory over part of a job. torch's own peak statistics are the job's, and are never reset."""

import itertools
import json
import mmap
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .devices import main_gpu
from .private import find
from .profiler import obstacle

_COUNTERS = {
    "alloc_retries": "num_alloc_retries",
    "ooms": "num_ooms",
    "device_allocs": "num_device_alloc",
    "device_frees": "num_device_free",
}
_MEMORY_EVENT = re.compile(rb'"name": *"\[memory\]",[^{}]*(\{[^{}]*\})')


class MemoryWatch:
    """The GPU allocator's peaks and counters from now until `stop`."""

    def __init__(self, *, has_events: bool) -> None:
        self._has_events = has_events
        self._gpu = main_gpu()
        self._before = {} if self._gpu is None else torch.cuda.memory_stats(self._gpu)

    def stop(self) -> None:
        self._gpu = main_gpu()
        self._after = {} if self._gpu is None else torch.cuda.memory_stats(self._gpu)

    def facts(self, trace: Path) -> dict[str, Any]:
        if self._gpu is None:
            return {"peak_allocated_bytes": None, "peak_reserved_bytes": None, "allocator": None}
        events = _memory_events(trace, self._gpu) if self._has_events else None
        counts = {
            name: self._after[key] - self._before.get(key, 0) if key in self._after else None
            for name, key in _COUNTERS.items()
        }
        return {
            "peak_allocated_bytes": self._peak("allocated", events),
            "peak_reserved_bytes": self._peak("reserved", events),
            "allocator": {**counts, "inactive_split_bytes": self._peak("inactive_split", None)},
        }

    def _peak(self, kind: str, events: list[dict[str, int]] | None) -> int | None:
        """Without memory events, it is known only if the process reached a new peak."""
        current, peak = f"{kind}_bytes.all.current", f"{kind}_bytes.all.peak"
        if events is not None:
            totals = (event[f"Total {kind.title()}"] for event in events)
            return int(max(self._before.get(current, 0), self._after[current], *totals))
        return int(self._after[peak]) if self._after[peak] > self._before.get(peak, 0) else None


def _memory_events(trace: Path, gpu: int) -> list[dict[str, int]]:
    with trace.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        return [event for event in map(json.loads, _MEMORY_EVENT.findall(text)) if event["Device Id"] == gpu]


def peak_of_call(function: Callable[[], object], gpu: int) -> int | None:
    """Call the function, and follow its allocations with torch's older profiler, which leaves launches as fast."""
    cost = "a benchmark's peak of memory is unknown"
    names = ("profiler_legacy.profile", "_enable_profiler_legacy", "_disable_profiler_legacy")
    settings, enable, disable = (find(f"autograd.{name}", cost=cost) for name in names)
    if obstacle() or not (settings and enable and disable):
        function()
        return None
    held = torch.cuda.memory_allocated(gpu)
    enable(settings(profile_memory=True).config())
    try:
        function()
    finally:
        events = [event for thread in disable() for event in thread if event.kind() == "memory_alloc"]
    changes = (event.cuda_memory_usage() for event in sorted(events, key=lambda event: events[0].cpu_elapsed_us(event)))
    return int(max(itertools.accumulate(changes, initial=held)))
