"""Where in the model a compiled graph is running, as read from Python's stack."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from traceback import walk_stack
from weakref import ref

from torch import nn

from ..private import find
from .frames import FrameModules, graph_called_by, variables_of
from .origins import Stack

_ON_NODE = "_kinetoscope_place"


class Unknown(Exception):
    """The module is unknown."""


@dataclass(frozen=True)
class Place:
    """Weak references, so that a model that the job drops is freed."""

    frame: FrameModules | None
    roots: tuple[ref[nn.Module] | None, ...]
    around: tuple[ref[nn.Module], ...]  # the module calls that are open outside the compiled frame, innermost first

    def innermost(self, stack: Stack, numbers: Mapping[int, int]) -> int | None:
        """The number of the innermost module that has one; `numbers` goes by `id`."""
        for name in reversed(stack):
            if (number := numbers.get(id(self._module(name)))) is not None:
                return number
        return next((numbers[id(module())] for module in self.around if id(module()) in numbers), None)

    def _module(self, name: str) -> nn.Module:
        if self.frame is None or name not in self.frame.paths:
            raise Unknown
        number, path = self.frame.paths[name]
        root = self.roots[number]
        module = root() if root else None
        for part in filter(None, path.split(".")):
            module = None if module is None else module._modules.get(part)
        if module is None:
            raise Unknown
        return module


def place_of_forward(frames: Mapping[str, FrameModules]) -> Place:
    """Also leaves the place on the graph's autograd node, for the backward pass."""
    compiled, node, around = None, None, []
    modules, roots = None, []
    for frame, _ in walk_stack(sys._getframe(1)):
        code = frame.f_code
        if code.co_name == "_wrapped_call_impl":
            around.append(ref(frame.f_locals["self"]))
        elif compiled is None:
            if compiled := graph_called_by(code):
                modules = frames.get(compiled)
                roots = modules.roots_in(frame) if modules else []
            elif node is None and code.co_name == "forward" and code.co_varnames[:1] == ("ctx",):
                node = variables_of(frame).get("ctx")
    place = Place(modules, tuple(None if root is None else ref(root) for root in roots), tuple(around))
    if node is not None:
        setattr(node, _ON_NODE, place)
    return place


def place_of_backward() -> Place | None:
    running_node = find("_C._current_autograd_node", cost="compiled backward passes have no modules")
    return getattr(running_node and running_node(), _ON_NODE, None)
