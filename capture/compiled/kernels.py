"""Listing the calls of the code that Inductor generates, each with the origins of its work."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from .origins import Stack, is_matrix_op, op_name, origin_of, wrapped_op

# Raise it when `Call` or its meaning changes, so that lists in torch's caches are not reused.
VERSION = 1

_LARGE_SHARE = 0.5  # of a kernel's largest tensor; halves count, as a gated activation has them
_VIEWS = {"getitem", "reshape", "_unsafe_view"}  # besides the ops whose schema says so
# The entries of Inductor's `extern_kernels` that are not named after their op.
_EXTERN_OPS = {
    "bias_addmm": "aten::addmm",
    "mm_dtype": "aten::mm",
    "bmm_dtype": "aten::bmm",
    "_mm_plus_mm": "inductor::_mm_plus_mm",
}
_OP_PATH = re.compile(r"(?:torch\.ops\.)?(\w+)\.(\w+)")
# A kernel that reduces both rows and columns leaves the last round to ATen, in a line of plain Python.
_LAST_ROUND = re.compile(r"\.view\(.*\)\.(\w+)\(dim=0\)(\.to\()?")
_PARTITION = re.compile(r"partition_(\d+)")


class Call(NamedTuple):
    name: str  # of the op that the profiler shows
    deciding: tuple[Stack, ...]  # of the nodes that choose the module, in graph order
    computing: tuple[Stack, ...]  # of all its nodes
    rerun: bool
    partition: int | None  # under CUDA graphs, each is captured by itself


class CallLists:
    """Follows code generation. A graph is a `GraphLowering`."""

    def __init__(self) -> None:
        self._calls: WeakKeyDictionary[Any, list[Call]] = WeakKeyDictionary()
        self._unordered: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()
        # For a subgraph that stands for one op, such as a GEMM split along K, the call that holds its origin.
        self._stands_for: WeakKeyDictionary[Any, Call] = WeakKeyDictionary()

    def add_line(self, graph: Any, line: Any) -> None:
        if type(line).__name__ == "KernelCallLine":
            self._add_kernel(graph, line.kernel_name, line.device)
        elif isinstance(line, str) and (last_round := _LAST_ROUND.search(line)):
            self._add_kernel(graph, f"aten::{last_round[1]}", None)
            if last_round[2]:
                self._add_kernel(graph, "aten::to", None)

    def add_extern(self, graph: Any, step: Any) -> None:
        if type(step.node).__name__ == "SubgraphBuffer":
            self._stands_for[step.node.subgraph] = _call("", graph, [step])
        elif name := _extern_name(step.node):
            self._add(graph, _call(name, graph, [step]))

    def take(self, graph: Any) -> list[tuple[Any, ...]]:
        """The graph's calls as plain tuples, which a process without capture can unpickle."""
        unordered = self._unordered.pop(graph, set())
        return [tuple(call) for call in self._calls.pop(graph, ()) if call.name not in unordered]

    def _add_kernel(self, graph: Any, name: str, device: Any) -> None:
        scheduler = graph.scheduler
        # The C++ backend gathers several steps into one kernel.
        group = getattr(scheduler.backends.get(device), "kernel_group", None)
        steps = getattr(group, "scheduled_nodes", None) or [scheduler.current_node]
        self._add(graph, _call(name, graph, [part for step in steps if step for part in step.get_nodes()]))

    def _add(self, graph: Any, call: Call) -> None:
        if graph in self._stands_for:
            self._add(graph.parent, self._stands_for[graph]._replace(name=call.name))
        elif hasattr(graph, "parent"):
            # A branch or a loop body runs any number of times, so its ops could be taken for others of their name.
            while hasattr(graph, "parent"):
                graph = graph.parent
            self._unordered.setdefault(graph, set()).add(call.name)
        else:
            self._calls.setdefault(graph, []).append(call)


def _extern_name(kernel: Any) -> str | None:
    path = _OP_PATH.match(getattr(kernel, "python_kernel_name", None) or "")
    if path is None:
        return None
    if op := getattr(kernel, "fx_node", None) and wrapped_op(kernel.fx_node):
        return str(op._schema.name)
    if path[1] == "extern_kernels":
        return _EXTERN_OPS.get(path[2], f"aten::{path[2]}")
    return f"{path[1]}::{path[2]}"


def _call(name: str, graph: Any, steps: Sequence[Any]) -> Call:
    """`steps` are the scheduler's nodes; each computes one buffer from some of the graph's nodes.

    A matrix op decides the call's module, whatever is fused to it. Failing that the reductions do, so a residual add
    that is fused into a norm counts as the norm. Otherwise the large nodes vote.
    """
    work = [(step, nodes) for step in steps if (nodes := _computing_nodes(graph, step))]
    computing = sorted({node for _, nodes in work for node in nodes})
    matrix = [nodes[-1] for step, nodes in work if step.is_template() or step.is_extern()]
    reductions = [nodes[-1] for step, nodes in work if step.is_reduction()]
    deciding = sorted(matrix or reductions or _large(computing))
    passes = {origin[1] for origin in map(origin_of, matrix or computing) if origin}
    partition = _PARTITION.fullmatch(getattr(graph.wrapper_code, "subgraph_name", None) or "")
    return Call(
        name,
        deciding=_stacks(deciding),
        computing=tuple(dict.fromkeys(_stacks(computing))),
        rerun=bool(graph.is_backward) and passes == {True},
        partition=int(partition[1]) if partition else None,
    )


def _large(nodes: Sequence[Any]) -> list[Any]:
    """A small tensor that is worked out again where it is used, as rotary angles are, must not outvote its user."""
    sizes = [_elements(node) for node in nodes]
    return [node for node, size in zip(nodes, sizes, strict=True) if size >= _LARGE_SHARE * max(sizes)]


def _elements(node: Any) -> int:
    """A symbolic size counts as its example, which can be read without adding a guard."""
    value = node.meta.get("val")
    count = value.numel() if hasattr(value, "numel") else 0
    return count if isinstance(count, int) else count.node.hint or 0


def _stacks(nodes: Sequence[Any]) -> tuple[Stack, ...]:
    return tuple(origin[0] for origin in map(origin_of, nodes) if origin)


def _computing_nodes(graph: Any, step: Any) -> list[Any]:
    """In graph order. The last is the node whose lowering made the buffer."""
    origins = sorted(node for node in step.node.origins if node.graph is graph.graph)
    if not origins or step.is_template() or step.is_extern():
        return origins[-1:]
    # Origins also pass through views, from work whose result is only read here.
    inputs = (graph.name_to_buffer.get(read.name) for read in step.read_writes.reads)
    done = {node for buffer in inputs if buffer is not None for node in buffer.origins}
    return [node for node in origins[:-1] if node not in done and _computes(node)] + origins[-1:]


def _computes(node: Any) -> bool:
    is_view = getattr(node.target, "is_view", False) or op_name(node) in _VIEWS
    return node.op == "call_function" and not is_view and not is_matrix_op(node)
