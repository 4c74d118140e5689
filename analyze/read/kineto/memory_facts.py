"""What capture's metadata says of GPU memory. docs/capture.md has the format."""

from math import prod
from typing import Any

import polars as pl

from analyze.model.dtypes import is_floating, short_name
from analyze.model.header import FailedRequest, MemoryRecord
from analyze.model.inputs import Inputs
from analyze.model.trace import CENSUS
from analyze.model.vocabulary import MEMORY_KINDS, PHASES
from analyze.read.kineto.values import as_list, as_object, as_switch, as_text, as_whole

_BLOCK_FIELDS = 7
_LEAST_OFFLOADED = 1 << 20  # bytes; an optimizer keeps its counters of steps on the host, which is no offloading
_LARGEST_BYTES = 1 << 48  # no machine addresses more; a larger size is damage, and would overflow a sum


def memory_record(stored: dict[str, Any]) -> MemoryRecord:
    on_host = {kind: _as_size(size) for kind, size in as_object(stored.get("host_bytes")).items()}
    return MemoryRecord(
        gpu=as_whole(stored.get("gpu")),
        total=_as_size(stored.get("total_bytes")) or None,
        allowed=_as_size(stored.get("allowed_bytes")) or None,
        outside=_as_size(stored.get("outside_bytes")),
        graph_pools=_as_size(stored.get("graph_pool_bytes")),
        expandable_segments=as_switch(stored.get("expandable_segments")),
        on_host={kind: size for kind, size in on_host.items() if size and size >= _LEAST_OFFLOADED},
        trainable=_as_size(stored.get("trainable_bytes")),
        optimizers=[name for name in as_list(stored.get("optimizers")) if as_text(name)],
        fused_optimizer=as_switch(stored.get("fused_optimizer")),
        classes=_as_size(stored.get("output_features")) or None,
    )


def failed_request(stored: dict[str, Any]) -> FailedRequest | None:
    if not stored:
        return None
    pairs = [pair for pair in map(as_list, as_list(stored.get("inputs"))) if len(pair) == 2]
    tensors = [(dims, str(dtype)) for shape, dtype in pairs if (dims := _as_dims(shape))]
    inputs = Inputs([dims for dims, _ in tensors], [dtype for _, dtype in tensors], [])
    levels = map(_as_size, as_list(stored.get("allocated_after_steps")))
    return FailedRequest(
        step=as_whole(stored.get("step")),
        requested=_as_size(stored.get("requested_bytes")),
        allocated=_as_size(stored.get("allocated_bytes")),
        reserved=_as_size(stored.get("reserved_bytes")),
        free=_as_size(stored.get("free_bytes")),
        largest_free=_as_size(stored.get("largest_free_bytes")),
        phase=stored["phase"] if stored.get("phase") in PHASES else None,
        op=as_text(stored.get("op")),
        module=as_text(stored.get("module")) or None,
        line=as_text(stored.get("line")),
        inputs=inputs.shapes_text() if tensors else None,
        tokens=next((prod(dims) for dims, dtype in tensors if not is_floating(dtype)), None),
        batch_size=_as_size(stored.get("batch_size")) or None,
        allocated_after_steps=[level for level in levels if level is not None],
        earlier_peak=_as_size(stored.get("earlier_peak_bytes")) or None,
    )


def census_of(facts: Any) -> pl.DataFrame:
    """A block with no size is left out. Its bytes still show in the allocator's total, as memory of no kind."""
    memory, failure = (as_object(as_object(facts).get(key)) for key in ("memory", "out_of_memory"))
    listed = {"before": memory.get("before"), "after": memory.get("after"), "failure": failure.get("blocks")}
    rows = []
    for moment, blocks in listed.items():
        for block in map(as_list, as_list(blocks)):
            address, size, kind, module, holder, shape, dtype = [*block, *[None] * _BLOCK_FIELDS][:_BLOCK_FIELDS]
            if size := _as_size(size):
                kind = kind if kind in MEMORY_KINDS else "other" if as_text(kind) else None
                names = as_text(module) or None, as_text(holder)
                rows.append((as_whole(address), moment, size, kind, *names, _as_dims(shape), short_name(str(dtype))))
    return CENSUS.from_rows(rows)


def _as_size(value: Any) -> int | None:
    size = as_whole(value)
    return size if size is not None and size < _LARGEST_BYTES else None


def _as_dims(shape: Any) -> list[int] | None:
    dims = [size for size in map(_as_size, as_list(shape)) if size is not None]
    return dims if dims and len(dims) == len(shape) and prod(size or 1 for size in dims) < _LARGEST_BYTES else None
