"""Running the profiler around each capture of a CUDA graph."""

import functools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from traceback import walk_stack
from weakref import WeakKeyDictionary, ref

import torch
from torch import nn

from ..compiled.runs import Runs
from ..messages import say
from ..patches import Observation, Patches
from ..profiler import Profiler, obstacle
from ..ranges import begin_range, end_range
from .stored import PENDING_RUN, StoredCapture, pack

# An engine captures thousands of graphs. Those that come after either limit is reached are not recorded.
MOST_BYTES = 128 * 2**20
MOST_SECONDS = 60.0
# Kineto drops a call that seems, by CUPTI's clock, to lie outside the recording.
_CLOCK_MARGIN_S = 0.001
_COST = "CUDA graphs that are captured from now on will have no ops in the trace"

# Puts the module ranges on, and gives the model that has them.
ModuleRanges = Callable[[], AbstractContextManager[nn.Module | None]]


class _Capture:
    """It must begin and end on one thread and, in a backward pass, within one node. A graph's capture does too."""

    def __init__(self, runs: Runs, shapes: bool, module_ranges: ModuleRanges) -> None:
        self.thread = threading.get_ident()
        self._by_inductor = _called_by_inductor()
        self._model: nn.Module | None = None
        if Profiler.current:
            Profiler.current.stop()  # the window's, which is only armed
        with ExitStack() as undo:
            self._profiler = Profiler(record_shapes=shapes)
            undo.callback(self._profiler.stop)
            self._profiler.start()
            time.sleep(_CLOCK_MARGIN_S)
            undo.callback(time.sleep, _CLOCK_MARGIN_S)
            if self._by_inductor:
                undo.callback(end_range, begin_range(PENDING_RUN))
            else:
                self._model = undo.enter_context(module_ranges())
                undo.enter_context(runs.marking())
            self.stop = undo.pop_all().close

    def stored(self) -> StoredCapture:
        packed = pack(self._profiler.torch.export_chrome_trace)
        return StoredCapture(packed, self._by_inductor, None if self._model is None else ref(self._model))


class Captures:
    """Keeps a recording for as long as the job keeps its graph."""

    def __init__(self, runs: Runs, *, shapes: bool, module_ranges: ModuleRanges, wanted: Callable[[], bool]) -> None:
        self.stored: WeakKeyDictionary[object, StoredCapture] = WeakKeyDictionary()
        self._new = functools.partial(_Capture, runs, shapes, module_ranges)
        self._wanted = wanted
        self._open: _Capture | None = None
        self._spent_s = 0.0
        self._at_limit = False
        self._patches = Patches(_COST)
        # Every way of capturing a graph goes through these.
        self._patches.observe(torch, "cuda.CUDAGraph.capture_begin", self._around_begin)
        self._patches.observe(torch, "cuda.CUDAGraph.capture_end", self._around_end)

    def close(self) -> None:
        self._patches.undo()
        self._stop()

    def _around_begin(self, graph: object) -> Observation:
        self.stored.pop(graph, None)  # after a reset it will hold other work
        # If the window is recording, the capture will be in the trace itself.
        in_use = self._open or (Profiler.current and Profiler.current.started)
        if self._at_limit or in_use or not self._wanted() or obstacle():
            return
        if self._spent_s > MOST_SECONDS or sum(len(stored.packed) for stored in self.stored.values()) > MOST_BYTES:
            self._at_limit = True
            say(f"{_COST}: recording them has reached its limit of {MOST_SECONDS:.0f} s or {MOST_BYTES >> 20} MiB")
            return
        with self._timed():
            self._open = self._new()
        try:
            yield
        except GeneratorExit:
            self._stop()
            raise

    def _around_end(self, graph: object) -> Observation:
        try:
            yield
        finally:
            capture = self._stop()
        if capture:
            with self._timed():
                self.stored[graph] = capture.stored()

    def _stop(self) -> _Capture | None:
        capture = self._open
        if capture is None or capture.thread != threading.get_ident():
            return None
        self._open = None
        with self._timed():
            capture.stop()
        return capture

    @contextmanager
    def _timed(self) -> Iterator[None]:
        """Only the recorder's own time counts toward the limit, and not the job's work in between."""
        began = time.perf_counter()
        yield
        self._spent_s += time.perf_counter() - began


def _called_by_inductor() -> bool:
    names = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe(1)))
    own = (f"{__name__.partition('.')[0]}.", "torch.cuda.", "torch._dynamo.")
    return str(next((name for name in names if not name.startswith(own)), "")).startswith("torch._inductor.")
