"""Finding the model among a program's live objects, and counting its parameters."""

import gc
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from .private import report_missing

T = TypeVar("T")


def live(kind: type[T]) -> list[T]:
    return live_by_kind(kind)[0]


def live_by_kind(*kinds: type | str) -> list[list[Any]]:
    """The instances of each class, in one pass. A private class is given by its name, which spares importing it."""
    objects = gc.get_objects()
    found: list[list[Any]] = [[] for _ in kinds]
    lists = {}
    for key, actual in {id(actual): actual for actual in map(type, objects)}.items():  # isinstance would wake proxies
        for kind, instances in zip(kinds, found, strict=True):
            if any(base is kind or base.__name__ == kind for base in actual.__mro__):
                lists[key] = instances
    for item in objects:
        if id(type(item)) in lists:
            lists[id(type(item))].append(item)
    return found


def outermost(modules: list[nn.Module]) -> list[nn.Module]:
    modules = [module for module in modules if "_modules" in vars(module)]  # or its constructor failed
    inner = {id(child) for module in modules for child in module.children()}
    return [module for module in modules if id(module) not in inner]


def size_of(parameters: Iterable[torch.Tensor]) -> int:
    return sum(whole_size(p) for p in parameters if not nn.parameter.is_lazy(p))


def whole_size(parameter: torch.Tensor) -> int:
    return int(getattr(parameter, "ds_numel", parameter.numel()))  # DeepSpeed's ZeRO 3 leaves the tensor itself empty


def model_holding(parameters: Iterable[torch.Tensor], *, among: list[nn.Module] | None = None) -> nn.Module | None:
    """The outermost live module among those that hold the most of these parameters."""
    wanted = {id(p) for p in parameters}

    def claim(root: nn.Module) -> tuple[int, int, int]:
        # ZeRO optimizes copies that no module holds. A frozen teacher must not win then for being larger.
        held = size_of(p for p in root.parameters() if id(p) in wanted)
        return held, size_of(p for p in root.parameters() if p.requires_grad), size_of(root.parameters())

    return max(outermost(live(nn.Module) if among is None else among), key=claim, default=None)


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
