"""What the host was in the middle of at a moment on a thread."""

from collections.abc import Iterator
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from analyze.link.autograd import trace_autograd
from analyze.link.modules import find_modules
from analyze.link.modules.tree import Tree
from analyze.link.optimizer import optimizer_time
from analyze.link.own_code import own_code
from analyze.link.steps import find_steps
from analyze.link.steps.process import HostWork
from analyze.model.forest import Forest
from analyze.model.indices import NO_ROW, Index, Mask, as_index, exists, first_of, is_marked, only_where, pick, take
from analyze.model.linked import PHASE
from analyze.model.named import NamedTrace

MOMENTS_AT_ONCE = 1 << 17  # a slice's arrays stay small beside the tables


class Phase(IntEnum):
    FORWARD = 0
    BACKWARD = 1
    RECOMPUTE = 2
    OPTIMIZER = 3
    DATA = 4
    OTHER = 5


_PHASE_LABELS = pl.Series("phase", [phase.name.lower() for phase in Phase], dtype=PHASE)


class Moments(NamedTuple):
    """One entry per moment asked about; `NO_ROW` where there is none."""

    thread: Index
    time: Index
    op: Index  # the innermost op around it
    phase: Index  # a `Phase`
    node_start: Index  # when the backward node around it began
    origin_thread: Index  # where and when forward made that node
    origin_time: Index

    @property
    def in_node(self) -> Mask:
        found: Mask = (self.phase == Phase.BACKWARD) | (self.phase == Phase.RECOMPUTE)
        return found

    def phase_labels(self) -> pl.Series:
        return pick(_PHASE_LABELS, self.phase)


def nest_ops(ops: pl.DataFrame) -> Forest:
    # Whole microseconds make equal spans common; a wrapper or a numbered op is the outer one.
    outer_first = pl.when("is_node_wrapper").then(0).when(pl.col("sequence").is_not_null()).then(1).otherwise(2)
    return Forest.of(ops, tie_break=outer_first)


def middles(start: pl.Series, end: pl.Series) -> Index:
    """A span's middle is inside the right op even where times were rounded."""
    first = as_index(start)
    return first + (as_index(end) - first) // 2


def outer_ops(ops: Forest) -> Index:
    """The outermost aten op around each: people know `aten::item`, not the op inside it that does the work."""
    return first_of(ops.outermost(ops.mask("is_aten")), np.arange(len(ops)))


class Host:
    def __init__(
        self, trace: NamedTrace, ops: Forest, launches: pl.DataFrame, step_pattern: str | None, replayed: Tree
    ) -> None:
        self.trace = trace
        self.ops = ops
        self.autograd = trace_autograd(ops)
        self.modules = find_modules(trace, ops, replayed)
        self.optimizer = optimizer_time(trace, ops, self.autograd)
        self._outer_ops = outer_ops(ops)
        self._data = Forest.of(trace.ranges.filter("is_loading_data"))
        self.own_code = own_code(trace)
        self.launched = self.at_middles(launches["thread"], launches["launch_start"], launches["launch_end"])
        self.steps = find_steps(trace, self._work(launches), step_pattern)

    def at(self, thread: Index, time: Index, op: Index | None = None) -> Moments:
        """`op` is the innermost op at each moment, for callers that know it."""
        op = self.ops.innermost(thread, time) if op is None else op
        node = take(self.autograd.node, op)
        node_start, origin = take(self.ops.start, node), take(self.autograd.origin, node)
        calls, origins = self.modules.calls, self.modules.origins
        call = calls.innermost(thread, time)
        module_start = take(calls.start, call)
        # A module that runs inside a node is being rerun. But compiled backward code has its modules too.
        python_call_start = module_start if origins is None else take(calls.start, take(self._python_call, call))
        is_compiled_rerun = is_marked(origins.is_rerun, op) if origins else False
        in_rerun = (time >= take(self.autograd.rerun_start, node)) & (time < take(self.autograd.rerun_end, node))
        optimizer_start = take(self.optimizer.spans.start, self.optimizer.spans.innermost(thread, time))
        first_that_holds = (
            (~exists(thread) | (len(self.ops) == 0), NO_ROW),
            (exists(node) & (optimizer_start >= node_start), Phase.OPTIMIZER),  # from a hook on the gradient
            (exists(node) & (in_rerun | (python_call_start >= node_start)) | is_compiled_rerun, Phase.RECOMPUTE),
            (exists(node), Phase.BACKWARD),
            (exists(module_start), Phase.FORWARD),
            (exists(optimizer_start), Phase.OPTIMIZER),
            (exists(self._data.innermost(thread, time)), Phase.DATA),
            (self.optimizer.before_update.contains(time), Phase.OTHER),
        )
        conditions, phases = zip(*first_that_holds, strict=True)
        phase = np.select(conditions, phases, default=Phase.FORWARD)
        return Moments(thread, time, op, phase, node_start, take(self.ops.thread, origin), take(self.ops.start, origin))

    @cached_property
    def _python_call(self) -> Index:
        """For each module call, the innermost around it that is not in compiled code."""
        calls = self.modules.calls
        return calls.nearest(~calls.mask("is_compiled"))

    def at_middles(self, thread: pl.Series, start: pl.Series, end: pl.Series) -> Moments:
        return self.at(as_index(thread), middles(start, end))

    def at_every_op(self) -> Iterator[Moments]:
        """The starts of all ops, a slice at a time to bound the memory that takes."""
        for first in range(0, max(len(self.ops), 1), MOMENTS_AT_ONCE):
            rows = np.arange(first, min(first + MOMENTS_AT_ONCE, len(self.ops)))
            yield self.at(self.ops.thread[rows], self.ops.start[rows], rows)

    def outer_op(self, op: Index) -> Index:
        return take(self._outer_ops, op)

    def owner(self, spans: Forest, moments: Moments, reruns_inherit: bool = False) -> Index:
        """The innermost of these spans that answers for each moment: in backward, the one around its origin."""
        own = spans.innermost(moments.thread, moments.time)
        begun_in_node = take(spans.start, own) >= moments.node_start  # always so outside a node
        inherits = moments.in_node if reruns_inherit else moments.phase == Phase.BACKWARD
        inherited = spans.innermost(only_where(inherits, moments.origin_thread), moments.origin_time)
        return np.where(begun_in_node, own, inherited)

    def op_name(self, op: Index) -> pl.Series:
        return self.trace.names[pick(self.ops.spans["name_id"], op)]

    def place(self, moments: Moments) -> pl.DataFrame:
        """`step`, `phase` and `module_id`."""
        calls = self.modules.calls
        module_id = pick(calls.spans["module_id"], self.owner(calls, moments, self.modules.reruns_inherit))
        return pl.DataFrame([self.steps.at(moments.thread, moments.time), moments.phase_labels(), module_id])

    def line(self, moments: Moments) -> pl.Series:
        """The innermost line or function that is the user's own."""
        return pick(self.own_code.spans["line"], self.owner(self.own_code, moments))

    def _work(self, launches: pl.DataFrame) -> HostWork:
        ops, roots = self.ops, self.ops.roots
        phase = self.launched.phase_labels()
        launched = launches.select(
            "thread", "name_id", "is_update_kernel", phase, start="launch_start", end="launch_end"
        )
        outermost = ops.spans["thread", "start", "end", "name_id", "inputs_id"][roots]
        origins = self.autograd.origin[exists(self.autograd.origin)]
        return HostWork(
            kernels=launched.filter((launches["kind"] == "kernel") & pl.col("start").is_not_null()),
            outermost_ops=outermost,
            phased_ops=lambda: outermost.with_columns(
                self.at(ops.thread[roots], ops.start[roots], roots).phase_labels()
            ),
            graph_makers=ops.spans["thread", "start"][np.unique(origins[~exists(self.autograd.node[origins])])],
        )
