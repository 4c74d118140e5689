"""Whether a graph's kernels ran on the shapes that a reference has for them. Another batch size has the same ops.

A lone capture of another size goes unnoticed where nothing here can check it: on ROCm if both sizes run the same
kernels, and on CUDA for a graph with no norm and no generated kernel, at half of the captured size. So does a model
that differs only in a width that no such kernel sees.
"""

from collections import defaultdict
from collections.abc import Hashable
from itertools import accumulate
from math import prod
from operator import mul

from analyze.link.graphs.nodes import Node, Reference, Replayed, is_matrix
from analyze.link.graphs.pairing import Pairs
from analyze.model.dtypes import element_bytes
from analyze.model.inputs import Inputs

# For each kind of evidence, the share of kernels that must agree.
_LEAST_AGREEING = {
    "grid": 1,  # the same kernel on the same shapes has the same grid
    "varying grid": 0.5,  # lookups and attention can size theirs by the data
    "generated": 1 / 3,  # autotuning can pick another block size in another process
    "rows": 0.5,  # other libraries change how their kernels split rows
    "elements": 1,
    "time": 1,
}
_STATIC_CLASSES = ("gemm", "elementwise", "normalisation")  # their grids follow from shapes alone
_ELEMENTS_IN_BLOCK = (512, 1024)  # of ATen's vectorized elementwise kernel on CUDA, by release
_BYTES_IN_BLOCK = 2048  # the same where an element is one byte
_LARGEST_TIME_RATIO = 1.5  # clocks and caches change a kernel's time by less than twice the batch does


def agreement(events: list[Replayed], pairs: Pairs, reference: Reference) -> float | None:
    """From 0 to 1, and 1 with no evidence. None if the shapes are clearly not the graph's."""
    votes: defaultdict[str, list[bool]] = defaultdict(list)
    for at, node in pairs.items():
        # The optimizer's work does not depend on the batch, and would outvote the rest.
        if not node.in_optimizer and (vote := _vote(events[at], node, reference)):
            votes[vote[0]].append(vote[1])
    if by_kernel := _fit_element_counts(events, pairs, reference):
        votes["elements"] = by_kernel
    matrix = [(events[at].dur, node.dur) for at, node in pairs.items() if is_matrix(node) and node.dur]
    if not votes and matrix:  # ROCm gives no grids inside a graph
        times = [sum(side) for side in zip(*matrix, strict=True)]
        votes["time"].append(max(times) <= _LARGEST_TIME_RATIO * min(times))
    shares = {kind: sum(cast) / len(cast) for kind, cast in votes.items()}
    if any(share < _LEAST_AGREEING[kind] for kind, share in shares.items()):
        return None
    return min(shares.values(), default=1)


def without_odd_ops(events: list[Replayed], pairs: Pairs) -> Pairs:
    """An op that ran another kernel or grid than the graph's may have had other shapes, so it is left unmatched."""
    odd = {node.op_id for at, node in pairs.items() if node.is_kernel and _differs(events[at], node)}
    return {at: node for at, node in pairs.items() if node.op_id not in odd}


def grids_of_replayed(event: Replayed) -> list[Hashable]:
    """Its grid, under each kind of evidence that may judge it."""
    if event.blocks is None:
        return []
    kinds = [event.name, "generated", *["rows"] * event.is_row_kernel, *["elements"] * event.is_vectorized]
    return [(kind, event.blocks) for kind in kinds]


def grids_of_launch(node: Node, reference: Reference) -> list[Hashable]:
    """Those that would agree with it, in the same form."""
    grids: list[Hashable] = []
    if node.blocks is not None:
        return [(node.name, node.blocks)]
    if (inputs := _shaped_inputs(node, reference)) is None:
        return grids
    if node.block_size and (counts := _scalars(inputs)):
        grids += [("generated", _blocks_for(count, node.block_size)) for count in counts]
    else:
        grids += [("rows", blocks) for blocks in _row_counts(inputs)]
    if _counts_elements(node):
        grids += [("elements", blocks) for blocks in _elementwise_grids(inputs).values()]
    return grids


def _differs(event: Replayed, node: Node) -> bool:
    has_other_grid = None not in (event.blocks, node.blocks) and event.blocks != node.blocks
    return node.name not in (None, event.name) or (has_other_grid and not event.is_generated)


def _vote(event: Replayed, node: Node, reference: Reference) -> tuple[str, bool] | None:
    blocks = event.blocks
    if blocks is None:
        return None
    if node.blocks is not None:
        kind = "generated" if event.is_generated else "grid" if node.work_class in _STATIC_CLASSES else "varying grid"
        return (kind, blocks == node.blocks) if event.name == node.name else None
    if not (node.block_size or event.is_row_kernel) or (inputs := _shaped_inputs(node, reference)) is None:
        return None
    if node.block_size and (counts := _scalars(inputs)):  # one of them counts its elements or rows
        return "generated", any(_blocks_for(count, node.block_size) == blocks for count in counts)
    return ("rows", blocks in _row_counts(inputs)) if event.is_row_kernel else None


def _fit_element_counts(events: list[Replayed], pairs: Pairs, reference: Reference) -> list[bool]:
    """For each of ATen's elementwise kernels: whether one block size explains its grid in all of its launches."""
    possible: dict[str, set[int]] = {}
    for at, node in pairs.items():
        event = events[at]
        if (
            event.is_vectorized
            and event.blocks
            and _counts_elements(node)
            and (inputs := _shaped_inputs(node, reference))
        ):
            fitting = {size for size, blocks in _elementwise_grids(inputs).items() if blocks == event.blocks}
            possible[event.name] = possible.get(event.name, fitting) & fitting
    return list(map(bool, possible.values()))


def _counts_elements(node: Node) -> bool:
    return node.work_class == "elementwise" and node.is_aten and not node.name


def _shaped_inputs(node: Node, reference: Reference) -> Inputs | None:
    inputs = None if node.inputs_id is None else reference.inputs[node.inputs_id]
    return inputs if inputs and inputs.tensors() else None


def _row_counts(inputs: Inputs) -> list[int]:
    return [rows for shape in inputs.shapes() for rows in accumulate(shape, mul)]


def _elementwise_grids(inputs: Inputs) -> dict[int, int]:
    """By the elements that a block may take."""
    sizes = (*_ELEMENTS_IN_BLOCK, _BYTES_IN_BLOCK) if element_bytes(inputs.dtype(0)) == 1 else _ELEMENTS_IN_BLOCK
    elements = max(map(prod, inputs.shapes()))
    return {size: _blocks_for(elements, size) for size in sizes}


def _scalars(inputs: Inputs) -> list[int]:
    return [number for position in range(len(inputs.values)) for number in inputs.integers(position)]


def _blocks_for(count: int, block_size: int) -> int:
    return -(-count // block_size)
