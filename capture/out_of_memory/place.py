"""Where an error was raised: the phase, the op, the module and the user's line."""

import traceback
from collections.abc import Mapping
from types import FrameType
from typing import Any

import torch
from torch import nn

from ..census.tensors import attributes, dtype_name
from ..job_settings import framework_of
from ..lines.sites import NO_SITE, Sites

# A batch has a few tensors. A list of one image for each sample must not fill the header.
_MOST_INPUTS = 32
_DEPTH_OF_INPUTS = 4
# Functions that only hand a call on.
_GO_BETWEENS = ("torch.nn.modules.module", "torch._dynamo.", "torch._compile", "torch.utils._", "torch.overrides")


def place_of(error: BaseException, paths: Mapping[int, str]) -> dict[str, Any]:
    """An error from autograd's thread has the frames of both threads, so the traceback shows more than a stack."""
    frames = list(traceback.walk_tb(error.__traceback__))
    if frames and (caller := frames[0][0].f_back):  # it has not reached these yet
        frames[:0] = reversed(list(traceback.walk_stack(caller)))
    sites = Sites()
    lines = [(index, base + line) for index, (frame, line) in enumerate(frames) if (base := sites.base_of(frame))]
    innermost, site = lines[-1] if lines else (-1, NO_SITE)
    # Reading a frame's locals makes it hold on to them, so only torch's own are read.
    calls = [frame.f_locals for frame, _ in frames if _is(frame, "torch.nn.modules.module", "_call_impl")]
    modules = [paths[id(call.get("self"))] for call in calls if id(call.get("self")) in paths]
    ops = [_op_of(frame) for frame, _ in frames[innermost + 1 :]]
    inputs = _inputs([calls[0].get("args"), calls[0].get("kwargs")], _DEPTH_OF_INPUTS) if calls else []
    frameworks = (framework_of(str(frame.f_globals.get("__name__"))) for frame, _ in frames)
    return {
        "phase": _phase([frame for frame, _ in frames]) or ("forward" if calls else None),
        "op": next(filter(None, reversed(ops)), None),
        "module": (modules[-1] or None) if modules else None,
        "line": sites.name(site) if site else None,
        "inputs": inputs[:_MOST_INPUTS],
        "frameworks": list(dict.fromkeys(filter(None, frameworks))),
    }


def _is(frame: FrameType, module: str, *functions: str) -> bool:
    return frame.f_globals.get("__name__") == module and frame.f_code.co_name in functions


def _phase(frames: list[FrameType]) -> str | None:
    """The innermost decides, since an optimizer may call a closure, and backward may call an optimizer."""
    in_module = False
    for frame in reversed(frames):
        if _is(frame, "torch.autograd", "backward", "grad"):
            return "backward"
        if _is(frame, "torch.optim.optimizer", "wrapper"):
            return "forward" if in_module else "optimizer"
        in_module |= _is(frame, "torch.nn.modules.module", "_call_impl")
    return None


def _op_of(frame: FrameType) -> str | None:
    module, name = str(frame.f_globals.get("__name__")), frame.f_code.co_name
    if module.startswith("torch._inductor."):
        return "compiled code"
    if module.startswith((*_GO_BETWEENS, "capture.")) and name != "to":  # but `Module.to` is where a load fails
        return None
    if name in ("forward", "__init__") and isinstance(owner := frame.f_locals.get("self"), nn.Module):
        return f"{type(owner).__name__}.{name}"
    return None if name.startswith("<") else name


def _inputs(value: Any, depth: int) -> list[tuple[list[int], str]]:
    if issubclass(type(value), torch.Tensor):
        return [] if value.is_nested else [(list(map(int, value.shape)), dtype_name(value))]
    if not depth or issubclass(type(value), nn.Module):
        return []
    items = (
        value if isinstance(value, list | tuple) else (value if isinstance(value, dict) else attributes(value)).values()
    )
    return [found for item in items for found in _inputs(item, depth - 1)]
