"""Watching a script's own process, and the ranks that it starts. None of this imports torch before the script does.

A process counts as a rank once it joins a process group. What a rank starts in turn, such as DataLoader workers, is
left alone.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import messages
from .children import hand_on, take_orders
from .failures import contained, name_of_failure
from .ledger import Ledger
from .patches import Observation, Patches
from .private import find
from .settings import Settings

if TYPE_CHECKING:
    from .watcher import Watcher


class Job:
    """One process under the command: the script's own, or one that the script started. A forked one inherits it."""

    def __init__(self, orders: dict[str, Any], *, is_script: bool) -> None:
        self._ledger = Ledger(orders.get("ledger"))
        self._folder, self._settings = Path(orders["folder"]), orders["settings"]
        self._script_pid = os.getpid() if is_script else None
        self._watcher: Watcher | None = None
        self._is_rank = False
        self._until_exit = ExitStack()
        self._own = Patches("no trace is written")
        self._ranks = Patches("ranks that the script starts itself are not traced", inherited=True)
        hand_on(orders | {"ledger": str(self._ledger.path)}, self._ranks, before_exec=self._before_exec)
        self._ranks.observe("torch.distributed.distributed_c10d", "_update_default_pg", self._around_joining)
        if self._settings["exit"]:
            self._ranks.observe("multiprocessing.process", "BaseProcess.join", self._around_waiting)
            self._ranks.observe("subprocess", "Popen.wait", self._around_waiting)
            self._ranks.observe(os, "system", self._around_waiting)
        if is_script:
            thread = threading.get_ident()  # another may be the first to import torch
            self._own.after_import("torch", lambda: self._watch(thread))

    def close(self, ending: BaseException | None, *, quietly: bool = False) -> bool:
        """End the script's process, as this error does. False if a trace is missing."""
        if os.getpid() != self._script_pid:
            return True  # a forked child that leaves through its parent's frames
        self._script_pid = None
        self._own.undo()
        self._ranks.undo()
        only_launches = bool(self._ledger.ranks_that("joined")) and not self._is_rank
        if self._watcher:
            self._watcher.close(ending, quietly=quietly or only_launches)
        elif not (quietly or only_launches or self._own.failed):
            failure = name_of_failure(ending)
            cause = f"ended with {failure} before it" if failure else "never"
            messages.say(f"no trace was written: the script {cause} imported torch")
        missed = sorted(self._ledger.ranks_that("missed") - self._ledger.ranks_that("wrote"))
        self._ledger.remove()
        if missed:
            messages.say(f"the script started rank(s) {', '.join(map(str, missed))}, which left no trace")
        return not missed and (only_launches or not (self._watcher is None or self._watcher.missed_window))

    def _watch(self, thread: int) -> Watcher:
        from .watcher import Watcher

        self._watcher = Watcher(self._folder, Settings(**self._settings), thread)
        return self._watcher

    def _before_exec(self) -> bool:
        """If the script has no trace yet, the program that follows takes its place."""
        return not self.close(None, quietly=True)

    def _around_waiting(self) -> Observation:
        """A launcher ends with its ranks. It would otherwise wait for their results, or start the next ones."""
        yield
        exited = self._ledger.ranks_that("exited")
        on_main_thread = threading.current_thread() is threading.main_thread()
        if on_main_thread and exited and exited == self._ledger.ranks_that("joined"):
            raise SystemExit(0)

    def _around_joining(self, group: object) -> Observation:
        if group is None:
            return
        self._ranks.undo()
        if os.getpid() == self._script_pid:
            self._is_rank = True
            if self._watcher:
                self._watcher.become_rank()
        else:
            yield
            self._watch_rank()

    def _watch_rank(self) -> None:
        from .compiled.hooks import compiler_hooks
        from .ending import Ending
        from .out_of_memory.watch import OutOfMemoryWatch

        rank, settings = find("distributed.get_rank")(), Settings(**self._settings)
        self._ledger.add("joined", rank)
        is_chosen = settings.includes(rank)
        if not is_chosen and not settings.exit:  # to exit with the others, it must count its steps
            if rank == 0:
                settings.report_absent_ranks(find("distributed.get_world_size")())
            if settings.modules:  # ranks that compile together must hit or miss the compiler's caches alike
                self._until_exit.enter_context(compiler_hooks.in_use())
            watch = OutOfMemoryWatch(self._folder, settings, step=None)
            _at_end_of_rank(lambda ending: watch.explain(ending, None))
            return
        if rank in self._ledger.ranks_that("wrote"):
            return  # a later launch, say for testing, must not replace the first one's trace
        watcher = self._watch(threading.get_ident())
        watcher.add_live_optimizers()

        def close(ending: BaseException | None) -> None:
            watcher.close(ending, quietly=not is_chosen)
            if is_chosen and not watcher.left_only_its_failure:  # a later launch may get further, with a smaller batch
                self._ledger.add("missed" if watcher.missed_window else "wrote", rank)
            if Ending.has_raised and not name_of_failure(ending):
                self._ledger.add("exited", rank)

        _at_end_of_rank(close)


def _at_end_of_rank(close: Callable[[BaseException | None], object]) -> None:
    """Call it once, in this process alone, with the error that ends the process."""
    from multiprocessing.util import Finalize

    from .ending import Ending
    from .out_of_memory.errors import out_of_memory_behind

    thread, exits = threading.get_ident(), Patches("a rank that runs out of memory may leave no file")
    at_exit = Finalize(None, lambda: close(_error_at_exit()), exitpriority=0)  # forked processes skip atexit
    atexit.register(at_exit)

    def before_exit(status: object = None) -> None:
        """`mp.spawn` and others catch the error and exit, and by the time of `atexit` Python has forgotten it."""
        ending = SystemExit(status)
        ending.__context__ = sys.exc_info()[1]
        matters = Ending.has_raised or out_of_memory_behind(ending)
        if threading.get_ident() == thread and matters and at_exit.still_active():
            at_exit.cancel()
            close(ending)

    exits.observe(sys, "exit", before_exit)


def resume() -> None:
    """Take up the command's orders in a new Python process."""
    with contained(f"process {os.getpid()} is not traced"):
        if orders := take_orders(os.environ):
            messages.stream = sys.stderr
            job = Job(orders, is_script=orders.pop("is_script", False))
            atexit.register(lambda: job.close(_error_at_exit()))


def _error_at_exit() -> BaseException | None:
    return sys.exc_info()[1] or getattr(sys, "last_value", None)
