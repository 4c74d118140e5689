"""The census around the traced steps, which says what the memory events cannot: whose the older blocks are.

Searching all live objects takes tenths of a second. Just before the traced steps, such a pause would let loaders fill
their queues and put ranks out of step. So the search is made a step earlier, and its finds are then looked at again.
"""

from typing import Any

from ..devices import main_gpu
from ..failures import contained
from ..settings import Settings
from .allocator import take_snapshot
from .names import Row
from .take import Census, take_census

_COST = "the trace does not say what holds the GPU's memory"
# If the step in between leaves more than this share of the memory without a name, the search is worth its pause.
_MOST_UNEXPLAINED = 0.02


class WindowCensus:
    """Make it as the profiler is armed. Call `start` before that starts, and `stop` once it has stopped."""

    def __init__(self, settings: Settings) -> None:
        self.facts: dict[str, Any] = {}  # the header's `memory`; empty without a GPU
        self._settings = settings
        self._gpu: int | None = None
        self._before: list[Row] | None = None
        self._earlier: tuple[Census, list[Row]] | None = None
        if settings.memory and (gpu := main_gpu()) is not None:
            with contained(_COST):
                census = take_census(gpu, settings.model)
                self._earlier = census, census.rows(take_snapshot(gpu)) or []

    def start(self) -> None:
        self._gpu = main_gpu()
        if self._settings.memory:
            with contained(_COST):
                self._before = [] if self._gpu is None else self._rows_at_start(self._gpu)

    def stop(self) -> None:
        if (gpu := main_gpu() if self._gpu is None else self._gpu) is None:
            return
        with contained(_COST):
            census, snapshot = take_census(gpu, self._settings.model), take_snapshot(gpu)
            self.facts = snapshot.facts() | census.facts
            if self._before is not None and (rows := census.rows(snapshot)) is not None:
                unchanged = set(self._before)
                self.facts |= {"before": self._before, "after": [r for r in rows if r.kind and r not in unchanged]}

    def _rows_at_start(self, gpu: int) -> list[Row] | None:
        if self._earlier:
            (search, earlier), self._earlier = self._earlier, None
            if (rows := take_census(gpu, self._settings.model, like=search).rows(take_snapshot(gpu))) is None:
                return None
            # A block of the same size, at the same address and the same point of a step, holds the same thing.
            same = {(row.address, row.bytes): row for row in earlier}
            rows = [row if row.kind else same.get((row.address, row.bytes), row) for row in rows]
            if _unnamed(rows) - _unnamed(earlier) <= _MOST_UNEXPLAINED * sum(row.bytes for row in rows):
                return rows
        return take_census(gpu, self._settings.model).rows(take_snapshot(gpu))


def _unnamed(rows: list[Row]) -> int:
    return sum(row.bytes for row in rows if row.kind is None)
