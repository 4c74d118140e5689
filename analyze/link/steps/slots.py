"""The stretch of time that each step costs: from when the step before it was done until it is done itself.

The GPU can run whole steps behind the host, so the host's range alone says little. A step is done when the host has
left it and its GPU work has ended. For a step with none before it in the trace, that earlier moment is inferred.
"""

from itertools import accumulate

import polars as pl

from analyze.link.steps import HostSteps
from analyze.link.steps.process import Step
from analyze.link.unrecorded import LONGEST_LAUNCH_NS, after_waiting, main_stream
from analyze.model.indices import median_low
from analyze.model.intervals import Intervals
from analyze.model.linked import STEPS

_start, _end, _step = pl.col("start"), pl.col("end"), pl.col("step")


def place_in_slots(
    host: HostSteps, launches: pl.DataFrame, calls: pl.DataFrame, stray_devices: list[int], unrecorded: Intervals
) -> tuple[pl.DataFrame, pl.Series]:
    """`STEPS`, and each launch's step. Work whose launch record was lost goes to the step in which it ran."""
    first_call = calls["correlation"].filter((calls["start"] >= host.steps[0].start) & (calls["correlation"] > 0)).min()
    # Correlation ids count up, so a lower one than any recorded call's was launched before.
    is_lost = pl.col("launch_start").is_null() & (pl.col("correlation") >= pl.lit(first_call, pl.Int64)).fill_null(True)
    work = launches.select("step", "device", "stream", "kind", "class", "start", "end", "launch_end", is_lost=is_lost)
    work = work.filter(~pl.col("device").is_in(stray_devices), _start.is_not_null())

    gpu_ends = dict(work.drop_nulls("step").group_by("step").agg(_end.max()).rows())
    ends = list(accumulate((max(step.end, gpu_ends.get(step.number, 0)) for step in host.steps), max))
    openings = _openings(work)
    leads = [
        openings[step.number][0] - ends[index - 1]
        for index, step in enumerate(host.steps)
        if step.follows and step.number in openings
    ]
    if not leads and host.ends_in_cut_step:  # it still shows how a step follows another
        after = work.filter(pl.col("launch_end") > host.steps[-1].end).with_columns(step=0)
        leads = [first_start - ends[-1] for first_start, _ in _openings(after).values()]
    rows: list[tuple[int, int, int, int, int]] = []
    previous_end = 0
    for step, end in zip(host.steps, ends, strict=True):
        start = previous_end
        if not step.follows:
            lead = median_low(leads) if leads else None
            began = _stated_start(step, host.earlier_work, rows[-1][1] if rows else -1)
            if began is None:
                began = _inferred_start(step, end, work, openings.get(step.number), lead, unrecorded)
            start = min(max(previous_end, began), end)
        rows.append((step.number, step.start, step.end, start, end))
        previous_end = end
    slots = STEPS.from_rows(rows)
    return slots, with_orphans(launches, slots, "step")


def _openings(work: pl.DataFrame) -> dict[int, tuple[int, int]]:
    """For each step, when its first work on the busiest compute stream began, and when that had been launched."""
    firsts = main_stream(work.drop_nulls(["step", "launch_end"])).sort("start").unique("step", keep="first")
    return {step: (start, launched) for step, start, launched in firsts["step", "start", "launch_end"].rows()}


def _stated_start(step: Step, earlier_work: list[tuple[int, int]], previous_start: int) -> int | None:
    """When the step before was done, if `merge` left that one out and said so."""
    ends = [end for start, end in earlier_work if previous_start < start <= step.start]
    return max(step.start, *ends) if ends else None


def _inferred_start(
    step: Step, end: int, work: pl.DataFrame, opening: tuple[int, int] | None, lead: int | None, unrecorded: Intervals
) -> int:
    """When the step before would have been done. `lead` is how long after that the other steps' work begins."""
    if opening is None:
        return step.start
    first_start, launched = opening
    backlog_end, own_end = (
        work.filter(_start < first_start)
        .select(
            backlog=_end.filter(_step.is_null() & ~pl.col("is_lost")).max(), own=_end.filter(_step == step.number).max()
        )
        .row(0)
    )
    if first_start - max(launched, own_end or 0) > LONGEST_LAUNCH_NS:  # it waited, if for nothing that we can see
        inferred = first_start - (lead or 0)
    else:
        # The GPU was free, though in a running loop the step before would have outlasted the host as this one does.
        inferred = step.start if lead is None else min(first_start - lead, step.start + (end - step.end))
        # Or it was free only since the host had waited for it in a sync.
        waited_until = after_waiting(unrecorded, pl.Series([inferred]), pl.Series([first_start])).item()
        inferred = max(inferred, min(waited_until, first_start - (lead or 0)))
    return max(step.start, inferred, min(backlog_end or 0, first_start))


def with_orphans(launches: pl.DataFrame, slots: pl.DataFrame, column: str) -> pl.Series:
    """That column of the launches, in which one with no launch record has the value of the slot that it ran in."""
    is_orphan = launches["launch_start"].is_null()
    if not is_orphan.any():
        return launches[column]
    times = launches.select("start").with_row_index().drop_nulls().sort("start")
    ran_in = times.join_asof(slots.select(column, "slot_start", "slot_end"), left_on="start", right_on="slot_start")
    ran_in = ran_in.filter(_start < pl.col("slot_end"))
    by_time = launches[column].clear(launches.height).scatter(ran_in["index"], ran_in[column])
    return by_time.zip_with(is_orphan, launches[column])
