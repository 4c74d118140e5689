"""Letting a hot loop run untraced before Python 3.12, where tracing makes it over ten times slower.

Single lines cannot be switched off there, and with all of them off nothing tells of the loop's end. So a thread looks
at the main one whenever it gets the GIL, and has it trace again once it has left the loop. Between the last look inside
the loop and the first outside, the line is unknown.
"""

import _thread
import ctypes
import math
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

from ..dynamo import call_uncompiled
from .log import Log
from .sites import NO_SITE, Sites

# How long the thread waits for the GIL, unless an op lets go of it sooner. Python's own 5 ms would lose whole loops.
_SWITCH_INTERVAL_S = 0.0005
_BETWEEN_LOOKS_S = 0.0001  # for the main thread to take the GIL back


def can_pause() -> bool:
    """Python makes pending calls on the main thread alone."""
    return threading.current_thread() is threading.main_thread() and hasattr(ctypes, "pythonapi")


class Pause:
    """Made on the main thread, in a hot loop. `resume` is called on it soon after that loop, unless it has ended."""

    def __init__(self, sites: Sites, log: Log, resume: Callable[[], None]) -> None:
        self.resume = resume
        self.is_over = False
        self._sites, self._log, self._thread = sites, log, threading.get_ident()
        self._last_in_loop = time.perf_counter_ns()
        self._first_outside: tuple[int, int] | None = None  # the site and the time
        self._jobs_interval = sys.getswitchinterval()

    def begin(self) -> None:
        if self._jobs_interval > _SWITCH_INTERVAL_S:
            sys.setswitchinterval(_SWITCH_INTERVAL_S)
        _thread.start_new_thread(self._watch, ())  # a `Thread` would wait for it to start, and show among the job's

    def end(self) -> None:
        """Note what is known of the time that was not traced."""
        self._restore_interval()
        self.is_over = True
        self._log.add(NO_SITE, self._last_in_loop)
        # A long call, such as a wait for the GPU, puts off the pending one.
        if self._first_outside and self._first_outside[0] == self._sites.innermost(sys._getframe()):
            self._log.add(*self._first_outside)

    def _restore_interval(self) -> None:
        """Unless the job has set another meanwhile."""
        if math.isclose(sys.getswitchinterval(), _SWITCH_INTERVAL_S) and self._jobs_interval > _SWITCH_INTERVAL_S:
            sys.setswitchinterval(self._jobs_interval + 1e-7)  # Python rounds it down to microseconds

    def _watch(self) -> None:
        try:
            while not self.is_over and self._look():
                time.sleep(_BETWEEN_LOOKS_S)
        finally:
            if not self.is_over:
                self._restore_interval()  # here too, as a signal handler's error can cut the main thread short
                _due.append(self)
                ctypes.pythonapi.Py_AddPendingCall(ctypes.pythonapi.PyObject_IsTrue, ctypes.py_object(_due))

    def _look(self) -> bool:
        """Whether the loop is still running."""
        now, frame = time.perf_counter_ns(), sys._current_frames()[self._thread]
        if self._is_in_loop(frame):
            self._last_in_loop = now
            return True
        self._first_outside = self._sites.innermost(frame), time.perf_counter_ns()
        return False

    def _is_in_loop(self, frame: FrameType | None) -> bool:
        while frame is not None:
            if (base := self._sites.base_of(frame)) and base not in self._log.muted:
                # A later call of the same function has no `f_trace`, and a loop's jump back can lack a line.
                line = frame.f_lineno
                return frame.f_trace is not None and (not line or self._log.is_in_loop(base + line))
            frame = frame.f_back
        return False


class Due(list[Pause]):
    """The pauses whose loops have ended. Testing its truth resumes them.

    A pending call must be a C function. One made by ctypes would swallow a KeyboardInterrupt that arrives meanwhile,
    while PyObject_IsTrue hands it to the job.
    """

    def __bool__(self) -> bool:
        while len(self):
            if not (pause := self.pop()).is_over:
                call_uncompiled(pause.resume)
        return False  # 0, which for a pending call is success


_due = Due()
