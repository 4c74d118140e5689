"""Tracing warmed calls of a function."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from .compiler import begin_graph_step
from .settings import DEFAULT_START, Options, require_count
from .window import Window

if TYPE_CHECKING:
    from typing_extensions import Unpack


def trace(
    function: Callable[[], object],
    out: str | os.PathLike[str],
    *,
    calls: int = 1,
    warmup: int = DEFAULT_START,
    **options: Unpack[Options],
) -> Path | None:
    """Call the function `warmup` times, then trace `calls` more, one step each.

    Returns the trace file, or None on a rank that was not chosen.
    """
    require_count("calls", calls, least=1)
    require_count("warmup", warmup, least=0)
    with Window(out, start=warmup, steps=calls, **options) as window:
        for _ in range(warmup + calls):
            begin_graph_step()
            function()
            window.step()
    return window.path
