"""Events as rows of integers, with their text interned."""

import decimal
from array import array
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from analyze.read.events import ABSENT, KIND_OF, NO_ARGS, Event, Kind

# Columns of a row. Where the kind decides the meaning:
#   op:      LINK is the sequence number, A the forward thread, B the inputs
#   call:    LINK is the correlation id
#   GPU:     LINK is the correlation id, A the bytes, B the collective; TRACK holds the device and stream too
#   memory:  NAME is the GPU's id (-1 for the host), DUR the change, LINK the address, A allocated, B reserved
KIND, NAME, TRACK, START, DUR, LINK, A, B = range(8)
WIDTH = 8
NULL = -(1 << 63)
OPEN = NULL + 1  # the duration of a begin record, until its end record is found

_LATEST_US = decimal.Decimal("4e15")  # the year 2096; a start plus a duration still fits 64 bits
_LONGEST_US = 4e15
_THOUSAND = decimal.Decimal(1000)
_OP, _CALL, _KERNEL, _MEMORY, _END, _NOT_WORK = map(
    int, (Kind.OP, Kind.CALL, Kind.KERNEL, Kind.MEMORY, Kind.END, Kind.NOT_WORK)
)
_HOST_MEMORY = 0
_INSTANTS = ("i", "I")


class Interned(dict[Any, int]):
    def __missing__(self, key: Any) -> int:
        self[key] = index = len(self)
        return index


@dataclass
class Rows:
    cells: "array[int]" = field(default_factory=lambda: array("q"))
    names: list[str | None] = field(default_factory=list)
    tracks: list[tuple[Any, ...]] = field(default_factory=list)
    details: list[tuple[Any, ...]] = field(default_factory=list)  # inputs of ops, arguments of collectives
    unknown: Counter[str] = field(default_factory=Counter)


def to_rows(events: list[Event]) -> Rows:
    """The reader's hot loop: everything else works on columns."""
    names, tracks, details = Interned(), Interned(), Interned()
    unknown: Counter[str] = Counter()
    cells: list[int] = []
    with decimal.localcontext(decimal.Context(traps=[])):
        for event in events:
            phase = event.ph
            if phase == "f" or phase == "s":  # flows repeat what ids already say
                continue
            kind = KIND_OF.get(event.cat)
            if event.name == "[memory]":
                kind = _MEMORY
            elif phase == "X" or phase == "B":
                if kind is None or kind >= _MEMORY:
                    if kind is None:
                        unknown[event.cat or ""] += 1
                    if phase == "X":
                        continue
                    kind = _NOT_WORK  # kept, so that its end record closes nothing else
            elif phase == "E":
                kind = _END
            else:
                if kind is not None and kind < _MEMORY and phase not in _INSTANTS:
                    unknown[f"{event.cat} (phase {phase})"] += 1
                continue

            args = event.args or NO_ARGS
            ts, length = event.ts, event.dur
            start = round(ts * _THOUSAND) if ts is not None and ts.copy_abs() < _LATEST_US else NULL
            if phase == "B":
                dur = OPEN
            else:
                dur = round(length * 1000) if length is not None and abs(length) < _LONGEST_US else NULL

            link: int | None
            a: int | None = None
            b: int | None = None
            track: tuple[Any, ...] = (event.pid, event.tid)
            name = names[event.name]
            if kind == _OP:
                link, a = args.sequence, args.forward_thread
                dims = args.dims if args.dims is not ABSENT else args.old_dims
                if dims is not ABSENT:
                    b = details[bytes(dims), bytes(args.types), bytes(args.values)]
            elif kind < _KERNEL:
                link = args.correlation if kind == _CALL else None
            elif kind == _MEMORY:
                name = -1 if args.device_type == _HOST_MEMORY else max(args.device_id or 0, 0)
                dur = NULL if args.change is None else args.change
                link, a, b = args.address, args.allocated, args.reserved
            else:
                link, a = args.correlation, args.copied
                track = (*track, args.device, args.stream)
                if args.collective is not None:
                    b = details[
                        args.collective, args.elements_in, args.elements_out, args.dtype, args.group_size, args.group
                    ]
            cells += (
                kind,
                name,
                tracks[track],
                start,
                dur,
                NULL if link is None else link,
                NULL if a is None else a,
                NULL if b is None else b,
            )
    return Rows(_packed(cells), list(names), list(tracks), list(details), unknown)


def _packed(cells: list[int]) -> "array[int]":
    try:
        return array("q", cells)
    except OverflowError:  # ids are unsigned, and a sequence number can be 2**64 - 1
        return array("q", [(cell - NULL) % (1 << 64) + NULL for cell in cells])
