"""What each occasion costs, and the step without them."""

from statistics import fmean, median_high
from typing import NamedTuple

import numpy as np
import polars as pl

from analyze.analysis.common import OUTLIER
from analyze.analysis.occasions import phases
from analyze.analysis.occasions.warmup import WARM_STEP, warmup_of
from analyze.analysis.scope import Scope, once_for_steps
from analyze.model.indices import Mask, as_index, median_low
from analyze.model.intervals import Intervals

WARMUP, EVALUATION, SAVE, RESTART = "warmup", "evaluation", "checkpoint_save", "loader_restart"


class Occasion(NamedTuple):
    """All of one kind."""

    host: Intervals
    launches: Mask  # over `Scope.launches`: those that it made
    wall: Intervals  # in which nothing else went on, on the host or on the GPU
    step_ns: list[int]  # the length of that in each step

    @property
    def times(self) -> int:
        return int(np.count_nonzero(self.step_ns))


class Usual(NamedTuple):
    occasions: dict[str, Occasion]  # by kind, those that the trace has
    slow_first_steps: int  # warm-up that no event explains
    apart: Intervals  # the time that is no part of a usual step...
    is_apart: Mask  # ...and the launches
    step_ns: float  # as traced, without those and without any other much slower step


@once_for_steps
def usual_of(scope: Scope) -> Usual:
    saving = phases.saves(scope)
    evaluating = phases.evaluations(scope) - saving
    spans = {EVALUATION: evaluating, SAVE: saving, RESTART: phases.restarts(scope, saving | evaluating)}
    spans[WARMUP] = warmup_of(scope).spans - saving - evaluating - spans[RESTART]
    in_steps = Intervals.union(as_index(scope.slots["start"][:1]), as_index(scope.slots["slot_end"][-1:]))
    occasions = {kind: _occasion(scope, host & in_steps) for kind, host in spans.items() if host.length}
    occasions = {kind: occasion for kind, occasion in occasions.items() if occasion.times}

    apart, is_apart = Intervals.none(), np.zeros(scope.launches.height, dtype=bool)
    for kind, occasion in occasions.items():
        if kind == WARMUP or occasion.times <= max(scope.steps / 2, 1):  # what most steps do is usual
            apart, is_apart = apart | occasion.wall, is_apart | occasion.launches
    walls = as_index(scope.slots["slot_end"] - scope.slots["slot_start"])
    lengths = walls - _by_step(scope, apart)
    warming = np.array(occasions[WARMUP].step_ns) if WARMUP in occasions else 0
    if slow := _slow_first_steps(scope, (lengths + warming).tolist()):
        first = scope.slots.head(slow)
        apart |= Intervals.of(first.select(start="slot_start", end="slot_end"))
        is_apart |= scope.launches["step"].is_in(first["step"].implode()).fill_null(False).to_numpy()
    later = lengths[slow:].tolist()
    step_ns = fmean(length for length in later if length <= OUTLIER * median_low(later))
    return Usual(occasions, slow, apart, is_apart, step_ns)


def _occasion(scope: Scope, host: Intervals) -> Occasion:
    launches = scope.launches.select("start", "end")
    is_own = host.contains(as_index(scope.launches["launch_start"]))
    wall = ((host | Intervals.of(launches.filter(is_own))) - Intervals.of(launches.filter(~is_own))) & scope.window
    return Occasion(host, is_own, wall, _by_step(scope, wall))


def _by_step(scope: Scope, spans: Intervals) -> list[int]:
    return scope.by_step(spans).to_list()[:-1]


def _slow_first_steps(scope: Scope, lengths: list[int]) -> int:
    """Not for waiting on a loader, which can stall any step, nor in a window that `capture` opened on a warm job."""
    is_warm = scope.linked.header.from_capture and scope.slots["step"][0] >= WARM_STEP
    if is_warm or scope.steps < 2 or not scope.workload.has_like_steps:  # a prefill outlasts its decodes
        return 0
    own = [length - loading for length, loading in zip(lengths, _by_step(scope, scope.stalled("dataloader")), strict=True)]
    usual = median_high(lengths[1:])
    slow = 0
    while usual and slow < scope.steps // 2 and own[slow] > OUTLIER * usual:
        slow += 1
    return slow


def occasion_table(scope: Scope) -> pl.DataFrame:
    scope, usual = scope.steady, usual_of(scope)
    steps, walls = scope.slots["step"].to_list(), (scope.slots["slot_end"] - scope.slots["slot_start"]).to_list()
    costs = {kind: list(occasion.step_ns) for kind, occasion in usual.occasions.items()}
    for place in range(usual.slow_first_steps):
        others = sum(cost[place] for kind, cost in costs.items() if kind != WARMUP)
        costs.setdefault(WARMUP, [0] * scope.steps)[place] = round(walls[place] - others - usual.step_ns)
    rows = [
        (kind, step, cost, cost / usual.step_ns if usual.step_ns else None)
        for kind, by_step in costs.items()
        for step, cost in zip(steps, by_step, strict=True)
        if cost > 0
    ]
    schema = {"occasion": pl.String, "step": pl.Int64, "cost_ns": pl.Int64, "usual_steps": pl.Float64}
    return pl.DataFrame(rows, schema, orient="row").sort("step", "occasion")
