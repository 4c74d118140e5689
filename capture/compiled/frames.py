"""Which instances of modules a compiled frame works on.

One graph serves every block that passes its guards, so the modules seen while compiling are only examples. Each is
therefore noted as a path below a root, and a root as the expression by which Dynamo's guards reach it.
"""

import functools
import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from torch import nn

from ..private import find
from .origins import all_nodes

_GRAPH_NAME = re.compile(r"__compiled_fn_\d")
_CODES_REMEMBERED = 4096


@dataclass(eq=False)
class FrameModules:
    roots: list[CodeType] = field(default_factory=list)
    # For each of Dynamo's names of a module: the number of its root, and its path from there.
    paths: dict[str, tuple[int, str]] = field(default_factory=dict)

    @classmethod
    def of(cls, output_graph: Any, graph_module: Any) -> "FrameModules":
        scope = _scope(output_graph.local_scope, output_graph.global_scope)
        variables = output_graph.side_effects.id_to_variable
        found = cls()
        roots: dict[str, tuple[int, dict[int, str]]] = {}
        for name, identity in _called_modules(graph_module).items():
            for expression in _expressions(getattr(variables.get(identity), "source", None)):
                if expression not in roots and (root := _module_at(expression, scope)) is not None:
                    roots[expression] = -1, {id(module): path for path, module in root.named_modules()}
                number, below = roots.get(expression, (-1, {}))
                if identity in below:
                    if number < 0:
                        number = len(found.roots)
                        roots[expression] = number, below
                        found.roots.append(compile(expression, "<capture>", "eval"))
                    found.paths[name] = number, below[identity]
                    break
        return found

    def roots_in(self, frame: FrameType) -> list[nn.Module | None]:
        if not self.roots:
            return []
        scope = _scope(variables_of(frame), frame.f_globals)
        return [_module_at(root, scope) for root in self.roots]


def _called_modules(graph_module: Any) -> dict[str, int]:
    """The `id` of the module behind each name, which Dynamo writes as `ID` or `ID@CALL`."""
    seen: dict[str, set[str]] = {}
    for node in all_nodes(graph_module):
        for key, (name, _) in node.meta.get("nn_module_stack", {}).items():
            seen.setdefault(name, set()).add(key.partition("@")[0])
    return {name: int(min(keys)) for name, keys in seen.items() if len(keys) == 1 and min(keys).isdecimal()}


def _expressions(source: Any) -> list[str]:
    """The steps by which a guard reaches a value, from the frame's variable onwards."""
    steps = []
    while source is not None:
        steps.append(source.name() if callable(source.name) else source.name)
        source = getattr(source, "base", None)
    return steps[::-1]


def _scope(local: Mapping[str, object], module_level: Mapping[str, object]) -> dict[str, Any]:
    helpers = find("_dynamo.guards._get_closure_vars")
    return {**(helpers() if helpers else {}), "L": local, "G": module_level}


def _module_at(expression: str | CodeType, scope: dict[str, Any]) -> nn.Module | None:
    try:
        value = eval(expression, scope)
    except Exception:  # the frame may have dropped the variable
        return None
    return value if issubclass(type(value), nn.Module) else None


def variables_of(frame: FrameType) -> dict[str, Any]:
    snapshot = frame.f_locals
    variables = dict(snapshot)
    # Before Python 3.13 the frame keeps the snapshot, and with it tensors that its code goes on to free.
    if type(snapshot) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        snapshot.clear()
    return variables


def graph_called_by(code: CodeType) -> str | None:
    """The global under which code that Dynamo rewrote calls its graph."""
    return _graph_among(code.co_names)


@functools.lru_cache(_CODES_REMEMBERED)
def _graph_among(names: tuple[str, ...]) -> str | None:
    return next(filter(_GRAPH_NAME.match, names), None)
