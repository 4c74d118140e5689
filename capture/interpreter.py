"""What Python itself did in the traced steps, as events on the profiler's clock: the user's lines, and collections."""

import functools
import json
import mmap
import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import nn

from .collector import GarbageCollections
from .dynamo import never_compile
from .failures import contained
from .lines.recorder import LineRecorder, callback_codes
from .lines.untraced import UNTRACED_COST, libraries_untraced

_BASE_TIME = re.compile(rb'"baseTimeNanoseconds": *(\d+)')
# Lines begin and end in the midst of ranges, and viewers draw only what nests. So they get a row that no thread has.
_ROW_OF_LINES = 1 << 30
_CLOCK_READINGS = 20  # the quickest of these was not interrupted


class InterpreterWatch:
    """Made with the profiler's warm-up. It keeps what happens from `start` to `stop`.

    `observed` is the model, if its calls are observed anyway.
    """

    def __init__(self, *, lines: bool, observed: nn.Module | None) -> None:
        never_compile(GarbageCollections.note.__code__, *callback_codes())
        self._collections = GarbageCollections()
        self._clocks: list[tuple[int, int]] = []
        self._lines: LineRecorder | None = None
        self._untraced = ExitStack()
        if lines:
            with contained("the lines of your code are not recorded"):
                self._lines = LineRecorder()
                self._lines.open()
        if self._lines and self._lines.slows_libraries:
            with contained(UNTRACED_COST):
                self._untraced.enter_context(libraries_untraced(observed, self._lines.sites))

    def start(self) -> None:
        self._clocks.append(_both_clocks())
        if self._lines:
            self._lines.start()
        self._collections.start()

    def stop(self) -> None:
        self._collections.stop()
        self._untraced.close()
        if self._lines:
            self._lines.close()
        self._clocks.append(_both_clocks())

    def facts(self) -> dict[str, Any]:
        return self._lines.facts() if self._lines else {}

    def events(self, exported: Path) -> Iterator[str]:
        """As JSON, for the trace that the profiler has exported."""
        (first, first_wall), (last, last_wall) = self._clocks
        origin, rate = first_wall - _base_time(exported), (last_wall - first_wall) / (last - first)
        pid, quoted = os.getpid(), functools.cache(_quoted)

        def span(category: str, name: str, row: int, start: int, end: int) -> str:
            # torch, too, counts steadily, and fits that to the wall clock at both ends of the window.
            start, end = origin + round((start - first) * rate), origin + round((end - first) * rate)
            times = f'"ts":{_microseconds(start)},"dur":{_microseconds(end - start)}'
            return f'"ph":"X","cat":"{category}","name":{quoted(name)},"pid":{pid},"tid":{row},{times}'

        for thread, start, end in self._collections:
            yield f"{{{span('overhead', 'Python GC', thread, start, end)}}}"
        threads = set()
        for name, thread, start, end in self._lines.stretches() if self._lines else ():
            threads.add(thread)
            yield f'{{{span("user_line", name, _ROW_OF_LINES + thread, start, end)},"args":{{"line_thread":{thread}}}}}'
        for thread in threads:
            row = {"ph": "M", "name": "thread_name", "ts": 0, "pid": pid, "tid": _ROW_OF_LINES + thread}
            yield json.dumps(row | {"args": {"name": f"lines of thread {thread}"}})


def _both_clocks() -> tuple[int, int]:
    """One moment by `perf_counter_ns` and by the wall clock."""
    readings = [(time.perf_counter_ns(), time.time_ns(), time.perf_counter_ns()) for _ in range(_CLOCK_READINGS)]
    before, wall, after = min(readings, key=lambda reading: reading[2] - reading[0])
    return (before + after) // 2, wall


def _base_time(exported: Path) -> int:
    """The wall clock's time from which the trace counts. Releases differ in where they write it."""
    with exported.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        return int(found[1]) if (found := _BASE_TIME.search(text)) else 0


def _quoted(name: str) -> str:
    return json.dumps(name.encode(errors="replace").decode())  # lone surrogates stop strict parsers


def _microseconds(ns: int) -> str:
    """As text, since a float cannot hold nanoseconds since 1970."""
    return f"{ns // 1000}.{ns % 1000:03d}"
