"""Collectives with their sizes and bus bandwidth."""

import polars as pl

from analyze.metrics.common import share
from analyze.metrics.scope import Scope

KEYS = ("collective", "process_group", "group_size", "message_bytes")
_ON_HOST = "^(gloo|mpi|ucc):"


def bus_bandwidth(call_ns: pl.Expr) -> pl.Expr:
    """Bytes over time, times the share of them that crosses each link."""
    name, ranks = pl.col("collective").str.to_lowercase().str.replace_all("_", ""), pl.col("group_size")
    factor = (
        pl.when(name.str.contains("allreduce"))
        .then(2 * (ranks - 1) / ranks)
        .when(name.str.contains("gather|scatter|alltoall"))
        .then((ranks - 1) / ranks)
        .when(name.str.contains("broadcast|reduce|send|recv"))
        .then(1.0)
    )
    return share(factor * pl.col("message_bytes"), call_ns).alias("bus_gbps")


def collective_table(scope: Scope) -> pl.DataFrame:
    from_name = pl.col("kernel").str.extract(
        r"(?i)(all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|broadcast|sendrecv)"
    )
    on_gpu = scope.launches.filter(pl.col("class") == "communication").select(
        "step",
        "group_size",
        collective=pl.coalesce("collective", from_name.str.to_lowercase(), "kernel"),
        process_group="group",
        message_bytes="bytes",
        calls=pl.lit(1, pl.UInt32),
        comm_ns="dur",
    )
    on_host = (
        scope.linked.range_totals.filter(pl.col("range").str.contains(_ON_HOST))
        .drop_nulls("calls")
        .select("step", "calls", collective="range", comm_ns="cpu_ns")
    )
    return (
        pl.concat([on_gpu, on_host], how="diagonal")
        .group_by("step", *KEYS)
        .agg(pl.col("calls", "comm_ns").sum())
        .with_columns(bus_bandwidth(pl.col("comm_ns") / pl.col("calls")))
        .sort("step", *KEYS, nulls_last=True)
    )
