"""The time of steady steps that ran without the profiler."""

import statistics
from collections import deque
from typing import Any

from .devices import Clock, Mark
from .dynamo import compilations
from .profiler import Profiler

# The first step initialises or compiles; the second rebuilds DDP's buckets and records CUDA graphs.
UNSTEADY_STEPS = 2
KEPT_STEPS = 10


def _upsets() -> tuple[int, int]:
    """Changes when torch.compile works, and when the profiler records the capture of a CUDA graph."""
    return compilations(), Profiler.times_armed


class UnprofiledSteps:
    def __init__(self, steps_done: int = 0) -> None:
        self._clock = Clock()
        self._spans: deque[tuple[Mark, Mark]] = deque(maxlen=KEPT_STEPS)
        self.restart()
        self._unsteady -= min(steps_done, UNSTEADY_STEPS)

    def __len__(self) -> int:
        return len(self._spans)

    def restart(self) -> None:
        """Begin a run of steps whose first ones do not count."""
        self._unsteady = UNSTEADY_STEPS
        self._upsets = _upsets()
        self._after_profiler = Profiler.times_armed > 0
        self._began = self._clock.mark()

    def end_step(self) -> None:
        ended = self._clock.mark()
        if _upsets() != self._upsets:
            self._spans.clear()  # they timed other code than will run from now on
            self.restart()
        if self._unsteady:
            self._unsteady -= 1
        else:
            self._spans.append((self._began, ended))
        self._began = ended

    def facts(self) -> dict[str, Any]:
        times_us = [round(began.ms_until(ended) * 1e3, 3) for began, ended in self._spans]
        return {
            "unprofiled_step_us": round(statistics.median(times_us), 3) if times_us else None,
            "unprofiled_steps_us": times_us,
            "unprofiled_after_profiler": self._after_profiler if times_us else None,
        }
