"""Walk the JSON document: keys before the events, the events in chunks, keys after them."""

import contextlib
import re
from collections.abc import Iterator
from itertools import chain

from analyze.model.errors import UnreadableError
from analyze.read import foreign, limits
from analyze.read.kineto import refusals
from analyze.read.kineto.boundaries import IncompleteError, late_cut, strict_value
from analyze.read.kineto.chunk import Decoded, decode_chunk
from analyze.read.kineto.workers import decode_ahead

_EVENTS_KEY = re.compile(rb'"traceEvents"\s*:\s*\[')
_KEY_REACH = 4096  # how far back a search resumes, in case a block ended inside the key
_HEADER_TOO_LONG = (
    f"it holds over {limits.HEADER_BYTES >> 20} MiB outside any traceEvents list, which no profiler writes. "
    + foreign.HOW_TO_RECORD
)


class Document:
    """The attributes are complete once `decoded` is used up."""

    def __init__(self, blocks: Iterator[bytes], jobs: int) -> None:
        self._blocks = blocks
        self._jobs = jobs
        self.head = b""
        self.tail = b""
        self.closed = False
        self.repaired = 0
        self.lost = 0

    @property
    def is_whole(self) -> bool:
        return self.closed and (not self.head or _ends_object(self.tail))

    @property
    def closed_tail(self) -> bytes:
        return self.tail if self.is_whole else self.tail + b"}"

    def decoded(self, keeps_text: bool = False) -> Iterator[Decoded]:
        """A chunk at a time. Text that is kept is repaired where it was broken."""
        carried, jobs = b"", 1 if keeps_text else self._jobs
        with contextlib.closing(decode_ahead(self._chunks(self._skip_head()), jobs)) as chunks:
            for chunk, ready in chunks:
                if self.closed:
                    self._extend_tail(chunk)
                    continue
                decoded = ready if ready and not carried else decode_chunk(carried + chunk, keeps_text=keeps_text)
                carried = self._account(decoded)
                yield decoded
        if not self.closed:
            decoded = decode_chunk(carried, last=True, keeps_text=keeps_text)
            self._account(decoded)
            yield decoded
        if _EVENTS_KEY.search(self.tail) and re.search(rb"\}\s*\{", self.tail):
            raise UnreadableError("it holds several traces, one after another. Keep one trace in each file.")

    def _account(self, decoded: Decoded) -> bytes:
        self.repaired += decoded.repaired
        self.lost += decoded.lost
        if decoded.closed:
            self.closed = True
            self._extend_tail(decoded.rest)
            return b""
        if len(decoded.rest) > limits.EVENT_BYTES:
            raise UnreadableError(limits.TOO_LONG)
        return decoded.rest

    def _extend_tail(self, data: bytes) -> None:
        self.tail += data
        if len(self.tail) > limits.HEADER_BYTES:
            raise UnreadableError(_HEADER_TOO_LONG)

    def _skip_head(self) -> bytes:
        """Keeps what precedes the event list and returns what was read of the list itself."""
        data, searched = b"", 0
        for block in self._blocks:
            data += block
            if data.startswith(b"["):
                return data[1:]
            for key in _EVENTS_KEY.finditer(data, searched):
                searched = key.end()
                if not _is_nested(data[: key.start()]):
                    self.head = data[: key.start()]
                    return data[key.end() :]
            searched = max(searched, len(data) - _KEY_REACH)
            if len(data) > limits.HEADER_BYTES:
                raise refusals.without_events(data, otherwise=_HEADER_TOO_LONG)
        raise refusals.without_events(data)

    def _chunks(self, start: bytes) -> Iterator[bytes]:
        held = b""
        for block in chain((start,), self._blocks):
            held += block
            cut = late_cut(held)
            yield held[:cut]
            held = held[cut:]
        yield held


def _ends_object(tail: bytes) -> bool:
    """Raw quotes can hide a brace in what looks like a string, so both readings count."""
    readings = tail, re.sub(rb'"[^"\n]*"', b"", tail)
    return any(text.count(b"}") > text.count(b"{") for text in readings) or tail.rstrip().endswith(b'"}')


def _is_nested(head: bytes) -> bool:
    try:
        strict_value(head + b'"":0}' + b" " * 16, 0)  # without room, damage near the end would pass for an early end
    except IncompleteError:
        return True
    return False
