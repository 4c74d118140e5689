"""What capture's metadata says of torch.compile and CUDA graphs. docs/capture.md has the format."""

from typing import Any

from analyze.model.header import CompiledCall, CompilerRecord
from analyze.read.kineto.values import as_list, as_object, as_text, as_whole


def compiler_record(facts: dict[str, Any]) -> CompilerRecord:
    compiled, counters = as_object(facts.get("compiled")), as_object(facts.get("compiler"))
    modules = [_fields(entry, 2) for entry in as_list(compiled.get("modules"))]
    paths = {index: path for index, (category, path) in enumerate(modules) if as_text(category) and as_text(path)}

    def call(entry: Any) -> CompiledCall:
        op, module, is_fused, is_rerun = _fields(entry, 4)
        index = as_whole(module)
        return CompiledCall(str(op), None if index is None else paths.get(index), bool(is_fused), bool(is_rerun))

    return CompilerRecord(
        categories={path: modules[index][0] for index, path in paths.items()},
        runs={number: list(map(call, as_list(calls))) for number, calls in _numbered(compiled.get("runs")).items()},
        captures={number: str(text) for number, text in _numbered(facts.get("graph_captures")).items()},
        break_reasons=_texts([_fields(entry, 1)[0] for entry in as_list(counters.get("graph_breaks"))]),
        recompile_reasons=_texts(counters.get("recompilations")),
        graph_skip_reasons=_texts(counters.get("cudagraph_skips")),
        wants_graphs=counters.get("cudagraphs_asked") is True,
    )


def _fields(entry: Any, count: int) -> list[Any]:
    """Exactly this many: a later release may add some."""
    return [*as_list(entry), *[None] * count][:count]


def _numbered(value: Any) -> dict[int, Any]:
    return {number: item for key, item in as_object(value).items() if (number := as_whole(key)) is not None}


def _texts(value: Any) -> list[str]:
    return [item for item in as_list(value) if as_text(item)]
