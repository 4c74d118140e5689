"""Keep a large trace's tables between runs. Any trouble here is a miss: the cache never changes a result."""

import contextlib
import hashlib
import os
import sys
import time
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from analyze.model.header import Header
from analyze.model.linked import Linked
from analyze.model.notices import Notice
from analyze.report.model import Figure, Report, Table, TraceDetails
from analyze.report.schema import schemas
from analyze.run.replacing import replacing

# Smaller traces are read in about the time that it takes to start.
SMALLEST_PACKED_BYTES = 1 << 20
SMALLEST_PLAIN_BYTES = 16 << 20
MOST_BYTES = 512 << 20
_SAMPLE_BYTES = 1 << 16  # from each end of a trace, to notice a change that kept its size and dates
_ABANDONED_S = 3600  # no writer takes this long
_ROW_GROUP = 1 << 16  # rows; several groups are packed and unpacked side by side
_FACTS = "facts.json"
_TABLE_GROUPS = ("tables", "steady_tables")
_NOT_STORED = ("flame", "gaps", "host_timeline")  # few ask for these, and making them would slow every first answer


def folder() -> Path:
    if chosen := os.environ.get("XDG_CACHE_HOME"):
        return Path(chosen) / "kinetoscope"
    homes = {"win32": Path(os.environ.get("LOCALAPPDATA", "~/AppData/Local")), "darwin": Path("~/Library/Caches")}
    return homes.get(sys.platform, Path("~/.cache")).expanduser() / "kinetoscope"


def fingerprint(*traces: Path) -> str | None:
    """Changes with the files and with our code. None for what is not worth caching."""
    try:
        if not all(trace.is_file() for trace in traces):
            return None
        marks, weights = zip(*map(_mark, traces), strict=True)
        if sum(weights) < 1:
            return None
        sources = sorted(path for path in Path(__file__).parent.parent.rglob("*") if path.suffix in (".py", ".toml"))
        code = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    except OSError:
        return None
    return repr((marks, code, pl.__version__))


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


class CacheEntry:
    """One zip file, whose checksums reveal damage. Writers replace it whole, so readers never see half of it."""

    def __init__(self, *key: object) -> None:
        self._name = hashlib.sha256(repr(key).encode(errors="backslashreplace")).hexdigest()[:40]

    def load_linked(self) -> Linked | None:
        if not (stored := self._read()):
            return None
        facts, blobs = stored
        facts |= {
            "header": msgspec.convert(facts["header"], Header),
            "notices": [Notice(**n) for n in facts["notices"]],
        }
        for field in fields(Linked):
            if field.name in blobs:
                frame = _frame(blobs.pop(field.name))
                facts[field.name] = frame.to_series() if field.type is pl.Series else frame
        return Linked(**facts)

    def store_linked(self, linked: Linked) -> None:
        parts = {field.name: getattr(linked, field.name) for field in fields(linked)}
        frames = {
            name: pl.DataFrame(part) for name, part in parts.items() if isinstance(part, pl.DataFrame | pl.Series)
        }
        self._write({name: part for name, part in parts.items() if name not in frames}, frames)

    def load_report(self, remade: Callable[[], Report]) -> Report | None:
        """`remade` has the tables that are not stored."""
        if not (stored := self._read()):
            return None
        facts, blobs = stored
        facts["headline"] = [Figure(**figure) for figure in facts["headline"]]
        facts["warnings"] = [Notice(**warning) for warning in facts["warnings"]]
        facts["details"] = msgspec.convert(facts["details"], TraceDetails)
        for group in _TABLE_GROUPS:  # the facts name each group's tables
            known = schemas(facts["kind"])
            loaders = {
                name: partial(_frame_of, remade, group, name)
                if name in _NOT_STORED
                else partial(_frame, blobs[f"{group}/{name}"])
                for name in facts[group]
            }
            facts[group] = {name: Table(known[name], load) for name, load in loaders.items()}
        return Report(**facts)

    def store_report(self, report: Report) -> None:
        facts = {field.name: getattr(report, field.name) for field in fields(report)}
        frames = {
            f"{group}/{name}": table.frame
            for group in _TABLE_GROUPS
            for name, table in facts[group].items()
            if name not in _NOT_STORED
        }
        self._write(facts | {group: list(facts[group]) for group in _TABLE_GROUPS}, frames)

    def _read(self) -> tuple[dict[str, Any], dict[str, bytes]] | None:
        try:
            path = folder() / f"{self._name}.zip"
            with zipfile.ZipFile(path) as archive:
                name, names, facts = msgspec.json.decode(archive.read(_FACTS))
                blobs = {member: archive.read(member) for member in names}
        except Exception:  # damage surfaces as almost any exception
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return (facts, blobs) if name == self._name else None

    def _write(self, facts: dict[str, Any], frames: Mapping[str, pl.DataFrame]) -> None:
        with contextlib.suppress(OSError, RuntimeError, UnicodeError):
            folder().mkdir(parents=True, exist_ok=True, mode=0o700)
            with replacing(folder() / f"{self._name}.zip") as file, zipfile.ZipFile(file, "w") as archive:
                archive.writestr(_FACTS, msgspec.json.encode((self._name, list(frames), facts)))
                for name, frame in frames.items():
                    blob = BytesIO()
                    frame.write_parquet(blob, compression="lz4", statistics=False, row_group_size=_ROW_GROUP)
                    archive.writestr(name, blob.getbuffer())
            _evict()


def _frame(blob: bytes) -> pl.DataFrame:
    return pl.read_parquet(blob).rechunk()


def _frame_of(report: Callable[[], Report], group: str, name: str) -> pl.DataFrame:
    table: Table = getattr(report(), group)[name]
    return table.frame


def _evict() -> None:
    entries = sorted(((path.stat(), path) for path in folder().iterdir()), key=lambda entry: -entry[0].st_mtime)
    kept = 0
    for state, path in entries:
        kept += state.st_size
        is_abandoned = path.suffix == ".tmp" and time.time() - state.st_mtime > _ABANDONED_S
        if is_abandoned or (path.suffix == ".zip" and kept > MOST_BYTES):
            path.unlink(missing_ok=True)
