"""Which ranks keep the others waiting, and what that costs.

Arrays have a row for each rank and a column for each step.
"""

from dataclasses import dataclass
from math import ceil, log, sqrt

import numpy as np
import polars as pl
from numpy.typing import NDArray

from analyze.analysis.common import LEAST_SHARE
from analyze.analysis.compare.ranks.job import Job
from analyze.analysis.compare.ranks.own_time import SLOW_STEP
from analyze.model.indices import Mask
from analyze.model.layout import ID

_SETS_THE_PACE = 0.25  # of the ranks; fewer that are fast may just have less to do
_SETS_A_PIPELINES_PACE = 0.5  # its first or last stage often has less to do
_BESIDE_THE_WORST = 0.2  # of the worst straggler's cost; a rank that costs less is lost in its noise
_FEWEST_RANKS = 2
_SPREAD_PER_MOVE = 1.05  # a normal noise's standard deviation ÷ the median distance between two of its draws
_MARGIN = 1.5  # standard deviations beyond √(2 ln n), which the largest of n draws stays near
_SLOT = pl.struct("cycle", "slot")

Times = NDArray[np.float64]


@dataclass(frozen=True)
class Stragglers:
    table: pl.DataFrame  # `member`, `cost_ns` a step and `late_steps`; the worst comes first
    by_step: pl.DataFrame  # `id`, `step` and `cost_ns`
    judged: pl.Series  # the members that could be compared
    steps: int = 0  # that they could be compared in
    gain_ns: float = 0  # in a step, if none of them were late: an estimate


def find_stragglers(job: Job) -> Stragglers:
    steps = _comparable(job)
    members = steps["member"].unique().sort()
    if steps.is_empty():
        nobody = pl.DataFrame(schema={"member": ID, "cost_ns": pl.Float64, "late_steps": pl.Int64})
        return Stragglers(nobody, steps.select("id", "step", cost_ns=pl.col("own_ns")), members)
    cells = tuple((steps.select(key.rank("dense") - 1).to_series().to_numpy()) for key in (pl.col("member"), _SLOT))

    def spread(time: pl.Expr) -> Times:
        times = np.full((len(members), cells[1].max() + 1), np.nan)
        times[cells] = steps.select(time * pl.col("scale")).to_series().to_numpy()
        return times

    own, held = spread(pl.col("own_ns")), spread(pl.col("held_ns"))
    wall = np.nanmedian(own + held, axis=0)
    is_late = _late(own, wall, _SETS_A_PIPELINES_PACE if job.is_pipeline else _SETS_THE_PACE)
    # Time that no other rank waits for is no loss.
    excess = np.where(is_late, own - _of_the_rest(own, is_late), 0)
    cost = np.nan_to_num(np.minimum(excess, np.where(is_late, _of_the_rest(held, is_late) - held, 0)))
    each_step = cost.mean(axis=1)
    is_straggler = each_step > max(LEAST_SHARE * wall.mean(), _BESIDE_THE_WORST * each_step.max())
    cost[~is_straggler] = 0

    late_steps = (cost > LEAST_SHARE * wall).sum(axis=1)
    table = pl.DataFrame({"member": members, "cost_ns": each_step, "late_steps": late_steps}).filter(is_straggler)
    waited = np.nan_to_num(_of_the_rest(spread(pl.col("wait_ns").fill_null(0)), is_late))
    gain = _gain(own, cost, 0 * waited if job.is_pipeline else waited)
    by_step = steps.select("id", "step", cost_ns=pl.Series(cost[cells]))
    return Stragglers(table.sort(-pl.col("cost_ns").round(), "member"), by_step, members, len(wall), gain)


def _comparable(job: Job) -> pl.DataFrame:
    """The steps that several ranks took together."""
    has_peer = pl.any_horizontal("is_send", "is_receive", "has_unknown_peers")
    paired = job.messages.filter(pl.col("match").is_not_null() | has_peer)["id"]
    steps = job.steps.filter(pl.col("id").is_in(paired.unique().implode()))
    return steps.filter(pl.len().over("cycle", "slot") >= _FEWEST_RANKS)


def _late(own: Times, wall: Times, pace_setters: float) -> Mask:
    """A rank is late in every step if it is so in most. One that is late only now and then must be far behind."""
    behind = np.nanquantile(own - np.nanmin(own, axis=0), 0.5, axis=1, method="lower")
    always = _above_a_gap(behind, LEAST_SHARE * float(wall.mean()), pace_setters)
    always &= behind - np.median(behind[~always]) > _by_chance(own)
    sometimes = [_above_a_gap(times, SLOW_STEP * step, pace_setters) for times, step in zip(own.T, wall, strict=True)]
    is_late: Mask = (always[:, None] | np.array(sometimes).T) & ~np.isnan(own)
    return is_late


def _by_chance(own: Times) -> float:
    """How far the unluckiest of so many even ranks can be behind, given how their times vary from step to step."""
    ranks, steps = own.shape
    moves = np.abs(np.diff(own - np.nanmedian(own, axis=0)))
    moves = moves[~np.isnan(moves)]
    spread = _SPREAD_PER_MOVE * float(np.median(moves)) if len(moves) else 0
    return (sqrt(2 * log(ranks)) + _MARGIN) * spread / sqrt(steps)


def _above_a_gap(times: Times, gap: float, pace_setters: float) -> Mask:
    """Those beyond the first such gap that has enough of the ranks below it. Unknown times are not."""
    ordered = np.sort(times[~np.isnan(times)])
    ordered = ordered[ceil(pace_setters * len(ordered)) - 1 :]
    gaps = np.flatnonzero(np.diff(ordered) > gap)
    return times > (ordered[gaps[0]] if len(gaps) else np.inf)


def _of_the_rest(times: Times, is_late: Mask) -> Times:
    """In each step, the median of the ranks that are not late."""
    rest = np.where(is_late, np.nan, times)
    has_any = ~np.isnan(rest).all(axis=0)
    medians = np.full(rest.shape[1], np.nan)
    medians[has_any] = np.nanmedian(rest[:, has_any], axis=0)
    return medians


def _gain(own: Times, cost: Times, waited: Times) -> float:
    """The slowest rank sets the pace. Stragglers that are late at different points of a step each add their delay."""
    by_slowest = np.nanmax(own, axis=0) - np.nanmax(own - cost, axis=0)
    in_turn = np.where((cost > 0).sum(axis=0) > 1, np.minimum(cost.clip(0).sum(axis=0), waited), by_slowest)
    return max(float(np.maximum(by_slowest, in_turn).mean()), 0)
