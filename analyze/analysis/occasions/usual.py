"""What each occasion costs, and the step without them."""

from statistics import fmean, median_high
from typing import NamedTuple

import numpy as np
import polars as pl

from analyze.analysis.common import LEAST_SHARE, LONGEST_DELAY_NS, OUTLIER, total
from analyze.analysis.occasions import phases
from analyze.analysis.occasions.warmup import WARM_STEP, warmup_of
from analyze.analysis.scope import Scope, once_for_steps
from analyze.model.indices import Mask, as_index, median_low, total_by
from analyze.model.intervals import Intervals
from analyze.model.words import duration

WARMUP, EVALUATION, SAVE, RESTART = "warmup", "evaluation", "checkpoint_save", "loader_restart"
_NOUNS = {WARMUP: "warm-up", EVALUATION: "evaluation", SAVE: "saving", RESTART: "the loader's restart"}
_NOTABLE = 0.05  # of the trace; occasions that take less are not mentioned beside the step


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
    is_occasional: Mask  # the launches of occasions that most steps lack
    apart: Intervals  # the time of those occasions and of the slow first steps...
    is_apart: Mask  # ...and all their launches
    step_ns: float  # as traced, without those and without any other much slower step


@once_for_steps
def usual_of(scope: Scope) -> Usual:
    saving = phases.saves(scope)
    evaluating = phases.evaluations(scope) - saving
    spans = {EVALUATION: evaluating, SAVE: saving, RESTART: phases.restarts(scope, saving | evaluating)}
    spans[WARMUP] = warmup_of(scope).spans - saving - evaluating - spans[RESTART]
    in_steps = Intervals.union(as_index(scope.slots["start"][:1]), as_index(scope.slots["slot_end"][-1:]))
    occasions = {kind: _occasion(scope, host & in_steps) for kind, host in spans.items() if (host & in_steps).length}
    occasions = {kind: occasion for kind, occasion in occasions.items() if occasion.times}

    apart, is_apart = Intervals.none(), np.zeros(scope.launches.height, dtype=bool)
    for kind, occasion in occasions.items():
        if _is_rare(scope, kind, occasion.times):
            apart, is_apart = apart | occasion.wall, is_apart | occasion.launches
    is_occasional, walls = is_apart, as_index(scope.slots["slot_end"] - scope.slots["slot_start"])
    lengths = walls - _by_step(scope, apart)
    warming = np.array(occasions[WARMUP].step_ns) if WARMUP in occasions else 0
    if slow := _slow_first_steps(scope, (lengths + warming).tolist()):
        first = scope.slots.head(slow)
        apart |= Intervals.of(first.select(start="slot_start", end="slot_end"))
        is_apart = is_apart | scope.launches["step"].is_in(first["step"].implode()).fill_null(False).to_numpy()
    later = lengths[slow:].tolist()
    step_ns = fmean(length for length in later if length <= OUTLIER * median_low(later))
    return Usual(occasions, slow, is_occasional, apart, is_apart, step_ns)


def _is_rare(scope: Scope, kind: str, times: int) -> bool:
    """What most steps do is usual."""
    return kind == WARMUP or times <= max(scope.steps / 2, 1)


def _occasion(scope: Scope, host: Intervals) -> Occasion:
    launches = scope.launches.select("start", "end")
    is_own = host.contains(as_index(scope.launches["launch_start"]))
    others = Intervals.of(launches.filter(~is_own).with_columns(pl.col("end") + LONGEST_DELAY_NS))  # with their gaps
    wall = (
        (host - others) | (Intervals.of(launches.filter(is_own)) - Intervals.of(launches.filter(~is_own)))
    ) & scope.window
    # It counts toward the step that the host was in, though the GPU may then be in another.
    begun = host.starts[np.maximum(host.starts.searchsorted(wall.starts, side="right") - 1, 0)]
    step = np.maximum(as_index(scope.slots["start"]).searchsorted(begun, side="right") - 1, 0)
    return Occasion(host, is_own, wall, total_by(step, wall.ends - wall.starts, scope.steps).tolist())


def _by_step(scope: Scope, spans: Intervals) -> list[int]:
    return scope.by_step(spans).to_list()[:-1]


def _slow_first_steps(scope: Scope, lengths: list[int]) -> int:
    """Not for waiting on a loader, which can stall any step, nor in a window that `capture` opened on a warm job."""
    is_warm = scope.linked.header.from_capture and scope.slots["step"][0] >= WARM_STEP
    if is_warm or scope.steps < 2 or not scope.workload.has_like_steps:  # a prefill outlasts its decodes
        return 0
    own = [
        length - loading for length, loading in zip(lengths, _by_step(scope, scope.stalled("dataloader")), strict=True)
    ]
    usual = median_high(lengths[1:])
    slow = 0
    while usual and slow < scope.steps // 2 and own[slow] > OUTLIER * usual:
        slow += 1
    return slow


def occasions_in_words(scope: Scope) -> str | None:
    """As "evaluation (934 ms) and saving (420 ms each)", for those that a usual step lacks."""
    scope, usual = scope.steady, usual_of(scope)
    if usual.apart.length <= _NOTABLE * scope.window.length:
        return None
    parts = []
    for (kind,), rows in occasion_table(scope).group_by("occasion", maintain_order=True):
        is_each = kind != WARMUP and rows.height > 1
        if _is_rare(scope, str(kind), rows.height) and total(rows, "added_ns") > LEAST_SHARE * scope.window.length:
            cost = duration(total(rows, "added_ns") / (rows.height if is_each else 1) / 1000)
            parts.append(f"{_NOUNS[str(kind)]} ({cost}{' each' if is_each else ''})")
    return " and ".join(", ".join(parts).rsplit(", ", 1)) or None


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
    schema = {"occasion": pl.String, "step": pl.Int64, "added_ns": pl.Int64, "usual_steps": pl.Float64}
    return pl.DataFrame(rows, schema, orient="row").sort("step", "occasion")
