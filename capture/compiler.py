"""Everything that capture knows about torch.compile. Nothing here loads the compiler for a program without it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn


def compilations() -> int:
    """A number that changes whenever torch.compile works on a frame."""
    utils = sys.modules.get("torch._dynamo.utils")
    return 0 if utils is None else int(utils.counters["frames"]["total"] + utils.counters["stats"]["unique_graphs"])


def is_compiled_wrapper(module: nn.Module) -> bool:
    eval_frame = sys.modules.get("torch._dynamo.eval_frame")
    return eval_frame is not None and isinstance(module, eval_frame.OptimizedModule)


def never_compile(function: Callable[..., Any], *, nor_callees: bool) -> None:
    """Keep torch.compile from taking the function for a new frame to compile when it runs after a graph break.

    `torch.compiler.disable` would do that too, but it is itself a graph break.
    """
    frames: Any = torch._C._dynamo.eval_frame
    callees = frames._FrameAction.SKIP if nor_callees else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, callees))


def begin_graph_step() -> None:
    """Tell compiled CUDA graphs that the last call's outputs may be overwritten."""
    if "torch._inductor.cudagraph_trees" in sys.modules:
        torch.compiler.cudagraph_mark_step_begin()  # type: ignore[no-untyped-call]
