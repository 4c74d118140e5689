"""The census around the traced steps, which says what the memory events cannot: whose the older blocks are."""

from typing import Any

from ..devices import main_gpu
from ..failures import contained
from ..settings import Settings
from .allocator import take_snapshot
from .names import Row
from .take import take_census

_COST = "the trace does not say what holds the GPU's memory"


class WindowCensus:
    """Make it just before the profiler starts, and call `stop` once that has stopped."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._facts: dict[str, Any] = {}
        self._gpu = main_gpu()
        self._before: list[Row] | None = [] if self._gpu is None else None
        if settings.memory and self._gpu is not None:
            with contained(_COST):
                self._before = self._look(self._gpu)[1]

    def stop(self) -> None:
        if (gpu := main_gpu() if self._gpu is None else self._gpu) is None:
            return
        with contained(_COST):
            self._facts, rows = self._look(gpu)
            if self._settings.memory and self._before is not None and rows is not None:
                unchanged = set(self._before)
                self._facts["before"] = self._before
                self._facts["after"] = [row for row in rows if row.kind and row not in unchanged]

    def facts(self) -> dict[str, Any]:
        """The header's `memory`; empty without a GPU."""
        return self._facts

    def _look(self, gpu: int) -> tuple[dict[str, Any], list[Row] | None]:
        census = take_census(gpu, self._settings.model)
        snapshot = take_snapshot(gpu)
        return snapshot.facts() | census.facts, None if snapshot.blocks is None else census.names.rows(snapshot.blocks)
