"""Hearing of lines through `sys.monitoring`, on all threads. A library's function costs one callback, ever."""

import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from ..dynamo import call_uncompiled
from .log import Log
from .sites import Sites, base_of_site

monitoring: Any = getattr(sys, "monitoring", None)
# The others are for debuggers, coverage, profilers and optimizers.
_UNRESERVED_TOOLS = (4, 3)


class Monitor:
    """`new_log` makes the calling thread's log. `fail` is given any error in a callback."""

    def __init__(
        self, sites: Sites, new_log: Callable[[Callable[[set[int]], None]], Log], fail: Callable[[Exception], None]
    ) -> None:
        self._sites, self._new_log, self._fail = sites, new_log, fail
        self._tool: int | None = None
        self._own = threading.local()
        events = monitoring.events
        self._local_events = events.LINE | events.PY_RETURN | events.PY_YIELD
        self._callbacks = {
            events.PY_START: self._on_start,
            events.LINE: self._on_line,
            events.PY_RESUME: self._on_resume,
            events.PY_THROW: self._on_throw,
            events.PY_RETURN: self._on_return,
            events.PY_YIELD: self._on_return,
            events.PY_UNWIND: self._on_unwind,
        }

    @property
    def is_on(self) -> bool:
        return self._tool is not None

    def open(self) -> str | None:
        """What stands in the way, if anything."""
        self._tool = next((tool for tool in _UNRESERVED_TOOLS if monitoring.get_tool(tool) is None), None)
        if self._tool is None:
            return "other tools hold the free ids of sys.monitoring"
        monitoring.use_tool_id(self._tool, "kinetoscope")
        for event, callback in self._callbacks.items():
            monitoring.register_callback(self._tool, event, callback)
        frame: FrameType | None
        for frame in sys._current_frames().values():
            while frame is not None:
                self._watch(frame)
                frame = frame.f_back
        monitoring.set_events(self._tool, sum(self._callbacks) & ~self._local_events)
        return None

    def close(self) -> None:
        tool, self._tool = self._tool, None
        if tool is not None:
            monitoring.set_events(tool, 0)
            for code in list(self._sites.codes.values()):
                monitoring.set_local_events(tool, code, 0)
            for event in self._callbacks:
                monitoring.register_callback(tool, event, None)
            monitoring.free_tool_id(tool)

    def log(self) -> Log:
        try:
            log: Log = self._own.log
        except AttributeError:
            log = self._own.log = call_uncompiled(self._new_log, self._unmute)
        return log

    def _watch(self, frame: FrameType) -> int:
        base = self._sites.base_of(frame)
        if base and self._tool is not None and not monitoring.get_local_events(self._tool, frame.f_code):
            monitoring.set_local_events(self._tool, frame.f_code, self._local_events)
        return base

    def _unmute(self, causes: set[int]) -> None:
        """`restart_events` would also bring back what other tools have disabled."""
        for base in set(map(base_of_site, causes)):
            for events in (0, self._local_events):
                if self._tool is not None:
                    monitoring.set_local_events(self._tool, self._sites.codes[base], events)

    def _on_start(self, _code: CodeType, _offset: int) -> object:
        try:
            self._watch(sys._getframe(1))
        except Exception as error:
            self._fail(error)
        return monitoring.DISABLE

    def _on_line(self, code: CodeType, line: int) -> object:
        try:
            log, site = self.log(), self._sites.bases[id(code)] + line
            if site in log.muted:
                return monitoring.DISABLE
            log.note(site, site)
        except Exception as error:
            self._fail(error)
        return None

    def _on_return(self, code: CodeType, _offset: int, _value: object) -> object:
        try:
            log, base = self.log(), self._sites.bases[id(code)]
            if base in log.muted:
                return monitoring.DISABLE
            log.note(base, self._sites.innermost(sys._getframe(1).f_back))
        except Exception as error:
            self._fail(error)
        return None

    def _on_unwind(self, code: CodeType, _offset: int, _error: BaseException) -> None:
        try:
            if (base := self._sites.bases.get(id(code))) and base not in self.log().muted:
                self.log().note(base, self._sites.innermost(sys._getframe(1).f_back))
        except Exception as error:
            self._fail(error)

    def _on_resume(self, code: CodeType, _offset: int) -> object:
        """A generator goes on in the middle of a line, and may have begun before the window."""
        if self._sites.bases.get(id(code)) in self.log().muted:
            return None  # not disabled, since `_unmute` could not bring a global event back
        return None if self._resumed(sys._getframe(1)) else monitoring.DISABLE

    def _on_throw(self, _code: CodeType, _offset: int, _error: BaseException) -> None:
        self._resumed(sys._getframe(1))

    def _resumed(self, frame: FrameType) -> bool:
        try:
            if (base := self._watch(frame)) and base not in self.log().muted:
                self.log().note(base, self._sites.innermost(frame))
            return bool(base)
        except Exception as error:
            self._fail(error)
            return False
