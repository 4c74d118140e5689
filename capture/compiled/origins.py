"""Where a node of a compiler's graph came from."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

# The module calls that were open inside the compiled frame, outermost first, under Dynamo's names for them.
Stack = tuple[str, ...]
# A node's stack, and whether the node belongs to the forward pass. Plain tuples, since torch's caches pickle them.
Origin = tuple[Stack, bool]

_INHERITED = "kinetoscope_origin"
_MATRIX_OP = re.compile(r"(^|_)(add|b|badd|addb)?mm($|_)|convolution|attention|linear")


def origin_of(node: Any) -> Origin | None:
    """A backward node has the stack of the forward node that it differentiates. None stands for unknown."""
    meta = node.meta
    if _INHERITED in meta:
        inherited: Origin | None = meta[_INHERITED]
        return inherited
    forward = meta.get("partitioner_tag") in ("is_forward", "must_be_in_forward")
    if "nn_module_stack" in meta:
        return _stack(meta["nn_module_stack"]), forward
    if meta.get("fwd_nn_module_stack") or meta.get("fwd_source_fn_stack"):
        return _stack(meta["fwd_nn_module_stack"] or {}), False
    if meta.get("is_gradient_acc"):
        return _origin_of_last_gradient(node)
    return ((), forward) if "source_fn_stack" in meta else None


def _stack(calls: dict[str, tuple[str, object]]) -> Stack:
    return tuple(name for name, _ in calls.values())


def _origin_of_last_gradient(node: Any) -> Origin | None:
    """In an eager run, gradients are summed by the backward node that gives the later one."""
    while node.meta.get("is_gradient_acc") and node.all_input_nodes:
        node = max(node.all_input_nodes)
    origin = None if node.meta.get("is_gradient_acc") else origin_of(node)
    return origin and (origin[0], False)


def op_name(node: Any) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def is_matrix_op(node: Any) -> bool:
    return node.op == "call_function" and bool(_MATRIX_OP.search(op_name(node)))


class Replacement:
    """Hands the origin of the nodes that a pattern matched to those that take their place, which torch leaves bare."""

    def __init__(self, matched: Sequence[Any], anchor: Any) -> None:
        self._origin = origin_of(next(filter(is_matrix_op, matched), anchor))
        self._passes = {origin[1] for origin in map(origin_of, matched) if origin}

    def pass_on(self, created: Iterable[Any]) -> None:
        for node in created:
            node.meta[_INHERITED] = self._origin and (self._origin[0], self._is_forward(node))

    def _is_forward(self, node: Any) -> bool:
        if len(self._passes) == 1:
            return True in self._passes
        # A pattern for attention in training replaces both passes at once.
        return all(
            not source.name.startswith("tangents")
            if source.op == "placeholder"
            else (origin_of(source) or ((), True))[1]
            for source in node.all_input_nodes
        )


def wrapped_op(node: Any) -> Any:
    """Under checkpointing, an op that draws random numbers is called through one that saves or sets their state."""
    is_wrapper = node.op == "call_function" and op_name(node).endswith("_rng_state")
    return next((argument for argument in node.args if hasattr(argument, "_schema")), None) if is_wrapper else None


def pass_on_to_wrappers(before: Sequence[Any], after: Sequence[Any]) -> None:
    """Each wrapper stands where its op stood, but has none of its metadata."""
    kept = set(after)
    replaced = [node for node in before if node not in kept and node.op == "call_function"]
    wrappers = [node for node in after if wrapped_op(node)]
    if [node.target for node in replaced] == [wrapped_op(node) for node in wrappers]:
        for old, new in zip(replaced, wrappers, strict=True):
            new.meta[_INHERITED] = origin_of(old)


def all_nodes(graph_module: Any) -> Iterator[Any]:
    """Those of its subgraphs too, such as a checkpointed block's."""
    for module in graph_module.modules():
        yield from getattr(getattr(module, "graph", None), "nodes", ())


def digest(graph_module: Any) -> str:
    """Differs between two graphs whose code is the same, but whose nodes came from other modules."""
    origins = [origin_of(node) for node in all_nodes(graph_module) if node.op.startswith("call_")]
    return hashlib.sha256(repr(origins).encode()).hexdigest()
