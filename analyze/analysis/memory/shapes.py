"""The tensor in each block. A trace has only the arguments of ops, so it is inferred from those that fit the block."""

from itertools import chain
from math import prod

import numpy as np
import polars as pl

from analyze.analysis.memory.blocks import LARGEST_SLACK
from analyze.analysis.memory.weights import Weights
from analyze.known.memory import positions
from analyze.model.dtypes import numbered_type, short_name, stored_bytes
from analyze.model.indices import NO_ROW, Index, as_index, exists, no_rows, nullable, only_where, take
from analyze.model.inputs import Inputs
from analyze.model.layout import LARGEST, Layout
from analyze.model.linked import Linked
from analyze.model.trace import CENSUS

_GRAIN = 512  # the allocator rounds every request up to this
_OPS_AHEAD = 8  # a result is mostly used by the next op or two, after a few views
_TENSORS = Layout(CENSUS.only("dims", "dtype"), own_bytes=(pl.Int64, "its size"))


def with_tensors(linked: Linked, blocks: pl.DataFrame, weights: Weights) -> pl.DataFrame:
    """Adds what `BLOCKS` has of the tensor: the one that the op states, or else the nearby argument that fits best."""
    tensors, ops = _Tensors(linked), linked.ops
    sizes, op = as_index(blocks["bytes"]), as_index(blocks["op_id"])
    inputs = as_index(ops["inputs_id"])
    found = tensors.stated(take(as_index(ops["name_id"]), op), take(inputs, op), sizes)
    unsettled = np.flatnonzero(~exists(found) & exists(op))
    with_arguments = np.flatnonzero(exists(inputs))
    following = with_arguments.searchsorted(_next_ops(ops, op[unsettled], as_index(blocks["start"])[unsettled]))
    ahead = (following + count for count in range(_OPS_AHEAD))
    nearby = (take(inputs, take(with_arguments, only_where(rows < len(with_arguments), rows))) for rows in ahead)
    # Most results have the shape of an argument. That of a product only has a weight's size by chance.
    takes_weight = linked.names.is_in(list(positions("weight"))).to_numpy()[as_index(ops["name_id"])[op[unsettled]]]
    own = inputs[op[unsettled]]
    for candidates in chain([only_where(~takes_weight, own)], nearby):
        is_open = sizes[unsettled] - tensors.bytes_of(found[unsettled]) >= _GRAIN
        rows = unsettled[is_open]
        fitting = tensors.among_arguments(candidates[is_open], sizes[rows])
        found[rows] = np.where(tensors.bytes_of(fitting) > tensors.bytes_of(found[rows]), fitting, found[rows])
    table = tensors.table()
    fits = pl.Series([weights.has_shape(dims) for dims in table["dims"].to_list()], dtype=pl.Boolean)
    return blocks.hstack(table.with_columns(has_weights_shape=fits)[nullable(found)])


def with_own_bytes(blocks: pl.DataFrame) -> pl.DataFrame:
    """From `dims` and `dtype`. Not where the block is much larger, and so holds other tensors too."""
    dtypes = {dtype: stored_bytes(dtype) for dtype in blocks["dtype"].drop_nulls().unique()}
    elements = pl.col("dims").list.eval(pl.element().cum_prod()).list.last()
    size = elements * pl.col("dtype").replace_strict(dtypes, default=None, return_dtype=pl.Int64)
    slack = pl.when(size > LARGEST_SLACK).then(LARGEST_SLACK + _GRAIN).otherwise(_GRAIN)
    return blocks.with_columns(own_bytes=pl.when((pl.col("bytes") - size).is_between(0, slack, "left")).then(size))


def shape_texts(blocks: pl.DataFrame) -> pl.Series:
    """As in `bf16[8,1024]`."""
    dims = pl.col("dims").cast(pl.List(pl.String)).list.join(",")
    return blocks.select(shape=pl.format("{}[{}]", pl.col("dtype").fill_null(""), dims)).to_series()


def _next_ops(ops: pl.DataFrame, around: Index, times: Index) -> Index:
    """The first op to begin after each moment, on the thread of the op `around` it. Ops are sorted by thread."""
    thread, start, found = ops["thread"].to_numpy(), ops["start"].to_numpy(), no_rows(len(times))
    for one in np.unique(thread[around]):
        first, last = thread.searchsorted(one), thread.searchsorted(one, side="right")
        asked = thread[around] == one
        found[asked] = first + start[first:last].searchsorted(times[asked], side="right")
    return found


class _Tensors:
    """Numbers the distinct tensors that fit a block."""

    def __init__(self, linked: Linked) -> None:
        self._linked = linked
        self._numbers: dict[tuple[tuple[int, ...], str, int], int] = {}
        self._arguments: dict[int, list[tuple[tuple[int, ...], str]]] = {}  # by `inputs_id`

    def table(self) -> pl.DataFrame:
        return _TENSORS.from_rows((list(dims), dtype, size) for dims, dtype, size in self._numbers)

    def bytes_of(self, numbers: Index) -> Index:
        return take(np.array([size for *_, size in self._numbers], dtype=np.int64), numbers)

    def stated(self, name_ids: Index, inputs_ids: Index, sizes: Index) -> Index:
        found, names = no_rows(len(sizes)), self._linked.names
        for name, position in positions("type").items():
            rows = np.flatnonzero(np.isin(name_ids, (names == name).arg_true().to_numpy()))
            distinct, place = _distinct(inputs_ids[rows], sizes[rows])
            numbers = []
            for inputs_id, size in distinct:
                inputs = Inputs.at(self._linked.inputs, None if inputs_id == NO_ROW else inputs_id)
                dtype = numbered_type(inputs.integer(position))
                numbers.append(self._best([(tuple(inputs.integers(0)), dtype)] if dtype else [], size))
            found[rows] = np.array(numbers, dtype=np.int64)[place]
        return found

    def among_arguments(self, inputs_ids: Index, sizes: Index) -> Index:
        distinct, place = _distinct(inputs_ids, sizes)
        for unread in {inputs_id for inputs_id, _ in distinct} - self._arguments.keys():
            self._arguments[unread] = self._read_arguments(unread)
        numbers = [self._best(self._arguments[inputs_id], size) for inputs_id, size in distinct]
        found: Index = np.array(numbers, dtype=np.int64)[place]
        return found

    def _read_arguments(self, inputs_id: int) -> list[tuple[tuple[int, ...], str]]:
        inputs = Inputs.at(self._linked.inputs, None if inputs_id == NO_ROW else inputs_id)
        typed = ((tuple(inputs.shape(place)), short_name(inputs.dtype(place))) for place in inputs.tensors())
        return list(dict.fromkeys((dims, dtype) for dims, dtype in typed if dtype))

    def _best(self, tensors: list[tuple[tuple[int, ...], str]], block_bytes: int) -> int:
        best, best_bytes = None, 0
        for dims, dtype in tensors:
            size = prod(dims) * stored_bytes(dtype)
            slack = LARGEST_SLACK + _GRAIN if size > LARGEST_SLACK else _GRAIN
            if size > best_bytes and 0 <= block_bytes - size < slack and all(0 < dim < LARGEST for dim in dims):
                best, best_bytes = (dims, dtype, size), size
        return NO_ROW if best is None else self._numbers.setdefault(best, len(self._numbers))


def _distinct(inputs_ids: Index, sizes: Index) -> tuple[list[tuple[int, int]], Index]:
    """The distinct pairs, and the place of each pair among them."""
    distinct_sizes, size_places = np.unique(sizes, return_inverse=True)
    _, firsts, places = np.unique(inputs_ids * len(distinct_sizes) + size_places, True, True)
    return list(zip(inputs_ids[firsts].tolist(), sizes[firsts].tolist(), strict=True)), places
