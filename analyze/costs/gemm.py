"""FLOPs of one matrix product, from its input shapes."""

from collections.abc import Sequence
from math import prod

from analyze.costs.matrix import LEAST_OUTPUT_BYTES, MatrixCost, MatrixFormula, in_bytes
from analyze.model.dtypes import element_bytes, is_complex, numbered_type, short_name, stored_bytes, values_per_element
from analyze.model.inputs import Inputs

_ALIGNMENT = 8  # elements: tensor cores load 16 bytes of half precision at a time
_PACKED_BITS = (2, 3, 4, 8)  # of one quantised weight
_ZEROS = ("0", "0.", "0.0", "False")  # as the profiler writes a scalar


def is_aligned(*sizes: int) -> bool:
    return all(size % _ALIGNMENT == 0 or size == 1 for size in sizes)


class _Gemm(MatrixFormula, kw_only=True, frozen=True):
    """The trace has no outputs, so their type comes from an argument, or else from what the op always writes."""

    output: int | None = None  # a buffer that it is given to write to
    out_type: Sequence[int] = ()  # where a dtype may be; releases move it
    writes: str | None = None  # the short name of its type without either

    def _output_bytes(self, inputs: Inputs, usual: int) -> int:
        """Of one element."""
        given = (numbered_type(inputs.integer(position)) for position in self.out_type)
        short = short_name(inputs.dtype(self.output)) or next(filter(None, given), self.writes)
        return stored_bytes(short) if short else usual


class Matmul(_Gemm, kw_only=True, frozen=True):
    """Any of [K], [M,K] or [G,M,K] times [K], [K,N] or [G,K,N]. Groups multiply the work only if both have them."""

    left: int
    right: int
    addend: int | None = None  # beta, which follows the operands, multiplies it
    also_reads: Sequence[int] = ()  # scales and a bias
    offsets: int | None = None  # where the groups end in a grouped product
    sums_batch: bool = False
    is_building_block: bool = False

    def cost(self, inputs: Inputs) -> MatrixCost | None:
        left, right, dtype = inputs.shape(self.left), inputs.shape(self.right), inputs.dtype(self.left)
        if not left or not right or is_complex(dtype):  # libraries differ in how they multiply those
            return None
        groups = left[0] if len(left) == len(right) == 3 else 1
        rows = left[-2] if len(left) > 1 else 1
        inner = left[-1] * values_per_element(dtype)
        columns = right[-1] if len(right) > 1 else 1
        flops, offsets = 2 * groups * rows * columns * inner, inputs.shape(self.offsets)
        if offsets and len(left) == len(right) == 2:  # a weight's gradient: each group has a part of K, and an output
            groups = offsets[0]
        moved = self._bytes(inputs, rows * columns * (1 if self.sums_batch else groups))
        cost = MatrixCost(flops, flops, moved, aligned=is_aligned(rows, inner, columns), width=inner)
        if len(left) == 2 and len(right) == 1:  # a weight times one token
            return cost._replace(rows=1, stored=in_bytes(prod(left), dtype))
        if len(right) == 2 and not offsets:
            return cost._replace(rows=rows, stored=in_bytes(prod(right), inputs.dtype(self.right)))
        return cost  # a stack of matrices is no weight, or else that of experts, of which some may get no token

    def precision(self, inputs: Inputs) -> str | None:
        return short_name(inputs.dtype(self.left))

    def _bytes(self, inputs: Inputs, outputs: int) -> int | None:
        dtype = inputs.dtype(self.left)
        if not (size := element_bytes(dtype)):
            return None
        written = self._output_bytes(inputs, LEAST_OUTPUT_BYTES if values_per_element(dtype) > 1 else size)
        read = [self.left, self.right, *self.also_reads]
        if self.addend is not None:
            beta = self.right + 1
            if inputs.integer(beta + 2) is not None and (short := numbered_type(inputs.integer(beta))):
                written, beta = stored_bytes(short), beta + 1  # the overload with a dtype before beta and alpha
            if inputs.value(beta) not in _ZEROS:
                read.append(self.addend)
        return sum(map(inputs.size, read)) + outputs * written


class Linear(_Gemm, kw_only=True, frozen=True):
    """Activations [..., K] times a weight of K·N values in any layout, computed in the activations' type.

    Libraries reorder their arguments between releases, so a weight of another size makes the cost unknown.
    """

    defers = does_more = True
    activation: int = 0
    weight: int = 1
    scales: int | None = None
    columns: int = 1  # a tensor, or a list of sizes, that shows N...
    axis: int = 0  # ...on this axis
    is_packed: bool = False  # an element of the weight holds several values
    is_fp4: bool = False  # both operands are bytes that hold two values, whatever their type says

    def cost(self, inputs: Inputs) -> MatrixCost | None:
        sizes = inputs.shape(self.columns) or inputs.integers(self.columns)
        columns = sizes[self.axis] if -len(sizes) <= self.axis < len(sizes) else 0
        return self._product(inputs, self.weight, columns)

    def precision(self, inputs: Inputs) -> str | None:
        return "fp4" if self.is_fp4 else short_name(inputs.dtype(self.activation))

    def _product(self, inputs: Inputs, weight: int, columns: int) -> MatrixCost | None:
        activation, size = inputs.shape(self.activation), element_bytes(inputs.dtype(self.activation))
        if not activation or not size or columns < 1 or not (stored := inputs.size(weight)):
            return None
        rows, inner = prod(activation[:-1]), activation[-1] * (2 if self.is_fp4 else 1)
        if self.is_packed:
            fits = any(8 * stored == bits * inner * columns for bits in _PACKED_BITS)
        else:
            fits = prod(inputs.shape(weight)) == activation[-1] * columns
        if not fits:
            return None
        written = rows * columns * self._output_bytes(inputs, max(size, LEAST_OUTPUT_BYTES))
        stored += inputs.size(self.scales)
        flops, moved = 2 * rows * inner * columns, prod(activation) * size + stored + written
        return MatrixCost(flops, flops, moved, is_aligned(inner, columns), width=inner, rows=rows, stored=stored)


class Marlin(Linear, frozen=True):
    """Nearly every release moves its arguments. M, N and K stay in a row, and the weight is the first int32 matrix."""

    def cost(self, inputs: Inputs) -> MatrixCost | None:
        activation = inputs.shape(self.activation)
        matrices = [position for position in inputs.tensors() if len(inputs.shape(position)) == 2]
        weight = next((position for position in matrices if short_name(inputs.dtype(position)) == "int32"), None)
        if len(activation) != 2 or weight is None:
            return None
        for position in reversed(range(len(inputs.values))):
            rows, columns, inner = (inputs.integer(position + offset) for offset in range(3))
            if columns and [rows, inner] == activation:
                return self._product(inputs, weight, columns)
        return None
