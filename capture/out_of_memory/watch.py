"""Noting each failed request, and explaining the one that ends the job."""

import os
import time
from collections import deque
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..backward import forward_mark
from ..census.allocator import Snapshot, allocated_and_peak, take_snapshot
from ..census.graph import report_old_torch, running_node
from ..census.names import ACTIVATIONS
from ..census.take import Census, take_census
from ..devices import main_gpu
from ..facts import rank_and_world_size
from ..failures import contained, name_of_failure, raise_if_the_jobs
from ..run import Run
from ..settings import Settings
from . import observer
from .errors import Message, out_of_memory_behind, read_message
from .file import add_to_trace, write_alone
from .place import place_of

# Enough to tell a leak from one large batch.
_STEPS_KEPT = 16
# The census is best taken as the request fails: unwinding frees tensors, and Lightning then moves the model to the
# host. But the job may catch such errors again and again, so that gets this long, and this share of the job's time.
_ALLOWANCE_S = 1.0
_SHARE_OF_TIME = 0.005
_COST = "the lack of memory is not explained"


@dataclass
class _Failure:
    requested: int
    snapshot: Snapshot
    node: str | None
    steps_ended: int
    census: Census | None = None


class OutOfMemoryWatch:
    """From when it is made until `close`. `step` is the one that is running, or None if steps are not counted."""

    def __init__(self, folder: Path, settings: Settings, *, step: int | None) -> None:
        self.step = step
        self.written: Path | None = None  # a file that holds the failure alone
        self._folder, self._settings = folder, settings
        self._ranks = rank_and_world_size()  # the job may leave its process group as the error unwinds
        self._pid = os.getpid()
        self._gpu: int | None = None
        self._steps_ended = 0
        self._first_mark = forward_mark()
        self._after_steps: deque[tuple[int, int]] = deque(maxlen=_STEPS_KEPT)  # allocated, and the peak so far
        self._failure: _Failure | None = None
        self._began, self._spent_s = time.monotonic(), 0.0
        observer.listen(self._note)

    def close(self) -> None:
        if self._note in observer.listeners:
            observer.listeners.remove(self._note)
        self._failure = None

    def count_from(self, step: int | None) -> None:
        self.step = step
        self._after_steps.clear()

    def end_step(self, *, on_time: bool = True) -> None:
        """A step whose end was noticed late is counted, but its memory would not compare with that of the others."""
        self._steps_ended += 1
        if self._failure:
            self._failure.census = None  # the job has gone on
        if self.step is None:
            return
        self.step += 1
        try:
            self._gpu = main_gpu() if self._gpu is None else self._gpu
            if self._gpu is not None and on_time:
                self._after_steps.append(allocated_and_peak(self._gpu))
        except RuntimeError:  # an allocator of the job's own keeps no statistics
            self.step = None

    def explain(self, ending: BaseException | None, run: Run | None) -> bool:
        """If this error, which ends the job, stems from a lack of GPU memory, close the run and leave a file."""
        if not (explanation := self._explanation(ending)):
            return False
        earlier = run and run.written
        if run:
            run.close_out_of_memory(name_of_failure(ending), explanation)
        if earlier:
            add_to_trace(earlier, explanation)
        elif not (run and run.written):
            self.written = write_alone(self._folder, self._settings, self._known_ranks(), explanation)
        return True

    def _known_ranks(self) -> tuple[int | None, int | None]:
        return self._ranks if self._ranks[0] is not None else rank_and_world_size()

    def _explanation(self, ending: BaseException | None) -> dict[str, Any]:
        with contained(_COST):
            if os.getpid() == self._pid and (error := out_of_memory_behind(ending)):
                message = read_message(error)
                failure = self._failure if self._failure and message.asks_for(self._failure.requested) else None
                if not (failure and error is not ending and failure.steps_ended < self._steps_ended):
                    return self._facts(error, message, failure)  # or else the job went on inside its handler
        return {}

    def _note(self, gpu: int, requested: int, allowed: int) -> None:
        """It says nothing, even if it fails: the job may catch the error, as cuDNN does when it tries algorithms."""
        if os.getpid() != self._pid:
            return  # a forked rank has a watch of its own
        began, self._failure = time.monotonic(), None
        try:
            self._ranks = self._known_ranks()
            snapshot, node = take_snapshot(gpu), running_node()
            snapshot = replace(snapshot, allowed=allowed if allowed < snapshot.total else None)
            self._failure = failure = _Failure(requested, snapshot, node and node.name(), self._steps_ended)
            if self._spent_s < _ALLOWANCE_S + _SHARE_OF_TIME * (began - self._began):
                failure.census = take_census(gpu, self._settings.model)
        except Exception as error:
            raise_if_the_jobs(error)
        self._spent_s += time.monotonic() - began

    def _facts(self, error: BaseException, message: Message, failure: _Failure | None) -> dict[str, Any]:
        snapshot, census = (failure.snapshot, failure.census) if failure else (None, None)
        rows = None
        with contained("what held the memory is unknown"):
            gpu = snapshot.gpu if snapshot else main_gpu()
            census = census or take_census(gpu or 0, self._settings.model)
            if snapshot is None and gpu is not None:
                snapshot = take_snapshot(gpu)  # of what the error has left
            if snapshot:
                report_old_torch()
                rows = census.rows(snapshot)
        place = place_of(error, census.paths if census else {})
        if failure and failure.node:
            place |= {"phase": "backward", "op": failure.node}
            place["module"] = place["module"] or (census and census.running_module) or None
        elif place["phase"] is None and any(row.kind == ACTIVATIONS for row in rows or ()):
            place["phase"] = "forward"  # a loss outside any module
        is_setup = self.step == 0 and place["phase"] is None and forward_mark() == self._first_mark
        after_steps = self._after_steps if snapshot and snapshot.gpu == self._gpu else deque()
        out_of_memory = {
            "step": None if is_setup else self.step,
            "is_setup": is_setup,
            "is_traced": False,
            "is_exact": failure is not None,
            **_sizes(message, failure, snapshot),
            **place,
            "batch_size": census.batch_size if census else None,
            "allocated_after_steps": [allocated for allocated, _ in after_steps],
            "earlier_peak_bytes": after_steps[-1][1] if after_steps else None,
            "blocks": rows,
        }
        memory = snapshot and snapshot.facts() | (census.facts if census else {})
        return {"memory": memory, "out_of_memory": out_of_memory}


def _sizes(message: Message, failure: _Failure | None, snapshot: Snapshot | None) -> dict[str, int | None]:
    """Where the allocator did not report the moment itself, the message is nearer to it than a later snapshot."""
    sizes = {name: getattr(message, name) for name in ("allocated", "reserved", "free", "total")}
    if snapshot:
        sizes = {name: getattr(snapshot, name) if failure or size is None else size for name, size in sizes.items()}
    return {
        "requested_bytes": failure.requested if failure else message.requested,
        **{f"{name}_bytes": size for name, size in sizes.items()},
        "largest_free_bytes": failure.snapshot.largest_free if failure else None,
    }
