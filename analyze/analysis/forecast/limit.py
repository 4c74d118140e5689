"""Kernels at their limit: the roofline, at the rates that good kernels reach."""

import polars as pl

from analyze.analysis.common import IS_COMMUNICATION
from analyze.analysis.forecast.kernels import CLASS_OF, LAUNCHES, NS, Edit, EditOrder, among, changed
from analyze.analysis.forecast.speeds import computing_ns, streaming_ns
from analyze.costs.hardware import Hardware
from analyze.model import fitted


def _limit_ns(hardware: Hardware | None) -> pl.Expr:
    """As `launch_limits` has it, for the precision and the bytes that earlier edits leave."""
    computing = computing_ns(hardware) / CLASS_OF.cast(pl.String).replace_strict(
        fitted.ATTAINABLE_COMPUTE, default=None
    )
    streaming = streaming_ns(hardware) / fitted.ATTAINABLE_BANDWIDTH
    is_known = streaming.is_not_null() & (pl.col("op_share").is_null() | computing.is_not_null())
    limit = pl.max_horizontal(computing, streaming) + fitted.KERNEL_FIXED_NS * LAUNCHES
    return pl.when(is_known).then(limit.clip(None, NS)).otherwise(NS)


def at_most(name: str, launches: pl.DataFrame) -> Edit:
    """These take no longer than their `limit_ns`, whatever a compiler has made of them."""

    def apply(table: pl.DataFrame) -> pl.DataFrame:
        limits = table.select("launch").join(
            launches.select("launch", "limit_ns"), on="launch", how="left", maintain_order="left"
        )
        return changed(table, among(launches), ns=NS.clip(None, pl.lit(limits["limit_ns"])))

    return Edit(EditOrder.BETTER_KERNELS, name, apply, 1)


def all_at_limit(hardware: Hardware | None) -> Edit:
    """With all communication hidden."""
    ns = pl.when(IS_COMMUNICATION).then(0).otherwise(_limit_ns(hardware))
    return Edit(EditOrder.LIMIT, "limit", lambda table: changed(table, pl.lit(True), ns=ns), 1)
