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
from analyze.run import files
from analyze.run.pipeline import TraceSource

_DIED = "a worker died, perhaps for lack of memory. Lower --jobs."
_NEVER_STARTED = (
    "no worker could start. Each imports the main script again, so a script must be a file, and call ranks() under "
    '`if __name__ == "__main__":`. Or pass jobs=1.'
)


def reduce_rank(path: Path, options: Options) -> Rank:
    try:
        return TraceSource(path, options, use_cache=False, jobs=1).rank()
    except AnalyzeError as error:
        return Rank(error=files.without_folders(error, path).removeprefix(f"{files.label(path)}: "))


def reduce_locally(paths: list[Path], options: Options, jobs: int) -> Generator[Rank, None, None]:
    if min(jobs, len(paths)) < 2:
        yield from (reduce_rank(path, options) for path in paths)
        return
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise SystemExit(1)  # a worker that runs an unguarded script again; the parent says so, once
    context = multiprocessing.get_context("spawn")
    heard, started = context.Pipe(duplex=False)
    lifeline, held_end = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(min(jobs, len(paths)), context, _serve_parent, (lifeline, started))
    try:
        with pool, lifeline, held_end:  # the line closes first, so the pool need not wait for work that was begun
            pending = deque(pool.submit(reduce_rank, path, options) for path in paths)
            while pending:
                yield pending.popleft().result()
            pool.shutdown()
    except BrokenProcessPool:
        raise AnalyzeError(f"{paths[0].parent}: {_DIED if heard.poll() else _NEVER_STARTED}") from None
    finally:
        heard.close()
        started.close()


def _serve_parent(lifeline: Connection, started: Connection) -> None:
    """A worker ends when the line closes, as it also does if the parent is killed."""

    def end_with_the_line() -> None:
        wait([lifeline])
        os._exit(1)

    started.send_bytes(b"")
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports Ctrl-C once
    threading.Thread(target=end_with_the_line, daemon=True).start()
