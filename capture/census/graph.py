"""Reading autograd's graph. No unpack hook runs, so nothing is recomputed or fetched back from the host."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from ..private import find
from .tensors import attributes, tensors_in

Node = Any
_RUNNING_NODE = "_C._current_autograd_node"
# A parameter's node has the largest number there is, so that autograd runs it first.
_ACCUMULATOR = 2**64 - 1

_names_of_saved: dict[type, list[str]] = {}


def maker_of(tensor: torch.Tensor) -> Node | None:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view whose base was changed in a way that autograd cannot follow
        return None


def running_node() -> Node | None:
    return current() if (current := find(_RUNNING_NODE)) else None


def report_old_torch() -> None:
    """Only once the job has died of it, since one that catches the error is told nothing."""
    find(_RUNNING_NODE, cost="the op that ran out of memory in backward is unknown")
    find("_C._autograd.SavedTensor.data", cost="activations are not told from other memory")


def nodes_behind(ends: Iterable[Node | None]) -> list[Node]:
    """In the order in which the forward pass made them."""
    found: dict[int, Node] = {}
    waiting = list(ends)
    while waiting:
        node = waiting.pop()
        if node is not None and id(node) not in found:
            found[id(node)] = node
            waiting += inputs_of(node)
    numbered = [node for node in found.values() if hasattr(node, "_sequence_nr")]
    return sorted((n for n in numbered if n._sequence_nr() != _ACCUMULATOR), key=lambda node: node._sequence_nr())


def inputs_of(node: Node) -> list[Node]:
    return [source for source, _ in node.next_functions if source is not None]


def saved_by(node: Node) -> Iterator[torch.Tensor]:
    """Also what a hook has packed, and what a custom Function has put on its context."""
    yield from tensors_in([_data_of(saved) for saved in _raw_saved(node)])
    yield from tensors_in(attributes(node), depth=2)  # further down are the states of whole libraries


def checkpoint_of(node: Node) -> object | None:
    """The record of the non-reentrant checkpoint that the node was made in, which its unpack hook refers to."""
    for saved in _raw_saved(node):
        for cell in getattr(getattr(saved, "unpack_hook", None), "__closure__", None) or ():
            with suppress(ValueError):  # an empty cell
                if type(cell.cell_contents).__name__ == "_CheckpointFrame":
                    return cell.cell_contents  # type: ignore[no-any-return]
    return None


def checkpoint_inputs(checkpoint: object) -> Iterator[torch.Tensor]:
    """Older releases save them in a node of their own, which is read as any other."""
    saved = attributes(checkpoint).get("saved_args", ())
    return tensors_in([_data_of(item) for item in saved if type(item).__name__ == "SavedTensor"])


def _raw_saved(node: Node) -> Iterator[object]:
    for name in _saved_names(type(node)):
        with suppress(RuntimeError):  # backward has freed them
            saved = getattr(node, name)
            yield from saved if isinstance(saved, tuple) else [saved]


def _saved_names(kind: type) -> list[str]:
    if issubclass(kind, BackwardCFunction):  # not remembered: the class of a compiled function holds its graph
        return ["_raw_saved_tensors"]
    if kind not in _names_of_saved:
        _names_of_saved[kind] = [name for name in dir(kind) if name.startswith("_raw_saved_")]
    return _names_of_saved[kind]


def _data_of(saved: object) -> object:
    return getattr(saved, "data", None)
