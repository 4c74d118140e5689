"""Copy traces' events into one trace, as they were written but for their times, rows, ids and labels."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw

from analyze.model.excerpt import Placing, Span, TraceExcerpt
from analyze.read.kineto.cutting import Cutter, Piece, launch_key, nanoseconds
from analyze.read.kineto.document import Document
from analyze.read.kineto.events import GPU_WORK, KIND_OF, Event
from analyze.read.kineto.header import EXCERPT_KEY, header_keys
from analyze.read.kineto.packing import Pool
from analyze.read.kineto.values import as_list, as_whole

_IDS_OF_A_RANK = 10**10  # CUPTI's ids have 32 bits, and this way their digits stay readable
_CORRELATIONS = ("correlation", "wait_on_cuda_event_record_corr_id")
_WHOLE_ID = re.compile(rb"([1-9][0-9]{0,19})(\.0+)?")
_SHARED_KEYS = ("schemaVersion", "displayTimeUnit", "baseTimeNanoseconds")  # the rest describe one rank

Members = dict[str, Any]  # of a JSON object; those that are not changed stay `Raw`
_members = msgspec.json.Decoder(dict[str, Raw]).decode


class Copier:
    """Takes the traces one after another. `header` is complete after the last."""

    def __init__(self) -> None:
        self.header: dict[str, Any] = {}
        self.count = 0
        self._earlier_work: list[Span] = []
        self._is_cut = False
        self._ranks, self._processes, self._devices = Pool(), Pool(), Pool()

    def events(self, blocks: Iterator[bytes], excerpt: TraceExcerpt, placing: Placing | None) -> Iterator[bytes]:
        """Events with commas between them, a chunk at a time. A trace that is alone has no `placing`."""
        document, cutter = Document(blocks, jobs=1), Cutter(excerpt)
        about_rows: list[tuple[Event, bytes]] = []
        for chunk in document.decoded(keeps_text=True):
            about_rows += [(event, text) for event, text in chunk.written if event.ph == "M"]
            yield from self._joined(
                [
                    self._copy(event, text, piece, excerpt, placing)
                    for event, text in chunk.written
                    if event.ph != "M"
                    for piece in cutter.pieces(event, text)
                ]
            )
        keys = header_keys(document.head, document.closed_tail)[0]
        if placing is None:
            self.header = keys
            yield from self._joined([Raw(text) for _, text in about_rows])
        else:
            self._add_header(keys, placing)
            yield from self._joined(self._row_names(about_rows, placing))
        shift = placing.shift_ns if placing else 0
        self._earlier_work += [(start + shift, end + shift) for start, end in excerpt.earlier_work]
        self._is_cut |= excerpt.is_of_cut_file
        if self._earlier_work or self._is_cut:
            self.header[EXCERPT_KEY] = {"earlier_work_ns": self._earlier_work, "is_cut": self._is_cut}

    def _joined(self, events: list[Any]) -> Iterator[bytes]:
        if events:
            text = msgspec.json.encode(events)[1:-1]
            yield (b",\n" if self.count else b"") + (text if text.isascii() else text.decode(errors="replace").encode())
            self.count += len(events)

    def _copy(
        self, event: Event, text: bytes, piece: Piece, excerpt: TraceExcerpt, placing: Placing | None
    ) -> Members | Raw:
        labels = excerpt.labels.get(launch_key(event)) if KIND_OF.get(event.cat) in GPU_WORK else None
        if not (labels or piece or placing):
            return Raw(text)
        members: Members = _members(text)
        written = bytes(members.get("args", b""))
        args: Members = (_members(written) if written.startswith(b"{") else {}) | (labels or {})
        start = nanoseconds(event.ts)
        if piece:
            start, members["dur"], args["cut_short"] = piece[0], _microseconds(piece[1] - piece[0]), True
        if start is not None:
            members["ts"] = _microseconds(start + (placing.shift_ns if placing else 0))
        if placing:
            self._renumber(event, members, args, placing)
        return members | {"args": args} if args else members

    def _renumber(self, event: Event, members: Members, args: Members, placing: Placing) -> None:
        """Ranks use the same numbers for their own processes, GPUs, launches and arrows."""
        members["pid"] = self._process(event, placing)
        rank = self._ranks[placing.name]
        for fields, key in ((members, "id"), *((args, key) for key in _CORRELATIONS)):
            if number := _WHOLE_ID.fullmatch(bytes(fields.get(key, b""))):
                fields[key] = int(number[1]) + rank * _IDS_OF_A_RANK
        if event.args and event.args.device is not None:
            args["device"] = self._devices[placing.name, event.args.device]
        if event.args and event.args.device_type and event.args.device_id is not None:
            args["Device Id"] = self._devices[placing.name, event.args.device_id]

    def _process(self, event: Event, placing: Placing) -> int:
        return self._processes[placing.name, event.pid] + 1  # 0 is the kernel's own to a viewer

    def _row_names(self, about_rows: list[tuple[Event, bytes]], placing: Placing) -> list[Members]:
        """Each process that has events is named after its rank. Threads keep their names."""
        pids = {pid: number + 1 for (name, pid), number in self._processes.items() if name == placing.name}
        names = {pid: {"name": str(pid)} for pid in pids}
        rows = []
        for event, text in about_rows:
            if event.pid not in pids:
                continue
            members: Members = _members(text)
            if event.name in ("process_name", "process_labels"):
                args = msgspec.json.decode(bytes(members.get("args", b"{}")).decode(errors="replace"))
                names[event.pid] |= args if isinstance(args, dict) else {}
            elif event.name != "process_sort_index":
                rows.append(members | {"pid": pids[event.pid], "ts": 0})
        for pid, number in pids.items():
            name = f"{placing.name} ({names[pid].get('labels') or names[pid]['name']})".removesuffix(" ()")
            about = {"ph": "M", "pid": number, "tid": 0, "ts": 0}
            rows.append(about | {"name": "process_name", "args": {"name": name}})
            rows.append(about | {"name": "process_sort_index", "args": {"sort_index": number}})
        return rows

    def _add_header(self, keys: dict[str, Any], placing: Placing) -> None:
        self.header = self.header or {key: keys[key] for key in _SHARED_KEYS if key in keys} | {"deviceProperties": []}
        for device in as_list(keys.get("deviceProperties")):
            if isinstance(device, dict) and as_whole(device.get("id")) is not None:
                entry = device | {"id": self._devices.get((placing.name, as_whole(device["id"])))}
                if entry["id"] is not None and entry not in self.header["deviceProperties"]:
                    self.header["deviceProperties"].append(entry)


def _microseconds(ns: int) -> Raw:
    """As text, since a float cannot hold nanoseconds since 1970."""
    whole, fraction = divmod(abs(ns), 1000)
    return Raw(b"%s%d.%03d" % (b"-" if ns < 0 else b"", whole, fraction))
