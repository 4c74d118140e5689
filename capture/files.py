"""Naming trace files, and writing them so that a reader never sees half of one."""

import gzip
import io
import itertools
import json
import os
import re
import shlex
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from .settings import Settings

SUFFIX = ".pt.trace.json.gz"
_BLOCK_BYTES = 1 << 20
_EVENTS_PER_WRITE = 8192  # about a block
_EVENT_LIST = re.compile(rb'"traceEvents": *\[')
# Kineto's header names the machine and the temporary file.
_PRIVATE_VALUES = re.compile(rb'("(?:host_name|traceName)": *)"[^"\n]*"')


def check_folder(folder: str | os.PathLike[str]) -> Path:
    """Its absolute path, as the job may change directory. It is not made yet, as the job may want to make it."""
    path = Path(folder).expanduser().absolute()
    try:
        tempfile.TemporaryFile(dir=next(part for part in (path, *path.parents) if part.exists())).close()
    except OSError as error:
        raise ValueError(f"cannot write traces to {folder}: {error.strerror}; choose another folder") from error
    return path


def trace_path(folder: Path, settings: Settings, rank: int | None) -> Path:
    parts = [
        re.sub(r"[^\w.+=-]+", "_", settings.label or "").strip("._")[:100] or "trace",
        None if settings.size is None else str(settings.size),
        None if rank is None else f"rank{rank}",
    ]
    return folder / ("_".join(filter(None, parts)) + SUFFIX)


def shown(path: Path) -> str:
    """As the user would type it."""
    return shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))


def set_aside(path: Path) -> Path | None:
    """Move the last run's file to `previous/`, as the base for a diff, and the one there to the next `older/<n>/`."""
    if not path.exists():
        return None
    previous = path.parent / "previous" / path.name
    if previous.exists():
        places = (path.parent / "older" / str(number) / path.name for number in itertools.count(1))
        older = next(place for place in places if not place.exists())
        older.parent.mkdir(parents=True, exist_ok=True)
        previous.replace(older)
    previous.parent.mkdir(exist_ok=True)
    return path.replace(previous)


def write_trace(
    path: Path,
    export: Callable[[str], object],
    facts_of: Callable[[Path], Mapping[str, Any]],
    renames: Mapping[str, str],
    events_for: Callable[[Path], Iterable[str]] = lambda _exported: (),
) -> Path | None:
    """Write what `export` gives, with facts and events added and ranges renamed. Returns where an earlier one went."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".capture-", dir=path.parent) as scratch:
        exported, packed = export_into(Path(scratch), export), Path(scratch, "packed")
        with exported.open("rb") as source:
            while source.read(1) not in (b"{", b""):
                pass
            blocks = (_edit(block, path.name, renames) for block in _blocks(source))
            _pack(packed, facts_of(exported), _with_events(blocks, events_for(exported)))
        previous = set_aside(path)
        packed.replace(path)
    return previous


def export_into(empty_folder: Path, export: Callable[[str], object]) -> Path:
    """Kineto gives no cause for a write that fails, and may leave a cut file. One more write then raises the cause."""
    exported = empty_folder / "exported"
    try:
        export(str(exported))
    finally:
        for left in empty_folder.iterdir():
            with left.open("ab") as file:
                size = file.tell()
                file.write(bytes(io.DEFAULT_BUFFER_SIZE))
                file.truncate(size)
    return exported


def update_facts(path: Path, changes: Mapping[str, Any]) -> None:
    with tempfile.TemporaryDirectory(prefix=".capture-", dir=path.parent) as scratch:
        packed = Path(scratch, "packed")
        with gzip.open(path) as source:
            facts = json.loads(source.readline().rstrip(b",\n") + b"}")["kinetoscope"]
            _pack(packed, facts | changes, _blocks(source))
        packed.replace(path)


def _blocks(source: IO[bytes] | gzip.GzipFile) -> Iterator[bytes]:
    """Whole lines only, so that no string is cut in two."""
    while block := source.read(_BLOCK_BYTES):
        yield block + source.readline()


def _edit(block: bytes, file_name: str, renames: Mapping[str, str]) -> bytes:
    for old, new in renames.items():
        block = block.replace(f'"{old}"'.encode(), f'"{new}"'.encode())
    return _PRIVATE_VALUES.sub(
        lambda match: match[1] + json.dumps(file_name if b"traceName" in match[1] else "").encode(), block
    )


def _with_events(blocks: Iterator[bytes], events: Iterable[str]) -> Iterator[bytes]:
    """They go before the profiler's own, of which there always are some."""
    for block in blocks:
        if found := _EVENT_LIST.search(block):
            yield block[: found.end()]
            unwritten = iter(events)
            while batch := list(itertools.islice(unwritten, _EVENTS_PER_WRITE)):
                yield "".join(f"\n{event}," for event in batch).encode()
            yield block[found.end() :]
            break
        yield block
    yield from blocks


def _pack(path: Path, facts: Mapping[str, Any], rest: Iterable[bytes]) -> None:
    """The facts take the first line. They do not pass through Kineto, which does not escape metadata."""
    with path.open("wb") as file:
        with gzip.GzipFile(filename="", mode="wb", fileobj=file, compresslevel=6) as packed:
            packed.write(f'{{"kinetoscope": {json.dumps(facts, allow_nan=False)},\n'.encode())
            packed.writelines(rest)
        file.flush()
        os.fsync(file.fileno())
