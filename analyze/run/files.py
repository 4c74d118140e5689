"""Find traces on disk, and name them in reports."""

import contextlib
import gzip
import os
import re
import zlib
from collections.abc import Callable
from pathlib import Path

from analyze.model.errors import AnalyzeError
from analyze.model.options import STANDARD_INPUT
from analyze.names.paths import HOME, is_home, with_short_paths

MERGED_KEY = "mergedFrom"
MERGED_START = b'{"%s":' % MERGED_KEY.encode()  # how the output of `analyze merge` begins
_TRACE_NAME = re.compile(r"(?i)\.json(\.(gz|xz|zstd?|bz2))?$|\.trace\.gz$")
_CAPTURE_FOLDERS = ("capture_traces", "graph_capture_profile")  # as vLLM and SGLang name it
_LONGEST_NUMBER = 20  # digits; padded to this, numbers in names sort by value


def label(path: Path) -> str:
    """A file's name for reports. The folder stays out, as it can hold a user's name, and so does a host's name."""
    if path == STANDARD_INPUT:
        return "standard input"
    if path.is_absolute() and is_home(path.parts) and os.path.isdir(path):  # noqa: PTH112 (never raises)
        return HOME
    # TensorBoard's handler names files HOST_PID.TIME.pt.trace.json.
    return _as_text(re.sub(r"^.+_(\d+\.\d{13,}\.pt\.trace\.json)", r"worker_\1", path.name))


def without_folders(error: AnalyzeError, path: Path) -> str:
    """An error about `path`, fit to be a warning in a report."""
    return with_short_paths(str(error).replace(str(path), label(path)))


def _as_text(name: str) -> str:
    return name.encode(errors="replace").decode()


def labels(paths: list[Path]) -> list[str]:
    """Where labels would repeat, the whole file names; where those would, with their folder's; else numbered."""
    short, whole = [label(path) for path in paths], [_as_text(path.name) for path in paths]
    for names in (short, whole):
        if len(set(names)) == len(set(paths)):
            return names
    names = [f"{folder}/{name}" for folder, name in zip(folder_labels(paths), short, strict=True)]
    if len(set(names)) == len(set(paths)):
        return names
    return [f"{name} ({place})" for place, name in enumerate(names, 1)]


def folder_labels(paths: list[Path]) -> list[str]:
    """The nearest folders above them that are not all called the same."""
    by_depth = zip(*(path.absolute().parents for path in paths), strict=False)
    named = [[label(folder) for folder in folders] for folders in by_depth]
    return next((names for names in named if len(set(names)) > 1), named[0])


def by_number(path: Path) -> str:
    """A key that sorts run2 before run10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(_LONGEST_NUMBER), str(path))


def names_in(folder: Path, paths: list[Path]) -> list[str]:
    """As they are on disk. A host's name stays, as it distinguishes ranks and says where a straggler runs."""
    return [_as_text(path.relative_to(folder).as_posix()) for path in paths]


def candidates(folder: Path) -> list[Path]:
    """Files named like traces, in the folder itself or else below it. Merged ones count only if there is no other."""
    if not folder.is_dir():
        raise AnalyzeError(f"{folder}: {'not a' if folder.exists() else 'no such'} folder. Pass a folder of traces.")
    if found := named_like_traces(folder, lambda path: not is_merged(path)) or named_like_traces(folder):
        return found
    raise AnalyzeError(f"{folder}: it holds no *.json or *.json.gz trace. Check the folder, or pass the file itself.")


def named_like_traces(folder: Path, counts: Callable[[Path], bool] = bool) -> list[Path]:
    """Those that count, from the first of three depths that has any."""
    for pattern in ("*", "*/*", "*/*/*"):
        paths = (p for p in folder.glob(pattern) if _TRACE_NAME.search(p.name) and not p.name.startswith("."))
        if found := [path for path in paths if path.is_file() and counts(path)]:
            return sorted(found, key=by_number)
    return []


def is_merged(path: Path) -> bool:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            return file.read(len(MERGED_START)) == MERGED_START
    except (OSError, EOFError, zlib.error):
        return False  # reading it will say what is wrong


def traces_in(folder: Path) -> list[Path]:
    """Leaves out settings and reports that lie beside the traces."""
    from analyze.read.reader import may_be_trace  # it loads polars, which the command does not need yet

    found = candidates(folder)
    return [path for path in found if may_be_trace(path)] or found


def graph_traces(trace: Path, given: Path | None) -> list[Path]:
    """Those of --graphs, or else those in the folder that serving engines write beside the trace."""
    if given is not None:
        if not os.path.exists(given):  # noqa: PTH110 (never raises)
            raise AnalyzeError(f"{given}: no such file or folder. Check the path given to --graphs.")
        return inputs_at(given)
    for name in _CAPTURE_FOLDERS if trace != STANDARD_INPUT else ():
        with contextlib.suppress(AnalyzeError, OSError):
            return candidates(trace.parent / name)
    return []


def inputs_at(path: Path) -> list[Path]:
    """The files that output must not replace."""
    return traces_in(path) if os.path.isdir(path) else [path]  # noqa: PTH112 (never raises)


def one_trace(path: Path) -> Path:
    if path == STANDARD_INPUT or not os.path.isdir(path):  # noqa: PTH112 (never raises)
        return path
    found = traces_in(path)
    if len(found) > 1:
        raise AnalyzeError(
            f"{path}: it holds {len(found)} traces. Pass one of them, or use `analyze ranks {path}` for the ranks of "
            f"a job, `analyze scaling {path}` for a sweep, `analyze history {path}` for runs over time, or "
            "`analyze diff` on two of its files."
        )
    return found[0]
