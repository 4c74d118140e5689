"""Steps that ranges mark: the profiler's, or the user's own."""

import numpy as np
import polars as pl

from analyze.link.steps.process import Process, Step
from analyze.link.steps.widen import Core, widened
from analyze.names.ranges import matching_names, range_numbers


def marked_steps(process: Process) -> list[Step]:
    """From `ProfilerStep#N` ranges."""
    markers = process.own(process.trace.ranges.filter(kind="step").sort("end", maintain_order=True))
    if markers.is_empty():
        return []
    numbers = range_numbers(process.trace.names[markers["name_id"]]).to_list()
    spans = markers.select("start", "end").rows()
    # Markers of one run of the profiler abut. A longer pause than a step is time between two runs.
    longest_pause = float(np.median([end - start for start, end in spans]))
    are_unique = len(set(numbers)) == len(numbers)  # if not, the file holds several runs, and they count from 0
    steps = []
    for index, (number, (start, end)) in enumerate(zip(numbers, spans, strict=True)):
        follows = index > 0 and number == numbers[index - 1] + 1 and start - spans[index - 1][1] <= longest_pause
        steps.append(Step(number if are_unique else index, start, end, follows))
    return steps


def steps_by_pattern(process: Process, pattern: str) -> list[Step]:
    """One step for each outermost range that matches; with none, for each such Python function, or else op."""
    trace = process.trace
    matches = pl.col("name_id").is_in(matching_names(trace.names, pattern).implode())
    for spans in (trace.ranges, trace.frames, trace.ops):
        found = process.own(spans.filter(matches)).sort("start", -pl.col("end"))
        is_outermost = (pl.col("start") >= pl.col("end").cum_max().shift()).fill_null(True)
        if found.height:
            cores = [Core(*row) for row in found.filter(is_outermost).select("start", "end").rows()]
            return widened(cores, process, found["thread"][0])
    return []
