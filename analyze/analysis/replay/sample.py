"""The steps that are replayed: a few typical ones of a long trace whose steps are alike, and otherwise all."""

from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from analyze.analysis.common import OUTLIER
from analyze.analysis.scope import Scope, once
from analyze.model.indices import Index, as_index
from analyze.model.intervals import Intervals
from analyze.model.vocabulary import OWN_PACE

_ENOUGH_LAUNCHES = 8000  # more steps than hold this many cost time, and change no prediction
_FEWEST_STEPS = 2  # one alone cannot show work that alternates between steps
_TYPICAL = 0.01  # of the step; a sample's mean times are this close to those of all steps
_SAME_WORK = 0.02  # steps whose launches differ by no more than this share do the same work


class Sample(NamedTuple):
    """The replay takes each step to follow the one before, and the first to follow the last."""

    steps: list[int]
    # A *run* is steps that did follow each other. There are several where --steps leaves some out.
    run_starts: Index  # on the host
    run_earlier_done: Index  # when the step before each was done, on the host and on the GPU
    skipped: Intervals  # the host's time between them
    host_end: int
    done: int  # when the last step was
    weight: float  # from a time for the whole sample to one for the trace's mean step
    stands_alone: bool  # nothing shows a loop, so a round begins only when the last one's GPU work is done

    @property
    def host_start(self) -> int:
        return int(self.run_starts[0])

    @property
    def earlier_done(self) -> int:
        return int(self.run_earlier_done[0])

    @property
    def length(self) -> int:
        return self.done - self.earlier_done

    def run_at(self, host_times: Index) -> Index:
        return np.maximum(self.run_starts.searchsorted(host_times, side="right") - 1, 0)


def choose_sample(scope: Scope) -> Sample:
    chosen = joined_steps(scope).slice(*_typical_rows(scope))
    opens = ~chosen["follows"].to_numpy() | (np.arange(chosen.height) == 0)
    starts, earlier_done = as_index(chosen["start"])[opens], as_index(chosen["slot_start"])[opens]
    length = int((chosen["slot_end"] - chosen["slot_start"]).sum())
    return Sample(
        steps=chosen["step"].to_list(),
        run_starts=starts,
        run_earlier_done=earlier_done,
        skipped=Intervals.union(as_index(chosen["end"])[:-1][opens[1:]], starts[1:]),
        host_end=max(min(chosen["end"][-1], host_end(scope)), int(starts[-1])),
        done=chosen["slot_end"][-1],
        weight=scope.window.length / scope.steps / max(length, 1),
        stands_alone=scope.linked.step_source is None and bool(earlier_done[0] <= starts[0]),
    )


@once
def joined_steps(scope: Scope) -> pl.DataFrame:
    """`Scope.slots`, where one that `follows` another starts as that ends: the host's time between is the loop's."""
    follows = (pl.col("slot_start") == pl.col("slot_end").shift()).fill_null(False)
    start = pl.when(follows).then(pl.col("end").shift()).otherwise("start")
    return scope.slots.with_columns(start=start, follows=follows)


def host_end(scope: Scope) -> int:
    """A trace without steps ends with its GPU work, which can be long after the host has."""
    linked = scope.linked
    if linked.step_source is not None:
        return int(scope.slots["end"][-1])
    tables = (linked.ops, linked.calls, linked.ranges, linked.module_calls, linked.frames)
    return max(int(table["end"].to_numpy().max(initial=0)) for table in tables)


def _typical_rows(scope: Scope) -> tuple[int, int]:
    """The first row of `Scope.slots` and the number of rows."""
    events = scope.launches.height or scope.linked.ops.height
    count = max(_ENOUGH_LAUNCHES * scope.steps // max(events, 1), _FEWEST_STEPS)
    if count >= scope.steps:
        return 0, scope.steps
    slots = scope.slots
    lengths = as_index(slots["slot_end"] - slots["slot_start"])
    launches, gpu_ns = sums_by_step(scope, scope.launches, pl.len(), pl.col("dur").sum())
    (ranges,) = sums_by_step(scope, scope.linked.ranges, pl.len())
    # Logging every tenth step shows as more ranges or launches, even where the GPU hides its time.
    if lengths.max() > OUTLIER * np.median(lengths) or np.ptp(ranges) or np.ptp(launches) > _SAME_WORK * launches.max():
        return 0, scope.steps
    stalled = scope.stalled(*OWN_PACE).within(as_index(slots["start"]), as_index(slots["end"]))
    times = np.stack([lengths, gpu_ns, stalled])
    while count < scope.steps:
        first, error = _closest_to_mean(times, count)
        if error <= _TYPICAL * lengths.mean():
            return first, count
        count *= 2
    return 0, scope.steps


def sums_by_step(scope: Scope, events: pl.DataFrame, *sums: pl.Expr) -> list[Index]:
    totals = events.group_by("step").agg(total.alias(str(place)) for place, total in enumerate(sums))
    table = scope.slots.select("step").join(totals, on="step", how="left", maintain_order="left")
    return [as_index(column.fill_null(0)) for column in table.drop("step")]


def _closest_to_mean(times: NDArray[np.int64], count: int) -> tuple[int, float]:
    """Each row of `times` is one kind of time in each step. Returns the first step, and the largest error of a kind."""
    totals = np.pad(np.cumsum(times, axis=1), ((0, 0), (1, 0)))
    means = (totals[:, count:] - totals[:, :-count]) / count
    errors = np.abs(means - times.mean(axis=1, keepdims=True)).max(axis=0)
    first = len(errors) - 1 - int(errors[::-1].argmin())  # of equals the last, which is the warmest
    return first, float(errors[first])
