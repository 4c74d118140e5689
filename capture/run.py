"""The stages of one window, and what the user is told about them."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .backward import BackwardWatch, inside_backward
from .devices import capturing_graph
from .facts import rank_and_world_size, run_facts
from .failures import contained, report
from .files import shown, trace_path, update_facts
from .history import History
from .messages import say
from .profiler import obstacle
from .recording import Recording
from .settings import Settings
from .sigterm import SigtermGuard
from .unprofiled import UnprofiledSteps

STEPS_TIMED_AFTER = 5


class Run:
    """Takes a loop through its stages: timed steps, one to warm the profiler, traced steps, perhaps timed ones.

    What is asked of it inside a backward pass is done when that returns. An error ends the run, not the job.
    """

    def __init__(self, folder: Path, settings: Settings, history: History, *, steps_done: int = 0) -> None:
        self.written: Path | None = None
        self._settings = settings
        self._history = history
        self._steps_done = steps_done
        self._pid, self._thread = os.getpid(), threading.get_ident()
        self._failure: str | None = None  # what ends the job
        self._explanation: dict[str, Any] = {}
        self._recording: Recording | None = None
        self._stage: Callable[[], None] | None = None  # what to do at the end of the current step
        self._put_off: Callable[[], None] | None = None  # until the backward pass returns
        self._working = False
        # Read now, since the job may leave its process group before the trace is written.
        self.rank, self._world_size = rank_and_world_size()
        self._path = trace_path(folder, settings, self.rank)
        self._chosen = settings.includes(self.rank or 0)
        if self._chosen and inside_backward():
            say("no trace was written: the window was opened inside a backward pass. Open it around the loop.")
        elif self._chosen:
            self._unprofiled = UnprofiledSteps(steps_done)
            self._backward = BackwardWatch(self._thread, after=self._after_backward)
            self._sigterm = SigtermGuard(can_save=self._can_be_closed, save=lambda: self.close("SIGTERM"))
            self._stage = self._before
            self._do(self._arm_if_due)
        history.wants_graphs = not self.over

    @property
    def missed(self) -> bool:
        return self._chosen and self.written is None

    @property
    def over(self) -> bool:
        return self._stage is None

    def report_absent_ranks(self) -> None:
        if not self.rank:
            self._settings.report_absent_ranks(self._world_size or 1)

    def close(self, failure: str | None = None, *, keep: bool = True, quietly: bool = False) -> None:
        """End the run wherever it stands, and keep what was traced. `failure` names what is ending the job."""
        if self._stage:
            self._failure = failure
            self._do(lambda: self._close(keep, quietly))

    def close_out_of_memory(self, failure: str | None, explanation: dict[str, Any]) -> None:
        """If this ends the traced steps, their trace gets the header's keys that explain it."""
        self._explanation = explanation | {"out_of_memory": explanation["out_of_memory"] | {"is_traced": True}}
        self.close(failure, quietly=True)

    def step(self) -> None:
        if self._stage and not self._put_off:
            self._do(self._advance)

    def _do(self, work: Callable[[], None]) -> None:
        """All work on the profiler passes through here: outside backward, and with SIGTERM held back."""
        if os.getpid() != self._pid:
            return  # a forked child must not write its parent's trace
        if self._backward.in_backward:
            self._put_off = work
            return
        try:
            self._working, self._put_off = True, None
            work()
        except Exception as error:
            recording, self._stage, self._recording = self._recording, None, None
            if recording:
                with contained("the profiler could not be stopped"):
                    recording.stop()
            report(f"could not write {self._path}", error)
        finally:
            if not self._stage:
                self._history.wants_graphs = False
                self._backward.close()
                self._sigterm.close()
            self._working = False
            self._sigterm.deliver()

    def _after_backward(self) -> None:
        if self._put_off:
            self._do(self._put_off)
        self._sigterm.deliver()

    def _can_be_closed(self) -> bool:
        return not (self._working or self._backward.in_backward or capturing_graph())

    def _advance(self) -> None:
        if self._stage:
            self._steps_done += 1
            self._stage()

    def _close(self, keep: bool, quietly: bool) -> None:
        if self._stage == self._after:
            self._add_later_times()
        elif self._stage and not (self._recording and self._finish(self._recording, keep)) and keep and not quietly:
            say(why_no_trace(self._steps_done, self._settings.start, self._failure))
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
        # The profiler would start CUDA in a job that has got through a step without it.
        cuda = not self._steps_done or torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        recording = self._recording = Recording(self._settings, self._history, cuda=cuda)
        self._history.on_rival = self._give_way
        self._stage = lambda: self._during(recording)
        if self._steps_done >= self._settings.start:  # no step is left to warm the profiler
            self._stage()

    def _give_way(self) -> None:
        if self._recording and threading.get_ident() == self._thread:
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
        if len(self._unprofiled) == STEPS_TIMED_AFTER:
            self._add_later_times()

    def _finish(self, recording: Recording, keep: bool = True) -> bool:
        """Stop the profiler and write its trace; False if there was nothing in it."""
        self._stage = self._recording = None
        self._history.wants_graphs = False
        recording.stop(when_gpu_is_done=self._sigterm.allow_time)
        if not keep or not recording.holds_work():
            return False
        facts = run_facts(self._settings, self.rank, self._world_size) | self._explanation
        previous = recording.write(self._path, facts | self._unprofiled.facts() | {"stopped_by": self._failure})
        self.written = self._path
        self._report(recording, previous)
        return True

    def _add_later_times(self) -> None:
        self._stage = None
        if self._unprofiled:
            with contained(f"could not add the unprofiled step time to {self._path}"):
                update_facts(self._path, self._unprofiled.facts())

    def _report(self, recording: Recording, previous: Path | None) -> None:
        traced, wanted = recording.finished_steps, self._settings.steps
        ended = f"the run ended with {self._failure}" if self._failure else "the run ended"
        count = f"{traced} step(s)" if traced == wanted else f"{ended} after {traced} of its {wanted} steps"
        lines = [f"wrote {shown(self._path)} ({count})", f"  read it:     analyze {shown(self._path)}"]
        if (self._world_size or 1) > 1:
            lines.append(f"  all ranks:   analyze ranks {shown(self._path.parent)}")
        if previous:
            lines.append(f"  the change:  analyze diff {shown(previous)} {shown(self._path)}")
        lines.append("  timeline:    open the file at https://ui.perfetto.dev")
        if recording.compiled:
            lines.append("  torch.compile worked inside the window; start later to trace steady steps")
        say("\n".join(lines))


def why_no_trace(steps_done: int, start: int, failure: str | None) -> str:
    if failure:
        return f"no trace was written: the run ended with {failure} in step {steps_done}, before any traced work"
    return (
        f"no trace was written: the run ended after {steps_done} step(s), and the window starts at step {start}. "
        "Lower the start, or run more steps."
    )
