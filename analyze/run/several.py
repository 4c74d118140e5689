"""From paths to the reports on several traces."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from analyze.analysis.compare.ranks.rank import Rank
from analyze.analysis.compare.ranks.report import ranks_report
from analyze.analysis.compare.scaling import check_sizes, scaling_report
from analyze.model.errors import AnalyzeError
from analyze.model.options import Options
from analyze.names.rules import load_rules
from analyze.report.model import Report
from analyze.run import files
from analyze.run.pipeline import Watch, unwatched
from analyze.run.trace_report import trace_reports
from analyze.run.workers import reduce_locally


def run_scaling(
    paths: list[Path], sizes: list[float] | None, options: Options, use_cache: bool, watch: Watch = unwatched
) -> Report:
    paths = [trace for path in paths for trace in (files.traces_in(path) if path.is_dir() else [path])]
    if len(paths) < 2:
        raise AnalyzeError("scaling needs two or more traces. Pass one for each size.")
    if sizes is not None:
        check_sizes(sizes, len(paths))
    return scaling_report(list(trace_reports(paths, options, use_cache, watch)), sizes)


@dataclass(frozen=True)
class Workers:
    """Where a folder's traces are read, and who hears how that goes."""

    jobs: int = 1
    scheduler: str | None = None
    track: Callable[[Iterator[Rank], int], Iterable[Rank]] = lambda ranks, _: ranks
    warn: Callable[[str], None] = logging.getLogger("analyze").warning


def run_ranks(folder: Path, options: Options, workers: Workers) -> Report:
    reduced = reduce_folder(folder, files.candidates(folder), options, workers)
    return ranks_report(files.label(folder.resolve()), reduced)


def reduce_folder(folder: Path, paths: list[Path], options: Options, workers: Workers) -> list[tuple[str, Rank]]:
    """Each file's name below the folder, with what came of it."""
    if options.rules:
        load_rules(options.rules)  # a bad file is one error, not one per rank
        options = replace(options, rules=options.rules.absolute())
    if workers.scheduler:
        from analyze.run.cluster import reduce_on_cluster  # it loads asyncio, which nothing else needs

        ranks = reduce_on_cluster(paths, options, workers.scheduler, workers.warn)
    else:
        ranks = reduce_locally(paths, options, workers.jobs)
    with contextlib.closing(ranks):  # so that the workers stop at once on an error
        return list(zip(files.names_in(folder, paths), workers.track(ranks, len(paths)), strict=True))
