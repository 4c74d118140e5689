"""FLOPs of compiled flex attention, from the buffers that its template got.

Forward's are Q, K and V, one or two of row statistics, the block mask, those that the user's functions read, and the
output. Q, K and V come in whatever view their producer had, and a buffer that holds several of them comes once.
The statistics and the output always have their own shapes.
"""

from math import prod

from analyze.costs.attention import attention_cost
from analyze.costs.matrix import MatrixCost, in_bytes
from analyze.costs.pairs import dense_pairs
from analyze.model.dtypes import short_name
from analyze.model.inputs import Inputs

_USUAL_BLOCK = 128  # keys in a block of the mask
_OTHER_BLOCKS = (16, 32, 64, 256, 512, 1024)


def block_mask_position(inputs: Inputs) -> int | None:
    """A block mask starts with a count for each row of blocks, and their indices. No other template has that."""
    for position in inputs.tensors():
        counts, indices = inputs.shape(position), inputs.shape(position + 1)
        is_whole = short_name(inputs.dtype(position)) == short_name(inputs.dtype(position + 1)) == "int32"
        if is_whole and len(counts) == 3 and counts == indices[:-1]:
            return position
    return None


def flex_cost(inputs: Inputs, mask: int) -> MatrixCost | None:
    buffers = [inputs.shape(position) for position in range(mask)]
    output = inputs.shape(inputs.tensors()[-1])
    if len(buffers) < 2 or not all(shape and prod(shape) for shape in [*buffers, output]):
        return None
    key_blocks = inputs.shape(mask + 1)[-1]
    has_mask = key_blocks > 1 or prod(inputs.shape(mask + 2)) > 0  # without one, the lists of full blocks are empty
    backward = len(output) == len(buffers[-1]) == 4
    if backward:  # the gradients of Q and V come last, and have their shapes
        if len(buffers[-2]) != 4:
            return None
        (batch, heads, queries, key_dim), (_, key_heads, keys, value_dim) = buffers[-2:]
    else:
        if len(output) not in (4, 5) or buffers[-1] != output[:-1]:
            return None
        batch, (heads, queries, value_dim) = output[0], output[-3:]  # decoding has an axis of partial results
        operands = buffers[: -2 if len(buffers) > 2 and buffers[-2] == buffers[-1] else -1]
        found = _keys(operands, batch, heads, queries, value_dim, key_blocks if has_mask else None)
        if found is None:
            return None
        key_heads, keys, key_dim = found
    pairs = dense_pairs(batch, queries, keys, False, None)
    moved = in_bytes(batch * (heads * queries + key_heads * keys) * (key_dim + value_dim), inputs.dtype(0))
    cost = attention_cost(
        pairs.under_hidden_mask() if has_mask else pairs, heads, (key_dim, value_dim), moved, backward
    )
    return cost._replace(work_class="attention", precision=short_name(inputs.dtype(0)))


def _keys(
    operands: list[list[int]], batch: int, heads: int, queries: int, value_dim: int, blocks: int | None
) -> tuple[int, int, int] | None:
    """The heads, length and dimension of the keys, if only one reading of their buffer fits."""
    if not 1 <= len(operands) <= 3:
        return None
    buffer, dims = operands[min(len(operands) - 1, 1)], [value_dim]
    own_dim, rest = divmod(prod(operands[0]), batch * heads * queries)
    if len(operands) == 3 and not rest and (buffer[-1] == own_dim or len(buffer) < 4):
        dims.insert(0, own_dim)
    first = buffer[0] if batch in buffer[1:-1] else buffer[0] // batch  # tokens lead, alone or with the batch
    lengths = {queries} if len(operands) == 1 else {first, *buffer[1:-1]}
    for dim in dims:
        readings = [
            (key_heads, keys, dim)
            for keys in _fitting(lengths - {0}, blocks)
            for sequences in {batch, 1 if len(buffer) == 4 and buffer[0] == 1 else batch}  # keys can be broadcast
            if (key_heads := _key_heads(prod(buffer), sequences * keys * dim, heads, len(operands) < 3))
        ]
        if len(buffer) == 4:  # with few tokens, heads can pass for them; take flex attention's own layout if it fits
            readings = [reading for reading in readings if list(reading) == buffer[1:]] or readings
        if len({keys for _, keys, _ in readings}) == 1:
            return readings[0]
    return None


def _fitting(lengths: set[int], blocks: int | None) -> list[int]:
    """The lengths that a mask with so many blocks of keys can have."""
    if blocks is None:
        return sorted(lengths)
    usual = [keys for keys in sorted(lengths) if -(-keys // _USUAL_BLOCK) == blocks]
    return usual or [keys for keys in sorted(lengths) if any(-(-keys // size) == blocks for size in _OTHER_BLOCKS)]


def _key_heads(elements: int, per_head: int, heads: int, may_be_shared: bool) -> int | None:
    """Of a buffer that holds K alone, or with V, Q or both."""
    held, rest = divmod(elements, per_head)
    readings = [(held, 1), (held, 2), (held - heads, 1), (held - heads, 2)] if may_be_shared else [(held, 1)]
    fitting = (both // count for both, count in readings if both > 0 and both % count == 0)
    return None if rest else next((key_heads for key_heads in fitting if heads % key_heads == 0), None)
