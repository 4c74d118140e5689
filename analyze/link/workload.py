"""What kind of job a trace shows."""

import polars as pl

from analyze.link.context import Host


def records_graphs(calls: pl.DataFrame) -> bool:
    """Graphs are recorded, and none is replayed."""
    return bool((calls["kind"] == "begin_capture").any() and not (calls["kind"] == "graph_launch").any())


def trains(host: Host, launches: pl.DataFrame) -> bool:
    """By backward nodes or an optimizer, or else by the names of kernels that no op explains."""
    if host.ops.mask("is_node_wrapper").any() or host.ops.mask("is_backward_function").any():
        return True
    if len(host.optimizer.spans):
        return True
    has_no_op = pl.col("graph") | pl.col("op_id").is_null()
    # A transposed convolution runs the kernels of a plain one's backward.
    is_gradient = pl.col("is_backward_kernel") & has_no_op & (pl.col("class") != "convolution")
    is_update = pl.col("is_update_kernel") | pl.col("phase").is_in(["backward", "optimizer"])
    return bool(launches.select((is_gradient | is_update).any()).item())
