"""Infer steps from the optimizer's updates."""

from itertools import pairwise

import numpy as np
import polars as pl

from analyze.link.steps.process import CUT_SHORT, Process, Step
from analyze.link.steps.widen import Core, widened
from analyze.model.indices import Index, as_index, rows_between

_FEWEST_STEPS = 2  # one update is no repeat
_MOST_OPTIMIZERS = 8  # updates in one step, each after a forward pass of its own; WGAN has six
_STRAY_WORK = 0.1  # of the most work between two updates; less is bookkeeping between the calls of one update
_WHOLE_FORWARD = 0.9  # of the other steps' forward work; a first step with less began before the recording


def steps_from_updates(process: Process) -> list[Step]:
    """A step is forward work, and all updates until the next forward work. ZeRO, for one, updates several times."""
    updates = _updates(process)
    if updates.height < _FEWEST_STEPS:
        return []
    forward = _forward_times(process)
    ends = updates["end"].to_numpy()
    work_before = np.diff(forward.searchsorted(ends), prepend=0)
    is_new = work_before > (0 if len(process.graph_making_times) else _STRAY_WORK * work_before[1:].max())
    firsts = [0, *(np.flatnonzero(is_new[1:]) + 1).tolist()]  # the first update of each round
    rounds = list(pairwise([*firsts, updates.height]))
    period = _period([_signature(process, updates.row(last - 1, named=True)) for _, last in rounds])
    cycles = [(rounds[at][0], rounds[at + period - 1][1]) for at in range(0, len(rounds) - period + 1, period)]
    if len(cycles) < _FEWEST_STEPS:
        return []

    cores, amounts, previous_end = [], [], 0
    for first, last in cycles:
        own = forward[rows_between(forward, previous_end, ends[last - 1])]
        update_start = updates["start"][first]  # a closure's forward pass is inside its update
        cores.append(Core(int(own.min(initial=update_start)), int(ends[last - 1])))
        amounts.append(len(own))
        previous_end = ends[last - 1]
    steps = widened(cores, process, updates["thread"][0])
    if amounts[0] < _WHOLE_FORWARD * min(amounts[1:]):
        steps[0] = steps[0]._replace(flaw=CUT_SHORT)
    if len(forward) - forward.searchsorted(steps[-1].end) > _STRAY_WORK * min(amounts[1:]):
        steps.append(Step(len(steps), steps[-1].end, int(forward[-1]) + 1, follows=True, flaw=CUT_SHORT))
    return steps


def _updates(process: Process) -> pl.DataFrame:
    """The outermost `Optimizer.step` ranges or, in a trace with none, the launches of fused optimizers' kernels."""
    ranges = process.own(process.trace.ranges.filter(pl.col("kind") == "optimizer_step"))
    if ranges.is_empty():
        return process.kernels.filter("is_update_kernel").unique("start", keep="last", maintain_order=True)
    return ranges.filter((pl.col("end") > pl.col("end").cum_max().shift()).fill_null(True))


def _forward_times(process: Process) -> Index:
    """When ops built the autograd graph. Where the trace cannot say, all work outside the optimizer stands in."""
    if len(process.graph_making_times):
        return process.graph_making_times
    work = process.work.filter(pl.col("phase").ne_missing("optimizer"))
    if process.kernels.height:
        work = work.filter(~pl.col("is_update_kernel"))
    return as_index(work["start"])


def _signature(process: Process, update: dict[str, int]) -> tuple[int, int | None]:
    """What distinguishes one optimizer from another: its name, and the shapes that its last op had."""
    inside = rows_between(process.ops["start"].to_numpy(), update["start"], update["end"])
    shaped = process.ops["inputs_id"][inside].drop_nulls()
    return update["name_id"], shaped[-1] if len(shaped) else None


def _period(signatures: list[tuple[int, int | None]]) -> int:
    """How many rounds make a step: optimizers that take turns, as a GAN's do, share a step."""
    for period in range(1, min(_MOST_OPTIMIZERS, len(signatures) // _FEWEST_STEPS) + 1):
        if signatures[period:] == signatures[:-period]:
            return period
    return 1
