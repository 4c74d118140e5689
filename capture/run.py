"""The stages of one window, and what the user is told about them."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable
from pathlib import Path

from .backward import BackwardWatch, inside_backward
from .compiler import uncompiled
from .devices import capturing_graph
from .facts import rank_and_world_size, run_facts
from .files import prepare_folder, trace_path, update_facts
from .history import History
from .messages import say
from .profiler import obstacle
from .recording import Recording
from .settings import Settings
from .sigterm import SigtermGuard
from .unprofiled import UnprofiledSteps

_STEPS_TIMED_AFTER = 5


class Run:
    """Takes a loop through its stages: timed steps, one to warm the profiler, traced steps, perhaps timed ones.

    What is asked of it inside a backward pass is done when that returns.
    """

    def __init__(
        self,
        folder: Path,
        settings: Settings,
        history: History,
        *,
        steps_done: int = 0,
        on_written: Callable[[], None] | None = None,
    ) -> None:
        self.written: Path | None = None
        self.step = uncompiled(self._step)
        self._settings = settings
        self._history = history
        self._steps_done = steps_done
        self._on_written = on_written
        self._pid = os.getpid()
        self._recording: Recording | None = None
        self._stage: Callable[[], None] | None = None  # what to do at the end of the current step
        self._put_off: Callable[[], None] | None = None  # until the backward pass returns
        self._working = False
        # Read now, since the job may leave its process group before the trace is written.
        self._rank, self._world_size = rank_and_world_size()
        # Absolute, since the program may change directory before the window ends.
        self._path = trace_path(folder.expanduser().absolute(), settings, self._rank)
        self._chosen = settings.includes(self._rank or 0)
        if self._chosen and inside_backward():
            say("no trace was written: the window was opened inside a backward pass. Open it around the loop.")
        elif self._chosen:
            if steps_done == 0:  # later, an error would end the job in the middle of its work
                prepare_folder(self._path.parent)
            self._unprofiled = UnprofiledSteps(steps_done)
            self._backward = BackwardWatch(after=self._after_backward)
            self._sigterm = SigtermGuard(can_save=self._can_be_closed, save=self.close)
            self._stage = self._before
            self._do(self._arm_if_due)
        history.wants_graphs = not self.over

    @property
    def missed(self) -> bool:
        return self._chosen and self.written is None

    @property
    def over(self) -> bool:
        return self._stage is None

    @property
    def knows_rank(self) -> bool:
        return self._rank is not None

    def report_absent_ranks(self) -> None:
        if not self._rank:
            self._settings.report_absent_ranks(self._world_size or 1)

    def close(self, *, keep: bool = True, quietly: bool = False) -> None:
        """End the run wherever it stands, and keep what was traced."""
        if self._stage:
            self._do(lambda: self._close(keep, quietly))

    def _step(self) -> None:
        if self._stage and not self._put_off:
            self._do(self._advance)

    def _do(self, work: Callable[[], None]) -> None:
        """All work on the profiler passes through here: outside backward, and with SIGTERM held back."""
        if os.getpid() != self._pid:
            return  # a forked child must not write its parent's trace
        if self._backward.running or inside_backward():
            self._put_off = work
            return
        try:
            self._working, self._put_off = True, None
            work()
        finally:
            if not self._stage:
                self._backward.close()
                self._sigterm.close()
            self._working = False
            self._sigterm.deliver()

    def _after_backward(self) -> None:
        if self._put_off:
            self._do(self._put_off)
        self._sigterm.deliver()

    def _can_be_closed(self) -> bool:
        return not (self._working or self._backward.running or inside_backward() or capturing_graph())

    def _advance(self) -> None:
        if self._stage:
            self._steps_done += 1
            self._stage()

    def _close(self, keep: bool, quietly: bool) -> None:
        if self._stage == self._after:
            self._add_later_times()
        elif self._stage and not (self._recording and self._finish(self._recording, keep)) and keep and not quietly:
            say(
                f"no trace was written: the run ended after {self._steps_done} step(s), and the window starts at step "
                f"{self._settings.start}. Lower the start, or run more steps."
            )
        self._stage = None

    def _before(self) -> None:
        self._unprofiled.end_step()
        self._arm_if_due()

    def _arm_if_due(self) -> None:
        if self._steps_done < self._settings.start - 1:
            return
        self._stage = None
        if reason := obstacle():
            say(f"no trace was written: {reason}")
            return
        recording = self._recording = Recording(self._settings, self._history, on_rival=self._give_way)
        self._stage = lambda: self._during(recording)
        if self._steps_done >= self._settings.start:  # no step is left to warm the profiler
            self._stage()

    def _give_way(self) -> None:
        say("the window ends here: the job is starting a profiler of its own, and torch allows only one")
        self.close(quietly=True)

    def _during(self, recording: Recording) -> None:
        if recording.started:
            recording.end_step()
        else:
            self._sigterm.open()
            recording.start()
        if recording.finished_steps < self._settings.steps:
            recording.begin_step(self._steps_done)
            return
        self._finish(recording)
        if self.written and not self._unprofiled:
            self._sigterm.close()
            self._unprofiled.restart()
            self._stage = self._after

    def _after(self) -> None:
        self._unprofiled.end_step()
        if len(self._unprofiled) == _STEPS_TIMED_AFTER:
            self._add_later_times()

    def _finish(self, recording: Recording, keep: bool = True) -> bool:
        """Stop the profiler and write its trace; False if there was nothing in it."""
        self._stage = self._recording = None
        self._history.wants_graphs = False
        try:
            recording.stop(when_gpu_is_done=self._sigterm.allow_time)
            if not keep or not recording.holds_work():
                return False
            facts = run_facts(self._settings, self._rank, self._world_size, has_syncs=recording.has_syncs)
            previous = recording.write(self._path, facts | recording.memory_facts | self._unprofiled.facts())
        except (OSError, RuntimeError) as error:  # a lost trace must not end the job, nor hide the job's own error
            say(f"could not write {self._path}: {error}")
        else:
            self.written = self._path
            self._report(recording, previous)
            if self._on_written:
                self._on_written()
        return True

    def _add_later_times(self) -> None:
        self._stage = None
        try:
            if self._unprofiled:
                update_facts(self._path, self._unprofiled.facts())
        except (OSError, RuntimeError) as error:
            say(f"could not add the unprofiled step time to {self._path}: {error}")

    def _report(self, recording: Recording, previous: Path | None) -> None:
        traced, wanted = recording.finished_steps, self._settings.steps
        count = f"{traced} step(s)" if traced == wanted else f"the run ended after {traced} of its {wanted} steps"
        lines = [f"wrote {_shown(self._path)} ({count})", f"  read it:     analyze {_shown(self._path)}"]
        if (self._world_size or 1) > 1:
            lines.append(f"  all ranks:   analyze ranks {_shown(self._path.parent)}")
        if previous:
            lines.append(f"  the change:  analyze diff {_shown(previous)} {_shown(self._path)}")
        lines.append("  timeline:    open the file at https://ui.perfetto.dev")
        if recording.compiled:
            lines.append("  torch.compile worked inside the window; start later to trace steady steps")
        say("\n".join(lines))


def _shown(path: Path) -> str:
    return shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))
