"""Timing named parts of a step without a trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch.profiler import record_function

from .devices import Clock, Mark


@dataclass(frozen=True, kw_only=True)
class Region:
    """A region's mean time and number of calls per step, and its share of the step as a fraction of 1."""

    ms: float
    calls: float
    share: float


class RegionTimer:
    """Times regions inside steps, and waits for the GPU only when asked for the results.

        with timer.step():
            with timer.region("loss"):
                ...

    A region outside a step is not counted, so warm-up can run the same code.
    """

    def __init__(self) -> None:
        self._clock = Clock()
        self._steps: list[tuple[Mark, Mark]] = []
        self._regions: list[tuple[str, Mark, Mark]] = []
        self._in_step: list[tuple[str, Mark, Mark]] | None = None

    @contextmanager
    def step(self) -> Iterator[None]:
        """One step. If it raises, neither it nor its regions are counted."""
        if self._in_step is not None:
            raise RuntimeError("steps cannot nest; use region() for a part of a step")
        self._in_step = []
        try:
            began = self._clock.mark()
            yield
            self._steps.append((began, self._clock.mark()))
            self._regions += self._in_step
        finally:
            self._in_step = None

    @contextmanager
    def region(self, name: str) -> Iterator[None]:
        """A part of the step. In a trace it is also a range of this name."""
        with record_function(name):
            if (regions := self._in_step) is None:
                yield
                return
            began = self._clock.mark()
            yield
            regions.append((name, began, self._clock.mark()))

    @property
    def step_ms(self) -> float | None:
        """The mean time of a step; None before the first."""
        return sum(began.ms_until(ended) for began, ended in self._steps) / len(self._steps) if self._steps else None

    def results(self) -> dict[str, Region]:
        step_ms, steps = self.step_ms, len(self._steps)
        if step_ms is None:
            return {}
        times: dict[str, list[float]] = {}
        for name, began, ended in self._regions:
            times.setdefault(name, []).append(began.ms_until(ended))
        return {
            name: Region(ms=sum(calls) / steps, calls=len(calls) / steps, share=sum(calls) / steps / step_ms)
            for name, calls in times.items()
        }

    def __str__(self) -> str:
        if not self._steps:
            return "no step was timed; run the code inside `with timer.step():`"
        lines = [
            f"{name}: {region.ms:.3f} ms, {region.share:.1%} of the step" for name, region in self.results().items()
        ]
        return "\n".join([f"step: {self.step_ms:.3f} ms (mean of {len(self._steps)})", *lines])
