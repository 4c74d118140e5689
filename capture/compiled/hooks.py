"""The observers of torch's compiler. Each is added when the program loads that part."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..module_calls import hide_from_dynamo
from ..patches import Observation, Observer, Patches
from ..private import find, report_missing
from . import kernels
from .counters import SKIP_LOGS, CudaGraphNotes
from .frames import FrameModules
from .origins import Replacement, digest, pass_on_to_wrappers

# Earlier releases do not mark which nodes belong to the forward pass.
_OLDEST_TORCH = "2.10"
COST = "compiled code has no modules"
# The attribute of a compiled graph that holds its calls. It is pickled with the graph, and so survives in the caches.
CALLS = "_kinetoscope_calls"

# Like the compiled code that it describes, this outlives a window.
frames: dict[str, FrameModules] = {}
cuda_graph_notes = CudaGraphNotes()
_calls = kernels.CallLists()


class CompilerHooks:
    """One serves the process, for as long as anything uses it."""

    def __init__(self) -> None:
        self._users = 0
        self._patches = Patches(COST)

    @property
    def are_on(self) -> bool:
        return bool(self._users and not self._patches.failed and torch.__version__ >= _OLDEST_TORCH)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        if not self._users and torch.__version__ >= _OLDEST_TORCH:
            self._patches = Patches(COST)
            hide_from_dynamo(self._patches)
            for module, path, observer in _OBSERVERS:
                self._patches.observe(f"torch.{module}", path, observer)
            for log in SKIP_LOGS:
                log.addFilter(cuda_graph_notes)
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._patches.undo()
                for log in SKIP_LOGS:
                    log.removeFilter(cuda_graph_notes)


def report_old_torch() -> None:
    if torch.__version__ < _OLDEST_TORCH and "torch._inductor.scheduler" in sys.modules:
        report_missing(f"record of its kernels' origins that capture can read (from {_OLDEST_TORCH} on)", COST)


def _note_modules(output_graph: Any, graph_module: Any) -> None:
    frames[graph_module.meta["backend_id"]] = FrameModules.of(output_graph, graph_module)


def _follow_random_ops(_joint: object, forward: Any, backward: Any) -> Observation:
    before = {half: list(half.graph.nodes) for half in (forward, backward)}
    yield
    for half, nodes in before.items():
        pass_on_to_wrappers(nodes, list(half.graph.nodes))


def _follow_pattern(_entry: object, match: Any, graph: Any, node: Any) -> Observation:
    replacement, created = Replacement(match.nodes, node), []

    def note_node() -> Observation:
        created.append((yield))

    with Patches(COST) as patches:
        patches.observe(graph, "create_node", note_node)
        yield
    replacement.pass_on(created)


def _add_to_cache_key(details: Any, graph_module: Any) -> None:
    # The keys of Inductor's and AOTAutograd's caches both hash this object. An entry that was written without
    # capture has no calls, and must be missed. torch's own tag for that would also discard autotuning's results.
    details.kinetoscope = f"{kernels.VERSION} {graph_module is not None and digest(graph_module)}"


def _graph() -> Any:
    return find("_inductor.virtualized.V").graph


_OBSERVERS: list[tuple[str, str, Observer]] = [
    ("_dynamo.output_graph", "OutputGraph.call_user_compiler", _note_modules),
    ("_functorch.partitioners", "functionalize_rng_ops", _follow_random_ops),
    ("_inductor.pattern_matcher", "LoweringPatternEntry.apply", _follow_pattern),
    ("_inductor.pattern_matcher", "GraphPatternEntry.apply", _follow_pattern),
    ("_inductor.pattern_matcher", "ReplacementPatternEntry.apply", _follow_pattern),
    ("_inductor.scheduler", "Scheduler.codegen_extern_call", lambda _, step: _calls.add_extern(_graph(), step)),
    ("_inductor.codegen.wrapper", "PythonWrapperCodegen.writeline", lambda _, line: _calls.add_line(_graph(), line)),
    ("_inductor.codecache", "FxGraphHashDetails.__init__", _add_to_cache_key),
    (
        "_inductor.output_code",
        "CompiledFxGraph.__init__",
        lambda made, _, graph: setattr(made, CALLS, _calls.take(graph)),
    ),
    ("_inductor.output_code", "CompiledFxGraph.post_compile", cuda_graph_notes.note_mode),
]
compiler_hooks = CompilerHooks()
