"""Reduce each rank's trace to a few small tables, in processes on this machine."""

from collections import deque
from collections.abc import Generator
from concurrent.futures import BrokenExecutor
from pathlib import Path

from analyze.analysis.compare.ranks.rank import Rank
from analyze.analysis.compare.ranks.reduction import reduced
from analyze.model.errors import AnalyzeError
from analyze.model.options import Options
from analyze.read.processes import Processes
from analyze.run import files
from analyze.run.pipeline import TraceSource


def reduce_rank(path: Path, options: Options) -> Rank:
    try:
        source = TraceSource(path, options, use_cache=False, jobs=1)
        return reduced(source.scope())
    except AnalyzeError as error:
        return Rank(error=files.without_folders(error, path).removeprefix(f"{files.label(path)}: "))


def reduce_locally(paths: list[Path], options: Options, jobs: int) -> Generator[Rank, None, None]:
    if min(jobs, len(paths)) < 2:
        yield from (reduce_rank(path, options) for path in paths)
        return
    try:
        with Processes(min(jobs, len(paths))) as workers:
            pending = deque(workers.submit(reduce_rank, path, options) for path in paths)
            while pending:
                yield pending.popleft().result()
    except BrokenExecutor:
        raise AnalyzeError(f"{paths[0].parent}: a worker died, perhaps for lack of memory. Lower --jobs.") from None
