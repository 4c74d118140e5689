"""Run functions in worker processes: on the chunks of a large trace, or on the traces of a job.

The workers are plain subprocesses, since no pool that we know of fits. Forking is unsafe beside polars' threads, and
multiprocessing's other ways run the caller's script again. loky does not, but it read a large trace more slowly and
with two more processes, and its workers outlive a parent that is killed.
"""

import contextlib
import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from analyze.read import limits

Result = TypeVar("Result")
_DEFAULT_PIPE = -1  # as subprocess spells it
_START = "import sys; sys.path[:] = sys.argv[1:]; from analyze.read.processes import serve; serve()"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Processes:
    """The workers end at once with the `with` block, or with this process, however that ends."""

    def __init__(self, count: int) -> None:
        self._threads = ThreadPoolExecutor(count)  # each waits for one worker
        self._workers = [worker for _ in range(count) if (worker := _start())]
        self._free: SimpleQueue[subprocess.Popen[bytes]] = SimpleQueue()
        for worker in self._workers:
            self._free.put(worker)

    def __enter__(self) -> "Processes":
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.kill()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            with contextlib.suppress(OSError), worker:  # closes the pipes and reaps it
                pass

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        """It fails with `BrokenExecutor` for lack of a worker, and with `RuntimeError` if the function does."""
        return self._threads.submit(self._call, partial(function, *arguments))

    def _call(self, task: Callable[[], Any]) -> Any:
        if not self._workers:
            raise BrokenExecutor
        worker = self._free.get()
        assert worker.stdin and worker.stdout
        try:
            pickle.dump(task, worker.stdin)
            worker.stdin.flush()
            result, failure = pickle.load(worker.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            worker.kill()
            raise BrokenExecutor from None
        finally:
            self._free.put(worker)
        if failure:
            raise RuntimeError(f"In a worker:\n{failure}")
        return result


def _start() -> "subprocess.Popen[bytes] | None":
    for pipe_bytes in (limits.CHUNK_BYTES, _DEFAULT_PIPE):  # a system may refuse large pipes
        with contextlib.suppress(OSError):
            return subprocess.Popen(
                [sys.executable, "-I", "-c", _START, *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                pipesize=pipe_bytes,
            )
    return None


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports Ctrl-C once
    gc.disable()  # a task makes many objects and few cycles, so once after each is enough
    tasks: SimpleQueue[Callable[[], Any]] = SimpleQueue()
    threading.Thread(target=_listen, args=[tasks], daemon=True).start()
    try:
        while True:
            pickle.dump(_outcome(tasks.get()), sys.stdout.buffer)
            sys.stdout.buffer.flush()
            gc.collect(0)
    finally:
        os._exit(1)  # a usual exit aborts while a thread reads standard input


def _listen(tasks: "SimpleQueue[Callable[[], Any]]") -> None:
    """Also during a task, since the pipe's end is the only sign of a parent that was killed."""
    try:
        while True:
            tasks.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(1)


def _outcome(task: Callable[[], Any]) -> tuple[Any, str | None]:
    try:
        return task(), None
    except BaseException:  # a panic in polars is no Exception
        return None, traceback.format_exc()
