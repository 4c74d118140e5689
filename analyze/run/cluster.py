"""Reduce each rank's trace on a Dask cluster. Workers need kinetoscope, and the same files under the same paths."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any

from analyze.analysis.compare.ranks.rank import Rank
from analyze.model.errors import AnalyzeError
from analyze.model.options import Options
from analyze.run.workers import reduce_rank

_CONNECT_S = 10  # a scheduler that is up answers at once
_LOOK_S = 2  # between looks at the cluster while a result is due
_NO_WORKERS = "it has no workers. Waiting for one; press Ctrl-C to give up."


def reduce_on_cluster(
    paths: list[Path], options: Options, scheduler: str, warn: Callable[[str], None]
) -> Generator[Rank, None, None]:
    try:
        import distributed
    except ImportError:
        raise AnalyzeError("--scheduler needs Dask. Install kinetoscope with its `dask` extra.") from None
    dask: Any = distributed
    try:
        client = dask.Client(scheduler, timeout=_CONNECT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise AnalyzeError(f"--scheduler {scheduler}: {error}. Check the address, as in tcp://host:8786.") from None
    with _without_its_log(), client:
        pending = deque(client.map(reduce_rank, [path.absolute() for path in paths], options=options, pure=False))
        while pending:  # a future that is let go frees its result on the cluster
            try:
                yield _result(pending[0], lambda: warn(f"--scheduler {scheduler}: {_NO_WORKERS}"))
            except (dask.KilledWorker, ImportError) as error:
                yield Rank(error=f"its worker failed ({error}). Check that workers have kinetoscope and enough memory.")
            except (CancelledError, OSError):
                done = f"{len(paths) - len(pending)} of {len(paths)} traces"
                raise AnalyzeError(
                    f"--scheduler {scheduler}: it stopped after {done}. Start it, and run again."
                ) from None
            pending.popleft()


def _result(future: Any, on_no_workers: Callable[[], None]) -> Rank:
    """Workers can still come, as from a batch queue, so it goes on waiting."""
    had_workers = True
    while True:
        with contextlib.suppress(TimeoutError, asyncio.TimeoutError):
            rank: Rank = future.result(timeout=_LOOK_S)
            return rank
        if future.client.status != "running":
            raise CancelledError
        has_workers = bool(future.client.nthreads())
        if had_workers and not has_workers:
            on_no_workers()
        had_workers = has_workers


@contextlib.contextmanager
def _without_its_log() -> Iterator[None]:
    """Dask logs a lost scheduler with tracebacks, which our one line says all of."""
    levels = {logger: logger.level for logger in map(logging.getLogger, ("distributed", "distributed.client"))}
    for logger in levels:
        logger.setLevel(logging.CRITICAL + 1)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
