"""Which ops are backward or rerun, and which forward op made each backward node.

The autograd engine runs a node as a wrapper op around a function op. The function carries the sequence number of the
forward op that made the node, and a forward thread above 0. Forward ops carry a number and a forward thread of 0.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from analyze.model.forest import Forest
from analyze.model.indices import Index, Mask, as_index, exists, is_marked, no_rows, only_where, take
from analyze.model.layout import NEVER

_RERUN_AGREEMENT = 2  # what a number that also agrees about being rerun adds to a thread's fit; a bare one adds 1
# With create_graph=True nearly every node builds graph. Under checkpointing one node in a segment does, and a segment
# has a few. So it takes more than this share, of more than a few nodes, to show the first.
_GRAPH_CREATING_SHARE = 2 / 3
_FEW_NODES = 3


class Autograd(NamedTuple):
    """Every array has one entry per op; all but `node` are filled in for nodes only."""

    node: Index  # the innermost backward node around the op
    origin: Index  # the forward op that made the node
    stores_gradient: Mask  # then its origin is that of the node before it
    rerun_start: Index  # checkpointing reran forward ops inside the node from here...
    rerun_end: Index  # ...to here


def trace_autograd(ops: Forest) -> Autograd:
    sequence, forward_thread = as_index(ops.spans["sequence"]), as_index(ops.spans["forward_thread"])
    is_numbered = sequence >= 0
    is_wrapper = ops.mask("is_node_wrapper")
    is_function = ((forward_thread > 0) | ops.mask("is_backward_function")) & ~is_wrapper
    is_wrapped = is_function & is_marked(is_wrapper, ops.parent)
    in_wrapper = exists(take(ops.nearest(is_wrapper), ops.parent))
    is_node = is_wrapper | (is_function & ~in_wrapper & (forward_thread != 0))  # before torch 1.10 there was no wrapper
    node = ops.nearest(is_node)
    makes_graph = is_numbered & (forward_thread <= 0) & ~is_node & ~is_wrapped

    # torch 2.11 leaves the number off the wrapper, so each node takes its function's.
    numbered_by = np.arange(len(ops))
    functions = np.flatnonzero(is_wrapped & is_numbered)
    numbered_by[ops.parent[functions]] = functions

    def described(rows: Index) -> pl.DataFrame:
        numbers = {"sequence": sequence[numbered_by[rows]], "forward_thread": forward_thread[numbered_by[rows]]}
        place = {"process": ops.spans["process"][rows], "thread": ops.thread[rows], "start": ops.start[rows]}
        return pl.DataFrame({"row": rows, **place, **numbers, "nested": exists(take(node, ops.parent[rows]))})

    nodes = np.flatnonzero(is_node)
    pairs = _origins(described(nodes[is_numbered[numbered_by[nodes]]]), described(np.flatnonzero(makes_graph)))
    origin = no_rows(len(ops))
    origin[pairs["row"].to_numpy()] = pairs["origin"].to_numpy()

    reruns = np.flatnonzero(makes_graph & exists(node))
    if len(reruns):
        creates_graph = _graph_creating_nodes(ops, node, origin, makes_graph)
        moves_dtensor = exists(ops.nearest(ops.mask("moves_dtensor")))
        reruns = reruns[~creates_graph[node[reruns]] & ~moves_dtensor[reruns]]
        # The backward of a backward op belongs where that one's forward does.
        second_order = np.flatnonzero(is_marked(creates_graph, take(node, origin)))
        origin[second_order] = origin[node[origin[second_order]]]
    rerun_start, rerun_end = np.full(len(ops), NEVER), no_rows(len(ops))
    np.minimum.at(rerun_start, node[reruns], ops.start[reruns])
    np.maximum.at(rerun_end, node[reruns], ops.end[reruns])

    stores_gradient = is_node & ops.mask("stores_gradient")
    stores, makers = _gradient_stores(ops, nodes, stores_gradient)
    origin[stores] = origin[makers]
    return Autograd(node, origin, stores_gradient, rerun_start, rerun_end)


def _origins(nodes: pl.DataFrame, forward: pl.DataFrame) -> pl.DataFrame:
    """A number repeats until an op uses it up, so the last op to carry it made the node."""
    # Each thread counts on its own, and "forward thread" is a private id. It means the thread whose numbers fit
    # best; where two fit, nodes nested in another (reentrant checkpointing) come from the ops that were rerun.
    key = ["process", "forward_thread", "nested"]
    offered = forward.select("process", "sequence", maker="thread", rerun="nested").unique()
    makers = (
        nodes[[*key, "sequence"]]
        .unique()
        .join(offered, on=["process", "sequence"])
        .group_by(*key, "maker")
        .agg(fit=pl.len() + _RERUN_AGREEMENT * (pl.col("rerun") == pl.col("nested")).sum())
        .sort("fit", "maker", descending=[True, False])
        .unique(key, keep="first")
    )
    makings = forward.select("sequence", "start", maker="thread", origin="row").sort("start", "origin")
    return (
        nodes.join(makers, on=key)
        .sort("start")
        .join_asof(makings, on="start", by=["maker", "sequence"], check_sortedness=False)
        .drop_nulls("origin")
    )


def _graph_creating_nodes(ops: Forest, node: Index, origin: Index, makes_graph: Mask) -> Mask:
    """The nodes of backward passes run with create_graph=True, whose ops carry numbers just as reruns do."""
    nodes = np.flatnonzero(node == np.arange(len(ops)))
    # A backward pass is the nodes between two forward ops.
    forward_starts = np.sort(ops.start[makes_graph & ~exists(node)])
    pass_of = forward_starts.searchsorted(ops.start)
    passes = len(forward_starts) + 1

    def nodes_per_pass(members: Mask) -> Index:
        return np.bincount(pass_of[np.unique(node[members & exists(node)])], minlength=passes)

    # A later backward pass that uses their ops proves it. A rerun's ops are used, if at all, within their own node.
    users = np.flatnonzero(exists(origin))
    makers = node[origin[users]]
    used_later = makers[exists(makers) & (ops.start[users] >= ops.end[makers])]
    building, computing = nodes_per_pass(makes_graph), nodes_per_pass(ops.mask("is_aten"))
    pass_creates = (building > _FEW_NODES) & (building > _GRAPH_CREATING_SHARE * computing)
    pass_creates[pass_of[used_later]] = True
    found = np.zeros(len(ops), dtype=bool)
    found[nodes] = pass_creates[pass_of[nodes]]
    return found


def _gradient_stores(ops: Forest, nodes: Index, stores_gradient: Mask) -> tuple[Index, Index]:
    """The nodes that store a gradient, and for each the one that computed it: the engine runs that just before."""
    previous = np.maximum.accumulate(only_where(~stores_gradient[nodes], nodes))
    follows = stores_gradient[nodes] & (take(ops.thread, previous) == ops.thread[nodes])
    return nodes[follows], previous[follows]
