"""Memory that each step leaves allocated beyond the step before."""

import polars as pl

from analyze.analysis.memory.blocks import BEFORE, NOT_FREED, as_blocks
from analyze.analysis.memory.kinds import STATE_KINDS
from analyze.analysis.memory.usage import gpu_usage
from analyze.analysis.scope import Scope, once_for_steps
from analyze.model.indices import median_low

LEAST_GROWTH = 1 << 20  # a step; at this rate a GPU lasts some ten thousand steps, and the allocator's slack is as much
_FEWEST_RISES = 2  # one can be the optimizer's state, or a larger batch


@once_for_steps
def growth_of(scope: Scope) -> int | None:
    """Bytes a step. A leak raises both the level at which steps end and their lowest, so the lesser rise counts.

    The first also rises while gradients accumulate, and the second after the optimizer has made its state.
    """
    if (usage := gpu_usage(scope)) is None:
        return None
    allocated = pl.col("allocated")
    in_steps = usage.events("step", "allocated").filter(pl.col("step").is_in(scope.slots["step"].implode()))
    steps = in_steps.group_by("step", maintain_order=True).agg(last=allocated.last(), lowest=allocated.min())
    if steps.height < 2:
        return None
    rises = steps.select((pl.col("last", "lowest").diff() / pl.col("step").diff().clip(1)).median()).row(0)
    return int(min(rises, key=abs))


@once_for_steps
def leak_of(scope: Scope) -> int | None:
    """Growth that is more than a batch's last outputs: the trace shows blocks that stay, or `capture` a steady rise."""
    request, growth = scope.linked.header.failed_request, growth_of(scope)
    if growth and growth >= LEAST_GROWTH and left_behind(scope)["bytes"].sum() >= growth / 2:
        return growth
    rises = request.rises if request else []
    return median_low(rises) if len(rises) >= _FEWEST_RISES and min(rises) >= LEAST_GROWTH else None


def left_behind(scope: Scope) -> pl.DataFrame:
    """The blocks that steps before the last made, and that nothing frees."""
    usage = gpu_usage(scope)
    if usage is None:
        return as_blocks()
    # Where the job died, what it had kept is freed as it ends.
    end = NOT_FREED if usage.stop is None else usage.stop
    is_left = (pl.col("born") != BEFORE) & (pl.col("freed") >= end) & ~pl.col("kind").is_in(STATE_KINDS)
    return usage.blocks.filter(is_left, pl.col("step").is_in(scope.slots["step"][:-1].implode()))
