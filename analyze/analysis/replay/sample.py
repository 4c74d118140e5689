"""The steps that are replayed: all of a short trace, and a few typical ones of a long trace."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from analyze.analysis.scope import Scope
from analyze.model.indices import Index

_ENOUGH_LAUNCHES = 8000  # more steps than hold this many cost time, and change no prediction
_FEWEST_STEPS = 2  # one alone cannot show work that alternates between steps
_TYPICAL = 0.01  # a sample's mean is within this share of the mean of all steps
_OUTLIER = 1.5  # times the median; a sample cannot stand for steps among which one is so slow


@dataclass(frozen=True)
class Sample:
    """Steps that follow each other. The replay takes the first to follow the last."""

    steps: list[int]
    host_start: int
    host_end: int
    earlier_done: int  # when the step before was done, on the host and on the GPU
    done: int  # when the last step was
    weight: float  # from a time for the whole sample to one for the trace's mean step
    stands_alone: bool  # nothing shows a loop, so a round begins only when the last one's GPU work is done

    @property
    def length(self) -> int:
        return self.done - self.earlier_done


def choose_sample(scope: Scope) -> Sample:
    slots = scope.slots
    first, count = _typical_run(slots, scope.launches.height or scope.linked.ops.height)
    chosen = slots.slice(first, count)
    start, earlier_done = chosen["start"][0], chosen["slot_start"][0]
    if first and slots["slot_end"][first - 1] == earlier_done:
        start = slots["end"][first - 1]  # what the host does between two steps belongs to the loop
    done = chosen["slot_end"][-1]
    return Sample(
        steps=chosen["step"].to_list(),
        host_start=start,
        host_end=max(min(chosen["end"][-1], host_end(scope)), start),
        earlier_done=earlier_done,
        done=done,
        weight=scope.window.length / scope.steps / max(done - earlier_done, 1),
        stands_alone=scope.linked.step_source is None and earlier_done <= start,
    )


def host_end(scope: Scope) -> int:
    """A trace without steps ends with its GPU work, which can be long after the host has."""
    linked = scope.linked
    if linked.step_source is not None:
        return int(scope.slots["end"][-1])
    tables = (linked.ops, linked.calls, linked.ranges, linked.module_calls, linked.frames)
    return max(int(table["end"].to_numpy().max(initial=0)) for table in tables)


def _typical_run(slots: pl.DataFrame, events: int) -> tuple[int, int]:
    """The first row and the number of rows."""
    starts, ends = slots["slot_start"].to_numpy(), slots["slot_end"].to_numpy()
    lengths = ends - starts
    breaks = np.concatenate([[0], np.cumsum(starts[1:] != ends[:-1])])  # as --steps and cut steps leave them
    longest_run = int(np.bincount(breaks).max())
    count = max(_ENOUGH_LAUNCHES * len(lengths) // max(events, 1), _FEWEST_STEPS)
    if lengths.max() > _OUTLIER * np.median(lengths):
        count = longest_run
    while True:
        count = min(count, longest_run)
        first, error = _closest_to_mean(lengths, breaks, count)
        if error <= _TYPICAL * lengths.mean() or count == longest_run:
            return first, count
        count *= 2


def _closest_to_mean(lengths: Index, breaks: Index, count: int) -> tuple[int, float]:
    totals = np.concatenate([[0], np.cumsum(lengths)])
    errors = np.abs((totals[count:] - totals[:-count]) / count - lengths.mean())
    errors[breaks[count - 1 :] != breaks[: len(errors)]] = np.inf
    first = len(errors) - 1 - int(errors[::-1].argmin())  # of equals the last, which is the warmest
    return first, float(errors[first])
