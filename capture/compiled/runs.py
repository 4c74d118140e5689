"""Numbering the runs of compiled code, and the header's `compiled` object, which says what each number stands for."""

import threading
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from .kernels import Call
from .origins import Stack
from .places import Place, Unknown


@dataclass(eq=False)
class Code:
    """What one graph was compiled to. Its calls are None if capture did not see that happen."""

    calls: Sequence[Call] | None
    is_backward: bool


@dataclass(frozen=True)
class CodeRun:
    code: Code
    place: Place | None
    partition: int | None = None  # if set, only the calls of that part


class Runs:
    """A block that shares its code with others has numbers of its own."""

    def __init__(self) -> None:
        self._numbers: dict[CodeRun, int] = {}
        self._lock = threading.Lock()  # each GPU has an autograd thread

    def number(self, run: CodeRun) -> int:
        with self._lock:
            return self._numbers.setdefault(run, len(self._numbers))

    def number_of_part(self, run: CodeRun, partition: int | None) -> int | None:
        """A part's ops would be matched to the wrong calls in the list of the whole."""
        if len({call.partition for call in run.code.calls or ()}) <= 1:
            return self.number(run)
        return None if partition is None else self.number(replace(run, partition=partition))

    def missed_compiling(self, wanted: Collection[int]) -> bool:
        return any(run.code.calls is None for run, number in self._numbers.items() if number in wanted)

    def facts(self, wanted: Collection[int], ranges: Sequence[tuple[nn.Module, str]]) -> dict[str, Any]:
        """`ranges` are those of an eager run."""
        names = {name: number for number, name in enumerate(dict.fromkeys(name for _, name in ranges))}
        numbers = {id(module): names[name] for module, name in reversed(ranges)}  # a shared module has its first name
        runs = {str(number): _rows(run, numbers) for run, number in self._numbers.items() if number in wanted}
        return {"compiled": {"modules": [name.split("/", 2)[1:] for name in names], "runs": runs}} if runs else {}


def _rows(run: CodeRun, numbers: Mapping[int, int]) -> list[list[Any]]:
    def modules(stacks: Sequence[Stack]) -> list[int | None]:
        found: list[int | None] = []
        if run.place:
            for stack in stacks:
                with suppress(Unknown):
                    found.append(run.place.innermost(stack, numbers))
        return found

    return [
        [call.name, _commonest(modules(call.deciding)), len(set(modules(call.computing))) > 1, call.rerun]
        for call in run.code.calls or ()
        if run.partition in (None, call.partition)
    ]


def _commonest(modules: Sequence[int | None]) -> int | None:
    """Of equals, the last."""
    counts = Counter(modules)
    return max(reversed(modules), key=counts.__getitem__, default=None)
