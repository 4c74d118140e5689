"""When the backward passes and the optimizer's updates ran."""

from typing import NamedTuple

import numpy as np
import polars as pl

from analyze.analysis.scope import Scope
from analyze.model.indices import Index, as_index, exists
from analyze.model.intervals import Intervals


class Passes(NamedTuple):
    """In times, or in positions. A *run* is a backward pass with the forward work that leads to it."""

    backward_starts: Index
    backward_ends: Index
    update_ends: Index  # where the trace has no optimizer, the ends of its steps

    def in_positions(self, event_times: Index) -> "Passes":
        """Each moment as the position of the first event after it."""
        return Passes(*(event_times.searchsorted(times, side="right") for times in self))

    def run_at(self, moments: Index) -> Index:
        """What follows the last backward pass counts as one more run."""
        return self.backward_ends.searchsorted(moments, side="right")

    def updates_by(self, moments: Index) -> Index:
        return self.update_ends.searchsorted(moments, side="right")


def find_passes(scope: Scope) -> Passes:
    """Hooks and other threads run ops between backward's nodes. Only new nodes or an update show that it is over."""
    linked, ops = scope.linked, scope.ops
    node, origin = as_index(linked.ops["node_id"]), as_index(linked.ops["origin_id"])
    nodes = ops.roots[node[ops.roots] == ops.roots]
    nodes = nodes if len(nodes) else np.flatnonzero(node == np.arange(len(ops)))
    nodes = nodes[np.argsort(ops.start[nodes])]
    makers = origin[exists(origin)]
    forward_starts = np.sort(ops.start[makers[~exists(node[makers])]])

    updates = Intervals.of(linked.ranges.filter(pl.col("kind") == "optimizer_step"))
    is_in_backward = Intervals.union(ops.start[nodes], ops.end[nodes]).contains(updates.starts)
    update_ends = _last_of_runs(updates.ends[~is_in_backward], ops.start[nodes])
    if not len(update_ends) and linked.step_source:
        update_ends = as_index(linked.steps["end"])

    breaks = np.sort(np.concatenate([forward_starts, update_ends]))
    firsts = np.flatnonzero(np.diff(breaks.searchsorted(ops.start[nodes]), prepend=-1))
    ends = np.maximum.reduceat(ops.end[nodes], firsts) if len(firsts) else firsts
    return Passes(ops.start[nodes[firsts]], np.maximum.accumulate(ends), update_ends)


def _last_of_runs(update_ends: Index, node_starts: Index) -> Index:
    """Several optimizers with no backward work between them make one update."""
    nodes_before = node_starts.searchsorted(update_ends)
    found: Index = update_ends[np.diff(nodes_before, append=-1) != 0]
    return found
