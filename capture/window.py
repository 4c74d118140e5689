"""A window of traced steps: in a loop, or over calls of a function."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

from . import _IMPORTED_AT
from .backward import BackwardWatch, backward_pass, inside_backward
from .checkout import checkout_of_running_job
from .dynamo import begin_graph_step, call_uncompiled
from .ending import Ending
from .failures import contained, name_of_failure
from .files import check_folder
from .history import History
from .out_of_memory.watch import OutOfMemoryWatch
from .run import Run
from .settings import DEFAULT_START, Options, Settings, require_count

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Window:
    """Trace `steps` steps of a loop, from step number `start` (the first is 0), into the folder `out`.

        with capture.Window("traces", model=model) as window:
            for batch in loader:
                train_step(batch)
                window.step()

    An argument left out is read from its `CAPTURE_*` environment variable. With no folder from either,
    the window does nothing. With `exit`, `step` raises SystemExit once the trace is written; every rank must
    then have such a window. docs/capture.md lists the options.
    """

    def __init__(
        self,
        out: str | os.PathLike[str] | None = None,
        *,
        start: int | None = None,
        steps: int | None = None,
        exit: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        self._settings = Settings.of({"start": start, "steps": steps, "exit": exit, **options})
        self._out = out or os.environ.get("CAPTURE_OUT")
        self._entered = False
        self._run: Run | None = None
        self._ending: Ending | None = None
        self._out_of_memory: OutOfMemoryWatch | None = None
        self._stepped_in: int | None = None  # the backward pass in which `step` was last called
        self._open = ExitStack()

    @property
    def path(self) -> Path | None:
        """The trace file, once this process has written it."""
        return next((part.written for part in (self._run, self._out_of_memory) if part and part.written), None)

    def __enter__(self) -> Window:
        self._entered = True
        if self._out:
            folder = check_folder(self._out)
            with contained("the commit is not recorded"):
                self._settings.checkout = checkout_of_running_job(_IMPORTED_AT)
            history = self._open.enter_context(closing(History(self._settings)))
            with contained("no trace is written"):
                if self._settings.exit:  # before the run's own watch, so that it acts after that
                    self._open.enter_context(closing(BackwardWatch(threading.get_ident(), after=self._exit_if_due)))
                self._run = Run(folder, self._settings, history)
                self._ending = Ending(self._run, self._settings) if self._settings.exit else None
                self._run.report_absent_ranks()
                self._watch_memory(folder)
        return self

    def step(self) -> None:
        """End the current step."""
        if self._run:
            call_uncompiled(self._step, self._run)
        elif not self._entered:
            raise RuntimeError("step() was called outside the window; use `with capture.Window(...) as window:`")

    def __exit__(self, _kind: object, error: BaseException | None, _frames: object) -> None:
        self._ending = None
        with self._open:
            is_explained = self._out_of_memory and self._out_of_memory.explain(error, self._run)
            if self._run and not is_explained:
                self._run.close(name_of_failure(error))

    def _watch_memory(self, folder: Path) -> None:
        self._out_of_memory = self._open.enter_context(closing(OutOfMemoryWatch(folder, self._settings, step=0)))

    def _step(self, run: Run) -> None:
        previous, self._stepped_in = self._stepped_in, backward_pass()
        if previous is None or previous != self._stepped_in:
            if self._out_of_memory:
                self._out_of_memory.end_step()
            if self._ending:
                self._ending.count_step()
        run.step()
        self._exit_if_due()

    def _exit_if_due(self) -> None:
        if self._ending and not inside_backward():
            self._ending.exit_if_due()


def trace(
    function: Callable[[], object],
    out: str | os.PathLike[str],
    *,
    calls: int = 1,
    warmup: int = DEFAULT_START,
    **options: Unpack[Options],
) -> Path | None:
    """Call the function `warmup` times, then trace `calls` more, one step each.

    Returns the trace file, or None on a rank that was not chosen.
    """
    require_count("calls", calls, least=1)
    require_count("warmup", warmup, least=0)
    return call_in(Window(out, start=warmup, steps=calls, exit=False, **options), function, warmup + calls)


def call_in(window: Window, function: Callable[[], object], times: int) -> Path | None:
    with window:
        for _ in range(times):
            begin_graph_step()
            function()
            window.step()
    return window.path
