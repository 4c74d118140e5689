"""From paths to the runs of a history: which files count, in what order, and under what names."""

import os
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from analyze.analysis.compare.history.runs import RecordedRun, in_date_order, run_of
from analyze.analysis.compare.history.series import RunSeries
from analyze.model.errors import AnalyzeError
from analyze.model.options import Options
from analyze.model.words import counted
from analyze.names.rules import load_rules
from analyze.run import files
from analyze.run.pipeline import Watch, unwatched
from analyze.run.stored import is_run, open_report

_ENDING = re.compile(r"(?i)(\.pt)?(\.trace)?(\.json)?(\.(gz|xz|zstd?|bz2))?$")


class RunFile(NamedTuple):
    path: Path
    is_named: bool  # if not, it was found in a folder, where it may be a second file of some run


def run_files(paths: list[Path]) -> list[RunFile]:
    """A folder stands for the runs in it. One with none stays, as a run that failed."""
    found = []
    for path in _in_number_order(paths):
        if os.path.isdir(path):  # noqa: PTH112 (never raises)
            found += [RunFile(one, False) for one in files.named_like_traces(path, is_run) or [path]]
        elif os.path.isfile(path):  # noqa: PTH113 (never raises). Runs beside a shift are read twice, so no pipe will do
            found.append(RunFile(path, True))
        else:
            raise AnalyzeError(f"{path}: no such file or folder. Pass traces, JSON reports or folders of them.")
    return found


def read_history(
    found: list[RunFile], by: str, options: Options, use_cache: bool, watch: Watch = unwatched
) -> RunSeries:
    if options.rules:
        load_rules(options.rules)  # a bad file is one error, not one per run
    titles = files.labels([file.path for file in found])
    read = [
        (file, _read(file.path, title, options, use_cache, watch)) for file, title in zip(found, titles, strict=True)
    ]
    if not any(run.report for _, run in read):
        raise AnalyzeError(read[0][1].error)
    kept = _one_file_a_run(read)
    runs = [replace(run, name=name) for (_, run), name in zip(kept, _names(kept), strict=True)]
    ordered = in_date_order(runs) if by == "date" else runs
    has_stored = any(run.report and run.report.details.is_stored for run in runs)
    left_out = len(read) - len(kept)
    notes = {
        "The runs are in the order of their dates, not as given.": ordered is not runs,
        f"Left out as another rank of a run, or as its report: {counted(left_out, 'file')}.": left_out,
        "Options such as --steps apply to traces alone, not to stored reports.": has_stored and options != Options(),
    }
    return RunSeries(ordered, by, [note for note, holds in notes.items() if holds])


def _read(path: Path, title: str, options: Options, use_cache: bool, watch: Watch) -> RecordedRun:
    reopen = partial(open_report, path, title, options, use_cache, watch)
    try:
        return run_of(reopen(), reopen)
    except AnalyzeError as error:  # one bad night must not hide the others
        message = files.without_folders(error, path).replace(files.label(path), title, 1)
        return RecordedRun(title, title, None, reopen, error=message)


def _in_number_order(paths: list[Path]) -> list[Path]:
    """A shell lists run10 before run2. Its order is that of the characters, or of the letters and digits alone."""
    names = list(map(str, paths))
    is_from_a_shell = names in (sorted(names), sorted(names, key=partial(re.sub, r"\W|_", "")))
    differ_in_numbers = len({re.sub(r"\d+", "0", name) for name in names}) == 1
    return sorted(paths, key=files.by_number) if is_from_a_shell and differ_in_numbers else paths


def _one_file_a_run(read: list[tuple[RunFile, RecordedRun]]) -> list[tuple[RunFile, RecordedRun]]:
    """Of a folder's files, those of its lowest rank; and no report whose trace lies beside it."""
    lowest: dict[Path, int] = {}
    traced = set()
    for file, run in read:
        if run.report:
            folder, rank = file.path.parent, run.report.summary["rank"] or 0
            lowest[folder] = min(rank, lowest.get(folder, rank))
            if not run.report.details.is_stored:
                traced.add((folder, run.report.summary["window_us"]))

    def counts(file: RunFile, run: RecordedRun) -> bool:
        if file.is_named or not run.report:
            return True
        folder, summary = file.path.parent, run.report.summary
        is_copy = run.report.details.is_stored and (folder, summary["window_us"]) in traced
        return not is_copy and (summary["rank"] or 0) == lowest[folder]

    return [(file, run) for file, run in read if counts(file, run)]


def _names(runs: list[tuple[RunFile, RecordedRun]]) -> list[str]:
    """The first that tell all runs apart: their labels, their folders, their files, or else those with numbers."""
    paths = [file.path.absolute() for file, _ in runs]
    stems = [_ENDING.sub("", title) for title in files.labels(paths)]
    choices = (
        [run.label or "" for _, run in runs],
        files.folder_labels([path / "its trace" if path.is_dir() else path for path in paths]),
        stems,
        [f"{stem} ({place})" for place, stem in enumerate(stems, 1)],
    )
    return next(names for names in choices if all(names) and len(set(names)) == len(runs))
