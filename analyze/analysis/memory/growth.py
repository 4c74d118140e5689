"""Memory that each step leaves allocated beyond the step before."""

import polars as pl

from analyze.analysis.memory.blocks import BEFORE, NOT_FREED
from analyze.analysis.memory.kinds import STATE_KINDS
from analyze.analysis.memory.usage import gpu_usage
from analyze.analysis.scope import Scope, once_for_steps


@once_for_steps
def growth_of(scope: Scope) -> int | None:
    """Bytes a step. A leak raises both the level at which steps end and their lowest, so the lesser rise counts.

    The first also rises while gradients accumulate, and the second after the optimizer has made its state.
    """
    if (usage := gpu_usage(scope)) is None:
        return None
    allocated = pl.col("allocated")
    in_steps = usage.events.select("step", "allocated").filter(pl.col("step").is_in(scope.slots["step"].implode()))
    steps = in_steps.group_by("step", maintain_order=True).agg(last=allocated.last(), lowest=allocated.min())
    if steps.height < 2:
        return None
    rises = steps.select((pl.col("last", "lowest").diff() / pl.col("step").diff().clip(1)).median()).row(0)
    return int(min(rises, key=abs))


def left_behind(scope: Scope) -> pl.DataFrame:
    """The blocks that steps before the last made, and that nothing frees."""
    usage = gpu_usage(scope)
    if usage is None:
        return pl.DataFrame()
    # Where the job died, what it had kept is freed as it ends.
    end = NOT_FREED if usage.stop is None else usage.stop
    is_left = (pl.col("born") != BEFORE) & (pl.col("freed") >= end) & ~pl.col("kind").is_in(STATE_KINDS)
    return usage.blocks.filter(is_left, pl.col("step").is_in(scope.slots["step"][:-1].implode()))
