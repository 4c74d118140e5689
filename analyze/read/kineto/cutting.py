"""Decide which events belong to the chosen steps. Work on a GPU goes with its launch, and all else by its time."""

from bisect import bisect_right
from collections import defaultdict
from decimal import Decimal, InvalidOperation

import msgspec

from analyze.model.excerpt import Cut, LaunchKey, Span, TraceExcerpt, key_of
from analyze.read.kineto.events import DRAWN_ON_GPU, GPU_WORK, KIND_OF, NO_ARGS, NULL, Event, EventKind, gpu_event_name
from analyze.read.kineto.packing import LONGEST_US
from analyze.read.kineto.values import as_whole

Piece = Span | None  # the stretch of an event that is kept; None for all of it
_WHOLE: list[Piece] = [None]
_ARROWS = ("s", "t", "f")
_LAUNCH_ARROWS = ("ac2g", "async_gpu", "async")  # their id is a correlation


class _Arrow(msgspec.Struct):
    id: object = None


_arrow = msgspec.json.Decoder(_Arrow).decode


class Cutter:
    """Takes one trace's events in the order of its file."""

    def __init__(self, excerpt: TraceExcerpt) -> None:
        self._excerpt = excerpt
        self._open: defaultdict[tuple[object, object], list[bool]] = defaultdict(list)  # whether each begin was kept

    def pieces(self, event: Event, text: bytes) -> list[Piece]:
        if (cut := self._excerpt.cut) is None:
            return _WHOLE
        if event.ph == "E":
            begins = self._open[event.pid, event.tid]
            return _WHOLE if begins and begins.pop() else []
        pieces = self._of(cut, event, text)
        if event.ph == "B":
            self._open[event.pid, event.tid].append(bool(pieces))
        return pieces

    def _of(self, cut: Cut, event: Event, text: bytes) -> list[Piece]:
        kind, correlation = KIND_OF.get(event.cat), (event.args or NO_ARGS).correlation
        if kind in GPU_WORK:
            return _WHOLE if correlation in cut.correlations or launch_key(event) in self._excerpt.labels else []
        if kind == EventKind.SYNC:
            return _WHOLE if correlation in cut.correlations else []
        if event.ph in _ARROWS and event.cat in _LAUNCH_ARROWS:
            return _WHOLE if as_whole(_arrow(text).id) in cut.correlations else []
        if (start := nanoseconds(event.ts)) is None:
            return []
        length = round(min(max(event.dur or 0, 0), LONGEST_US) * 1000) if event.ph == "X" else 0
        return _within(cut.on_gpu if event.cat in DRAWN_ON_GPU else cut.on_host, start, start + length)


def _within(spans: list[Span], start: int, end: int) -> list[Piece]:
    pieces: list[Piece] = []
    for index in range(bisect_right(spans, start, key=lambda span: span[1]), len(spans)):
        first, last = spans[index]
        if first <= start and end <= last:
            return _WHOLE
        if end <= first:
            break
        pieces.append((max(start, first), min(end, last)))
    return pieces


def launch_key(event: Event) -> LaunchKey:
    correlation = (event.args or NO_ARGS).correlation
    return key_of(nanoseconds(event.ts), None if correlation == NULL else correlation, gpu_event_name(event) or "")


def nanoseconds(written: msgspec.Raw) -> int | None:
    try:
        microseconds = Decimal(bytes(written).strip(b'"').decode(errors="replace"))
        return round(microseconds * 1000) if microseconds.copy_abs() < LONGEST_US else None
    except InvalidOperation:
        return None
