"""What every formula for a GEMM, convolution or attention op shares.

A multiply-add is 2; bias, scaling and softmax count as 0. A formula's integer fields are positions among the inputs,
unless it says otherwise.
"""

from typing import NamedTuple

from msgspec import Struct

from analyze.model.dtypes import element_bytes, short_name
from analyze.model.inputs import Inputs

LEAST_OUTPUT_BYTES = 2  # a product of narrower types is written in half precision


class MatrixCost(NamedTuple):
    flops: int  # as MFU counts them
    executed: int | None  # as the kernel runs them; None if a mask that the trace does not show decides that
    bytes: int | None  # read and written, if each element is touched once
    aligned: bool = True  # the dimensions of a GEMM are multiples of 8
    masked: bool = False  # attention has an explicit mask
    width: int | None = None  # features or channels that each output sums over
    rows: int | None = None  # of a GEMM with a weight, or attention's queries: the tokens that it works on
    stored: int | None = None  # bytes of that weight, or of attention's keys and values
    sequences: int | None = None  # of attention
    keys: int | None = None  # that those sequences have together
    written: int | None = None  # bytes of the output, for an autograd function, which may cast only its inputs
    bounds: tuple[int, int] | None = None  # the least and most that `flops` can be, where it is an estimate
    # Where only working out the cost shows them, these replace the formula's own.
    work_class: str | None = None
    precision: str | None = None


class MatrixFormula(Struct, frozen=True):
    """A formula's fields are what names/formulas.toml can set. One may take the place of an attribute here."""

    work_class = "gemm"
    is_building_block = False  # inside an op of another name, it does not say what that one did
    defers = False  # matrix ops inside it say better what ran
    does_more = False  # it launches other work too, so only kernels of its class are its time
    is_overruling = False  # it counts, whatever ops are inside it
    is_function = False  # an autograd function, which costs/functions.py settles
    is_generated = False  # a kernel of Inductor's, whose name does not show its precision
    backward = False

    def cost(self, inputs: Inputs) -> MatrixCost | None:
        """None if the inputs do not show it."""
        return None

    def precision(self, inputs: Inputs) -> str | None:
        """The arithmetic that sets the peak."""
        return short_name(inputs.dtype(0))

    def with_stated(self, flops: int) -> "MatrixFormula":
        """With the count that the compiler wrote on the op, for a formula that has a use for it."""
        return self


def in_bytes(elements: int, dtype: str) -> int | None:
    size = element_bytes(dtype)
    return elements * size if size else None
