"""FLOPs of one fused attention op, from its input shapes."""

from collections.abc import Sequence
from math import prod

from analyze.costs.matrix import LEAST_OUTPUT_BYTES, MatrixCost, MatrixFormula, in_bytes
from analyze.costs.pairs import Packing, Pairs, Window, dense_pairs, packed_pairs
from analyze.model.dtypes import element_bytes, short_name
from analyze.model.inputs import Inputs

_CAUSAL = ("True", "1", "2")  # efficient attention has a mask type in place of a flag, and both of these are causal
# With no more queries a sequence, this is decoding. Its key length may be a stand-in from when a graph was captured.
_MOST_DECODED = 16
_SHUFFLED_AXES = 5


def attention_cost(pairs: Pairs, heads: int, dims: tuple[int, int], moved: int | None, backward: bool) -> MatrixCost:
    """`dims` are those of a key and a value, and `moved` is forward's bytes."""
    scoring, weighting = (2 * heads * dim for dim in dims)  # for one pair
    times = 2 if backward else 1  # each product has two gradients
    needed = times * (scoring + weighting)
    run = needed + scoring if backward else needed  # backward computes scores again
    return MatrixCost(
        flops=pairs.counted * needed,
        executed=None if pairs.visited is None else round(pairs.visited * run),
        bytes=moved and times * moved,
        bounds=pairs.bounds and (pairs.bounds[0] * needed, pairs.bounds[1] * needed),
    )


def attention_bytes(query: list[int], value: list[int], dtype: str, stored: int | None) -> int | None:
    """Forward's, given the bytes of the keys and values. Each query's output is as wide as a value."""
    size = element_bytes(dtype)
    if not size or stored is None:
        return None
    return prod(query) * size + stored + prod(query[:-1]) * value[-1] * max(size, LEAST_OUTPUT_BYTES)


def _unshuffled(key: list[int], value: list[int]) -> tuple[list[int], list[int]]:
    """AITER's cache as [pages, tokens, heads, dim]. It splits vectors off the keys' dim, and off the values' tokens."""
    pages, heads, vectors, tokens, width = key
    return [pages, tokens, heads, vectors * width], [pages, tokens, heads, value[3]]


def packings(
    inputs: Inputs, query: list[int], key: list[int], *, offsets: int | None, longest: int
) -> tuple[Packing, Packing]:
    """Of the queries and of the keys. In every layout, the tokens of all sequences are the axes before the heads."""
    sequences = inputs.shape(offsets)[0] - 1
    return (
        Packing(sequences, prod(query[:-2]), inputs.integer(longest) or 0),
        Packing(sequences, prod(key[:-2]), inputs.integer(longest + 1) or 0),
    )


class Attention(MatrixFormula, kw_only=True, frozen=True):
    """Tensors are [batch, heads, tokens, dim], [batch, tokens, heads, dim] with `heads_last`, or packed."""

    work_class = "attention"
    query: int  # the key and the value follow it
    causal: int
    mask: int | None = None
    offsets: int | None = None  # where packed sequences begin; their tensors are [tokens, heads, dim]
    longest: int | None = None  # the most queries in one of them; the most keys follow
    cached: Sequence[int] = ()  # a tensor here means that the keys are a cache, which is only partly read
    unless: Sequence[int] = ()  # a tensor or a number above 0 here changes the work in a way that we do not count
    # A sliding window: how many keys a query sees before and after its own, as two numbers or as a list of two,
    # or how many in all up to its own.
    window_left: int | None = None
    window_right: int | None = None
    window: int | None = None
    window_size: int | None = None
    backward: bool = False
    heads_last: bool = False

    def cost(self, inputs: Inputs) -> MatrixCost | None:
        query, key, value = (inputs.shape(self.query + offset) for offset in range(3))
        if min(len(query), len(key)) < 3 or len(key) != len(value):
            return None
        if len(key) == _SHUFFLED_AXES:
            key, value = _unshuffled(key, value)
        if any(inputs.shape(position) or (inputs.integer(position) or 0) > 0 for position in self.unless):
            return None
        is_cached = any(map(inputs.shape, self.cached))
        if inputs.shape(self.offsets):
            pairs, heads = self._packed(inputs, query, key, is_cached), query[-2]
            sequences, rows = inputs.shape(self.offsets)[0] - 1, prod(query[:-2])
            all_keys = rows if is_cached else prod(key[:-2])  # in a cache, only a fresh prompt has known pairs
        elif len(query) == len(key) == 4 and not is_cached:
            head_axis, token_axis = (2, 1) if self.heads_last else (1, 2)
            keys, heads = key[token_axis], query[head_axis]
            pairs = dense_pairs(query[0], query[token_axis], keys, *self._mask(inputs, keys))
            sequences, rows, all_keys = query[0], query[0] * query[token_axis], query[0] * keys
        else:
            return None
        if pairs is None:
            return None
        read = prod(key) + prod(value)
        if is_cached:
            read = prod(query[:-2]) * (prod(key[-2:]) + prod(value[-2:]))
        stored = in_bytes(read, inputs.dtype(self.query + 1))
        moved = attention_bytes(query, value, inputs.dtype(self.query), stored)
        cost = attention_cost(pairs, heads, (query[-1], value[-1]), moved, self.backward)
        masked = bool(inputs.shape(self.mask))
        return cost._replace(masked=masked, rows=rows, stored=stored, sequences=sequences, keys=all_keys)

    def precision(self, inputs: Inputs) -> str | None:
        return short_name(inputs.dtype(self.query))

    def _packed(self, inputs: Inputs, query: list[int], key: list[int], is_cached: bool) -> Pairs | None:
        if self.longest is None or not (len(query) == 3 or self.heads_last):
            return None
        queries, keys = packings(inputs, query, key, offsets=self.offsets, longest=self.longest)
        is_causal, window = self._mask(inputs, keys.longest)
        # In a cache, only the keys of a prompt with nothing before it are closely bounded.
        is_fresh_prompt = is_causal and keys.longest == queries.longest > _MOST_DECODED
        if not (queries.is_possible and (is_fresh_prompt if is_cached else keys.is_possible)):
            return None
        return packed_pairs(queries, None if is_cached else keys, is_causal, window)

    def _mask(self, inputs: Inputs, keys: int) -> tuple[bool, Window | None]:
        """Whether it is causal, and its window if that hides more than causality does."""

        def reach(found: int | None) -> int:
            return found if found is not None and 0 <= found < keys else keys  # negative means no limit

        left, right = reach(inputs.integer(self.window_left)), reach(inputs.integer(self.window_right))
        if len(both := inputs.integers(self.window)) == 2:
            left, right = map(reach, both)
        if 0 < (size := reach(inputs.integer(self.window_size))) < keys:
            left, right = size - 1, 0
        is_causal = inputs.value(self.causal) in _CAUSAL or right == 0
        if left >= keys - 1 and (is_causal or right >= keys - 1):
            return is_causal, None
        return is_causal, (left, 0 if is_causal else right)
