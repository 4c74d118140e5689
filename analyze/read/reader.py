"""Read one trace file, with the importer that recognises it."""

import base64
import contextlib
import sys
from collections.abc import Callable, Iterator
from io import BytesIO
from itertools import chain
from pathlib import Path
from typing import IO, NamedTuple

from analyze.model.errors import AnalyzeError, UnreadableError
from analyze.model.options import STANDARD_INPUT
from analyze.model.trace import Trace
from analyze.read import foreign, limits
from analyze.read.graph_times import with_graph_times_in_order
from analyze.read.kineto import importer as kineto
from analyze.read.sanity import Faults, settle_times
from analyze.read.source import Progress, Source

_SNIFF_BYTES = 1 << 20  # past the header of any real trace


class Importer(NamedTuple):
    """One file format."""

    recognises: Callable[[bytes], bool]  # whether a file that starts so is this importer's to read or refuse
    holds_events: Callable[[bytes], bool]  # whether it is a trace, and not another file of the same format
    read: Callable[[Iterator[bytes], Source, int | None], tuple[Trace, Faults]]


IMPORTERS = (Importer(kineto.recognises, kineto.holds_events, kineto.read),)


def read_trace(
    path: Path, *, progress: Progress | None = None, jobs: int | None = None, chunk_bytes: int = limits.CHUNK_BYTES
) -> Trace:
    with _opened(path) as file:
        return _read(Source(file, chunk_bytes, progress), jobs)


@contextlib.contextmanager
def blocks_of(path: Path) -> Iterator[Iterator[bytes]]:
    """The text of a trace that has been read before."""
    with _opened(path) as file:
        blocks = Source(file, limits.CHUNK_BYTES).blocks()
        yield chain([_start_of(blocks)], blocks)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    label = "standard input" if path == STANDARD_INPUT else path
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else path.open("rb") as file:
            yield file
    except UnreadableError as error:
        raise AnalyzeError(f"{label}: {error}") from None
    except OSError as error:
        raise AnalyzeError(f"{label}: {error.strerror or error}. Check the path and its permissions.") from None


def read_packed_trace(text: str) -> Trace:
    """One that `capture` keeps in another's header, as base64. Raises `UnreadableError`."""
    try:
        packed = base64.b64decode(text)
    except ValueError:
        raise UnreadableError("it is not base64.") from None
    return _read(Source(BytesIO(packed), limits.CHUNK_BYTES), jobs=1)


def may_be_trace(path: Path) -> bool:
    """A quick look, to pass over the settings and reports that lie beside traces."""
    try:
        with path.open("rb") as file:
            start = next(Source(file, _SNIFF_BYTES).blocks())
    except OSError:
        return True  # reading it will say what is wrong
    return any(importer.holds_events(start) for importer in IMPORTERS)


def _start_of(blocks: Iterator[bytes]) -> bytes:
    return next(filter(None, (block.lstrip() for block in blocks)), b"")


def _read(source: Source, jobs: int | None) -> Trace:
    blocks = source.blocks()
    start = _start_of(blocks)
    importer = next((importer for importer in IMPORTERS if importer.recognises(start)), None)
    if importer is None:
        raise source.damage_error() or foreign.by_start(source.signature, start)
    trace = with_graph_times_in_order(settle_times(*importer.read(chain([start], blocks), source, jobs)))
    if not any(table.height for table in (trace.ops, trace.ranges, trace.calls, trace.frames, trace.gpu)):
        raise UnreadableError("none of its events has a usable time. Record it again.")
    return trace
