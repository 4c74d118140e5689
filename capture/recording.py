"""One run of torch's profiler, cut so that it holds whole steps and all of their GPU work."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch.profiler import record_function

from .census.window import WindowCensus
from .devices import gpus_in_use, synchronize
from .dynamo import compilations
from .failures import contained
from .files import write_trace
from .history import History
from .interpreter import InterpreterWatch
from .job_settings import SettingsWatch
from .library_calls import CALLS_COST, call_ranges
from .masks import COST as MASKS_COST
from .masks import MaskWatch
from .memory import MemoryWatch
from .profiler import Profiler
from .ranges import end_open_ranges
from .settings import Settings

UNFINISHED_STEP = "unfinished step"
# Kineto keeps GPU events by their times, and the GPU's clock is not exactly the host's.
_CLOCK_MARGIN_S = 0.005


class Recording:
    """Creating one arms the profiler and the module ranges; nothing is kept until `start`."""

    def __init__(self, settings: Settings, history: History, *, cuda: bool) -> None:
        self.finished_steps = 0
        self.started = False
        self.compiled = False
        self._open_step: str | None = None
        self._step_range = ExitStack()
        self._history, self._settings = history, settings
        self._census = WindowCensus(settings)
        self._masks = MaskWatch(settings.model)
        with ExitStack() as hooks:
            hooks.enter_context(self._masks.watching_loaders())
            observed = hooks.enter_context(history.module_ranges(settings.model))
            with contained(CALLS_COST):
                hooks.enter_context(call_ranges())
            self._profiler = Profiler(
                cuda=cuda,
                syncs=settings.syncs,
                record_shapes=settings.shapes,
                profile_memory=settings.memory,
                with_stack=settings.stacks,
            )
            self._hooks = hooks.pop_all()
        self._job_settings = SettingsWatch()
        self._observes_modules = observed is not None
        self._interpreter = InterpreterWatch(lines=settings.lines, observed=observed)

    def start(self) -> None:
        synchronize()  # or the warm-up's last kernels would show up without their launches
        self._census.start()
        self._memory = MemoryWatch(has_events=self._settings.memory)
        self._compilations = compilations()
        _leave_margin()
        self._profiler.start()
        self._hooks.enter_context(self._history.marking())
        self._hooks.enter_context(self._job_settings.watching())
        if self._observes_modules:
            self._hooks.enter_context(self._masks.watching_modules())
        self.started = True
        _leave_margin()
        self._interpreter.start()  # last here and first in `stop`, to leave out the collections that capture causes

    def begin_step(self, number: int) -> None:
        self._open_step = f"ProfilerStep#{number}"
        self._step_range.enter_context(record_function(self._open_step))

    def end_step(self) -> None:
        self._job_settings.look()
        self._step_range.close()
        self._open_step = None
        self.finished_steps += 1

    def stop(self, *, when_gpu_is_done: Callable[[], None] = lambda: None) -> None:
        try:
            self._interpreter.stop()
            self._hooks.close()
            end_open_ranges()
            self._step_range.close()
            if self.started:
                self._job_settings.look()
                synchronize()
                when_gpu_is_done()
                _leave_margin()
                self._memory.stop()
                self.compiled = compilations() != self._compilations
        finally:
            self._profiler.stop()
        if self.started:
            self._census.stop()
            with contained(MASKS_COST):
                self._masks.read_from_gpu()

    def holds_work(self) -> bool:
        if self.finished_steps or not self.started:
            return self.started
        return any(
            event.name.startswith("aten::") or (event.device_type.name != "CPU" and not event.name.endswith(" Sync"))
            for event in self._profiler.torch.events() or ()
        )

    def write(self, path: Path, facts: dict[str, Any]) -> Path | None:
        # A step that never ended is empty or partial, and would spoil every figure per step.
        renames = {self._open_step: UNFINISHED_STEP} if self._open_step else {}
        facts["options"]["syncs"] = self._profiler.syncs.config is not None
        facts = facts | self._history.facts() | self._job_settings.facts() | self._interpreter.facts()
        with contained(MASKS_COST):
            facts |= self._masks.facts()
        # The totals of a failed request are those of its moment, before the error freed anything.
        if memory := self._census.facts | (facts.get("memory") or {}):
            facts["memory"] = memory
        return write_trace(
            path,
            self._profiler.torch.export_chrome_trace,
            lambda exported: facts | self._memory.facts(exported),
            renames,
            self._interpreter.events,
        )


def _leave_margin() -> None:
    if gpus_in_use():
        time.sleep(_CLOCK_MARGIN_S)
