"""FLOPs of Transformer Engine, whose GEMMs are no torch ops: only its autograd functions are recorded.

The profiler leaves out a function's arguments that are objects, and releases reorder the rest. So tensors are found by
their order and rank, and not by position. A backward is given its forward's inputs.

Under `no_grad` it skips these functions, so only releases that have the op `te_gemm_ts` give FLOPs there. Attention is
unknown in releases that pass its lengths inside an object, as 2.20 does.
"""

from math import prod

from analyze.costs.attention import attention_bytes, attention_cost, packings
from analyze.costs.gemm import is_aligned
from analyze.costs.matrix import MatrixCost, MatrixFormula
from analyze.costs.pairs import dense_pairs, packed_pairs
from analyze.model.dtypes import element_bytes, is_floating, short_name
from analyze.model.inputs import Inputs


def _matrices(inputs: Inputs, least_rank: int = 2) -> list[int]:
    found = (position for position in inputs.tensors() if is_floating(inputs.dtype(position)))
    return [position for position in found if len(inputs.shape(position)) >= least_rank]


def _integers(inputs: Inputs, rank: int) -> list[list[int]]:
    shapes = (inputs.shape(position) for position in inputs.tensors() if not is_floating(inputs.dtype(position)))
    return [shape for shape in shapes if len(shape) == rank]


def _experts(inputs: Inputs, matrices: list[list[int]]) -> list[list[int]]:
    """The weights. Buffers for the output and the input's gradient may come before them, and stacked biases after."""
    if stacks := [shape for shape in matrices if len(shape) == 3]:
        return stacks[:1]
    splits = _integers(inputs, 1)
    if not splits:  # then the release has no such buffers
        return matrices
    (experts,) = splits[0]
    has_biases = len(matrices) > max(experts, 1) and matrices[-1] == [experts, matrices[-2][0]]
    return (matrices[:-1] if has_biases else matrices)[-experts:]


class EngineLinear(MatrixFormula, kw_only=True, frozen=True):
    """Forward's cost: an input [..., K] through one weight [N, K], two in a row, or one of several experts'."""

    defers = does_more = is_function = True
    is_weight_first: bool = False
    is_mlp: bool = False
    is_grouped: bool = False
    backward: bool = False

    def cost(self, inputs: Inputs) -> MatrixCost | None:
        shapes = [inputs.shape(position) for position in _matrices(inputs)]
        if len(shapes) < 2:
            return None
        given, others = (shapes[-1], shapes[:-1]) if self.is_weight_first else (shapes[0], shapes[1:])
        if self.is_grouped:
            others = _experts(inputs, others)
        # Older releases pass each weight's fp8 copies after it.
        weights = [others[0], others[len(others) // 2]] if self.is_mlp else others[:1]
        if weights[0][-1] != given[-1] or (self.is_mlp and len(others) % 2):
            return None
        if any(len(weight) > (3 if self.is_grouped else 2) for weight in weights):
            return None
        rows = prod(given[:-1])
        flops = sum(2 * rows * prod(weight[-2:]) for weight in weights)
        size = element_bytes(inputs.dtype(_matrices(inputs)[0])) or 0
        stored = size * sum(map(prod, others if self.is_grouped else weights))
        written, read = (size * rows * sum(weight[axis] for weight in weights) for axis in (-2, -1))
        aligned = is_aligned(*weights[0][-2:])
        return MatrixCost(
            flops, flops, read + stored + written, aligned, width=given[-1], stored=stored, written=written
        )

    def precision(self, inputs: Inputs) -> str | None:
        return next((short_name(inputs.dtype(position)) for position in _matrices(inputs)), None)


class EngineAttention(MatrixFormula, kw_only=True, frozen=True):
    """Its layout and its kind of mask are strings, and its window a tuple, none of which is recorded."""

    work_class = "attention"
    defers = does_more = is_function = True
    longest: int  # the most queries in a sequence; the most keys follow
    offsets: int
    backward: bool = False

    def cost(self, inputs: Inputs) -> MatrixCost | None:
        tensors, offsets = _matrices(inputs, 3)[:3], inputs.shape(self.offsets)
        if len(tensors) < 3 or len(offsets) != 1 or _integers(inputs, 2):  # the last is a page table
            return None
        query, key, value = map(inputs.shape, tensors)
        queries, keys = packings(inputs, query, key, offsets=self.offsets, longest=self.longest)
        if not (queries.is_possible and keys.is_possible):
            return None
        if len(query) == 3:
            pairs = packed_pairs(queries, keys, False, None)
        elif queries.sequences in query[:2] and keys.sequences in key[:2]:
            lengths = queries.tokens // queries.sequences, keys.tokens // keys.sequences
            pairs = dense_pairs(queries.sequences, *lengths, False, None)
        else:
            return None
        moved = attention_bytes(query, value, inputs.dtype(tensors[0]), sum(map(inputs.size, tensors[1:])))
        return attention_cost(pairs.under_hidden_mask(), query[-2], (query[-1], value[-1]), moved, self.backward)

    def precision(self, inputs: Inputs) -> str | None:
        return next((short_name(inputs.dtype(position)) for position in _matrices(inputs, 3)), None)


class EngineGemm(MatrixFormula, kw_only=True, frozen=True):
    """The op of older releases. It follows cuBLAS, so the weight comes first and is [N, K] if transposed."""

    weight: int
    transposed: int
    activation: int
    output: int

    def cost(self, inputs: Inputs) -> MatrixCost | None:
        weight, activation, output = map(inputs.shape, (self.weight, self.activation, self.output))
        if len(weight) != 2 or not output:
            return None
        columns, inner = weight if inputs.value(self.transposed) in ("1", "True") else reversed(weight)
        if prod(activation) * columns != prod(output) * inner:
            return None
        flops, moved = 2 * prod(output) * inner, sum(map(inputs.size, (self.weight, self.activation, self.output)))
        return MatrixCost(flops, flops, moved, aligned=is_aligned(inner, columns), width=inner)

    def precision(self, inputs: Inputs) -> str | None:
        stored = short_name(inputs.dtype(self.weight))
        return "fp8" if stored == "uint8" else stored  # it keeps fp8 values in plain bytes
