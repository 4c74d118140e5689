"""The data that the forward passes give to the model's weights, op by op."""

from math import prod
from typing import NamedTuple

import numpy as np

from analyze.analysis.scope import Scope, once_for_steps
from analyze.known.batches import batch_roles
from analyze.model.dtypes import is_floating, short_name
from analyze.model.indices import Index, as_index, exists
from analyze.model.inputs import Inputs
from analyze.model.layout import NEVER

Shape = tuple[int, ...]

COMPILED = ("compiled", "compiled_lookup")
SURE_ROLES = ("lookup", "linear", "convolution")  # of a weight; a bare product may be one of two activations
_DATA_AND_WEIGHT = {"lookup": (1, 0), "product_with_bias": (1, 2)}  # their positions, where those are not 0 and 1
_OF_SEQUENCES = ("attention", "softmax", "other_attention")
_INDEX_TYPES = ("int64", "int32")


class Operand(NamedTuple):
    role: str  # as in names/batches.toml
    weight: Shape  # it tells one layer from another. For compiled code, the number of its tensors does
    data: Shape = ()  # for a lookup, the indices
    width: int = 0  # of one row of the data, or of a lookup's result
    # Compiled code has only a list of arguments, with weights and data in any order.
    integers: tuple[Shape, ...] = ()
    floats: tuple[Shape, ...] = ()
    has_fp32_weight: bool = False

    @property
    def layer(self) -> tuple[str, Shape]:
        return self.role, self.weight

    @property
    def rows(self) -> int:
        """Tokens, pixels or samples."""
        return prod(self.data) // self.width

    @property
    def multiplies(self) -> bool:
        return self.role != "lookup" and self.role not in COMPILED


class Use(NamedTuple):
    operand: Operand
    reached: int  # when backward came to it; NEVER if it did not


class Operands(NamedTuple):
    by_step: list[list[Use]]  # in order of time
    has_attention: bool
    lengths: set[int]  # of the sequences that attention or a recurrence took


@once_for_steps
def operands_of(steady: Scope) -> Operands:
    linked, ops = steady.linked, steady.ops
    name_ids, steps = linked.ops["name_id"].to_numpy(), as_index(linked.ops["step"])
    used = np.flatnonzero(np.bincount(name_ids))
    roles = dict(zip(used.tolist(), batch_roles(linked.names[used].to_list()), strict=True))
    has_role = np.zeros(len(linked.names), dtype=bool)
    has_role[used] = [role is not None for role in roles.values()]
    rows = np.flatnonzero(has_role[name_ids])
    by_step: dict[int, list[Use]] = {step: [] for step in steady.slots["step"]}
    rows = rows[(linked.ops["phase"][rows] == "forward").fill_null(False).to_numpy()]
    rows = rows[np.isin(steps[rows], list(by_step))]
    rows = rows[np.argsort(ops.start[rows], kind="stable")]

    known: dict[tuple[int, int], Operand | None] = {}
    lengths: set[int] = set()
    has_attention = bool((steady.launches["class"] == "attention").any())
    inside_until: dict[int, int] = {}  # by thread
    columns = name_ids[rows], as_index(linked.ops["inputs_id"][rows]), steps[rows], ops.thread[rows]
    for name_id, inputs_id, step, thread, end, reached in zip(
        *(column.tolist() for column in (*columns, ops.end[rows], _reached(steady, rows))), strict=True
    ):
        if end <= inside_until.get(thread, 0) or inputs_id < 0:
            continue
        role = roles[name_id] or ""
        if (name_id, inputs_id) not in known:
            inputs = Inputs.at(linked.inputs, inputs_id)
            known[name_id, inputs_id] = None if role in _OF_SEQUENCES else _operand(role, inputs)
            lengths |= (found := _lengths(role, inputs))
            has_attention |= role in _OF_SEQUENCES and (bool(found) or role != "softmax")
        if operand := known[name_id, inputs_id]:
            by_step[step].append(Use(operand, reached))
        if role not in ("compiled", "other_attention"):  # the others only pass their operands on to the ops inside
            inside_until[thread] = end
    return Operands(list(by_step.values()), has_attention, lengths)


def _reached(steady: Scope, rows: Index) -> Index:
    """By the outermost op, since the backward node may be that of an op inside this one, or of one around it."""
    ops, origins = steady.ops, as_index(steady.linked.ops["origin_id"])
    roots, nodes = ops.roots, np.flatnonzero(exists(origins))
    reached = np.full(len(roots), NEVER)
    np.minimum.at(reached, roots.searchsorted(origins[nodes], side="right") - 1, ops.start[nodes])
    found: Index = reached[roots.searchsorted(rows, side="right") - 1]
    return found


def _operand(role: str, inputs: Inputs) -> Operand | None:
    if role in COMPILED:
        typed = [(tuple(inputs.shape(place)), inputs.dtype(place)) for place in inputs.tensors()]
        integers = (shape for shape, dtype in typed if short_name(dtype) in _INDEX_TYPES)
        floats = {shape: short_name(dtype) for shape, dtype in typed if len(shape) > 1 and is_floating(dtype)}
        in_fp32 = 2 * [*floats.values()].count("fp32") > len(floats)
        return Operand(role, (len(typed),), integers=tuple(integers), floats=tuple(floats), has_fp32_weight=in_fp32)
    data_at, weight_at = _DATA_AND_WEIGHT.get(role, (0, 1))
    data, weight = tuple(inputs.shape(data_at)), tuple(inputs.shape(weight_at))
    if not data or not all(data):
        return None
    in_fp32 = short_name(inputs.dtype(data_at if role == "recurrence" else weight_at)) == "fp32"
    if role == "recurrence":  # its weights are a list, which has no type
        return Operand(role, data[-1:], data, data[-1], has_fp32_weight=in_fp32)
    if role == "convolution":
        data = (1, *data) if len(data) < len(weight) else data
        return Operand(role, weight, data, data[1], has_fp32_weight=in_fp32) if len(data) > 2 else None
    if len(weight) != 2 or not all(weight) or (role == "lookup" and not is_floating(inputs.dtype(weight_at))):
        return None
    return Operand(role, weight, data, weight[1] if role == "lookup" else data[-1], has_fp32_weight=in_fp32)


def _lengths(role: str, inputs: Inputs) -> set[int]:
    first = inputs.shape(0)
    if role == "softmax":  # of attention's scores, which are square
        return {shape[-1] for shape in inputs.shapes() if len(shape) > 2 and shape[-1] == shape[-2]}
    if role == "attention":
        return set(first[-2:-1])
    if role == "recurrence" and len(first) > 2:
        # Its state is [layers, batch, width] whatever the data's layout. An LSTM has a list of two.
        state = inputs.shape(1) or (Inputs(inputs.dims[1], [], []).shape(0) if _is_list(inputs.dims, 1) else [])
        return set(first[:2]) - set(state[1:2])
    return set()


def _is_list(arguments: list[object], position: int) -> bool:
    return len(arguments) > position and isinstance(arguments[position], list)
