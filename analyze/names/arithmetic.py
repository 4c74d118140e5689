"""Arithmetic on an op's inputs, as a rules file writes it. It is parsed, checked and walked: nothing is executed.

An evaluator such as simpleeval finds a mistake only when a call reaches it, and computes 999999 ** 999999. Here a
formula is refused when its file is read, and every number in it is bounded.
"""

import ast
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from analyze.model.inputs import Inputs
from analyze.model.layout import LARGEST

# With no loops, these bound the time and memory that a formula can take.
_LONGEST_TEXT = 500
_DEEPEST = 64
_HIGHEST_POWER = 8
_LARGEST_STEP = 1e36

_OPERATORS: dict[type[ast.operator], Callable[[Any, Any], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}
_ALLOWED = (
    "Use numbers, + - * / // % **, dim(input, axis), numel(input), nbytes(input), value(input), min, max and ceil."
)


class MisfitError(Exception):
    """The inputs lack what a formula reads, or give it no sensible result."""


def _tensor(inputs: Inputs, position: int) -> list[int]:
    if not inputs.dims:
        raise MisfitError("the trace has no shapes for it")
    if not (shape := inputs.shape(position)):
        raise MisfitError(f"input {position} is no tensor with a shape")
    return shape


def _dim(inputs: Inputs, position: int, axis: int) -> int:
    shape = _tensor(inputs, position)
    if not -len(shape) <= axis < len(shape):
        raise MisfitError(f"input {position} has no axis {axis}")
    return shape[axis]


def _numel(inputs: Inputs, position: int) -> int:
    return math.prod(_tensor(inputs, position))


def _nbytes(inputs: Inputs, position: int) -> int:
    if _numel(inputs, position) and not inputs.size(position):
        raise MisfitError(f"the size of input {position}'s type is unknown")
    return inputs.size(position)


def _value(inputs: Inputs, position: int, index: int | None = None) -> float:
    words = inputs.value(position).strip("[]").split(",")
    try:
        (word,) = words if index is None else [words[index]]
        number = float({"True": "1", "False": "0"}.get(word.strip(), word))
    except (ValueError, IndexError):
        what = "no number" if index is None else f"no list with a number at {index}"
        raise MisfitError(f"input {position} is {what}") from None
    return int(number) if number.is_integer() else number


# Each with the numbers of arguments that it takes, and how it is written.
_READERS: dict[str, tuple[Callable[..., float], tuple[int, ...], str]] = {
    "dim": (_dim, (2,), "dim(0, -1)"),
    "numel": (_numel, (1,), "numel(0)"),
    "nbytes": (_nbytes, (1,), "nbytes(0)"),
    "value": (_value, (1, 2), "value(2), or value(2, 0) for a list"),
}
_FUNCTIONS: dict[str, tuple[Callable[..., float], range, str]] = {
    "min": (min, range(2, _LONGEST_TEXT), "min(dim(0, 0), 128)"),
    "max": (max, range(2, _LONGEST_TEXT), "max(dim(0, 0), 128)"),
    "ceil": (math.ceil, range(1, 2), "ceil(dim(0, 0) / 128)"),
}

_Term = Callable[[Inputs], float]


class Arithmetic(NamedTuple):
    text: str
    where: str  # for people: the file, the rule and the key
    term: _Term

    def of(self, inputs: Inputs) -> int:
        try:
            result = self.term(inputs)
            if not 0 <= result < LARGEST:
                raise MisfitError(f"the result is {result:.3g}")
        except MisfitError as error:
            raise MisfitError(f"{self.where}: {error}") from None
        except ZeroDivisionError:
            raise MisfitError(f"{self.where}: it divides by 0") from None
        return round(result)


def parse(text: str, where: str) -> Arithmetic:
    """A ValueError's message goes on from the formula's name, and ends with a remedy."""
    text = " ".join(text.split())
    if len(text) > _LONGEST_TEXT:
        raise ValueError(f"is longer than {_LONGEST_TEXT} characters. Shorten it.")
    try:
        tree = ast.parse(text, mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ValueError(f"is not arithmetic: {text!r}. Check its brackets. {_ALLOWED}") from None
    return Arithmetic(text, where, _term(tree.body, 0))


def _term(node: ast.expr, depth: int) -> _Term:
    if depth > _DEEPEST:
        raise ValueError(f"has more than {_DEEPEST} steps in a row. Shorten it.")
    if (number := _number(node)) is not None:
        return lambda _: _bounded(number)
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        negated = _term(node.operand, depth + 1)
        return lambda inputs: -negated(inputs)
    if isinstance(node, ast.BinOp) and (apply := _OPERATORS.get(type(node.op))):
        if isinstance(node.op, ast.Pow) and _number(node.right) not in range(_HIGHEST_POWER + 1):
            raise ValueError(f"has the power {ast.unparse(node.right)}. Write a whole number up to {_HIGHEST_POWER}.")
        left, right = _term(node.left, depth + 1), _term(node.right, depth + 1)
        return lambda inputs: _bounded(apply(left(inputs), right(inputs)))
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and not node.keywords:
        if node.func.id in _READERS:
            return _reading(node, *_READERS[node.func.id])
        if node.func.id in _FUNCTIONS:
            function, counts, example = _FUNCTIONS[node.func.id]
            if len(node.args) not in counts:
                raise ValueError(f"has {ast.unparse(node)}. Write it like {example}.")
            terms = [_term(argument, depth + 1) for argument in node.args]
            return lambda inputs: function(*(term(inputs) for term in terms))
    raise ValueError(f"has {ast.unparse(node)!r}, which is not allowed. {_ALLOWED}")


def _reading(call: ast.Call, read: Callable[..., float], counts: tuple[int, ...], example: str) -> _Term:
    places = [_number(argument) for argument in call.args]
    if len(places) not in counts or not all(isinstance(place, int) for place in places) or (places[0] or 0) < 0:
        raise ValueError(f"has {ast.unparse(call)}. Write it like {example}, with whole numbers; inputs count from 0.")
    return lambda inputs: _bounded(read(inputs, *places))


def _number(node: ast.expr) -> float | None:
    sign = 1
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        sign, node = -1, node.operand
    value = node.value if isinstance(node, ast.Constant) else None
    return sign * value if isinstance(value, int | float) and not isinstance(value, bool) else None


def _bounded(number: float) -> float:
    if not abs(number) < _LARGEST_STEP:  # nor is it NaN
        raise MisfitError("a number in it grows too large")
    return number
