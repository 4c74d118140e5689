"""Recording the user's lines for one window."""

import os
import sys
from collections.abc import Callable, Iterator
from time import perf_counter_ns
from types import CodeType, FunctionType
from typing import Any
from weakref import WeakSet

from ..dynamo import call_uncompiled
from ..failures import report
from ..messages import say
from .log import Log
from .monitoring import Monitor, monitoring
from .pause import Due
from .sites import NO_SITE, Sites
from .tracing import Tracer

# 16 MB in memory, and about as much in the packed trace. A usual step has a few thousand.
MOST_MOMENTS = 1_000_000

Stretch = tuple[str, int, int, int]  # the name, the thread, and from when to when by `perf_counter_ns`


class LineRecorder:
    """Open it a step before `start`, so that getting to know the code does not slow the traced steps."""

    def __init__(self) -> None:
        self.ended_early: str | None = None  # why
        self._start: int | None = None
        self._end: int | None = None
        self._logs: list[Log] = []
        self._moments = 0
        self.sites = Sites()
        self._source = (Monitor if monitoring else Tracer)(self.sites, self._new_log, self._fail)

    @property
    def slows_libraries(self) -> bool:
        return isinstance(self._source, Tracer) and self._source.is_on

    def open(self) -> None:
        _open.add(self)
        if obstacle := self._source.open():
            self._give_up(obstacle)

    def start(self) -> None:
        if self._end is None:
            self._moments = 0
            self._source.log().note(NO_SITE, self.sites.innermost(sys._getframe()))
            self._start = perf_counter_ns()

    def close(self) -> None:
        if self._end is None and not self._source.is_on:
            self._give_up("a debugger or coverage has begun to trace")
            self._end = max((time for log in self._logs for time, _ in log.moments()), default=0)
        self._stop()

    def facts(self) -> dict[str, Any]:
        return {"lines": {"ended_early": self.ended_early}} if self.ended_early else {}

    def stretches(self) -> Iterator[Stretch]:
        if self._start is None or self._end is None:
            return
        names: dict[int, str] = {}
        for log in self._logs:
            for site, start, end in _stretches(log, self._end):
                if site != NO_SITE and end > (start := max(start, self._start)):
                    yield names.get(site) or names.setdefault(site, self.sites.name(site)), log.thread, start, end

    def _new_log(self, unmute: Callable[[set[int]], None]) -> Log:
        self._logs.append(log := Log(self.sites, unmute, self._count))
        return log

    def _count(self, moments: int) -> None:
        self._moments += moments
        if self._moments > MOST_MOMENTS and self._end is None:
            self._give_up(f"the job ran more than {MOST_MOMENTS:,} of them outside hot loops")

    def _give_up(self, reason: str) -> None:
        self._stop()
        self.ended_early = reason
        say(f"the lines of your code are not {'all ' * (self._start is not None)}recorded: {reason}")

    def _fail(self, error: Exception) -> None:
        call_uncompiled(report, "the lines of your code are not all recorded", error)
        call_uncompiled(self._stop)
        self.ended_early = type(error).__name__

    def _stop(self) -> None:
        if self._end is None:
            self._end = perf_counter_ns()
        self._source.close()
        _open.discard(self)


def _stretches(log: Log, end: int) -> Iterator[tuple[int, int, int]]:
    running, since = NO_SITE, 0
    for time, site in log.moments():
        if site != running and since <= time < end:
            yield running, since, time
            running, since = site, time
    yield running, since, end


def callback_codes() -> list[CodeType]:
    """All that the interpreter's callbacks may run other than through `call_uncompiled`."""
    members = (member for kind in (LineRecorder, Log, Monitor, Sites, Tracer) for member in vars(kind).values())
    codes = [member.__code__ for member in (*members, Due.__bool__) if isinstance(member, FunctionType)]
    return codes + [inner for code in codes for inner in code.co_consts if isinstance(inner, CodeType)]


def _after_fork_in_child() -> None:
    for recorder in list(_open):
        recorder._stop()


_open: WeakSet[LineRecorder] = WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
