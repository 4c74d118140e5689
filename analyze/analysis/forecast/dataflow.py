"""Which tensors of an fp32 forward pass autocast would leave in 16 bits, and which it would cast.

The trace does not link an op's result to the ops that read it. So a tensor is known by its number of elements, and is
taken to be the last one of that size to be made.
"""

from collections.abc import Iterable, Iterator
from math import prod
from typing import Literal, NamedTuple

from analyze.model.dtypes import short_name
from analyze.model.inputs import Inputs

# What autocast does to an op: it casts its arguments to 16 bits or to fp32, or leaves it the type that they give it.
Policy = Literal["lowers", "raises", "promotes", "follows_first"]


class Call(NamedTuple):
    policy: Policy
    inputs: Inputs
    weights: range  # the positions of its parameters


class Outcome(NamedTuple):
    is_half: bool  # it computes in 16 bits
    data_casts: list[int]  # the elements of each activation that is cast for it
    weight_casts: list[int]


def outcomes(calls: Iterable[Call]) -> Iterator[Outcome]:
    tensors = _TensorTypes()
    for call in calls:
        floats = [place for place in call.inputs.tensors() if short_name(call.inputs.dtype(place)) == "fp32"]
        data = [prod(call.inputs.shape(place)) for place in floats if place not in call.weights]
        weights = [prod(call.inputs.shape(place)) for place in floats if place in call.weights]
        is_half = tensors.read(data, by_matrix_op=call.policy == "lowers")
        if call.policy == "lowers":
            casts = [size for size, half in zip(data, is_half, strict=True) if not half]
            outcome = Outcome(bool(floats), casts, weights)
        elif call.policy == "raises":
            outcome = Outcome(False, [size for size, half in zip(data, is_half, strict=True) if half], [])
        else:
            outcome = Outcome(bool(data) and all(is_half[: 1 if call.policy == "follows_first" else None]), [], [])
        if floats:
            tensors.write(data, outcome.is_half, by_matrix_op=call.policy == "lowers")
        yield outcome


class _TensorTypes:
    def __init__(self) -> None:
        self._is_half: dict[int, bool] = {}  # of the last one of each size
        self._full_sizes: set[int] = set()  # those that have been made in fp32, as a residual stream is
        self._last_is_half = False
        self._multiplied: list[int] | None = None  # what the last op read, if its result is of a size not yet known

    def read(self, sizes: list[int], by_matrix_op: bool) -> list[bool]:
        if self._multiplied is not None and sizes:
            # Several products in a row of one size read the same tensor, as queries, keys and values do.
            if not (by_matrix_op and sizes == self._multiplied):
                self._is_half[max(sizes)] = True
            self._multiplied = None
        if sizes:  # a new size is a slice of the last result
            self._is_half.setdefault(max(sizes), self._last_is_half)
        return [
            size not in self._full_sizes
            if size in sizes[:place] and not by_matrix_op
            else self._is_half.get(size, False)
            for place, size in enumerate(sizes)
        ]

    def write(self, read: list[int], is_half: bool, by_matrix_op: bool) -> None:
        self._last_is_half = is_half
        if by_matrix_op:
            self._multiplied = read
        elif read:
            self._is_half[max(read)] = is_half
            if not is_half:
                self._full_sizes.add(max(read))
