"""Decode one chunk of the event list: whole if it is sound, else event by event."""

import re

import msgspec

from analyze.model.errors import UnreadableError
from analyze.read import limits
from analyze.read.kineto.boundaries import BETWEEN_OBJECTS, IncompleteError, next_event, strict_value
from analyze.read.kineto.events import Event, decode_event, decode_list
from analyze.read.kineto.packing import PackedEvents, pack
from analyze.read.kineto.repair import repair

_BROKEN = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_SEPARATORS = re.compile(rb"[\s,]*")
_NEXT_KEY = rb'"[^"\n]*(?:\Z|"\s*(?::|\Z))'  # or as much of one as a file that was cut short holds
_AFTER_EVENT = re.compile(rb'[\s,]*(?:\{\s*(?:"|\}|\Z)|\][\s,]*(?:\Z|\}|%s)|\Z)' % _NEXT_KEY)
_LIST_END = re.compile(rb'\}[\s,]*(?=\][\s,]*(?:\Z|\}\s*\Z|"[^"\n]*"\s*:))')
_REPAIRABLE_BYTES = 1 << 18  # repairing is slow, and real events are far shorter
_texts = msgspec.json.Decoder(list[msgspec.Raw]).decode


class Decoded(msgspec.Struct):
    events: PackedEvents = msgspec.field(default_factory=PackedEvents)
    rest: bytes = b""  # an unfinished event, or what follows the list
    closed: bool = False
    repaired: int = 0
    lost: int = 0
    # In place of `events`, if their text is kept.
    written: list[tuple[Event, bytes]] = msgspec.field(default_factory=list)


def decode_chunk(data: bytes, last: bool = False, keeps_text: bool = False) -> Decoded:
    """`data` starts between two events."""
    comma = data.rfind(b",")
    if comma >= 0 and not data[comma + 1 :].strip():
        try:
            listed = b"".join((b"[", memoryview(data)[:comma], b"]"))
            if keeps_text:
                return Decoded(written=list(zip(decode_list(listed), map(bytes, _texts(listed)), strict=True)))
            return Decoded(pack(decode_list(listed)))
        except _BROKEN:
            pass
    return _Salvage(data, last, keeps_text).run()


class _Salvage:
    def __init__(self, data: bytes, last: bool, keeps_text: bool) -> None:
        self._data = data
        self._last = last
        self._keeps_text = keeps_text
        self._events: list[Event] = []
        self._result = Decoded()

    def run(self) -> Decoded:
        data, result, at = self._data, self._result, 0
        while True:
            gap = _SEPARATORS.match(data, at)
            assert gap is not None
            start = gap.end()
            commas = gap[0].count(b",")
            if data.startswith(b"]", start):
                if commas:
                    result.repaired += 1
                result.closed, result.rest = True, data[start + 1 :]
                break
            if start == len(data):
                break
            if commas > 1 or (at > 0 and commas == 0):
                result.repaired += 1
            try:
                at = self._event(start)
            except IncompleteError:
                result.rest = data[start:]
                break
        result.events = pack(self._events)
        return result

    def _event(self, start: int) -> int:
        """Keeps or counts the event at `start`, and gives its end. Tries the cheapest reading first."""
        data = self._data
        boundary = BETWEEN_OBJECTS.search(data, start)
        if boundary and b'"ts"' in (text := data[start : boundary.start() + 1]) and self._keep(text):
            return boundary.start() + 1
        try:
            found = strict_value(data, start)
        except IncompleteError:
            if not self._last:
                raise
            found = None
        if found and _AFTER_EVENT.match(data, found[1]):
            if found[1] == len(data) and not self._last:
                raise IncompleteError  # a raw quote in a name can look like the event's end
            lacks_time = isinstance(found[0], dict) and found[0].get("ph") == "X" and "ts" not in found[0]
            if lacks_time and (end := self._repaired_event(start, b'"ts":')):
                return end
            if self._keep(data[start : found[1]]):
                return found[1]
        if end := self._repaired_event(start, b'"ts":') or self._repaired_event(start, b""):
            return end
        resume = BETWEEN_OBJECTS.search(data, start) or _LIST_END.search(data, start)
        if resume is None:
            raise IncompleteError
        self._result.lost += 1
        return resume.start() + 1

    def _repaired_event(self, start: int, needed: bytes) -> int | None:
        data = self._data
        following = next_event(data, start)
        if following is None and not self._last and len(data) - start < _REPAIRABLE_BYTES:
            raise IncompleteError
        piece = data[start : min(following or len(data), start + _REPAIRABLE_BYTES)]

        def is_event(text: bytes, end: int) -> bool:
            return text.startswith(b"{") and needed in text and bool(_AFTER_EVENT.match(data, start + end))

        if not ((repaired := repair(piece, is_event)) and self._keep(repaired[0])):
            return None
        self._result.repaired += 1
        return start + repaired[1]

    def _keep(self, text: bytes) -> bool:
        if len(text) > limits.EVENT_BYTES:
            raise UnreadableError(limits.TOO_LONG)
        try:
            event, coerced = decode_event(text)
        except _BROKEN:
            return False
        if self._keeps_text:
            self._result.written.append((event, text))
        else:
            self._events.append(event)
        if coerced:
            self._result.repaired += 1
        return True
