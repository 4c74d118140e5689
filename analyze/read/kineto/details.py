"""Turn the pools of distinct tracks and arguments into tables."""

import re
from math import prod
from typing import Any

import orjson
import polars as pl

from analyze.model.dtypes import element_bytes
from analyze.model.inputs import Inputs
from analyze.model.layout import ID, LARGEST
from analyze.model.trace import COLLECTIVES, COMPILED_KERNELS
from analyze.read.kineto.packing import SEPARATOR, Pool
from analyze.read.kineto.values import as_list, as_whole, with_integers

_BYTES_PER_GB = 1e9
_GRID_AXES = 3
_FLOAT = re.compile(rb"[0-9][.eE]")
_ONE_AXIS_BLOCK = re.compile(r"XBLOCK=([1-9][0-9]{0,8})(,R\w*BLOCK=[0-9]+)?$")  # as in "XBLOCK=16,R0_BLOCK=32"


def track_table(tracks: Pool) -> pl.DataFrame:
    """For each track: `thread` and `process` if it is on the host, `device` and `stream` if on a GPU."""
    listed = list(tracks) or [(0, 0)]
    labels = [(str(pid), str(tid)) for pid, tid, *_ in listed]
    threads = {label: index for index, label in enumerate(sorted(set(labels)))}
    processes = {pid: index for index, pid in enumerate(sorted({pid for pid, _ in labels}))}
    rows = []
    for (_, _, *stated), (pid, tid) in zip(listed, labels, strict=True):
        device, stream = stated or (None, None)
        rows.append((threads[pid, tid], processes[pid], _gpu_id(device, pid), _gpu_id(stream, tid)))
    schema = {"thread": pl.UInt32, "process": pl.UInt32, "device": pl.Int64, "stream": pl.Int64}
    return pl.DataFrame(rows, schema=schema, orient="row")


def distinct_inputs(inputs: Pool) -> tuple[pl.Series, pl.Series]:
    """Each distinct `Inputs` whatever its spacing, and the place of each of the pool's entries among them.

    One whose shapes cannot be read has no place.
    """
    distinct, ids = Pool(), []
    for dims, types, values in map(_values, inputs):
        dims = _with_numbers(dims)
        is_readable = dims is None or _are_shapes(dims)
        ids.append(distinct[Inputs(*map(as_list, (dims, types, values))).to_json()] if is_readable else None)
    return pl.Series("inputs", list(distinct), dtype=pl.String), pl.Series("inputs_id", ids, dtype=ID)


def _with_numbers(dims: Any) -> Any:
    """Sizes can be written as text."""
    if type(dims) is list:
        return [item if type(item) is int else _with_numbers(item) for item in dims]
    return as_whole(dims) if type(dims) is str and as_whole(dims) is not None else dims


def _are_shapes(dims: Any) -> bool:
    """One for each argument; a list of tensors has a list of them."""

    def is_shape(shape: Any) -> bool:
        return type(shape) is list and all(type(size) is int and size >= 0 for size in shape)

    return type(dims) is list and all(
        is_shape(argument) or (type(argument) is list and all(map(is_shape, argument))) for argument in dims
    )


def collective_table(collectives: Pool) -> pl.DataFrame:
    rows = []
    for name, elements, dtype, group, group_size, as_json in collectives:
        description, ranks, source, target, sequence, comms_id = _values(as_json)
        message_bytes = elements * (element_bytes(dtype or "") or 0)
        about_group = (_text(group), _count(group_size) or None, _text(description), _text(ranks))
        about_call = (_count(source), _count(target), _count(sequence), _text(comms_id))
        rows.append((name, _count(message_bytes) or None, *about_group, *about_call))
    return COLLECTIVES.from_rows(rows)


def compiled_table(compiled: Pool) -> pl.DataFrame:
    rows = []
    for flops, gigabytes, settings in map(_values, compiled):
        counts = (_amount(flops, 1), _amount(gigabytes, _BYTES_PER_GB))
        block = _ONE_AXIS_BLOCK.match(str(settings))
        rows.append((*counts, block and int(block[1])))
    return COMPILED_KERNELS.from_rows(rows)


def block_counts(grids: Pool) -> pl.Series:
    """The thread blocks in each launch grid."""
    counts = []
    for grid in map(as_list, map(_value, grids)):
        is_grid = len(grid) == _GRID_AXES and all(map(_count, grid))
        counts.append(_count(prod(grid)) if is_grid else None)
    return pl.Series("blocks", counts, dtype=pl.Int64)


def _gpu_id(stated: int | None, label: str) -> int:
    """A device or stream id: from the arguments, else from a pid or tid such as "stream 7"."""
    found = re.search(r"-?[0-9]{1,18}", label if stated is None else str(stated))
    return int(found[0]) if found else 0


def _values(joined: bytes) -> list[Any]:
    return [_value(text) for text in joined.split(SEPARATOR)]


def _value(text: bytes) -> Any:
    if not text:
        return None
    try:
        value = orjson.loads(text)
        orjson.dumps([value])  # refuses deep nesting
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        return None
    return with_integers(value) if _FLOAT.search(text) else value


def _text(value: Any) -> str | None:
    return None if value is None else str(value)


def _count(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < LARGEST else None


def _amount(value: Any, unit: float) -> float | None:
    """Inductor writes 0 where it did not count."""
    return float(value * unit) if type(value) in (int, float) and value > 0 else None
