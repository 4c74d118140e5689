"""torch's profiler, of which a process can have only one at a time."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any, ClassVar
from weakref import WeakSet

import torch
from torch.profiler import profile

from .patches import Patches
from .private import find
from .syncs import SyncRecords


class Profiler:
    """Creating one arms it. It keeps events from `start` to `stop`."""

    # After the first, CUPTI stays attached to the process, and makes every launch slower.
    times_armed: ClassVar[int] = 0
    current: ClassVar[Profiler | None] = None
    arming: ClassVar[bool] = False

    def __init__(self, *, shapes: bool, memory: bool = False, stacks: bool = False, syncs: bool = False) -> None:
        self.started = False
        self._options = shapes, memory, stacks, syncs
        self._arm()

    def _arm(self) -> None:
        shapes, memory, stacks, syncs = self._options
        self.syncs = SyncRecords(wanted=syncs)
        self.torch = profile(
            record_shapes=shapes, profile_memory=memory, with_stack=stacks, experimental_config=self.syncs.config
        )
        self.syncs.before_arming()
        Profiler.times_armed += 1
        try:
            Profiler.arming = True
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*Profiler clears events")  # about schedules, and this has none
                self.torch.prepare_trace()
        finally:
            Profiler.arming = False
        Profiler.current = self
        self.syncs.after_arming()

    def start(self) -> None:
        if Profiler.current is not self:
            self._arm()
        self.torch.start_trace()
        self.started = True

    def stop(self) -> None:
        """One that has not started makes way for another, and can still be started later."""
        if Profiler.current is self:
            Profiler.current = None
            if not self.started:  # an armed profiler can only be released by running it
                self.torch.start_trace()
            self.syncs.before_stopping()
            self.torch.stop_trace()


def obstacle() -> str | None:
    if not torch.autograd.kineto_available():  # type: ignore[attr-defined]
        return "this build of torch lacks Kineto, the library that records traces. Use an official build."
    enabled = find("_C._autograd._profiler_enabled", cost="a profiler of the job's own is not noticed")
    if enabled is not None and enabled():
        return "another profiler is running, and torch allows only one. Remove one of them."
    return None


def watch_for_rivals(on_rival: Callable[[], None]) -> Patches:
    """Call `on_rival` when this thread is about to start another profiler, which would fail while ours is armed."""
    home, initialise = threading.get_ident(), torch.autograd.profiler.profile.__init__

    @functools.wraps(initialise)
    def watched(profiler: Any, /, *args: Any, **kwargs: Any) -> None:
        initialise(profiler, *args, **kwargs)
        if profiler.enabled and threading.get_ident() == home and not Profiler.arming:
            on_rival()

    patches = Patches()
    patches.replace(torch.autograd.profiler.profile, "__init__", watched)
    return patches


class Rivals:
    """True while the job has a profiler of its own, on any thread. torch does not tell of one that is warming up."""

    def __init__(self, patches: Patches) -> None:
        self._open: WeakSet[object] = WeakSet()
        kind = torch.autograd.profiler.profile
        if find("autograd.profiler.profile._prepare_trace"):
            self._follow(patches, kind, "_prepare_trace", self._add)
            self._follow(patches, kind, "__exit__", self._open.discard)

    def __bool__(self) -> bool:
        return bool(self._open) or bool(find("autograd.profiler._is_profiler_enabled"))

    def _add(self, profiler: object) -> None:
        if not Profiler.arming:
            self._open.add(profiler)

    @staticmethod
    def _follow(patches: Patches, kind: type, name: str, note: Callable[[object], object]) -> None:
        method = getattr(kind, name)

        @functools.wraps(method)
        def watched(profiler: object, /, *args: Any, **kwargs: Any) -> Any:
            note(profiler)
            return method(profiler, *args, **kwargs)

        patches.replace(kind, name, watched)
