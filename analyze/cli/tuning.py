"""Settings of the libraries, made before they are imported. Only the command may: a library leaves its host's alone."""

import contextlib
import ctypes
import gc
import os
import sys
from pathlib import Path

from analyze.run.heap import return_large_blocks

# Any thread reuses what another has freed, and what none needs soon goes back to the system.
_POLARS_ALLOCATOR = "narenas:1,dirty_decay_ms:200,muzzy_decay_ms:0"
_MOST_THREADS = 6  # each holds memory, and the tables are too small for more
_SMALL_BYTES = 16 << 20  # of JSON; with less, handing work to other threads takes longer than doing it
_USUAL_COMPRESSION = 16


def tune_libraries(arguments: list[str]) -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy would start a thread per core, and we use none
    os.environ.setdefault("_RJEM_MALLOC_CONF", _POLARS_ALLOCATOR)
    return_large_blocks()
    if (threads := most_threads(arguments)) < (os.cpu_count() or 1):
        os.environ.setdefault("POLARS_MAX_THREADS", str(threads))
    if threads == 1 and os.environ.get("POLARS_MAX_THREADS") == "1":
        _stay_on_this_core()
    gc.set_threshold(1_000_000)  # imports and big lists make many objects and few cycles


def _stay_on_this_core() -> None:
    """Polars hands each call to a thread of its own and waits. Waking another core for that slows a small report 7%."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, ValueError):  # a sandbox may refuse either call
            os.sched_setaffinity(0, [ctypes.CDLL(None).sched_getcpu()])


def most_threads(arguments: list[str]) -> int:
    """By the size of the files that they name: a guess, which only costs time if it is wrong."""
    paths = [Path(word) for word in arguments if os.path.exists(word)]  # noqa: PTH110 (never raises)
    if "-" in arguments or not all(path.is_file() for path in paths):  # a pipe or a folder can hold any amount
        return _MOST_THREADS
    text_bytes = sum(path.stat().st_size * (1 if path.suffix == ".json" else _USUAL_COMPRESSION) for path in paths)
    return 1 if text_bytes < _SMALL_BYTES else _MOST_THREADS
