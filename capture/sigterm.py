"""Saving the trace when SIGTERM comes, and then letting the signal do what it would have done."""

import _signal  # type: ignore[import-not-found]
import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from .dynamo import call_uncompiled, never_compile
from .failures import call_jobs_handler
from .messages import say
from .patches import Observation, Patches
from .watchdog import Watchdog

_set_handler, _get_handler = _signal.signal, _signal.getsignal


class SigtermGuard:
    """While open, it stands in front of the job's handler. `save` runs first, as soon as `can_save` allows.

    The job goes on seeing and setting its own handler. If it saw this one it would chain to it, or restore it later.
    """

    opened: "SigtermGuard | None" = None

    def __init__(self, *, can_save: Callable[[], bool], save: Callable[[], None]) -> None:
        self._can_save, self._save = can_save, save
        self._patches = Patches("the job sees capture's handler of SIGTERM")
        self._jobs_handler: Any = None
        self._watchdog: Watchdog | None = None
        self._pending = False
        self._overdue = False
        self._frame: FrameType | None = None

    def open(self) -> None:
        if os.name != "posix" or not _on_main_thread() or SigtermGuard.opened or _handled_outside_python():
            return
        self._watchdog = Watchdog(self._on_overdue)
        SigtermGuard.opened = self
        self._stand_in_front()
        for name in ("signal", "getsignal"):  # beneath the `signal` module, whose names the job may have imported
            self._patches.observe(_signal, name, self._out_of_sight)

    def allow_time(self) -> None:
        """All that is left is to write, which may take as long as it needs."""
        if self._watchdog:
            self._watchdog.stand_down()

    def close(self) -> None:
        """Step aside. A signal that is waiting stays so until `deliver`."""
        self.allow_time()
        if _on_main_thread():
            self._step_aside()

    def deliver(self) -> None:
        """Act on a signal that is waiting, if it can be done now."""
        if not self._pending or not _on_main_thread():
            return
        can_save = self._can_save()
        if not can_save and not self._overdue:
            return
        frame, self._frame, self._pending = self._frame, None, False
        try:
            if can_save:
                self._save()
        finally:
            self.close()
            if callable(self._jobs_handler):
                call_jobs_handler(self._jobs_handler, signal.SIGTERM, frame)
            else:
                signal.raise_signal(signal.SIGTERM)

    def _step_aside(self) -> None:
        if SigtermGuard.opened is self and self._watchdog:
            SigtermGuard.opened = None
            self._patches.undo()
            self._watchdog.close()
            self._put_back()

    def _on_signal(self, _number: int, frame: FrameType | None) -> None:
        self._pending, self._frame = True, frame
        call_uncompiled(self.deliver)

    def _on_overdue(self) -> None:
        if self._jobs_handler == signal.SIG_DFL:
            say("no trace was written: SIGTERM came during a call that did not return in time")
            ctypes.pythonapi.PyOS_setsig(signal.SIGTERM, None)  # `signal.signal` works on the main thread only
            os.kill(os.getpid(), signal.SIGTERM)
        elif self._pending and not self._overdue:
            self._overdue = True
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _stand_in_front(self) -> None:
        self._jobs_handler = _get_handler(signal.SIGTERM)
        if callable(self._jobs_handler) or self._jobs_handler == signal.SIG_DFL:  # an ignored signal loses nothing
            _set_handler(signal.SIGTERM, self._on_signal)

    def _put_back(self) -> None:
        if _get_handler(signal.SIGTERM) == self._on_signal:
            _set_handler(signal.SIGTERM, self._jobs_handler)

    def _out_of_sight(self, number: int) -> Observation:
        if number == signal.SIGTERM and _on_main_thread():
            self._put_back()
            try:
                yield
            finally:
                self._stand_in_front()


never_compile(SigtermGuard._on_signal.__code__)


@contextmanager
def held_back() -> Iterator[None]:
    """SIGTERM waits until this ends. A launcher sends it to all ranks as soon as one of them has failed."""
    is_done = False
    guard = SigtermGuard(can_save=lambda: is_done, save=lambda: None)
    guard.open()
    guard.allow_time()
    try:
        yield
    finally:
        is_done = True
        guard.close()
        guard.deliver()


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _handled_outside_python() -> bool:
    """A handler that C code installed could be neither called nor put back."""
    handler = _get_handler(signal.SIGTERM)
    in_effect = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))(signal.SIGTERM)
    return handler is None or (handler == signal.SIG_DFL and in_effect is not None)


# A forked child drops the guard. Until it has, SIGTERM is blocked: the child would lose it, and wake our watchdog.
_forking = threading.local()


def _before_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]) if SigtermGuard.opened else None


def _after_fork() -> None:
    if getattr(_forking, "mask", None) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    if SigtermGuard.opened:
        SigtermGuard.opened._step_aside()
    _after_fork()


if os.name == "posix":
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
