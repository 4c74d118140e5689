"""Estimate the bytes that an op without FLOPs moves: each input read once, and each output written once.

The trace lacks outputs, so the formulas differ in how they infer them.
"""

from itertools import zip_longest
from math import prod

from msgspec import Struct

from analyze.model.dtypes import element_bytes
from analyze.model.inputs import Inputs

Tensor = tuple[list[int], int]  # its shape, and the bytes of one element


class TrafficFormula(Struct, frozen=True):
    is_generated = False  # for a kernel of Inductor's, which may touch only some of each buffer

    def bytes_moved(self, inputs: Inputs) -> int | None:
        """None without tensors, or with lists of them, which the profiler cuts short."""
        tensors = [
            (inputs.shape(position), size)
            for position in inputs.tensors()
            if (size := element_bytes(inputs.dtype(position)))
        ]
        if not tensors or "TensorList" in inputs.types:
            return None
        return sum(prod(shape) * size for shape, size in tensors) + self._output_bytes(tensors)

    def _output_bytes(self, tensors: list[Tensor]) -> int:
        """By default the output is among the inputs, or too small to count."""
        return 0


class Generated(TrafficFormula, kw_only=True, frozen=True):
    """Inductor passes every buffer, and then the sizes of the loops."""

    is_generated = True
    picks: bool = False  # it reads or writes chosen rows, so no more of a buffer than one element an iteration

    def bytes_moved(self, inputs: Inputs) -> int | None:
        loops = [size for position in range(len(inputs.dims)) if (size := inputs.integer(position))]
        if not (self.picks and loops):
            return super().bytes_moved(inputs)
        return sum(
            min(inputs.size(position), prod(loops) * (element_bytes(inputs.dtype(position)) or 0))
            for position in inputs.tensors()
        )


class SameShape(TrafficFormula, frozen=True):
    """The output is like the first input."""

    def _output_bytes(self, tensors: list[Tensor]) -> int:
        shape, size = tensors[0]
        return prod(shape) * size


class Broadcast(TrafficFormula, frozen=True):
    """The output has the inputs' broadcast shape, and their widest type."""

    def _output_bytes(self, tensors: list[Tensor]) -> int:
        return _broadcast_elements(tensors) * max(size for _, size in tensors)


class Comparison(TrafficFormula, frozen=True):
    """The output has the inputs' broadcast shape, and one byte for each element."""

    def _output_bytes(self, tensors: list[Tensor]) -> int:
        return _broadcast_elements(tensors)


def _broadcast_elements(tensors: list[Tensor]) -> int:
    sizes_by_axis = zip_longest(*(reversed(shape) for shape, _ in tensors), fillvalue=1)
    return prod(map(max, sizes_by_axis))
