"""torch's profiler, of which a process can have only one at a time."""

import ctypes
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ClassVar
from weakref import WeakSet

import torch
from torch.profiler import ProfilerActivity, profile, supported_activities

from .patches import Patches
from .private import find
from .syncs import SyncRecords

# The job's own profilers that are armed or running, on any thread. torch does not report one that is warming up.
_rivals: WeakSet[object] = WeakSet()


class Profiler:
    """Creating one arms it. It keeps events from `start` to `stop`."""

    # After the first, CUPTI stays attached and makes every launch slower. Detaching it with TEARDOWN_CUPTI=1 can hang
    # a process that exits soon after, and crash one whose other threads use the GPU (torch 2.11, CUDA 13.0).
    times_armed: ClassVar[int] = 0
    current: ClassVar["Profiler | None"] = None
    arming: ClassVar[bool] = False

    def __init__(self, *, cuda: bool = True, syncs: bool = False, **options: Any) -> None:
        self.started = False
        self.torch: Any = None
        self._activities = supported_activities() - (set() if cuda else {ProfilerActivity.CUDA})  # type: ignore[no-untyped-call]
        self._wants_syncs, self._options = syncs, options
        self._arm()

    def _arm(self) -> None:
        self.syncs = SyncRecords(wanted=self._wants_syncs)
        self.torch = profile(activities=self._activities, experimental_config=self.syncs.config, **self._options)
        self.syncs.before_arming()
        Profiler.times_armed += 1
        # Without `acc_events`, some releases warn about schedules. With it, stopping would parse every event.
        self.torch.acc_events = True
        try:
            Profiler.arming = True
            _without_loading_inductor(self.torch.prepare_trace)
            self.torch.acc_events = self.torch.profiler.acc_events = False
        finally:
            Profiler.arming = False
        Profiler.current = self
        self.syncs.after_arming()

    def start(self) -> None:
        if Profiler.current is not self:
            self._arm()
        _without_loading_inductor(self.torch.start_trace)
        self.started = True

    def stop(self) -> None:
        """One that has not started makes way for another, and can still be started later."""
        if Profiler.current is self:
            Profiler.current = None
            if not self.started:  # an armed profiler can only be released by running it
                _without_loading_inductor(self.torch.start_trace)
            self.syncs.before_stopping()
            self.torch.stop_trace()


def _without_loading_inductor(call: Callable[[], None]) -> None:
    """torch would, to read one setting. That takes seconds, and changes the job's environment, warnings and exit."""
    lazy_modules = find("_lazy_modules") or set()
    hidden = lazy_modules & {"_inductor"}
    lazy_modules -= hidden
    try:
        call()
    finally:
        lazy_modules |= hidden


def obstacle() -> str | None:
    if not torch.autograd.kineto_available():  # type: ignore[attr-defined]
        return "this build of torch lacks Kineto, the library that records traces. Use an official build."
    enabled = find("_C._autograd._profiler_enabled", cost="a profiler of the job's own is not noticed")
    if _rivals or (enabled and enabled()) or find("autograd.profiler._is_profiler_enabled"):
        return "another profiler is running, and torch allows only one. Remove one of them."
    return None


def observe_rivals(on_rival: Callable[[], None]) -> Patches:
    """Call `on_rival` when the job is about to arm a profiler of its own, which would fail while ours is armed."""

    def add(profiler: Any) -> None:
        if profiler.enabled and not Profiler.arming:
            on_rival()
            _rivals.add(profiler)

    patches = Patches("a profiler that the job starts is not noticed")
    for kind, arm in [("profile", "_prepare_trace"), ("emit_nvtx", "__enter__"), ("emit_itt", "__enter__")]:
        patches.observe(torch, f"autograd.profiler.{kind}.{arm}", add)
        patches.observe(torch, f"autograd.profiler.{kind}.__exit__", lambda profiler: _rivals.discard(profiler))
    return patches


def _after_fork_in_child() -> None:
    with suppress(RuntimeError, TypeError):
        if Profiler.current and find("_C._autograd._profiler_enabled")():
            # Events would pile up here for good. This drops torch's record of them, and leaves Kineto and CUPTI alone.
            find("autograd._disable_profiler_legacy")(find("_C._autograd._ProfilerDisableOptions")(True, False))
            if Profiler.current.torch.with_stack:
                sys.setprofile(None)
    if Profiler.times_armed:
        # At exit Kineto would wait for ever for a thread that only the parent has. These run once Python has shut
        # down and, last first, before Kineto's turn: flush C's files, then leave with the status. Only glibc has both.
        with suppress(AttributeError):
            libc = ctypes.CDLL(None)
            libc.on_exit(libc._exit, None)
            libc["__cxa_atexit"](libc.fflush, None, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
