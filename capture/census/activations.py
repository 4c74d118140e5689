"""Naming what autograd has saved, and inferring the module that each node was made in.

A node that uses a parameter is in that parameter's module. The nodes between two such are placed by those two.
"""

import re
from collections.abc import Mapping
from itertools import groupby

import torch
from torch import nn

from ..paths import common_ancestor
from .graph import Node, checkpoint_inputs, checkpoint_of, inputs_of, maker_of, nodes_behind, saved_by
from .names import ACTIVATIONS, Names
from .tensors import attributes, base_of
from .weights import Weight

# What they make of a weight still stands for that weight.
_RESHAPES_OR_CASTS = re.compile(r"(T|Transpose|Permute|View|Expand|ToCopy)Backward")
# A norm that is written out in ops begins with one of these, and uses its weight only at its end.
_BEGINS_NORM = re.compile(r"(Pow|Mean|Var)Backward")
# In no module, whatever came before it.
_LOSS = re.compile(r"LogSoftmaxBackward|LossBackward")
_LAYER = re.compile(r"(.*?\.)??\d+(?=\.|$)")


class Graph:
    """The nodes behind these ends. It holds them, so it must not outlive the census."""

    def __init__(self, ends: list[Node | None], modules: list[tuple[str, nn.Module]], weights: list[Weight]) -> None:
        self._nodes = nodes_behind(ends)
        self._saved = {id(node): list(saved_by(node)) for node in self._nodes}
        self._order = {id(node): index for index, node in enumerate(self._nodes)}
        self._modules = self._modules_of_users(weights, {id(module): path for path, module in modules})
        self._place_the_rest({path for path, module in modules if "Norm" in type(module).__name__})

    def module_of(self, node: Node | None) -> str | None:
        return self._modules.get(id(node))

    def name_activations(self, names: Names) -> None:
        """In the order in which they were made, each with the first node that saved it."""
        found: list[tuple[Node, torch.Tensor, str]] = []
        checkpoints: dict[int, tuple[object, Node]] = {}
        for node in self._nodes:
            found += [(node, base_of(tensor), node.name()) for tensor in self._saved[id(node)]]
            if (checkpoint := checkpoint_of(node)) and id(checkpoint) not in checkpoints:
                checkpoints[id(checkpoint)] = checkpoint, node
                found += [(node, base_of(tensor), "checkpoint") for tensor in checkpoint_inputs(checkpoint)]
        # A node's own result is saved without its maker, and so is a tensor that needs no gradient.
        made = [(maker if id(maker := maker_of(t)) in self._order else saver, t, name) for saver, t, name in found]
        for maker, tensor, name in sorted(made, key=lambda entry: self._order[id(entry[0])]):
            name = "checkpoint" if name.startswith(("_NoopSave", "CheckpointFunction")) else name
            names.add(tensor, ACTIVATIONS, self.module_of(maker), name)
        for checkpoint, node in checkpoints.values():
            module = self.module_of(node) or ""
            names.add(attributes(checkpoint).get("recomputed"), ACTIVATIONS, layer_of(module) or module, "recomputed")

    def _modules_of_users(self, weights: list[Weight], paths: Mapping[int, str]) -> dict[int, str]:
        first_uses = {id(tensor): path for weight in weights for tensor, path in reversed(weight.uses)}
        last_uses = {id(tensor): path for weight in weights for tensor, path in weight.uses}
        modules: dict[int, str] = {}
        derived: dict[int, str] = {}
        for node in self._nodes:
            uses = first_uses if node.name().startswith("Embedding") else last_uses  # of a weight tied to the head
            inputs = inputs_of(node)
            # A frozen weight is no input in the graph, but it is saved.
            used = [getattr(source, "variable", None) for source in inputs]
            used += [form for tensor in self._saved[id(node)] for form in (tensor, base_of(tensor))]
            owners = [uses[id(tensor)] for tensor in used if id(tensor) in uses]
            owners += [derived[id(source)] for source in inputs if id(source) in derived]
            if id(rerun := _module_to_rerun(node)) in paths:
                owners = [paths[id(rerun)]]
            elif _LOSS.search(node.name()):
                owners = [""]
            if owners:
                modules[id(node)] = common_ancestor(owners)
                if _RESHAPES_OR_CASTS.match(node.name()):
                    derived[id(node)] = modules[id(node)]
        return modules

    def _place_the_rest(self, norms: set[str]) -> None:
        runs = [list(run) for _, run in groupby(self._nodes, key=lambda node: id(node) in self._modules)]
        for index, gap in enumerate(runs):
            if id(gap[0]) in self._modules:
                continue
            before = self.module_of(runs[index - 1][-1]) if index else None
            after = self.module_of(runs[index + 1][0]) if index + 1 < len(runs) else None
            early = _around(after or "", None) if before is None else _around(before, after)
            late = early if after is None else after if after in norms else _around(after, before)
            start = _start_of_norm(gap)
            self._modules |= {id(node): early if at < start else late for at, node in enumerate(gap)}


def _module_to_rerun(node: Node) -> object:
    """A reentrant checkpoint is one node, with no parameter among its inputs."""
    function = attributes(node).get("run_function")
    function = getattr(function, "func", function)  # a partial
    return getattr(function, "__self__", function)


def _start_of_norm(gap: list[Node]) -> int:
    names = [node.name() for node in gap]
    start = next((index for index, name in enumerate(names) if _BEGINS_NORM.match(name)), len(gap))
    return start - 1 if 0 < start < len(gap) and names[start - 1].startswith("ToCopy") else start


def _around(own: str, neighbour: str | None) -> str:
    """The module that holds both, or the layer that `own` is in if that is smaller."""
    return max(common_ancestor([own, neighbour or ""]), layer_of(own), key=len)


def layer_of(path: str) -> str:
    return found[0] if (found := _LAYER.match(path)) else ""
