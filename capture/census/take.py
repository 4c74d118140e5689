"""Taking a census: one look at all live objects, of which only names and numbers are kept.

Objects that the job has hidden with `gc.freeze()` are not found, except for a model that it passes.
"""

import gc
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from ..models import live_by_kind, model_holding, optimized, outermost, own_optimizers
from ..paths import named_modules
from ..private import find
from . import allocator
from .activations import Graph, layer_of
from .buckets import name_buckets
from .graph import maker_of, running_node
from .names import GRADIENTS, OPTIMIZER_STATE, PARAMETERS, TEMPORARIES, Names, Row
from .state import name_state, optimizer_facts
from .tensors import attributes, base_of
from .weights import Weight, find_weights

_LOADER_ITERATOR = ["utils.data.dataloader._BaseDataLoaderIter"]
# It is there only once the job has imported it, and it moved in torch 2.6.
_FSDP_RECORD = [f"distributed.{package}._fsdp_param.FSDPParam" for package in ("fsdp._fully_shard", "_composable.fsdp")]
_IN_EVERY_MODULE = set(vars(nn.Module()))
_OTHER_MODEL = "("  # begins the path of a module outside the model, as in "(Teacher).layers.0"


@dataclass(frozen=True)
class Census:
    names: Names
    facts: dict[str, Any]  # for the header's `memory`
    paths: dict[int, str]  # by the `id` of each module
    running_module: str | None  # that of the autograd node which this thread is running
    batch_size: int | None
    # The outermost modules with the model first, the optimizers, and FSDP2's records of parameters.
    holders: list[list[ref[Any]]]
    ddp_modules: list[ref[Any]]

    def rows(self, snapshot: allocator.Snapshot) -> list[Row] | None:
        if snapshot.blocks is None:
            return None
        rows = self.names.rows(snapshot.blocks)
        for ddp in _alive(self.ddp_modules):
            name_buckets(rows, ddp)
        return list(rows.values())


def take_census(gpu: int, model: nn.Module | None, *, like: Census | None = None) -> Census:
    """Without a model, it is the one that the live optimizers train.

    One that is `like` an earlier census is quick: it searches nothing, and sees only that one's modules and optimizers.
    """
    with ExitStack() as quiet:
        if gc.isenabled():  # a collection would find the job's garbage in our hands, and keep it for longer
            gc.disable()
            quiet.callback(gc.enable)
        quiet.enter_context((find("_C.DisableTorchFunction") or nullcontext)())  # or the job's modes would see us
        names = Names(allocator.device_of(gpu))
        return _census(names, _search(model) if like is None else _found_before(like))


class _Live(NamedTuple):
    roots: list[nn.Module]  # the first is the model
    optimizers: list[Optimizer]
    fsdp_records: list[Any]
    tensors: list[torch.Tensor]
    batch_size: int | None


def _search(model: nn.Module | None) -> _Live:
    iterator, record = (tuple(filter(None, map(find, names))) for names in (_LOADER_ITERATOR, _FSDP_RECORD))
    tensors, modules, optimizers, loaders, iterators, fsdp_records = live_by_kind(
        torch.Tensor, nn.Module, Optimizer, DataLoader, iterator, record
    )
    roots, optimizers = outermost(modules), own_optimizers(optimizers)
    if model is None:
        model = model_holding(optimized(optimizers), among=roots)
    roots = [] if model is None else [model, *roots]
    return _Live(roots, optimizers, fsdp_records, tensors, _batch_size(iterators, loaders))


def _found_before(census: Census) -> _Live:
    roots, optimizers, fsdp_records = map(_alive, census.holders)
    return _Live(roots, optimizers, fsdp_records, tensors=[], batch_size=census.batch_size)


def _alive(references: list[ref[Any]]) -> list[Any]:
    return [item for reference in references if (item := reference()) is not None]


def _census(names: Names, live: _Live) -> Census:
    modules = list(_with_paths(live.roots))
    weights = find_weights(modules, live.fsdp_records)
    name_state(names, modules, weights, live.optimizers)

    running = running_node()
    graph = Graph([running, *map(maker_of, live.tensors)], modules, weights)
    graph.name_activations(names)
    for path, module in modules if live.tensors else ():
        for name, value in attributes(module).items():
            if name not in _IN_EVERY_MODULE:
                names.add(value, TEMPORARIES, path, name, depth=1)
    for tensor in map(base_of, live.tensors):
        names.add(tensor, TEMPORARIES, graph.module_of(maker_of(tensor)), None, depth=0)

    return Census(
        names,
        facts={
            "host_bytes": {kind: names.bytes_on_host(kind) for kind in (PARAMETERS, GRADIENTS, OPTIMIZER_STATE)},
            "trainable_bytes": _trainable_bytes(weights, live.optimizers, names.device),
            "output_features": _output_features(modules),
            **optimizer_facts(live.optimizers),
        },
        paths={id(module): path for path, module in modules},
        running_module=graph.module_of(running),
        batch_size=live.batch_size,
        holders=[list(map(ref, holders)) for holders in (live.roots, live.optimizers, live.fsdp_records)],
        ddp_modules=[ref(module) for _, module in modules if isinstance(module, nn.parallel.DistributedDataParallel)],
    )


def _with_paths(roots: list[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """Each module once, the model's first."""
    seen: set[int] = set()
    if roots:
        yield from named_modules(roots[0], "", seen)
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


def _output_features(modules: list[tuple[str, nn.Module]]) -> int | None:
    """Those of the model's head. With no linear layer for that, it most likely multiplies by its embedding."""
    outer = [module for path, module in modules if not path.startswith(_OTHER_MODEL) and not layer_of(path)]
    heads = [module.out_features for module in outer if isinstance(module, nn.Linear)]
    tables = [module.num_embeddings for module in outer if isinstance(module, nn.Embedding)]
    return heads[-1] if heads else max(tables, default=None)


def _batch_size(iterators: list[Any], loaders: list[Any]) -> int | None:
    """That of the loaders that are being read, or else of all, if they agree."""
    samplers = [attributes(iterator).get("_index_sampler") for iterator in iterators]
    samplers = samplers or [attributes(loader).get("batch_sampler") for loader in loaders]
    sizes = {size for sampler in samplers if isinstance(size := attributes(sampler).get("batch_size"), int)}
    return sizes.pop() if len(sizes) == 1 else None
