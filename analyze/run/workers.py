"""Reduce each rank's trace to a few small tables, in processes on this machine."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Generator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Connection, wait
from pathlib import Path

from analyze.analysis.compare.ranks.rank import Rank
from analyze.model.errors import AnalyzeError
from analyze.model.options import Options
from analyze.run.pipeline import TraceSource


def reduce_rank(path: Path, options: Options) -> Rank:
    try:
        return TraceSource(path, options, use_cache=False, jobs=1).rank()
    except AnalyzeError as error:
        return Rank(error=str(error).removeprefix(f"{path}: "))


def reduce_locally(paths: list[Path], options: Options, jobs: int) -> Generator[Rank, None, None]:
    if min(jobs, len(paths)) < 2:
        yield from (reduce_rank(path, options) for path in paths)
        return
    context = multiprocessing.get_context("spawn")
    lifeline, held_end = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(min(jobs, len(paths)), context, _serve_parent, (lifeline,))
    try:
        with pool, lifeline, held_end:  # the line closes first, so the pool need not wait for work that was begun
            pending = deque(pool.submit(reduce_rank, path, options) for path in paths)
            while pending:
                yield pending.popleft().result()
            pool.shutdown()
    except BrokenProcessPool:
        raise AnalyzeError(f"{paths[0].parent}: a worker died, perhaps for lack of memory. Lower --jobs.") from None


def _serve_parent(lifeline: Connection) -> None:
    """A worker ends when the line closes, as it also does if the parent is killed."""

    def end_with_the_line() -> None:
        wait([lifeline])
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports Ctrl-C once
    threading.Thread(target=end_with_the_line, daemon=True).start()
