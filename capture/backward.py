"""Knowing when a backward pass runs.

Autograd swaps the profiler's thread-local state in and out around each node, so starting or stopping the profiler
from a hook crashes the process. On a GPU the hooks also run on a thread of autograd's own.
"""

import threading
from collections.abc import Callable

import torch

from .patches import Observation, Patches
from .private import find


class BackwardWatch:
    """Calls `before` and `after` around each outermost backward pass that a thread starts, even one that fails."""

    def __init__(self, thread: int, *, before: Callable[[], None] = lambda: None, after: Callable[[], None]) -> None:
        self.running = False
        self._thread, self._before, self._after = thread, before, after
        patches = Patches("backward passes are not seen")
        self.close = patches.undo
        # The engine's entry serves `backward` and `grad` alike, under whatever name the job imported them.
        has_entry = find("autograd._engine_run_backward", cost="torch.autograd.grad is not seen as a backward pass")
        patches.observe(torch.autograd, "_engine_run_backward" if has_entry else "backward", self._around)

    @property
    def in_backward(self) -> bool:
        return self.running or inside_backward()

    def _around(self) -> Observation:
        if self.running or threading.get_ident() != self._thread:
            return
        self._before()
        try:
            self.running = True
            yield
        finally:
            self.running = False
            self._after()


def inside_backward() -> bool:
    """Whether this thread is running a node or a hook of any backward pass, watched or not."""
    return backward_pass() is not None


def backward_pass() -> int | None:
    """The number of that pass."""
    task = find("_C._current_graph_task_id", cost="a backward pass that another thread starts is not seen")
    return None if task is None or task() == -1 else int(task())


def forward_mark() -> object:
    """A value that changes whenever this thread records an op for a later backward pass."""
    count = find("_C._autograd._get_sequence_nr", cost="every backward pass is taken to follow a forward pass")
    return object() if count is None else count()
