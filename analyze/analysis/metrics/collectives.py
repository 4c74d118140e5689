"""Collectives and process groups, with their sizes, bus bandwidth and exposed time."""

import polars as pl

from analyze.analysis.common import largest_first, share, summable
from analyze.analysis.metrics.exposure import exposure_of
from analyze.analysis.scope import Scope, once
from analyze.model.layout import look_up
from analyze.model.linked import Linked

KEYS = ("collective", "process_group", "group_size", "message_bytes")
_OF_GROUP = {"name": "process_group", "size": "group_size"}
_WAITS = ("exposed_ns", "host_wait_ns")


def bus_bytes() -> pl.Expr:
    """A message's bytes times the share of them that crosses each link, as nccl-tests define it."""
    kind, ranks = pl.col("collective_kind"), pl.col("group_size")
    from_other_ranks = (ranks - 1) / ranks
    factor = (
        pl.when(kind == "all_reduce")
        .then(2 * from_other_ranks)  # a reduce-scatter and then an all-gather
        .when(kind == "sharded")
        .then(from_other_ranks)
        .when(kind == "direct")
        .then(1.0)
    )
    return factor * pl.col("message_bytes")


def bus_bandwidth(call_ns: pl.Expr) -> pl.Expr:
    return share(bus_bytes(), call_ns).alias("bus_gbps")


def message_rows(linked: Linked, exchanges: pl.DataFrame) -> pl.DataFrame:
    """The messages of these exchanges. `portion` is each one's share of its exchange, and `call_ns` all of its time."""
    about_exchange = exchanges.drop("collective", "collective_kind", "operation", "bytes")
    return linked.messages.join(about_exchange, on="exchange_id", maintain_order="left").with_columns(
        *(look_up(linked.groups[column], "group_id").alias(name) for column, name in _OF_GROUP.items()),
        message_bytes="bytes",
        portion=1 / pl.len().over("exchange_id"),
        call_ns=pl.min_horizontal("dur", pl.col("end") - pl.col("start")),  # its kernels can run side by side
    )


@once
def _messages(scope: Scope) -> pl.DataFrame:
    return message_rows(scope.linked, exposure_of(scope).chosen)


def _portions(column: str) -> pl.Expr:
    return summable(pl.col(column) * pl.col("portion")).sum()


def collective_table(scope: Scope) -> pl.DataFrame:
    return (
        _messages(scope)
        .group_by("step", *KEYS)
        .agg(
            pl.col("collective_kind").first(),
            _portions("wall_ns"),
            pl.col("call_ns").sum(),
            calls=pl.len(),
            comm_ns=_portions("dur"),
        )
        .with_columns(bus_bandwidth(pl.col("call_ns") / pl.col("calls")))
        .sort("step", *KEYS, nulls_last=True)
    )


def group_table(scope: Scope) -> pl.DataFrame:
    sizes = pl.col("message_bytes").cast(pl.Float64)
    sent = (
        _messages(scope)
        .group_by("group_id")
        .agg(
            calls=pl.len(),
            unsized_calls=sizes.null_count(),
            bytes=pl.when(sizes.count() > 0).then(sizes.sum().cast(pl.Int64, strict=False)),
            comm_ns=_portions("dur"),
            bus_gbps=share(bus_bytes().sum(), (pl.col("call_ns") * pl.col("portion")).filter(bus_bytes() > 0).sum()),
        )
    )
    waited = exposure_of(scope).exchanges.group_by("group_id").agg(pl.col(_WAITS).sum())
    longest = group_wait_table(scope).unique("group_id", keep="first").select("group_id", "module", "phase")
    table = _groups(scope.linked)
    for part in (sent, waited, longest):
        table = table.join(part, on="group_id", how="left")
    table = table.with_columns(pl.col("calls", "unsized_calls", "comm_ns").fill_null(0))
    table = table.filter(pl.sum_horizontal("calls", *_WAITS) > 0)
    return largest_first(table, *_WAITS, "comm_ns", ties=("group_id",))


def _groups(linked: Linked) -> pl.DataFrame:
    source = pl.when("is_inferred").then(pl.lit("inferred")).when(pl.col("size").is_not_null()).then(pl.lit("recorded"))
    return linked.groups.with_row_index("group_id").with_columns(group_source=source).rename(_OF_GROUP)


@once
def group_wait_table(scope: Scope) -> pl.DataFrame:
    linked, exposure = scope.linked, exposure_of(scope)
    waiting = exposure.waiting_work() if linked.exchanges.height else exposure.exchanges
    table = (
        waiting.filter(pl.sum_horizontal(_WAITS) > 0)
        .group_by("group_id", "collective", "phase", linked.module())
        .agg(pl.col(_WAITS).sum(), calls=pl.len())
        .join(_groups(linked), on="group_id")
    )
    return largest_first(table, *_WAITS, ties=("group_id", "collective", "phase", "module"))
