"""Reduce each rank's trace to a few small tables, here or on a Dask cluster."""

import multiprocessing
import signal
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path
from typing import Any

from analyze.analysis.compare.ranks.rank import Rank
from analyze.model.errors import AnalyzeError
from analyze.model.options import Options
from analyze.run.pipeline import TraceSource

_CONNECT_S = 10  # a scheduler that is up answers at once


def reduce_rank(path: Path, options: Options) -> Rank:
    try:
        return TraceSource(path, options, use_cache=False, jobs=1).rank()
    except AnalyzeError as error:
        return Rank(error=str(error).removeprefix(f"{path}: "))


def reduce_locally(paths: list[Path], options: Options, jobs: int) -> Iterator[Rank]:
    reduce = partial(reduce_rank, options=options)
    if min(jobs, len(paths)) < 2:
        yield from map(reduce, paths)
        return
    pool = ProcessPoolExecutor(min(jobs, len(paths)), multiprocessing.get_context("spawn"), _ignore_interrupts)
    try:
        yield from pool.map(reduce, paths)
    except BrokenProcessPool:
        raise AnalyzeError(f"{paths[0].parent}: a worker died, perhaps for lack of memory. Lower --jobs.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _ignore_interrupts() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports Ctrl-C once


def reduce_on_cluster(paths: list[Path], options: Options, scheduler: str) -> Iterator[Rank]:
    """Workers need kinetoscope installed, and the traces and rules file under the same paths."""
    try:
        import distributed
    except ImportError:
        raise AnalyzeError("--scheduler needs Dask. Install kinetoscope with its `dask` extra.") from None
    dask: Any = distributed
    try:
        client = dask.Client(scheduler, timeout=_CONNECT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise AnalyzeError(f"--scheduler {scheduler}: {error}. Check the address, as in tcp://host:8786.") from None
    with client:
        for future in client.map(reduce_rank, [path.absolute() for path in paths], options=options, pure=False):
            try:
                yield future.result()
            except (dask.KilledWorker, ImportError) as error:
                yield Rank(error=f"its worker failed ({error}). Check that workers have kinetoscope and enough memory.")
