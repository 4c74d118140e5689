"""The shapes of a model's weights, by which it is known again in another trace."""

from collections import Counter
from math import prod
from typing import NamedTuple

from analyze.analysis.metrics.operands import SURE_ROLES, Operand, Shape
from analyze.model.vocabulary import ALIGNED_ELEMENTS

_MOST_PADDING = 256  # elements that one adds to a dimension to align it
_MOST_MISSING = 0.25  # of the likely shapes; data may be among them, and that changes with the batch


class WeightShapes(NamedTuple):
    """A matrix has its dimensions in order of size, since ops transpose it."""

    sure: set[Shape]
    likely: set[Shape]  # with those of bare products, which the compiler may have padded
    stored: set[Shape]  # the sure ones, and all arguments of compiled code
    possible: set[Shape]

    def are_in(self, other: "WeightShapes") -> bool:
        """With or without padding."""
        missing = {
            shape
            for shape in self.likely - other.possible
            if not any(_is_padded(shape, one) or _is_padded(one, shape) for one in other.possible)
        }
        return not missing & self.sure and len(missing) <= _MOST_MISSING * len(self.likely)

    def padded_in(self, other: "WeightShapes") -> tuple[Shape, Shape] | None:
        """The largest that the other model has only with padding, before and after."""
        gone, came = self.stored - other.stored, other.stored - self.stored
        gone = gone & self.sure if self.sure else gone
        pairs = ((old, new) for old in gone for new in came if _is_padded(old, new))
        return max(pairs, key=lambda pair: (prod(pair[0]), pair), default=None)


def weight_shapes(steps: list[list[Operand]]) -> WeightShapes:
    """Those of every step, which leaves out data of changing shapes, and a model that only evaluates."""
    of_steps = [_shapes_of(set(operands)) for operands in steps if operands] or [_shapes_of(set())]
    return WeightShapes(*(set.intersection(*shapes) for shapes in zip(*of_steps, strict=True)))


def has_fp32_weights(step: list[Operand]) -> bool | None:
    """Inside compiled code, ops take the casts, so the arguments of the largest function decide."""
    compiled = sorted((one for one in step if one.role == "compiled" and one.floats), key=lambda one: one.weight)
    deciding = compiled[-1:] or step
    return 2 * sum(one.has_fp32_weight for one in deciding) > len(deciding) if deciding else None


def _shapes_of(operands: set[Operand]) -> WeightShapes:
    sure = {_in_order(one.weight) for one in operands if one.role in SURE_ROLES}
    stored = sure | {_in_order(shape) for one in operands if one.role == "compiled" for shape in one.floats}
    products = {_in_order(one.weight) for one in operands if one.multiplies and min(one.weight) > 1}
    likely = sure | products or {shape for shape in stored if len(shape) == 2}  # a replay has only arguments
    tables = {_in_order(shape) for one in operands for shape in one.floats}
    return WeightShapes(sure, likely, stored, stored | likely | tables)


def has_chunked_head(step: list[Operand]) -> bool | None:
    """Whether the largest matrix, which in a language model is the head, takes the tokens part by part."""
    layers = [one for one in step if one.multiplies and len(one.weight) == 2]
    if not layers:
        return None
    head = _in_order(max((one.weight for one in layers), key=prod))
    parts = [one.rows for one in layers if _in_order(one.weight) == head]
    tokens = Counter(one.rows for one in layers if _in_order(one.weight) != head).most_common(1)
    return 2 * max(parts) <= tokens[0][0] + 1 and sum(parts) > tokens[0][0] / 2 if tokens else None


def _in_order(shape: Shape) -> Shape:
    return tuple(sorted(shape)) if len(shape) == 2 else shape


def _is_padded(old: Shape, new: Shape) -> bool:
    if len(old) != len(new) or old == new:
        return False
    changed = ((before, after) for before, after in zip(old, new, strict=True) if before != after)
    return all(
        before % ALIGNED_ELEMENTS
        and not after % ALIGNED_ELEMENTS
        and 0 < after - before < min(_MOST_PADDING, before + ALIGNED_ELEMENTS)
        for before, after in changed
    )
