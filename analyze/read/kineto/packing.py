"""Pack a chunk's events into rows of integers, with their text interned, so that a worker can send them cheaply."""

import struct
from collections import Counter
from typing import Any

import msgspec

from analyze.read.kineto.events import (
    ABSENT,
    COLLECTION,
    KIND_OF,
    LEGACY_GPU,
    LEGACY_HOST,
    NO_ARGS,
    NULL,
    Args,
    Event,
    EventKind,
    gpu_event_name,
    replay_stream,
)
from analyze.read.kineto.values import with_integers

# The cells of a row, by table. Starts travel beside them as text.
_SPAN = ("name_id", "track", "dur")
CELLS = {
    "ops": (*_SPAN, "sequence", "forward_thread", "inputs_id", "collective_id", "compiled_id"),
    "ranges": (*_SPAN, "inputs_id"),
    "frames": _SPAN,
    "overhead": _SPAN,
    "lines": _SPAN,
    "calls": (*_SPAN, "correlation", "kernel_name_id"),
    "gpu": (*_SPAN, "kind", "correlation", "bytes", "collective_id", "grid"),
    "syncs": (*_SPAN, "correlation", "event_id", "awaited_stream", "awaited_correlation"),
    "memory": ("track", "device", "change", "address", "allocated", "reserved"),
    "out_of_memory": ("track", "device", "change", "allocated", "reserved"),
    # Converters write a span as a begin and an end record. `row` is the begin's place in the table of its `kind`.
    "edges": ("track", "is_end", "kind", "row", "correlation", "bytes", "collective_id"),
}
TABLE_OF = {
    EventKind.OP: "ops",
    EventKind.RANGE: "ranges",
    EventKind.FRAME: "frames",
    EventKind.OVERHEAD: "overhead",
    EventKind.LINE: "lines",
    EventKind.CALL: "calls",
    EventKind.KERNEL: "gpu",
    EventKind.COPY: "gpu",
    EventKind.MEMSET: "gpu",
}
# Cells that hold a place in a pool of distinct values.
POOL_OF = {
    "name_id": "names",
    "kernel_name_id": "names",
    "track": "tracks",
    "inputs_id": "inputs",
    "collective_id": "collectives",
    "compiled_id": "compiled",
    "grid": "grids",
}
SEPARATOR = b"\0"  # between pieces of JSON text, which cannot hold it
LONGEST_US = 4e15  # as a time, the year 2096; a start plus a duration still fits 64 bits

_HOST_MEMORY = 0  # torch's number for the CPU
_NO_NODE = (NULL, 0, None)
_INSTANTS = ("i", "I")
# Plain integers compare faster than an enum's members.
_OP, _RANGE, _CALL = int(EventKind.OP), int(EventKind.RANGE), int(EventKind.CALL)
_FRAME, _OVERHEAD, _LINE = int(EventKind.FRAME), int(EventKind.OVERHEAD), int(EventKind.LINE)
_KERNEL, _MEMSET = int(EventKind.KERNEL), int(EventKind.MEMSET)
_SYNC, _UNKNOWN = int(EventKind.SYNC), int(EventKind.UNKNOWN)


class Pool(dict[Any, int]):
    """Gives each distinct value the next number."""

    def __missing__(self, key: Any) -> int:
        self[key] = index = len(self)
        return index


class PackedEvents(msgspec.Struct):
    cells: dict[str, bytes] = msgspec.field(default_factory=dict)  # by table
    # As written, since epoch microseconds with three decimals are more than a float holds.
    starts: dict[str, bytes] = msgspec.field(default_factory=dict)
    pools: dict[str, list[Any]] = msgspec.field(default_factory=dict)
    unknown: Counter[str] = msgspec.field(default_factory=Counter)  # events of categories that we do not read
    unknown_by_process: Counter[str] = msgspec.field(default_factory=Counter)  # the same by pid


def pack(events: list[Event]) -> PackedEvents:
    packer = _Packer()
    packer.add(events)
    filled = [table for table in CELLS if packer.starts[table]]
    return PackedEvents(
        cells={table: _as_bytes(packer.cells[table]) for table in filled},
        starts={table: SEPARATOR.join(packer.starts[table]) for table in filled},
        pools={name: list(pool) for name, pool in packer.pools.items()},
        unknown=packer.unknown,
        unknown_by_process=packer.unknown_by_process,
    )


class _Packer:
    def __init__(self) -> None:
        self.cells: dict[str, list[Any]] = {table: [] for table in CELLS}
        self.starts: dict[str, list[Any]] = {table: [] for table in CELLS}
        self.pools = {name: Pool() for name in POOL_OF.values()}
        self.unknown: Counter[str] = Counter()
        self.unknown_by_process: Counter[str] = Counter()

    def add(self, events: list[Event]) -> None:
        """The reader's hot loop, so the common kinds are packed in place, with no call for each."""
        names, tracks, inputs = self.pools["names"], self.pools["tracks"], self.pools["inputs"]
        grids = self.pools["grids"]
        targets = {int(kind): (self.cells[table], self.starts[table]) for kind, table in TABLE_OF.items()}
        memory, memory_starts = self.cells["memory"], self.starts["memory"]
        kind_of = KIND_OF.get
        for event in events:
            phase = event.ph
            if phase == "f" or phase == "s":  # flows repeat what ids already say
                continue
            name, args = event.name, event.args or NO_ARGS
            if name == "[memory]":
                device = NULL if args.device_type == _HOST_MEMORY else max(args.device_id or 0, 0)
                track = tracks[event.pid, event.tid]
                memory += (track, device, args.change, args.address, args.allocated, args.reserved)
                memory_starts.append(event.ts)
                continue
            kind = kind_of(event.cat, _UNKNOWN)
            if kind == _UNKNOWN and event.pid == LEGACY_HOST:
                kind = _OP
            elif kind == _FRAME and name == COLLECTION:
                kind = _OVERHEAD
            if phase == "X" and kind <= _MEMSET:
                length = event.dur
                dur = round(length * 1000) if length and 0 < length < LONGEST_US else _nanoseconds(length)
            else:
                self._add_unusual(event, kind)
                if phase != "B" or kind > _MEMSET:
                    continue
                dur = NULL  # until its end record is found

            cells, starts = targets[kind]
            starts.append(event.ts)
            if kind == _OP:
                dims = args.old_dims if args.dims is ABSENT else args.dims
                cells += (
                    names[name],
                    tracks[event.pid, event.tid],
                    dur,
                    args.sequence,
                    args.forward_thread,
                    NULL if dims is ABSENT else inputs[SEPARATOR.join((dims, args.types, args.values))],
                    NULL if args.collective is None else self._collective(args),
                    NULL if args.kernel_hash is ABSENT and args.kernel_flop is ABSENT else self._compiled(args),
                )
            elif kind == _CALL:
                kernel = names[args.launched_kernel] if type(args.launched_kernel) is str else NULL
                cells += (names[name], tracks[event.pid, event.tid], dur, args.correlation, kernel)
            elif kind >= _KERNEL:
                is_replayed = args.original_stream is not None or args.graph_node_id not in _NO_NODE
                cells += (
                    names[name if args.copy_kind is None else gpu_event_name(event)],
                    tracks[
                        event.pid, event.tid, args.device, replay_stream(event, args) if is_replayed else args.stream
                    ],
                    dur,
                    kind,
                    args.correlation,
                    args.copied,
                    NULL if args.collective is None else self._collective(args),
                    grids[bytes(args.grid)],
                )
            elif kind == _RANGE:
                shapes = NULL if args.dims is ABSENT else inputs[SEPARATOR.join((args.dims, args.types, args.values))]
                cells += (names[name], tracks[event.pid, event.tid], dur, shapes)
            elif kind == _LINE and args.line_thread is not None:
                cells += (names[name], tracks[event.pid, args.line_thread], dur)
            else:
                cells += (names[name], tracks[event.pid, event.tid], dur)

    def _add_unusual(self, event: Event, kind: int) -> None:
        """Anything but a whole span of work. What we cannot use is counted if it might have been work."""
        if kind == _UNKNOWN and event.ph in ("X", "B"):
            self.unknown[LEGACY_GPU if event.pid == LEGACY_GPU else event.cat or ""] += 1
            self.unknown_by_process[str(event.pid)] += 1
        if event.ph in ("B", "E"):
            self._add_edge(event, kind)  # also for what is not work, so that its end record closes nothing else
        elif kind == _SYNC and event.ph == "X":
            self._add_sync(event)
        elif event.name == "[OutOfMemory]":
            args, track = event.args or NO_ARGS, self.pools["tracks"][event.pid, event.tid]
            device = NULL if args.device_type == _HOST_MEMORY else max(args.device_id or 0, 0)
            self.cells["out_of_memory"] += (track, device, args.change, args.allocated, args.reserved)
            self.starts["out_of_memory"].append(event.ts)
        elif kind <= _MEMSET and event.ph not in _INSTANTS:
            self.unknown[f"{event.cat} (phase {event.ph})"] += 1

    def _add_edge(self, event: Event, kind: int) -> None:
        args = event.args or NO_ARGS
        is_end = event.ph == "E"
        row = NULL if is_end or kind > _MEMSET else len(self.starts[TABLE_OF[EventKind(kind)]])
        collective = NULL if args.collective is None else self._collective(args)
        track = self.pools["tracks"][event.pid, event.tid]
        self.cells["edges"] += (track, int(is_end), kind, row, args.correlation, args.copied, collective)
        self.starts["edges"].append(event.ts)

    def _add_sync(self, event: Event) -> None:
        args = event.args or NO_ARGS
        self.cells["syncs"] += (
            self.pools["names"][event.name],
            self.pools["tracks"][event.pid, event.tid, args.device, args.stream],
            _nanoseconds(event.dur),
            args.correlation,
            args.recorded_event if args.awaited_event == NULL else args.awaited_event,
            args.awaited_stream,
            args.awaited_correlation,
        )
        self.starts["syncs"].append(event.ts)

    def _collective(self, args: Args) -> int:
        """`details.collective_table` takes this key apart."""
        elements = max(args.elements_in or 0, args.elements_out or 0)
        about_group = (args.group_description, args.group_ranks)
        about_call = (args.source_rank, args.target_rank, args.group_sequence, args.comms_id)
        as_json = SEPARATOR.join((*about_group, *about_call))
        return self.pools["collectives"][args.collective, elements, args.dtype, args.group, args.group_size, as_json]

    def _compiled(self, args: Args) -> int:
        """`details.compiled_table` takes this key apart."""
        return self.pools["compiled"][SEPARATOR.join((args.kernel_flop, args.kernel_num_gb, args.kernel_kwargs))]


def _nanoseconds(length_us: float | None) -> int:
    """An op that never finished can have an overflowed duration, which is long and not unknown."""
    if length_us is not None and length_us > -LONGEST_US:
        return round(min(length_us, LONGEST_US) * 1000)
    return NULL


def _as_bytes(cells: list[Any]) -> bytes:
    try:
        return struct.pack(f"{len(cells)}q", *cells)
    except struct.error:  # a null, a value that is no integer, or an unsigned id such as 2**64 - 1
        wholes = (with_integers(cell) if type(cell) is float else cell for cell in cells)
        return _as_bytes([(cell - NULL) % (1 << 64) + NULL if type(cell) is int else NULL for cell in wholes])
