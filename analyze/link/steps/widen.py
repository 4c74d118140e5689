"""Widen the cores of steps until they meet, so that no work between two of them is lost.

Between two cores lies the end of one step, such as logging, and the start of the next, such as loading a batch.
What follows the last core shows how much is the end: only that is still there.
"""

from itertools import pairwise
from typing import NamedTuple

import polars as pl

from analyze.link.steps.process import Process, Step
from analyze.model.indices import median_low
from analyze.model.vocabulary import BLOCKING_CALLS


class Core(NamedTuple):
    """A stretch of host time that each step has once."""

    start: int
    end: int


def widened(cores: list[Core], process: Process, thread: int) -> list[Step]:
    """Steps numbered from 0. `thread` runs the loop."""
    if len(cores) == 1:
        return [Step(0, *cores[0], follows=False)]
    events = _events_on(process, thread)
    starts, ends, names = events["start"].to_numpy(), events["end"].to_numpy(), events["name_id"].to_list()
    gaps = [range(*starts.searchsorted([left.end, right.start])) for left, right in pairwise(cores)]
    after_last = range(starts.searchsorted(cores[-1].end), len(starts))
    tail = 0  # events
    for ours, theirs in zip(after_last, gaps[-1], strict=False):
        if names[ours] != names[theirs] or ends[theirs] > cores[-1].start:  # what reaches into a core belongs to it
            break
        tail += 1

    cuts = [
        int(starts[gap[tail]]) if tail < len(gap) else core.start for gap, core in zip(gaps, cores[1:], strict=True)
    ]
    # The first step has as many events before its core as the others, and the last as much time after its tail.
    lead = median_low(max(len(gap) - tail, 0) for gap in gaps)
    before_first = starts[: starts.searchsorted(cores[0].start)]
    first = int(before_first[-min(lead, len(before_first))]) if lead and len(before_first) else cores[0].start
    tail_ends = [
        int(ends[after[:tail]].max(initial=core.end)) for core, after in zip(cores, [*gaps, after_last], strict=True)
    ]
    last = tail_ends[-1] + median_low(max(cut - end, 0) for cut, end in zip(cuts, tail_ends, strict=False))
    return [Step(number, *span, follows=number > 0) for number, span in enumerate(pairwise([first, *cuts, last]))]


def _events_on(process: Process, thread: int) -> pl.DataFrame:
    """Ranges, waits for the GPU, and outermost ops or, with no ops, launches."""
    waits = process.trace.calls.filter(pl.col("kind").is_in(BLOCKING_CALLS))
    tables = (process.trace.ranges, waits, process.ops if process.ops.height else process.kernels)
    events = pl.concat(table.filter(thread=thread).select("name_id", "start", "end") for table in tables)
    return events.sort("start", -pl.col("end"))
