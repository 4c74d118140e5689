"""Taking a census: one look at all live objects, of which only names and numbers are kept."""

import gc
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from ..models import live_by_kind, model_holding, optimized, outermost, own_optimizers
from ..paths import named_modules
from ..private import find
from . import allocator
from .activations import Graph
from .graph import maker_of, running_node
from .names import GRADIENTS, OPTIMIZER_STATE, PARAMETERS, TEMPORARIES, Names
from .state import name_state, optimizer_facts
from .tensors import attributes, base_of
from .weights import Weight, find_weights

_OTHER_MODEL = "("  # begins the path of a module outside the model, as in "(Teacher).layers.0"


@dataclass(frozen=True)
class Census:
    names: Names
    facts: dict[str, Any]  # for the header's `memory`
    paths: dict[int, str]  # by the `id` of each module
    running_module: str | None  # that of the autograd node which this thread is running
    batch_size: int | None


def take_census(gpu: int, model: nn.Module | None) -> Census:
    """Without a model, it is the one that the live optimizers train."""
    with ExitStack() as quiet:
        if gc.isenabled():  # a collection would find the job's garbage in our hands, and keep it for longer
            gc.disable()
            quiet.callback(gc.enable)
        quiet.enter_context((find("_C.DisableTorchFunction") or nullcontext)())  # or the job's modes would see us
        return _census(Names(allocator.device_of(gpu)), model)


def _census(names: Names, model: nn.Module | None) -> Census:
    tensors, all_modules, optimizers, loaders, iterators, fsdp_records = live_by_kind(
        torch.Tensor, nn.Module, Optimizer, DataLoader, "_BaseDataLoaderIter", "FSDPParam"
    )
    optimizers = own_optimizers(optimizers)
    if model is None:
        model = model_holding(optimized(optimizers), among=all_modules)
    modules = list(_with_paths(model, outermost(all_modules)))
    weights = find_weights(modules, tensors, fsdp_records)
    name_state(names, modules, weights, optimizers)

    running = running_node()
    graph = Graph([running, *map(maker_of, tensors)], modules, weights)
    graph.name_activations(names)
    for path, module in modules:
        for name, value in attributes(module).items():
            if name not in ("_parameters", "_buffers", "_modules"):
                names.add(value, TEMPORARIES, path, name, depth=1)
    for tensor in map(base_of, tensors):
        names.add(tensor, TEMPORARIES, graph.module_of(maker_of(tensor)), None, depth=0)

    facts = {
        "host_bytes": {kind: names.bytes_on_host(kind) for kind in (PARAMETERS, GRADIENTS, OPTIMIZER_STATE)},
        "trainable_bytes": _trainable_bytes(weights, optimizers, names.device),
        **optimizer_facts(optimizers),
    }
    paths = {id(module): path for path, module in modules}
    return Census(names, facts, paths, graph.module_of(running), _batch_size(iterators, loaders))


def _with_paths(model: nn.Module | None, roots: list[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """Each module once, the model's first."""
    seen: set[int] = set()
    if model is not None:
        yield from named_modules(model, "", seen)
    counts: Counter[str] = Counter()
    for root in roots:
        if id(root) not in seen:
            counts[name := type(root).__name__] += 1
            number = f" {counts[name]}" if counts[name] > 1 else ""
            yield from named_modules(root, f"{_OTHER_MODEL}{name}{number})", seen)


def _trainable_bytes(weights: list[Weight], optimizers: list[Optimizer], device: torch.device) -> int | None:
    """A teacher often requires gradients and gets none. So outside the model, an optimizer must hold the weight."""
    held = set(map(id, optimized(optimizers)))
    trained = (
        weight
        for weight in weights
        if not weight.module.startswith(_OTHER_MODEL) or any(id(tensor) in held for tensor, _ in weight.uses)
    )
    return sum(weight.trained_bytes(device) for weight in trained) if weights else None


def _batch_size(iterators: list[Any], loaders: list[Any]) -> int | None:
    """That of the loaders that are being read, or else of all, if they agree."""
    samplers = [attributes(iterator).get("_index_sampler") for iterator in iterators]
    samplers = samplers or [attributes(loader).get("batch_sampler") for loader in loaders]
    sizes = {size for sampler in samplers if isinstance(size := attributes(sampler).get("batch_size"), int)}
    return sizes.pop() if len(sizes) == 1 else None
