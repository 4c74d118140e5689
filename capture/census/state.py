"""Naming what a job keeps from step to step: parameters, gradients, optimizer state and buffers."""

from collections import defaultdict, deque
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ..models import optimized
from .names import BUFFERS, GRADIENTS, OPTIMIZER_STATE, PARAMETERS, Names
from .tensors import attributes
from .weights import Weight


def name_state(
    names: Names, modules: list[tuple[str, nn.Module]], weights: list[Weight], optimizers: list[Optimizer]
) -> None:
    for weight in weights:
        names.add(weight.kept, PARAMETERS, weight.module, weight.name)
        names.add(weight.gathered, PARAMETERS, weight.module, f"{weight.name} (unsharded)")
    for weight in weights:
        names.add([weight.parameter.grad, weight.other_gradients], GRADIENTS, weight.module, weight.name)
    owners = {id(tensor): path for weight in weights for tensor, path in reversed(weight.uses)}
    owners |= _name_loose_parameters(names, weights, optimizers)
    for optimizer in optimizers:
        for parameter, state in list(optimizer.state.items()):
            for key, value in list(state.items()) if isinstance(state, dict) else [(None, state)]:
                names.add(value, OPTIMIZER_STATE, owners.get(id(parameter)), key if isinstance(key, str) else None)
    for path, module in modules:
        for name, buffer in list(module._buffers.items()):
            names.add(buffer, BUFFERS, path, name)
    # Libraries hang more on these: Megatron's `main_grad`, the shards of ZeRO 3, lists of master weights.
    for weight in weights:
        for name, value in attributes(weight.parameter).items():
            names.add(value, GRADIENTS if "grad" in name else PARAMETERS, weight.module, name, depth=1)
    for optimizer in optimizers:
        for name, value in attributes(optimizer).items():
            if name != "state":
                names.add(value, OPTIMIZER_STATE, None, name, depth=2)  # lists of lists


def _name_loose_parameters(names: Names, weights: list[Weight], optimizers: list[Optimizer]) -> dict[int, str]:
    """One that only an optimizer holds is a master copy if it is more precise than weights that no optimizer holds,
    or on another device. Returns the modules of such copies, by `id`."""
    held = {id(parameter): parameter for parameter in optimized(optimizers)}
    in_modules = {id(tensor) for weight in weights for tensor, _ in weight.uses}
    unheld = [w for w in weights if w.trained_share and not any(id(tensor) in held for tensor, _ in w.uses)]
    forms = {(weight.parameter.element_size(), weight.parameter.device) for weight in unheld}
    by_shape: defaultdict[torch.Size, deque[str]] = defaultdict(deque)
    for weight in unheld:
        by_shape[weight.parameter.shape].append(weight.module)
    owners = {}
    for key, loose in held.items():
        if key in in_modules:
            continue
        is_master = any(size < loose.element_size() or device != loose.device for size, device in forms)
        if is_master and by_shape[loose.shape]:  # copies are made in the order of the weights
            owners[key] = by_shape[loose.shape].popleft()
        kind, name = (OPTIMIZER_STATE, "master_weight") if is_master else (PARAMETERS, None)
        names.add(loose, kind, owners.get(key), name)
        names.add(loose.grad if loose.is_leaf else None, GRADIENTS, owners.get(key), name)
    return owners


def optimizer_facts(optimizers: list[Optimizer]) -> dict[str, Any]:
    fused = [
        True if "Fused" in type(optimizer).__name__ else bool(group["fused"]) if "fused" in group else None
        for optimizer in optimizers
        for group in optimizer.param_groups
    ]
    return {
        "optimizers": sorted({type(optimizer).__name__ for optimizer in optimizers}),
        "fused_optimizer": False if False in fused else True if fused and all(fused) else None,
    }
