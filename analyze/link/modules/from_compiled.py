"""Module calls inside compiled code, from what `capture` recorded of each kernel's origin."""

from collections import Counter, defaultdict, deque
from typing import NamedTuple

import numpy as np
import polars as pl

from analyze.link.modules.from_frameworks import CALLS
from analyze.link.modules.tree import prefixes
from analyze.model.forest import Forest
from analyze.model.header import CompiledCall
from analyze.model.indices import Mask, exists, take
from analyze.model.named import NamedTrace
from analyze.names.ranges import range_numbers


class Origins(NamedTuple):
    calls: pl.DataFrame  # `CALLS`: each stretch of kernel calls that one module made
    # For each op, whether it is or is inside a kernel call of this kind.
    is_across_modules: Mask
    is_rerun: Mask


def find_origins(trace: NamedTrace, ops: Forest) -> Origins | None:
    record = trace.header.compiler
    if not record.runs:
        return None
    runs = Forest.of(trace.ranges.filter(pl.col("kind") == "compiled_run"))
    run_of = runs.innermost(ops.thread, ops.start)
    outermost = np.flatnonzero(exists(run_of) & (take(run_of, ops.parent) != run_of))
    listed = ops.spans.select(trace.name(), "start", "end")[outermost].with_columns(
        row=outermost, run=run_of[outermost]
    )
    numbers = range_numbers(trace.names.gather(runs.spans["name_id"]))

    lineages = {path: _lineage(path, record.categories) for path in record.categories}
    is_across, is_rerun = np.zeros((2, len(ops)), dtype=bool)
    spans = []
    for run, names, starts, ends, rows in listed.group_by("run").agg("name", "start", "end", "row").rows():
        paired = _paired(names, record.runs.get(numbers[run], []))
        is_across[[rows[at] for at, call in paired if call.is_fused]] = True
        is_rerun[[rows[at] for at, call in paired if call.is_rerun]] = True
        kernels = [(starts[at], ends[at], lineages.get(call.module or "", [])) for at, call in paired]
        name_id, thread = runs.spans.select("name_id", "thread").row(run)
        spans += [(name_id, thread, start, end, record.categories[path], path) for start, end, path in _spans(kernels)]
    return Origins(CALLS.from_rows(spans), exists(ops.nearest(is_across)), exists(ops.nearest(is_rerun)))


def _paired(names: list[str], calls: list[CompiledCall]) -> list[tuple[int, CompiledCall]]:
    """The nth op of a name is the nth call of that name. If their counts differ, as under autotuning, none is known."""
    by_name: defaultdict[str, deque[CompiledCall]] = defaultdict(deque)
    for call in calls:
        by_name[call.op].append(call)
    sure = {name for name, count in Counter(names).items() if count == len(by_name[name])}
    return [(at, by_name[name].popleft()) for at, name in enumerate(names) if name in sure]


def _lineage(path: str, categories: dict[str, str]) -> list[str]:
    return [above for above in [*reversed(prefixes(path)), path] if above in categories]


def _spans(kernels: list[tuple[int, int, list[str]]]) -> list[tuple[int, int, str]]:
    """A module's span lasts while one kernel after another is in it."""
    spans: list[tuple[int, int, str]] = []
    current: dict[str, int] = {}  # each open module's place in `spans`
    for start, end, lineage in kernels:
        current = {path: current[path] for path in lineage if path in current}
        for path in lineage:
            if path in current:
                spans[current[path]] = (spans[current[path]][0], end, path)
            else:
                current[path] = len(spans)
                spans.append((start, end, path))
    return spans
