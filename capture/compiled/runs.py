"""The ranges named `compiled/<n>`, and the header's `compiled` object, which says what each number stands for."""

import linecache
import re
import sys
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from traceback import walk_stack
from typing import Any

from torch import nn

from ..patches import Observation, Patches
from ..ranges import in_range
from .hooks import CALLS, COST, compiler_hooks, frames
from .kernels import Call
from .origins import Stack
from .places import Place, Unknown, place_of_backward, place_of_forward

_PARTITION_CALL = re.compile(r"\bpartitions\[(\d+)\]\(")


@dataclass(frozen=True)
class _Run:
    calls_id: int | None  # None if capture did not see the code being compiled
    place: Place | None
    partition: int | None = None  # if set, only the calls of that part


class Runs:
    """Numbers the runs of compiled code. A block that shares its code with others has numbers of its own."""

    def __init__(self) -> None:
        self._numbers: dict[_Run, int] = {}
        self._calls: dict[int | None, list[Any]] = {None: []}  # by `id`, which is theirs while they are kept here
        self._running: dict[int, _Run | None] = {}  # by thread
        self._lock = threading.Lock()  # each GPU has an autograd thread

    def marking(self) -> Patches:
        patches = Patches(COST)
        if compiler_hooks.are_on:
            patches.observe("torch._inductor.output_code", "CompiledFxGraph.__call__", self._around)
        return patches

    def number_of_replay(self) -> int | None:
        """The number for the calls that the CUDA graph holds which compiled code is now replaying."""
        run = self._running.get(threading.get_ident())
        if run is None:
            return None
        if len({partition for *_, partition in self._calls[run.calls_id]}) <= 1:
            return self._number(run)
        partition = _running_partition()  # a part's ops would be matched to the wrong calls in the list of the whole
        return None if partition is None else self._number(replace(run, partition=partition))

    @property
    def missed_compiling(self) -> bool:
        return any(run.calls_id is None for run in self._numbers)

    def facts(self, ranges: Sequence[tuple[nn.Module, str]]) -> dict[str, Any]:
        """`ranges` are those of an eager run."""
        names = {name: number for number, name in enumerate(dict.fromkeys(name for _, name in ranges))}
        numbers = {id(module): names[name] for module, name in reversed(ranges)}  # a shared module has its first name
        runs = {str(n): [_row(c, run.place, numbers) for c in self._calls_of(run)] for run, n in self._numbers.items()}
        return {"compiled": {"modules": [name.split("/", 2)[1:] for name in names], "runs": runs}} if runs else {}

    def _around(self, compiled: Any) -> Observation:
        thread, run = threading.get_ident(), _Run(None, None)
        if (calls := getattr(compiled, CALLS, None)) is not None:
            self._calls[id(calls)] = calls
            is_backward = compiled.fx_kwargs.get("is_backward")
            run = _Run(id(calls), place_of_backward() if is_backward else place_of_forward(frames))
        outer, self._running[thread] = self._running.get(thread), run
        try:
            yield from in_range(f"compiled/{self._number(run)}")
        finally:
            self._running[thread] = outer

    def _number(self, run: _Run) -> int:
        with self._lock:
            return self._numbers.setdefault(run, len(self._numbers))

    def _calls_of(self, run: _Run) -> list[Call]:
        return [call for call in map(Call._make, self._calls[run.calls_id]) if run.partition in (None, call.partition)]


def _running_partition() -> int | None:
    """Read from the line at which the generated code stands."""
    for frame, line in walk_stack(sys._getframe(1)):
        if frame.f_code.co_name == "call":
            call = _PARTITION_CALL.search(linecache.getline(frame.f_code.co_filename, line))
            return int(call[1]) if call else None
    return None


def _row(call: Call, place: Place | None, numbers: Mapping[int, int]) -> list[Any]:
    def modules(stacks: Sequence[Stack]) -> list[int | None]:
        found: list[int | None] = []
        if place:
            for stack in stacks:
                with suppress(Unknown):
                    found.append(place.innermost(stack, numbers))
        return found

    deciding = modules(call.deciding)
    commonest = max(reversed(deciding), key=Counter(deciding).__getitem__, default=None)  # of equals, the last
    return [call.name, commonest, len(set(modules(call.computing))) > 1, call.rerun]
