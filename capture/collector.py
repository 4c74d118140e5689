"""When Python's garbage collector ran, and on which thread."""

import gc
import os
from array import array
from collections.abc import Iterator
from threading import get_native_id
from time import perf_counter_ns


class GarbageCollections:
    """From `start` to `stop`. What it notes are plain numbers, which do not bring the next collection nearer."""

    def __init__(self) -> None:
        self._noted = array("q")
        self._began: int | None = None

    def start(self) -> None:
        gc.callbacks.append(self.note)

    def stop(self) -> None:
        if self.note in gc.callbacks:
            gc.callbacks.remove(self.note)

    def note(self, phase: str, _details: object) -> None:
        if phase == "start":
            self._began = perf_counter_ns()
        elif self._began is not None:  # only one collection runs at a time
            self._noted.extend((get_native_id(), self._began, perf_counter_ns()))

    def __iter__(self) -> Iterator[tuple[int, int, int]]:
        """The thread of each, and from when to when by `perf_counter_ns`."""
        return zip(self._noted[::3], self._noted[1::3], self._noted[2::3], strict=True)


def _after_fork_in_child() -> None:
    for callback in list(gc.callbacks):
        if getattr(callback, "__func__", None) is GarbageCollections.note:
            gc.callbacks.remove(callback)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
