"""Finding the model and the optimizers among a program's live objects."""

import gc
from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import nn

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
