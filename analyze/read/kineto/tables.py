"""Gather the chunks' packed events into the trace's tables."""

import re
from collections import Counter
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from analyze.model import trace
from analyze.model.header import Header
from analyze.model.layout import ID, joined, look_up
from analyze.model.notices import Notice, notice
from analyze.model.words import counted
from analyze.read.kineto import details
from analyze.read.kineto.edges import close_spans
from analyze.read.kineto.events import NULL, EventKind
from analyze.read.kineto.packing import CELLS, LONGEST_US, POOL_OF, SEPARATOR, TABLE_OF, PackedEvents, Pool

Cells = NDArray[np.int64]  # a row for each event, and a column for each of its table's `CELLS`

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")  # in a built-in's name, it makes one name many
_NARROW = dict.fromkeys(POOL_OF, ID) | {"forward_thread": pl.Int32, "kind": pl.Int8}
_PENDING_ROWS = 1 << 16  # enough to make a call to polars worth its cost, few enough to bound memory
_NO_STREAM = [-1, (1 << 32) - 1]  # as sync records spell it
_GPU_KINDS = {int(EventKind.KERNEL): "kernel", int(EventKind.COPY): "copy", int(EventKind.MEMSET): "memset"}


class _GrowingTable:
    def __init__(self, columns: tuple[str, ...]) -> None:
        self.height = 0
        self._columns = columns
        self._frames: list[pl.DataFrame] = []
        self._pending: list[Cells] = []
        self._pending_starts: list[bytes] = []

    def add(self, cells: Cells, starts: bytes) -> None:
        self.height += len(cells)
        self._pending.append(cells)
        self._pending_starts.append(starts)
        if sum(map(len, self._pending)) > _PENDING_ROWS:
            self._flush()

    def take(self) -> pl.DataFrame:
        """All rows. They are let go here, so that there is only one copy."""
        if self._pending or not self._frames:
            self._flush()
        return joined(self._frames)

    def _flush(self) -> None:
        cells = np.concatenate(self._pending or [np.empty((0, len(self._columns)), np.int64)])
        starts = _nanoseconds(SEPARATOR.join(self._pending_starts)) if self._pending else np.empty(0, np.int64)
        columns = [_column(name, cells[:, index]) for index, name in enumerate(self._columns)]
        self._frames.append(pl.DataFrame([*columns, _column("start", starts)]))
        self._pending, self._pending_starts = [], []


class TableBuilder:
    def __init__(self) -> None:
        self._pools = {name: Pool() for name in POOL_OF.values()}
        self._tables = {name: _GrowingTable(columns) for name, columns in CELLS.items()}
        self.unknown: Counter[str] = Counter()
        self._unknown_by_process: Counter[str] = Counter()
        self.unopened_ends = 0

    def add(self, events: PackedEvents) -> None:
        self.unknown += events.unknown
        self._unknown_by_process += events.unknown_by_process
        ids = {name: self._ids(name, keys) for name, keys in events.pools.items()}
        first_rows = {kind: self._tables[table].height for kind, table in TABLE_OF.items()}
        for table, packed in events.cells.items():
            cells = np.frombuffer(packed, dtype=np.int64).reshape(-1, len(CELLS[table])).copy()
            columns = dict(zip(CELLS[table], cells.T, strict=True))
            # Each chunk numbers its pools and rows from 0.
            for name in columns.keys() & POOL_OF.keys():
                known = columns[name] != NULL
                columns[name][known] = ids[POOL_OF[name]][columns[name][known]]
            if table == "edges":
                for kind, first_row in first_rows.items():
                    columns["row"][(columns["kind"] == kind) & (columns["row"] != NULL)] += first_row
            self._tables[table].add(cells, events.starts[table])

    def finish(self, header: Header, census: pl.DataFrame, notices: list[Notice]) -> trace.Trace:
        """Times are as recorded, impossible ones too."""
        tables = {name: table.take() for name, table in self._tables.items()}
        tracks = details.track_table(self._pools["tracks"])
        thread, process, device, stream = (look_up(column, "track") for column in tracks.iter_columns())
        if tables["edges"].height:
            tables, self.unopened_ends = close_spans(tables, tables["edges"].with_columns(thread))
        inputs, inputs_ids = details.distinct_inputs(self._pools["inputs"])
        collectives = details.collective_table(self._pools["collectives"])
        end = (pl.col("start") + pl.col("dur")).alias("end")

        ops = tables["ops"].with_columns(thread, process, end, look_up(inputs_ids, "inputs_id"))
        if unreadable := ops["inputs_id"].null_count() - tables["ops"]["inputs_id"].null_count():
            text = f"{counted(unreadable, 'op')} with shapes that are no lists of whole numbers."
            notices = [*notices, notice("bad_shapes", text)]
        gpu = tables["gpu"].with_columns(
            device,
            stream,
            end,
            pl.col("kind").replace_strict(_GPU_KINDS, return_dtype=trace.GPU_KIND),
            look_up(details.block_counts(self._pools["grids"]), "grid"),
            bytes=pl.coalesce("bytes", look_up(collectives["message_bytes"], "collective_id")),
        )
        awaited = pl.col("event_id", "awaited_stream", "awaited_correlation")
        syncs = tables["syncs"].with_columns(
            device, end, pl.when(~stream.is_in(_NO_STREAM)).then(stream), pl.when(awaited >= 0).then(awaited)
        )
        return trace.Trace(
            header=header,
            notices=notices,
            names=pl.Series("name", list(self._pools["names"]), dtype=pl.String),
            inputs=inputs,
            processes=tracks.unique("thread").sort("thread")["process"],
            ops=trace.OPS.select(ops),
            ranges=trace.RANGES.select(tables["ranges"].with_columns(thread, end, look_up(inputs_ids, "inputs_id"))),
            frames=trace.SPANS.select(tables["frames"].with_columns(thread, end)),
            calls=trace.CALLS.select(tables["calls"].with_columns(thread, end)),
            overhead=trace.SPANS.select(tables["overhead"].with_columns(thread, end)),
            lines=trace.SPANS.select(tables["lines"].with_columns(thread, end)),
            gpu=trace.GPU_EVENTS.select(gpu),
            syncs=trace.SYNCS.select(syncs),
            memory=trace.MEMORY.select(tables["memory"].with_columns(thread)),
            out_of_memory=trace.FAILED_ALLOCATIONS.select(tables["out_of_memory"].with_columns(thread)),
            census=census,
            collectives=collectives,
            compiled_kernels=details.compiled_table(self._pools["compiled"]),
        )

    def events_of_other_processes(self) -> int:
        """Unknown events on rows where nothing that we read is."""
        known = {str(pid) for pid, *_ in self._pools["tracks"]}
        return sum(count for pid, count in self._unknown_by_process.items() if pid not in known)

    def _ids(self, pool: str, keys: list[Any]) -> Cells:
        """The places that a chunk's distinct values have in the whole trace's pool."""
        if pool == "names":
            keys = [_ADDRESS.sub("", name) if name and name[0] == "<" else name or "(no name)" for name in keys]
        return np.fromiter(map(self._pools[pool].__getitem__, keys), dtype=np.int64)


def _column(name: str, cells: Cells) -> pl.Series:
    is_null = cells == NULL
    dtype = _NARROW.get(name, pl.Int64)
    if is_null.all():
        return pl.Series(name, [None], dtype=dtype).new_from_index(0, len(cells))
    column = pl.Series(name, np.ascontiguousarray(cells))
    if is_null.any():
        column = column.scatter(np.flatnonzero(is_null), None)
    return column.cast(dtype, strict=False)


def _nanoseconds(texts: bytes) -> Cells:
    in_one_cell = pl.Series([texts.replace(b'"', b"").decode(errors="replace")])
    written = in_one_cell.str.split(SEPARATOR.decode()).item()
    exact = written.cast(pl.Decimal(38, 3), strict=False).to_physical().cast(pl.Int64, strict=False).fill_null(NULL)
    times: Cells = exact.to_numpy()
    return np.where((times > -LONGEST_US * 1000) & (times < LONGEST_US * 1000), times, NULL)
