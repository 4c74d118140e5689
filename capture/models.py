"""Finding the model among a program's live objects, and counting its parameters."""

import gc
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from .private import report_missing

T = TypeVar("T")


def live(kind: type[T]) -> list[T]:
    return [item for item in gc.get_objects() if issubclass(type(item), kind)]  # isinstance would wake lazy proxies


def size_of(parameters: Iterable[torch.Tensor]) -> int:
    return sum(whole_size(p) for p in parameters if not nn.parameter.is_lazy(p))


def whole_size(parameter: torch.Tensor) -> int:
    return int(getattr(parameter, "ds_numel", parameter.numel()))  # DeepSpeed's ZeRO 3 leaves the tensor itself empty


def model_holding(parameters: Iterable[torch.Tensor]) -> nn.Module | None:
    """The outermost live module among those that hold the most of these parameters."""
    wanted = {id(p) for p in parameters}
    modules = [module for module in live(nn.Module) if "_modules" in vars(module)]  # or its constructor failed
    inner = {id(child) for module in modules for child in module.children()}

    def claim(root: nn.Module) -> tuple[int, int, int]:
        # ZeRO optimizes copies that no module holds. A frozen teacher must not win then for being larger.
        held = size_of(p for p in root.parameters() if id(p) in wanted)
        return held, size_of(p for p in root.parameters() if p.requires_grad), size_of(root.parameters())

    return max((module for module in modules if id(module) not in inner), key=claim, default=None)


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
