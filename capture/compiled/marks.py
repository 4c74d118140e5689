"""The ranges named `compiled/<n>`."""

import linecache
import re
import sys
import threading
from traceback import walk_stack
from typing import Any

from ..patches import Observation, Patches
from ..ranges import in_range
from .hooks import CALLS, compiler_hooks, frames
from .kernels import Call
from .places import place_of_backward, place_of_forward
from .runs import Code, CodeRun, Runs

_PARTITION_CALL = re.compile(r"\bpartitions\[(\d+)\]\(")
# By the `id` of a list of calls, which the entry keeps alive. An attribute of the graph would be pickled with it.
_codes: dict[int, tuple[object, Code]] = {}
_UNSEEN = Code(None, is_backward=False)


class RunMarks:
    """Marks the runs of compiled code for one recording."""

    def __init__(self, runs: Runs) -> None:
        self.numbers: set[int] = set()
        self._runs = runs
        self._running: dict[int, CodeRun | None] = {}  # by thread

    def observe(self, patches: Patches) -> None:
        if compiler_hooks.are_on:
            patches.observe("torch._inductor.output_code", "CompiledFxGraph.__call__", self._around)

    def number_of_replay(self) -> int | None:
        """The number for the calls that the CUDA graph holds which compiled code is now replaying."""
        run = self._running.get(threading.get_ident())
        if run is None:
            return None
        number = self._runs.number_of_part(run, _running_partition())
        if number is not None:
            self.numbers.add(number)
        return number

    def _around(self, compiled: Any) -> Observation:
        thread, run = threading.get_ident(), _run_of(compiled)
        number = self._runs.number(run)
        self.numbers.add(number)
        outer, self._running[thread] = self._running.get(thread), run
        try:
            yield from in_range(f"compiled/{number}")
        finally:
            self._running[thread] = outer


def _run_of(compiled: Any) -> CodeRun:
    calls = getattr(compiled, CALLS, None)
    if calls is None:
        return CodeRun(_UNSEEN, None)
    if id(calls) not in _codes:
        _codes[id(calls)] = calls, Code([Call(*call) for call in calls], bool(compiled.fx_kwargs.get("is_backward")))
    code = _codes[id(calls)][1]
    return CodeRun(code, place_of_backward() if code.is_backward else place_of_forward(frames))


def _running_partition() -> int | None:
    """Read from the line at which the generated code stands."""
    for frame, line in walk_stack(sys._getframe(1)):
        if frame.f_code.co_name == "call":
            call = _PARTITION_CALL.search(linecache.getline(frame.f_code.co_filename, line))
            return int(call[1]) if call else None
    return None
