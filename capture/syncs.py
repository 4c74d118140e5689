"""Records of each wait for a stream or an event, and of what it waits for.

They are events of the category `cuda_sync`. The profiler leaves out those of a stream that runs nothing in the window,
so a dependency that passes through one, as that of a DDP hook with `Future.then` does, lacks its first half.
"""

import ctypes
import os
from typing import Any

import torch

from .devices import gpus_in_use
from .private import find

# If the GPU times each event, a job with thousands of waits stalls. These CUDAs have no switch for that timing.
_ALWAYS_TIMES_EVENTS = ((12, 8), (12, 9))
# From here on, CUPTI reports on which stream an event was recorded only if asked, and Kineto does not ask.
_NEEDS_ASKING_FROM = (13, 0)

# From cupti_activity.h.
_SUCCESS = 0
_KIND_CUDA_EVENT = 36
_ATTR_PER_THREAD_ACTIVITY_BUFFER = 9


class SyncRecords:
    """For one run of the profiler. If CUPTI is out of reach or refuses, a record names only the stream that waits."""

    def __init__(self, *, wanted: bool) -> None:
        self.config = _config() if wanted else None
        self._cupti = _kinetos_cupti() if self.config is not None and _cuda() >= _NEEDS_ASKING_FROM else None
        self._asked = False

    def before_arming(self) -> None:
        # Kineto pairs a wait with the last record that it has read, so all threads must write to one buffer, in order.
        off = ctypes.c_uint8(0)
        size = ctypes.c_size_t(ctypes.sizeof(off))
        self._call("cuptiActivitySetAttribute", _ATTR_PER_THREAD_ACTIVITY_BUFFER, *map(ctypes.pointer, (size, off)))

    def after_arming(self) -> None:
        untimed = self._call("cuptiActivityEnableCudaEventDeviceTimestamps", 0)  # Kineto has just turned them on
        self._asked = untimed and self._call("cuptiActivityEnable", _KIND_CUDA_EVENT)

    def before_stopping(self) -> None:
        """Not after, since Kineto may detach CUPTI as it stops, and a call would attach it again."""
        if self._asked:
            self._asked = False
            self._call("cuptiActivityDisable", _KIND_CUDA_EVENT)

    def _call(self, name: str, *arguments: object) -> bool:
        function = getattr(self._cupti, name, None)
        return function is not None and bool(function(*arguments) == _SUCCESS)


def _cuda() -> tuple[int, ...]:
    """Empty in builds for ROCm and the CPU."""
    return tuple(int(part) for part in (torch.version.cuda or "").split(".")[:2] if part.isdecimal())


def _config() -> Any:
    """The profiler's `experimental_config`, or None where waits are not recorded."""
    config = find("_C._profiler._ExperimentalConfig")
    if config is None or not _cuda() or _cuda() in _ALWAYS_TIMES_EVENTS or not gpus_in_use():
        return None
    try:
        return config(enable_cuda_sync_events=True)
    except TypeError:
        return None


def _kinetos_cupti() -> ctypes.CDLL | None:
    """Names are looked up in all that torch is linked against, so this loads nothing and cannot find another copy."""
    extension = find("_C.__file__")
    try:
        return ctypes.CDLL(extension, mode=os.RTLD_NOLOAD) if extension else None
    except (AttributeError, OSError):  # Windows has no such mode
        return None
