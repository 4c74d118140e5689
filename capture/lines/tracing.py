"""Hearing of lines through `sys.settrace`, for Python 3.10 and 3.11. It reaches only the thread that opens it."""

import inspect
import sys
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any

from ..dynamo import call_uncompiled
from ..patches import Tracing
from .log import Log
from .pause import Pause, can_pause
from .sites import NO_SITE, Sites

TraceFunction = Callable[[FrameType, str, Any], Any]
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
# Muted events in a row before tracing pauses. They cost about as much as the pause does.
_MUTED_BEFORE_PAUSE = 500


class Tracer:
    """`new_log` makes the calling thread's log. `fail` is given any error in a callback."""

    def __init__(
        self, sites: Sites, new_log: Callable[[Callable[[set[int]], None]], Log], fail: Callable[[Exception], None]
    ) -> None:
        self._sites, self._fail = sites, fail
        self._log = new_log(lambda _causes: None)
        self._is_open = False
        self._is_turned_on = True
        self._thread = get_ident()
        self._pause: Pause | None = None
        self._on_call, self._on_event = self._callbacks()

    @property
    def is_on(self) -> bool:
        """A debugger or coverage that starts later takes the thread over, and nothing tells us."""
        return self._is_open and sys.gettrace() is (self._on_call if self._is_turned_on and not self._pause else None)

    def open(self) -> str | None:
        """What stands in the way, if anything."""
        if sys.gettrace() is not None:
            return "a debugger or coverage is tracing, and before Python 3.12 only one can"
        self._is_open = True
        Tracing.turn = self.turn
        self._trace()
        return None

    def close(self) -> None:
        self._is_open = False
        if Tracing.turn == self.turn:
            Tracing.turn = None
        self._resume()
        if sys.gettrace() is self._on_call:
            sys.settrace(None)
        for frame in _running_frames():
            if frame.f_trace is self._on_event:
                frame.f_trace = None

    def log(self) -> Log:
        self._resume()
        return self._log

    def turn(self, on: bool) -> bool:
        """Off for a call that runs none of the user's code. Returns how it was, for the caller to put back."""
        if sys.gettrace() is self._on_call:  # first, since this method is itself slow until tracing is off
            if not on:
                self._is_turned_on = False
                sys.settrace(None)
            return True
        was_on = self._is_turned_on
        if on is not was_on and get_ident() == self._thread:
            if not self._pause and (was_on or sys.gettrace() is not None):  # a debugger has taken over
                self._is_open = False
            self._is_turned_on = on
            if on and self._is_open and not self._pause:
                sys.settrace(self._on_call)
        return was_on

    def _trace(self) -> None:
        for frame in _running_frames():
            if self._sites.base_of(frame):
                frame.f_trace = self._on_event
        if self._is_turned_on:
            sys.settrace(self._on_call)

    def _begin_pause(self) -> None:
        if can_pause() and self.is_on:
            self._pause = pause = Pause(self._sites, self._log, self._resume_safely)
            sys.settrace(None)
            pause.begin()

    def _resume_safely(self) -> None:
        try:
            self._resume()
        except Exception as error:
            self._fail(error)

    def _resume(self) -> None:
        if pause := self._pause:
            self._is_open, self._pause = self.is_on, None
            pause.end()
            if self._is_open:
                self._trace()
                self._log.note(NO_SITE, self._sites.innermost(sys._getframe()))

    def _callbacks(self) -> tuple[TraceFunction, TraceFunction]:
        """Closures, as they run for every call and line, and a method would cost more."""
        sites, log, paths, bases = self._sites, self._log, self._sites.paths, self._sites.bases

        muted_in_a_row = 0

        def count_muted() -> None:
            nonlocal muted_in_a_row
            muted_in_a_row += 1
            if muted_in_a_row % _MUTED_BEFORE_PAUSE == 0:
                call_uncompiled(self._begin_pause)

        def on_call(frame: FrameType, _event: str, _argument: object) -> TraceFunction | None:
            """Most calls are a library's, and each variable of a closure costs time as it is entered."""
            return None if paths.get(frame.f_code.co_filename, "") is None else on_other_call(frame)

        def on_other_call(frame: FrameType) -> TraceFunction | None:
            try:
                if not self._is_open:  # closed from another thread, or put back by a debugger
                    sys.settrace(None)
                elif (base := sites.base_of(frame)) in log.muted:
                    count_muted()
                elif base:
                    if frame.f_code.co_flags & _RESUMABLE:  # it may go on in the middle of a line
                        log.note(base, sites.innermost(frame))
                    return on_event
            except Exception as error:
                self._fail(error)
            return None

        def on_event(frame: FrameType, event: str, _argument: object) -> None:
            nonlocal muted_in_a_row
            try:
                if event == "line":
                    site = bases[id(frame.f_code)] + frame.f_lineno
                    if site in log.muted:
                        count_muted()
                    elif self._is_open and sys.gettrace() is on_call:
                        muted_in_a_row = 0
                        log.note(site, site)
                    else:  # running frames still report under a debugger, but their callees do not
                        self._is_open = False
                elif event == "return":
                    frame.f_trace = None  # a generator's frame lives on
                    base = bases[id(frame.f_code)]
                    if base not in log.muted and self._is_open:
                        log.note(base, sites.innermost(frame.f_back))
            except Exception as error:
                self._fail(error)

        return on_call, on_event


def _running_frames() -> list[FrameType]:
    frames = [sys._getframe(1)]
    while caller := frames[-1].f_back:
        frames.append(caller)
    return frames[1:]
