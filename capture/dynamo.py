"""Living beside torch.compile. None of it imports torch, or loads the compiler."""

import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

from .private import find

_FRAMES = "_C._dynamo.eval_frame"
_COST = "torch.compile may compile again when capture's code runs"

# Both are torch's own once it is imported.
is_tracing: Callable[[], bool] = bool
_set_frame_callback: Callable[[Any], Any] = bool


def call_uncompiled(function: Callable[..., Any], *arguments: object) -> Any:
    """After a graph break, Dynamo takes every function that is called for a new frame to compile.

    `torch.compiler.disable` would stop that too, but it loads the compiler and is itself a graph break.
    """
    callback = _set_frame_callback(None)
    try:
        return function(*arguments)
    finally:
        _set_frame_callback(callback)


def never_compile(*codes: CodeType) -> None:
    """Have Dynamo pass over these frames, though not over their callees. torch must be imported by now."""
    global is_tracing, _set_frame_callback
    is_tracing = find("compiler.is_dynamo_compiling", cost=_COST) or bool
    _set_frame_callback = find(f"{_FRAMES}.set_eval_frame", cost=_COST) or bool
    frames, actions = find(_FRAMES), find(f"{_FRAMES}._FrameAction")
    for code in (call_uncompiled.__code__, *codes):
        if actions is not None:
            frames.set_code_exec_strategy(code, frames._FrameExecStrategy(actions.SKIP, actions.DEFAULT))
        elif skip := find(f"{_FRAMES}.skip_code", cost=_COST):  # before torch 2.7
            skip(code)


def compilations() -> int:
    """A number that changes whenever torch.compile works on a frame."""
    if "torch._dynamo.utils" not in sys.modules:
        return 0
    counters = find("_dynamo.utils.counters", cost="steps in which torch.compile works are taken for steady ones")
    return 0 if counters is None else int(counters["frames"]["total"] + counters["stats"]["unique_graphs"])


def has_compiled() -> bool:
    return bool(_seen_codes())


def compiled_codes() -> list[CodeType]:
    """The code that Dynamo has been given, and that still exists."""
    return [code for seen in _seen_codes() if (code := seen())]


def _seen_codes() -> list[Callable[[], CodeType | None]]:
    """As weak references."""
    if "torch._dynamo.convert_frame" not in sys.modules:
        return []
    return find("_dynamo.convert_frame.input_codes.seen") or []


def begin_graph_step() -> None:
    """Tell compiled CUDA graphs that the last call's outputs may be overwritten."""
    if "torch._inductor.cudagraph_trees" in sys.modules:
        find("compiler.cudagraph_mark_step_begin")()
