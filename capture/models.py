"""Finding the model among a program's live objects, and counting its parameters."""

import gc
from collections.abc import Iterable, Iterator
from itertools import chain, compress, repeat, starmap
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from .private import report_missing

T = TypeVar("T")


def live(kind: type[T]) -> list[T]:
    return live_by_kind(kind)[0]


def live_by_kind(*kinds: type | tuple[type, ...]) -> list[list[Any]]:
    """The instances of each class, from one search. They are told by type, since isinstance would wake lazy proxies.

    A thread that is building a tuple fails if another refers to that. So all objects are listed, sifted and let go
    within one call of C, during which no other thread runs.
    """
    objects: list[Any] = []
    listing = map(objects.extend, starmap(gc.get_objects, [()]))
    sifting = compress(objects, map(issubclass, map(type, objects), repeat(kinds)))
    letting_go = starmap(objects.clear, [()])
    wanted = list(chain(listing, sifting, letting_go))[1:-1]  # the first and the last each give a None
    return [[item for item in wanted if issubclass(type(item), kind)] for kind in kinds]


def outermost(modules: list[nn.Module]) -> list[nn.Module]:
    modules = [module for module in modules if "_modules" in vars(module)]  # or its constructor failed
    inner = {id(child) for module in modules for child in module.children()}
    return [module for module in modules if id(module) not in inner]


def size_of(parameters: Iterable[torch.Tensor]) -> int:
    return sum(whole_size(p) for p in parameters if not nn.parameter.is_lazy(p))


def whole_size(parameter: torch.Tensor) -> int:
    return int(getattr(parameter, "ds_numel", parameter.numel()))  # DeepSpeed's ZeRO 3 leaves the tensor itself empty


def model_holding(parameters: Iterable[torch.Tensor], *, among: list[nn.Module] | None = None) -> nn.Module | None:
    """The outermost live module among those that hold the most of these parameters. `among` spares the search."""
    wanted = {id(p) for p in parameters}

    def claim(root: nn.Module) -> tuple[int, int, int]:
        # ZeRO optimizes copies that no module holds. A frozen teacher must not win then for being larger.
        held = size_of(p for p in root.parameters() if id(p) in wanted)
        return held, size_of(p for p in root.parameters() if p.requires_grad), size_of(root.parameters())

    return max(outermost(live(nn.Module)) if among is None else among, key=claim, default=None)


def optimized(optimizers: Iterable[Optimizer]) -> Iterator[torch.Tensor]:
    return (parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"])


def own_optimizers(optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    """Less the wrappers of accelerate and Lightning, which pass everything on, and any whose constructor failed."""
    return [optimizer for optimizer in optimizers if {"state", "param_groups"} <= vars(optimizer).keys()]


def parameter_sizes(model: nn.Module) -> list[tuple[int, bool]] | None:
    """The whole size of each parameter, sharded or not, and whether it is trained."""
    sizes = {id(p): (whole_size(p), p.requires_grad) for p in model.parameters() if not nn.parameter.is_lazy(p)}
    for module in model.modules():
        # FullyShardedDataParallel shows only this rank's shard; its flat parameter knows the whole.
        flat: Any = getattr(module, "_flat_param", None)
        if flat is None:
            continue
        if not hasattr(flat, "_params") or not hasattr(flat, "_numels"):
            report_missing("FlatParameter._params or _numels", "the parameters of an FSDP model are not counted")
            return None
        if flat._params is None:
            sizes[id(flat)] = (sum(flat._numels), flat.requires_grad)
        else:
            sizes |= {id(p): (size, p.requires_grad) for p, size in zip(flat._params, flat._numels, strict=True)}
    return list(sizes.values())
