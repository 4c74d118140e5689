"""The stages of one window, and what the user is told about them."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from pathlib import Path

import torch

from .compiler import never_compile
from .facts import rank_and_world_size, run_facts
from .files import prepare_folder, trace_path, update_facts
from .messages import say
from .recording import Recording
from .settings import Settings
from .unprofiled import UnprofiledSteps

_STEPS_TIMED_AFTER = 5


class Run:
    """Takes a loop through its stages: timed steps, one to warm the profiler, traced steps, perhaps timed ones."""

    def __init__(self, folder: Path, settings: Settings, *, steps_done: int = 0) -> None:
        self.written: Path | None = None
        self._settings = settings
        self._steps_done = steps_done
        self._recording: Recording | None = None
        self._stage: Callable[[], None] | None = None  # what to do at the end of the current step
        rank, self._world_size = rank_and_world_size()
        if not rank and (absent := settings.ranks_beyond(self._world_size or 1)):
            say(f"there is no rank {absent[0]} to trace: this job has {self._world_size or 1} process(es)")
        # Absolute, since the program may change directory before the window ends.
        self._path = trace_path(folder.expanduser().absolute(), settings, rank)
        self._chosen = settings.includes(rank or 0)
        if self._chosen:
            prepare_folder(self._path.parent)
            self._unprofiled = UnprofiledSteps(steps_done)
            self._stage = self._before
            self._arm_if_due()

    @property
    def missed(self) -> bool:
        return self._chosen and self.written is None

    def step(self) -> None:
        if self._stage:
            self._steps_done += 1
            self._stage()

    def close(self, *, quietly: bool = False) -> None:
        """End the run wherever it stands, and keep what was traced."""
        if self._stage == self._after:
            self._add_later_times()
        elif self._stage and not (self._recording and self._finish(self._recording)) and not quietly:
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
        if torch._C._autograd._profiler_enabled():
            say("no trace was written: another profiler is running, and torch allows only one. Remove one of them.")
            return
        recording = self._recording = Recording(self._settings)
        self._stage = lambda: self._during(recording)
        if self._steps_done == self._settings.start:  # no step is left to warm the profiler
            self._stage()

    def _during(self, recording: Recording) -> None:
        if recording.started:
            recording.end_step()
        else:
            recording.start()
        if recording.finished_steps < self._settings.steps:
            recording.begin_step(self._steps_done)
            return
        self._finish(recording)
        if self.written and not self._unprofiled:
            self._unprofiled.restart()
            self._stage = self._after

    def _after(self) -> None:
        self._unprofiled.end_step()
        if len(self._unprofiled) == _STEPS_TIMED_AFTER:
            self._add_later_times()

    def _finish(self, recording: Recording) -> bool:
        """Stop the profiler and write its trace; False if there was nothing in it."""
        self._stage = self._recording = None
        try:
            recording.stop()
            if not recording.holds_work():
                return False
            facts = run_facts(self._settings) | recording.memory_facts | self._unprofiled.facts()
            previous = recording.write(self._path, facts)
        except (OSError, RuntimeError) as error:  # a lost trace must not end the job, nor hide the job's own error
            say(f"could not write {self._path}: {error}")
        else:
            self.written = self._path
            self._report(recording, previous)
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


never_compile(Run.step, nor_callees=True)
