"""When the optimizer itself runs. Its range can hold more: `step(closure)` runs forward and backward inside it."""

from typing import NamedTuple

import numpy as np
import polars as pl

from analyze.link.autograd import Autograd
from analyze.model.forest import Forest
from analyze.model.indices import NO_ROW, Index, exists, only_where, rows_between, take
from analyze.model.intervals import Intervals
from analyze.model.named import NamedTrace
from analyze.model.trace import SPANS


class OptimizerTime(NamedTuple):
    spans: Forest  # the optimizer's ranges, without what a closure does in them
    before_update: Intervals  # where gradients are clipped and unscaled: after backward, until the update


def optimizer_time(trace: NamedTrace, ops: Forest, autograd: Autograd) -> OptimizerTime:
    steps = SPANS.select(trace.ranges.filter(pl.col("kind") == "optimizer_step")).sort("start")
    others = SPANS.select(trace.ranges.filter(pl.col("kind") == "optimizer"))
    nodes = np.flatnonzero(autograd.node == np.arange(len(ops)))
    processes = trace.processes.to_numpy()
    pieces, update_starts = [], []
    for (thread,), own in steps.partition_by("thread", as_dict=True).items():
        in_process = nodes[processes[ops.thread[nodes]] == processes[thread]]
        closures = _Closures(ops, autograd, in_process, thread)
        for name_id, _, start, end in own.rows():
            spans = closures.left_of(start, end)
            pieces += [(name_id, thread, *span) for span in spans]
            update_starts.append(spans[-1][0])
    spans_table = pl.concat([SPANS.from_rows(pieces), others])
    return OptimizerTime(Forest.of(spans_table), _before(np.sort(np.array(update_starts, np.int64)), ops.end[nodes]))


class _Closures:
    """Finds the forward and backward passes inside the optimizer's ranges on one thread."""

    def __init__(self, ops: Forest, autograd: Autograd, nodes: Index, thread: int) -> None:
        nodes = nodes[np.argsort(ops.start[nodes], kind="stable")]
        origins = autograd.origin[nodes]
        self._ops = ops
        self._node_starts, self._node_ends = ops.start[nodes], ops.end[nodes]
        self._forward_starts = np.sort(ops.start[origins[exists(origins)]])
        self._roots = ops.roots[ops.thread[ops.roots] == thread]
        self._root_starts = ops.start[self._roots]

    def left_of(self, start: int, end: int) -> list[tuple[int, int]]:
        """The stretches of a range that are the optimizer's own. L-BFGS works between several calls of its closure."""
        inside = rows_between(self._node_starts, start, end)
        node_starts, node_ends = self._node_starts[inside], np.maximum.accumulate(self._node_ends[inside])
        if not len(node_starts) or node_ends[-1] > end:  # backward that outlasts it is another thread's
            return [(start, end)]
        next_forward = np.append(self._forward_starts, end)[self._forward_starts.searchsorted(node_ends)]
        ends_backward = np.append(next_forward[:-1] < node_starts[1:], False)
        between = zip(node_ends[ends_backward].tolist(), next_forward[ends_backward].tolist(), strict=True)
        return [*between, (self._after_clipping(int(node_ends[-1]), end), end)]

    def _after_clipping(self, start: int, end: int) -> int:
        """A closure can end by clipping gradients: a norm, and a few more ops that no update begins with."""
        rows = self._roots[rows_between(self._root_starts, start, end)]
        clipping = rows[np.logical_and.accumulate(self._ops.mask("may_clip_gradients")[rows])]
        return min(int(self._ops.end[clipping[-1]]), end) if self._ops.mask("is_norm")[clipping].any() else start


def _before(update_starts: Index, node_ends: Index) -> Intervals:
    node_ends = np.sort(node_ends)
    ended = node_ends.searchsorted(update_starts, side="right")
    last_node_end = take(node_ends, only_where(ended > 0, ended - 1))
    follows_backward = last_node_end > np.append(NO_ROW, update_starts)[: len(update_starts)]
    return Intervals.union(last_node_end[follows_backward], update_starts[follows_backward])
