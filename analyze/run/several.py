"""From paths to the reports on several traces."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from analyze.analysis.compare.ranks.rank import Rank
from analyze.analysis.compare.ranks.report import ranks_report
from analyze.analysis.compare.scaling import check_sizes, scaling_report
from analyze.model.errors import AnalyzeError
from analyze.model.options import Options
from analyze.names.rules import load_rules
from analyze.report.model import Report
from analyze.run import files
from analyze.run.pipeline import Watch, analyze_traces, unwatched
from analyze.run.workers import reduce_locally, reduce_on_cluster

Track = Callable[[Iterator[Rank], int], Iterable[Rank]]


def run_scaling(
    paths: list[Path], sizes: list[float] | None, options: Options, use_cache: bool, watch: Watch = unwatched
) -> Report:
    paths = [trace for path in paths for trace in (files.traces_in(path) if path.is_dir() else [path])]
    if len(paths) < 2:
        raise AnalyzeError("scaling needs two or more traces. Pass one for each size.")
    if sizes is not None:
        check_sizes(sizes, len(paths))
    return scaling_report(analyze_traces(paths, options, use_cache=use_cache, watch=watch), sizes)


def run_ranks(
    folder: Path, options: Options, jobs: int, scheduler: str | None, track: Track = lambda ranks, _: ranks
) -> Report:
    return ranks_report(files.label(folder.resolve()), reduce_folder(folder, options, jobs, scheduler, track))


def reduce_folder(
    folder: Path, options: Options, jobs: int, scheduler: str | None, track: Track
) -> list[tuple[str, Rank]]:
    """Each file's name, with what came of it."""
    paths = files.candidates(folder)
    if options.rules:
        load_rules(options.rules)  # a bad file is one error, not one per rank
        options = replace(options, rules=options.rules.absolute())
    ranks = reduce_on_cluster(paths, options, scheduler) if scheduler else reduce_locally(paths, options, jobs)
    with contextlib.closing(ranks):  # so that the workers stop at once on an error
        return list(zip(files.names_in(folder, paths), track(ranks, len(paths)), strict=True))
