"""The steps of a trace: on the host from `find_steps`, and then with the GPU's time from `slots.place_in_slots`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import polars as pl

from analyze.link.steps.marked import marked_steps, steps_by_pattern
from analyze.link.steps.merged import merge_processes
from analyze.link.steps.partial import without_partial_steps
from analyze.link.steps.process import CUT_SHORT, HostWork, Process, Step
from analyze.link.steps.updates import steps_from_updates
from analyze.model.indices import NO_ROW, Index, pick, stretch_at, take
from analyze.model.named import NamedTrace
from analyze.model.notices import Notice, notice
from analyze.model.vocabulary import FROM_MARKERS, FROM_STEP_PATTERN, FROM_UPDATES


class HostSteps(NamedTuple):
    steps: list[Step]  # in order
    source: str | None  # None if no steps are detected, and the whole trace is step 0
    notices: list[Notice]
    processes: Index  # of each thread
    by_process: dict[int, list[Step]]  # where several processes each have their own
    earlier_work: list[tuple[int, int]]  # as in `Header`
    ends_in_cut_step: bool = False  # one follows the last of `steps`

    def at(self, thread: Index, time: Index) -> pl.Series:
        """The step of each moment. A process's steps hold for all of its threads."""
        numbers = _numbers_at(self.steps, time)
        for process, own in self.by_process.items():
            numbers = _numbers_at(own, time).zip_with(pl.Series(take(self.processes, thread) == process), numbers)
        return numbers


def find_steps(trace: NamedTrace, work: HostWork, pattern: str | None) -> HostSteps:
    """By the user's pattern, else by the profiler's markers, else by the optimizer's updates."""
    of_threads, earlier_work, notices = trace.processes.to_numpy(), trace.header.earlier_work, []
    is_used = np.zeros(len(of_threads), dtype=bool)
    for table in (trace.ops, trace.ranges, trace.frames, trace.calls):
        is_used[table["thread"].to_numpy()] = True
    processes = {number: Process(trace, work, number) for number in sorted(set(of_threads[is_used].tolist()))}
    finders: dict[str, Callable[[Process], list[Step]]] = {FROM_MARKERS: marked_steps, FROM_UPDATES: steps_from_updates}
    if trace.has_unfinished_step:  # the job marked its own steps, so updates inside that one are no steps
        del finders[FROM_UPDATES]
    if pattern is not None:
        finders = {FROM_STEP_PATTERN: lambda process: steps_by_pattern(process, pattern), **finders}

    for source, find in finders.items():
        if found := {number: steps for number, process in processes.items() if (steps := find(process))}:
            break
        if source == FROM_STEP_PATTERN:
            notices.append(notice("no_step_match", "No range, Python function or op matches --step-pattern."))
    else:
        return HostSteps([_whole_trace(trace)], None, notices, of_threads, {}, earlier_work)

    found = {number: without_partial_steps(steps, processes[number]) for number, steps in found.items()}
    steps, by_process, merge_notices = merge_processes(found)
    ends_in_cut_step = all(own[-1].flaw == CUT_SHORT and own[-1].follows for own in found.values())
    return HostSteps(steps, source, notices + merge_notices, of_threads, by_process, earlier_work, ends_in_cut_step)


def _whole_trace(trace: NamedTrace) -> Step:
    spans = pl.concat([table.select("start", "end") for table in (trace.ops, trace.ranges, trace.gpu)]).drop_nulls()
    if not spans.height:
        spans = pl.concat([table.select("start", "end") for table in (trace.calls, trace.frames)])
    start, end = spans.select(pl.col("start").min().fill_null(0), pl.col("end").max().fill_null(0)).row(0)
    return Step(0, start, end, follows=False, covers_all=True)


def _numbers_at(steps: list[Step], time: Index) -> pl.Series:
    numbers = pl.Series("step", [step.number for step in steps], dtype=pl.Int64)
    if steps[0].covers_all:
        return pick(numbers, np.where(time >= 0, 0, NO_ROW))
    starts, ends = np.array([step.start for step in steps]), np.array([step.end for step in steps])
    return pick(numbers, stretch_at(time, starts, ends))
