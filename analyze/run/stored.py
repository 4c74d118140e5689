"""Open what a comparison is given: a trace, or the JSON report that was kept in its place."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from analyze.model.errors import AnalyzeError, UnreadableError
from analyze.model.options import Options
from analyze.names.paths import with_short_paths
from analyze.read.source import Source
from analyze.report.model import Report
from analyze.report.stored import stored_report
from analyze.run import files
from analyze.run.pipeline import TraceSource, Watch, unwatched
from analyze.run.trace_report import trace_report

_START_BYTES = 1 << 16  # past any summary
_MOST_BYTES = 256 << 20  # the report of a 2.5 GB trace has a few MB
# No trace begins with one of these, in whatever order a tool has saved the keys.
_REPORT_START = re.compile(rb'\s*\{\s*"(schema"\s*:[^,]*,\s*")?(summary"\s*:\s*\{|tables"\s*:\s*\{|warnings"\s*:\s*\[)')


def _start_of(path: Path) -> bytes:
    if not os.path.isfile(path):  # noqa: PTH113 (never raises). A pipe can be read only once
        return b""
    try:
        with path.open("rb") as file:
            return next(Source(file, _START_BYTES).blocks())
    except OSError:
        return b""  # reading it will say what is wrong


def is_stored(path: Path) -> bool:
    """Whether it is a JSON report, of any command."""
    return bool(_REPORT_START.match(_start_of(path)))


def is_run(path: Path) -> bool:
    """In a folder, this passes over settings and the reports of other commands."""
    from analyze.read.reader import may_be_trace

    start = _start_of(path)
    if _REPORT_START.match(start):
        return b'"window_us"' in start or b'"verdict"' not in start  # the second is cut short, or is out of order
    return not start.strip() or may_be_trace(path)  # an empty file is a run that failed


def open_report(path: Path, title: str, options: Options, use_cache: bool, watch: Watch = unwatched) -> Report:
    if is_stored(path):
        return _read_stored(path, title)
    source = TraceSource(path, options, use_cache=use_cache, watch=watch)
    return trace_report(source, title)


def open_reports(paths: list[Path], options: Options, use_cache: bool, watch: Watch = unwatched) -> Iterator[Report]:
    paths = [files.one_trace(path) for path in paths]
    return (open_report(*named, options, use_cache, watch) for named in zip(paths, files.labels(paths), strict=True))


def _read_stored(path: Path, title: str) -> Report:
    text = bytearray()
    try:
        with path.open("rb") as file:
            source = Source(file, _START_BYTES)
            for block in source.blocks():
                text += block
                if len(text) > _MOST_BYTES:
                    raise UnreadableError(f"it is over {_MOST_BYTES >> 20} MiB, which no report is. Pass the trace.")
        if damage := source.damage_error():
            raise damage
        return stored_report(bytes(text), title, with_short_paths)
    except UnreadableError as error:
        raise AnalyzeError(f"{path}: {error}") from None
