"""FLOPs of Inductor's templates, from the buffers that they got.

A template's name lists the ops around it as well as its own, so its buffers say what it is. They are any bias, the
operands, whatever was fused in, and the output. Each comes in the view that its producer had, a slice as the whole
buffer, and one that is used twice only once. The last three numbers are the grid.

The dimensions are those that fit the operands and the output, and are unknown if none or several do, as for x @ x.T.
Two slices look like whole operands and count as such, unless speeds.py refutes that.
"""

from itertools import combinations
from math import prod
from typing import NamedTuple

from msgspec.structs import replace

from analyze.costs.flex import block_mask_position, flex_cost
from analyze.costs.gemm import is_aligned
from analyze.costs.matrix import MatrixCost, MatrixFormula
from analyze.model.dtypes import element_bytes, is_floating, short_name
from analyze.model.inputs import Inputs

# Beyond these the search would be slow, and its answer seldom the only one.
_MOST_BUFFERS = 16
_MOST_AXES = 7
_GRID_AXES = 3

Shape = list[int]


class _Product(NamedTuple):
    batch: int
    rows: int
    inner: int
    columns: int
    operands: tuple[int, ...]  # their positions; four for a sum of two products

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.rows * self.inner * self.columns


class Template(MatrixFormula, kw_only=True, frozen=True):
    is_generated = True
    work_class: str = "gemm"  # as its name suggests
    may_be_batched: bool = False
    is_grouped: bool = False
    may_convolve: bool = False
    stated: int | None = None  # Inductor's own count, written under TORCHINDUCTOR_BENCHMARK_KERNEL=1

    def with_stated(self, flops: int) -> "Template":
        return replace(self, stated=flops)

    def precision(self, inputs: Inputs) -> str | None:
        matrices = [position for position in inputs.tensors() if len(inputs.shape(position)) > 1]
        return _arithmetic(inputs, tuple(matrices[:2]))

    def cost(self, inputs: Inputs) -> MatrixCost | None:
        if (mask := block_mask_position(inputs)) is not None:
            return flex_cost(inputs, mask)  # Inductor's count of it is none, or follows another convention
        positions = inputs.tensors()
        if positions and _is_workspace(inputs, positions[-1]):
            positions.pop()
        if not positions or not all(prod(inputs.shape(position)) for position in positions):
            return None
        moved = sum(map(inputs.size, positions))
        if self.may_convolve and (cost := _convolution(inputs, positions, moved)):
            return cost
        work_class = "convolution" if self.work_class == "convolution" else "gemm"  # a 1×1 convolution is a product
        found, outputs = self._product(inputs, positions), prod(inputs.shape(positions[-1]))
        # Inductor knows of slices, but it counts only one op, and that can be the one that made an operand.
        stated = self.stated if self.stated and self.stated % (2 * outputs) == 0 else None
        if stated and (found is None or (len(found.operands) == 2 and stated < found.flops)):
            return MatrixCost(stated, stated, moved, work_class=work_class) if self.work_class != "attention" else None
        if found is None and self._batches(inputs, inputs.shape(positions[-1])) == {1} and not self.is_grouped:
            found = _sliced_product(inputs, positions)
            if found:
                size = element_bytes(inputs.dtype(found.operands[0])) or 0
                moved = (found.rows + found.columns) * found.inner * size + inputs.size(positions[-1])
        if found is None:
            return None
        return MatrixCost(
            found.flops,
            found.flops,
            moved,
            aligned=is_aligned(found.rows, found.inner, found.columns),
            width=found.inner,
            work_class=work_class,
            precision=_arithmetic(inputs, found.operands),
        )

    def _product(self, inputs: Inputs, positions: list[int]) -> _Product | None:
        shapes = {position: inputs.shape(position) for position in positions}
        if len(shapes) > _MOST_BUFFERS or max(map(len, shapes.values())) > _MOST_AXES:
            return None
        if self.is_grouped:  # each row meets one group's matrix, so the work is that of one
            groups = [shape for position, shape in shapes.items() if short_name(inputs.dtype(position)) == "int32"]
            shapes = {
                at: shape[1:] if len(shape) == 3 and shape[:1] in groups else shape for at, shape in shapes.items()
            }
        output = shapes.pop(positions[-1])
        found = [
            product
            for batch in self._batches(inputs, output)
            for pair in combinations(shapes, 2)
            for product in _products(shapes, pair, output, batch)
        ]
        if len({product.batch for product in found}) > 1:
            return None
        first, second = (
            [product for product in found if product.operands == tuple(positions[start : start + 2])]
            for start in (0, 2)
        )
        if first and second and len({inputs.dtype(position) for position in positions[:4]}) == 1:
            return _sum_of_two(first[0], second[0], shapes, output)
        found = first or found
        return found[0] if len({product.flops for product in found}) == 1 else None

    def _batches(self, inputs: Inputs, output: Shape) -> set[int]:
        grid = [inputs.integer(position) for position in range(len(inputs.dims))[-_GRID_AXES:]]
        sizes = [size for size in grid if size]
        if len(sizes) == _GRID_AXES and not self.is_grouped:
            return {sizes[1] * sizes[2]}
        # Older releases do not record the grid.
        return {1, output[0]} if (self.may_be_batched or self.is_grouped) and len(output) > 2 else {1}


def _is_workspace(inputs: Inputs, position: int) -> bool:
    """Persistent templates keep their tensor descriptors in one, after the output."""
    return len(inputs.shape(position)) == 1 and short_name(inputs.dtype(position)) == "uint8"


def _sizes_within(shape: Shape) -> set[int]:
    """What one side of a matrix can be, if the buffer is a view of it."""
    return {prod(axes) for count in range(len(shape) + 1) for axes in combinations(shape, count)}


def _products(shapes: dict[int, Shape], pair: tuple[int, int], output: Shape, batch: int) -> list[_Product]:
    """The ways in which two buffers can be the operands. In a batch, one of them may be shared."""
    left, right = (shapes[position] for position in pair)
    sides, found = _sizes_within(output), []
    shown = (_sizes_within(left), _sizes_within(right))
    for rows in sorted(sides):
        columns, rest = divmod(prod(output), batch * rows)
        if rest or columns not in sides:
            continue
        for left_count, right_count in {(batch, batch), (batch, 1), (1, batch)}:
            inner, rest = divmod(prod(left), left_count * rows)
            # A batch often splits an axis into heads, so there one operand that shows the inner size is enough.
            is_shown = (any if batch > 1 else all)(inner in sizes for sizes in shown)
            if not rest and inner > 1 and is_shown and prod(right) == right_count * inner * columns:
                found.append((left_count != right_count, _Product(batch, rows, inner, columns, pair)))
    return [product for shares, product in found if not shares] or [product for _, product in found]


def _sliced_product(inputs: Inputs, positions: list[int]) -> _Product | None:
    """One operand is a slice of a larger buffer. The other shows the inner size, if no third matrix clouds that."""
    output = inputs.shape(positions[-1])
    operands = tuple(position for position in positions[:-1] if len(inputs.shape(position)) > 1)
    shapes = [inputs.shape(position) for position in operands]
    if len(operands) != 2 or len(set(map(inputs.dtype, operands))) > 1 or max(map(len, shapes)) > _MOST_AXES:
        return None
    rows, columns = prod(output[:-1]), output[-1]
    inners = {
        prod(whole) // side
        for whole, larger in (shapes, shapes[::-1])
        for side, other_side in ((rows, columns), (columns, rows))
        if side in _sizes_within(whole) and prod(larger) * side > prod(whole) * other_side and prod(whole) > side
    }
    if len(inners) != 1 or prod(output) in map(prod, shapes):  # one of the output's size may be what an epilogue adds
        return None
    return _Product(1, rows, inners.pop(), columns, operands)


def _sum_of_two(first: _Product, second: _Product, shapes: dict[int, Shape], output: Shape) -> _Product | None:
    """Inductor has a template for a·b + c·d. Buffers of the output's size may instead be what an epilogue adds."""
    if all(prod(shapes[position]) == prod(output) for position in second.operands):
        return None
    return first._replace(inner=first.inner + second.inner, operands=first.operands + second.operands)


def _arithmetic(inputs: Inputs, operands: tuple[int, ...]) -> str | None:
    """Operands of two types meet through a fused cast: quantised weights are widened, and fp32 ones narrowed."""
    dtypes = {inputs.dtype(position) for position in operands}
    halves = {dtype for dtype in dtypes if is_floating(dtype) and element_bytes(dtype) == 2}
    precisions = {short_name(dtype) for dtype in halves or dtypes}
    return precisions.pop() if len(precisions) == 1 else None


def _convolution(inputs: Inputs, positions: list[int], moved: int) -> MatrixCost | None:
    """The image is [batch, channels, *sides] and the weight [out, in per group, *kernel]."""
    if len(positions) < 3:
        return None
    image, weight, output = (inputs.shape(position) for position in (*positions[:2], positions[-1]))
    if not len(image) == len(weight) == len(output) > 2 or output[:2] != [image[0], weight[0]] or image[1] % weight[1]:
        return None
    flops = 2 * prod(output) * prod(weight[1:])
    return MatrixCost(flops, flops, moved, width=weight[1] if image[1] > 1 else None, work_class="convolution")
