"""FLOPs of one matrix product, from its input shapes."""

from dataclasses import dataclass, replace
from math import prod

from analyze.costs.matrix import MatrixCost, MatrixFormula, in_bytes
from analyze.model.dtypes import element_bytes, is_complex, short_name, values_per_element
from analyze.model.inputs import Inputs

_ALIGNMENT = 8  # elements: tensor cores load 16 bytes of half precision at a time
_PACKED_BITS = (2, 3, 4, 8)  # of one quantised weight
_LEAST_OUTPUT_BYTES = 2  # a product of narrower types is written in half precision


def is_aligned(*sizes: int) -> bool:
    return all(size % _ALIGNMENT == 0 or size == 1 for size in sizes)


@dataclass(frozen=True, kw_only=True)
class Matmul(MatrixFormula):
    """Any of [K], [M,K] or [G,M,K] times [K], [K,N] or [G,K,N]. Groups multiply the work only if both have them."""

    work_class = "gemm"
    left: int
    right: int
    is_building_block: bool = False

    def cost(self, inputs: Inputs) -> MatrixCost | None:
        left, right, dtype = inputs.shape(self.left), inputs.shape(self.right), inputs.dtype(self.left)
        if not left or not right or is_complex(dtype):  # libraries differ in how they multiply those
            return None
        groups = left[0] if len(left) == len(right) == 3 else 1
        rows = left[-2] if len(left) > 1 else 1
        inner = left[-1] * values_per_element(dtype)
        columns = right[-1] if len(right) > 1 else 1
        outputs = groups * rows * columns
        flops, moved = 2 * outputs * inner, in_bytes(prod(left) + prod(right) + outputs, dtype)
        cost = MatrixCost(flops, flops, moved, aligned=is_aligned(rows, inner, columns), width=inner)
        # A stack of matrices is no weight, or else that of experts, of which some may get no token.
        return replace(cost, rows=rows, stored=in_bytes(prod(right), dtype)) if len(right) == 2 else cost

    def precision(self, inputs: Inputs) -> str | None:
        return short_name(inputs.dtype(self.left))


class UnknownGemm(MatrixFormula):
    work_class = "gemm"

    def cost(self, inputs: Inputs) -> None:
        return None


@dataclass(frozen=True, kw_only=True)
class Linear(MatrixFormula):
    """Activations [..., K] times a weight of K·N values in any layout, computed in the activations' type.

    Libraries reorder their arguments between releases, so a weight of another size makes the cost unknown.
    """

    work_class = "gemm"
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
        written = rows * columns * max(size, _LEAST_OUTPUT_BYTES)
        stored += inputs.size(self.scales)
        flops, moved = 2 * rows * inner * columns, prod(activation) * size + stored + written
        return MatrixCost(flops, flops, moved, is_aligned(inner, columns), width=inner, rows=rows, stored=stored)


class Marlin(Linear):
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
