"""Ending the job once its traces are written, as `--exit` asks.

A rank that left alone would strand the others in their next collective. So all ranks count steps, traced or not, and
meet where the window ends. They meet in the process group's store, which adds no collective to the job's own.
"""

import itertools
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from .devices import synchronize
from .failures import contained
from .messages import say
from .private import find
from .run import STEPS_TIMED_AFTER, Run
from .settings import Settings
from .unprofiled import UNSTEADY_STEPS

# Where steps are timed after the window, the ranks meet again when that should be done.
_STEPS_BETWEEN_MEETINGS = UNSTEADY_STEPS + STEPS_TIMED_AFTER
# Each compilation starts that timing afresh, and some jobs never stop compiling.
_MOST_MEETINGS = 4
# Time to write a large trace, and half of what NCCL allows a rank that is waiting for this one in a collective.
_PATIENCE_S = 300.0
_POLL_S = 0.02
_END, _GO_ON, _GIVE_UP = "end", "go on", "give up"

_meeting_numbers = itertools.count()


class Ending:
    """Counts the steps of a run, and raises SystemExit at the end of the first after which no rank needs another."""

    has_raised = False  # in this process

    def __init__(self, run: Run, settings: Settings, *, steps_done: int = 0) -> None:
        self._run, self._steps_done = run, steps_done
        self._due = settings.start + settings.steps
        self._meetings = 0
        self._outcome = _GO_ON
        self._pid = os.getpid()

    def count_step(self) -> None:
        self._steps_done += 1

    def exit_if_due(self) -> None:
        """A script that swallows SystemExit gets it again after each step."""
        is_failing = isinstance(sys.exc_info()[1], GeneratorExit)  # how an observer learns that backward has raised
        if self._steps_done < self._due or os.getpid() != self._pid or is_failing:
            return
        if self._outcome == _GO_ON:
            self._outcome = _GIVE_UP
            with contained("the job is not ended"):
                self._outcome = self._meet()
        if self._outcome == _END:
            Ending.has_raised = True
            raise SystemExit(int(self._run.missed))

    def _meet(self) -> str:
        self._meetings += 1
        if self._meetings == _MOST_MEETINGS:
            self._run.close()
        synchronize()  # no rank may leave while a collective of its own is queued
        outcome = _END if self._run.over else _GO_ON
        if dist.is_available() and dist.is_initialized():
            outcome = _agree(is_done=self._run.over)
        if outcome == _GO_ON:
            self._due += _STEPS_BETWEEN_MEETINGS
        elif outcome == _GIVE_UP:
            say(f"the job is not ended: not every rank finished {self._steps_done} steps within {_PATIENCE_S:.0f} s")
        elif not self._run.rank:
            say(f"ending the job after {self._steps_done} steps, as asked")
        return outcome


def _agree(*, is_done: bool) -> str:
    """Wait for all ranks. They get one outcome, even if some lose patience just as the last arrives."""
    # torchrun's store outlives ranks that it restarts.
    prefix = f"kinetoscope/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_meeting_numbers)}"
    store: Any = find("distributed.PrefixStore")(prefix, find("distributed.distributed_c10d._get_default_store")())
    ranks = dist.get_world_size()
    store.add("busy", int(not is_done))
    if store.add("arrived", 1) == ranks:
        store.compare_set("outcome", "", _GO_ON if store.add("busy", 0) else _END)
    _wait_until(lambda: store.check(["outcome"]))
    outcome: str = store.compare_set("outcome", "", _GIVE_UP).decode()
    store.add("told", 1)
    if outcome == _END and dist.get_rank() == 0:  # the store may live in this process
        _wait_until(lambda: store.add("told", 0) == ranks)
    return outcome


def _wait_until(condition: Callable[[], bool]) -> None:
    """The store's own `wait` would keep the job's signal handlers from running."""
    deadline = time.monotonic() + _PATIENCE_S
    while True:
        # This also lets gloo's threads free their last tensors. Doing so while Python shuts down aborts the process.
        time.sleep(_POLL_S)
        if condition() or time.monotonic() > deadline:
            return
