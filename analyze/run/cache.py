"""Keep a large trace's tables between runs. Any trouble here is a miss: the cache never changes a result."""

import contextlib
import hashlib
import os
import time
import zipfile
from collections.abc import Mapping
from functools import cache
from io import BytesIO
from pathlib import Path
from threading import Lock, Thread, main_thread
from typing import Any, TypeVar, cast

import msgspec
import polars as pl

from analyze.model.header import Header
from analyze.model.layout import compact
from analyze.model.linked import Linked
from analyze.model.notices import Notice
from analyze.model.options import Options
from analyze.run.replacing import replacing

# Smaller traces are read in about the time that it takes to start.
SMALLEST_PACKED_BYTES = 1 << 20
SMALLEST_PLAIN_BYTES = 16 << 20
MOST_BYTES = 512 << 20
MOST_ENTRIES = 2000  # each answer is one, and every run looks at them all
_SAMPLE_BYTES = 1 << 16  # from each end of a trace, to notice a change that kept its size and dates
_ABANDONED_S = 3600  # no writer takes this long
_PATIENCE_S = 0.1  # at the end of the program, what has not had its turn on a slow disk within this is not stored
_SOURCES = (".py", ".toml")
_FACTS, _TABLE = "facts.json", "table"

Answer = TypeVar("Answer")
_writers: list[Thread] = []


def folder() -> Path:
    import platformdirs

    return Path(os.environ.get("XDG_CACHE_HOME") or platformdirs.user_cache_dir()) / "kinetoscope"


def cache_for(traces: list[Path], rules: object, options: Options) -> "TraceCache | None":
    """None for what is not worth caching."""
    fingerprint = _fingerprint(traces)
    finish_storing()  # the trace before this one stays in memory until then, and it may be the same one
    return TraceCache(traces, fingerprint, rules, options) if fingerprint else None


def finish_storing() -> None:
    with contextlib.suppress(IndexError):  # several threads may empty the list at once
        while True:
            _writers.pop().join()


class TraceCache:
    """The linked trace, and each answer that was given about it. Both are stored in the background."""

    def __init__(self, traces: list[Path], fingerprint: str, rules: object, options: Options) -> None:
        self._traces, self._fingerprint, self._options = traces, fingerprint, options
        self._key = fingerprint, rules, options.layer_pattern, options.step_pattern, options.graphs
        self._turn, self._has_stored = Lock(), False

    def is_current(self) -> bool:
        """Whether the files are still as they were."""
        return _fingerprint(self._traces) == self._fingerprint

    def load_linked(self) -> Linked | None:
        if not (stored := _read(self._key)):
            return None
        facts, blobs = stored
        facts["header"] = msgspec.convert(facts["header"], Header)
        facts["notices"] = msgspec.convert(facts["notices"], list[Notice])
        for field in msgspec.structs.fields(Linked):
            if field.name in blobs:
                frame = _frame(blobs.pop(field.name))
                facts[field.name] = frame.to_series() if field.type is pl.Series else frame
        return Linked(**facts | {"launches": compact(facts["launches"])})

    def store_linked(self, linked: Linked) -> None:
        values = msgspec.structs.asdict(linked)
        frames = {name: pl.DataFrame(one) for name, one in values.items() if isinstance(one, pl.DataFrame | pl.Series)}
        self._store(self._key, {name: one for name, one in values.items() if name not in frames}, frames)

    def load(self, kind: type[Answer], *question: object) -> Answer | None:
        if not (stored := _read((self._key, self._options, question))):
            return None
        facts, blobs = stored
        return cast(Answer, _frame(blobs[_TABLE])) if blobs else msgspec.convert(facts, kind)

    def store(self, answer: object, *question: object) -> None:
        facts, frames = (None, {_TABLE: answer.clone()}) if isinstance(answer, pl.DataFrame) else (answer, {})
        self._store((self._key, self._options, question), facts, frames)

    def _store(self, key: object, facts: object, frames: Mapping[str, pl.DataFrame]) -> None:
        """Python waits for these threads at exit, so none leaves half a file."""
        makes_room, self._has_stored = not self._has_stored, True

        def write_in_turn() -> None:
            while not self._turn.acquire(timeout=_PATIENCE_S):
                if not main_thread().is_alive():
                    return
            try:
                _write(key, facts, frames)
            finally:
                self._turn.release()
            if makes_room:
                _evict()

        writer = Thread(target=write_in_turn)
        writer.start()
        _writers.append(writer)


def _fingerprint(traces: list[Path]) -> str | None:
    """Changes with the files and with our code."""
    try:
        if not all(trace.is_file() for trace in traces):
            return None
        marks, weights = zip(*map(_mark, traces), strict=True)
        return repr((marks, _code(), pl.__version__)) if sum(weights) >= 1 else None
    except OSError:
        return None


@cache
def _code() -> str:
    """Stands for the cache's version. Dates and sizes show a change, and take less time than reading the files."""
    folders = os.walk(Path(__file__).parent.parent)
    sources = sorted(f"{folder}/{name}" for folder, _, names in folders for name in names if name.endswith(_SOURCES))
    return _name([(state.st_size, state.st_mtime_ns, state.st_ctime_ns) for state in map(os.stat, sources)])


def _mark(trace: Path) -> tuple[tuple[object, ...], float]:
    """What identifies the file's content, and its size as a multiple of the smallest that is worth caching."""
    state = trace.stat()
    with trace.open("rb") as file:
        start = file.read(_SAMPLE_BYTES)
        file.seek(max(state.st_size - _SAMPLE_BYTES, 0))
        sample = hashlib.sha256(start + file.read()).hexdigest()
    smallest = SMALLEST_PLAIN_BYTES if start.lstrip()[:1] in (b"{", b"[") else SMALLEST_PACKED_BYTES
    mark = trace.resolve(), state.st_size, state.st_mtime_ns, state.st_ctime_ns, sample
    return mark, state.st_size / max(smallest, 1)


def _name(key: object) -> str:
    return hashlib.sha256(repr(key).encode(errors="backslashreplace")).hexdigest()[:40]


def _read(key: object) -> tuple[Any, dict[str, bytes]] | None:
    """An entry is a zip file, whose checksums reveal damage."""
    try:
        path = folder() / f"{_name(key)}.zip"
        with zipfile.ZipFile(path) as archive:
            name, names, facts = msgspec.json.decode(archive.read(_FACTS))
            blobs = {member: archive.read(member) for member in names}
    except Exception:  # damage surfaces as almost any exception
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return (facts, blobs) if name == path.stem else None


def _write(key: object, facts: object, frames: Mapping[str, pl.DataFrame]) -> None:
    """The file is replaced whole, so readers never see half of it."""
    with contextlib.suppress(OSError, RuntimeError, UnicodeError):
        folder().mkdir(parents=True, exist_ok=True, mode=0o700)
        with replacing(folder() / f"{_name(key)}.zip") as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr(_FACTS, msgspec.json.encode((_name(key), list(frames), facts)))
            for name, frame in frames.items():
                blob = BytesIO()
                frame.write_ipc_stream(blob, compression="zstd")
                archive.writestr(name, blob.getbuffer())


def _frame(blob: bytes) -> pl.DataFrame:
    return pl.read_ipc_stream(blob).rechunk()


def _evict() -> None:
    """The least recently used go first."""
    with contextlib.suppress(OSError, RuntimeError):
        entries = []
        for path in folder().iterdir():
            with contextlib.suppress(FileNotFoundError):  # a writer has just renamed it
                entries.append((path.stat(), path))
        kept = 0
        for count, (state, path) in enumerate(sorted(entries, key=lambda entry: -entry[0].st_mtime), 1):
            kept += state.st_size
            is_abandoned = path.suffix == ".tmp" and time.time() - state.st_mtime > _ABANDONED_S
            if is_abandoned or (path.suffix == ".zip" and (kept > MOST_BYTES or count > MOST_ENTRIES)):
                path.unlink(missing_ok=True)
