"""Profiler ranges, above all those named `module/<category>/<dotted path>`."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from .categories import Categorize, default_category
from .module_calls import observe_calls
from .patches import Observation, Patches
from .paths import children
from .private import find

# What `record_function` does, without its dozen Python frames: they slow each call and fill a trace with stacks.
begin_range = find("_C._autograd._record_function_with_args_enter")
end_range = find("_C._autograd._record_function_with_args_exit")

# The name and the handle of each open range, by thread, since checkpointing reruns modules on autograd's.
_open_ranges: dict[int, list[tuple[str, Any]]] = {}


def in_range(name: str) -> Observation:
    """A call that two observers see, or that passes through a wrapper of the same name, gets one range."""
    ranges = _open_ranges.setdefault(threading.get_ident(), [])
    if ranges and ranges[-1][0] == name:
        return
    ranges.append(entry := (name, begin_range(name)))
    try:
        yield
    finally:
        if entry in ranges:
            ranges.remove(entry)
            end_range(entry[1])


def end_open_ranges() -> None:
    """For a window that ends inside a module's call. A range must not outlive its profiler."""
    ranges = _open_ranges.get(threading.get_ident())
    while ranges:
        end_range(ranges.pop()[1])


@contextmanager
def module_ranges(model: nn.Module, *, categorize: Categorize = default_category) -> Iterator[None]:
    """Give a profiler range to each module for which `categorize(path, module)` returns a category.

    They are not hooks, so a model that is saved or copied holds nothing of them. Parts that Python does not call, as in
    TorchScript or a fused `nn.TransformerEncoderLayer`, get none.
    """
    named = list(range_names(model, categorize))
    names = {id(module): name for module, name in reversed(named)}  # a shared module has its first name

    def around(module: nn.Module) -> Observation | None:
        name = names.get(id(module))
        return None if name is None or torch.compiler.is_compiling() else in_range(name)

    with Patches("modules have no ranges") as patches:
        observe_calls([module for module, _ in named], patches, around)
        yield


def range_names(module: nn.Module, categorize: Categorize, path: str = "") -> Iterator[tuple[nn.Module, str]]:
    """The modules that have a range when nothing is compiled, and its name. Parents come first."""
    # A wrapper has the name of its module. Both need it: one may be compiled, or alone run again under checkpointing.
    category = categorize(path, _unwrap(path, module)) if path else None
    if category is not None:
        if not isinstance(category, str) or not category.replace("-", "_").isidentifier():
            raise ValueError(f"the category of {path} is {category!r}; return one word, or None for no range")
        yield module, f"module/{category}/{path}"
    for child_path, child in children(path, module):
        yield from range_names(child, categorize, child_path)


def _unwrap(path: str, module: nn.Module) -> nn.Module:
    inner = next((child for child_path, child in children(path, module) if child_path == path), None)
    return module if inner is None else _unwrap(path, inner)
