"""GEMMs whose dimensions are padded to suit the tensor cores."""

import polars as pl

from analyze.analysis.forecast.kernels import NS, Edit, EditOrder, among, changed
from analyze.analysis.forecast.speeds import computing_ns, library_ns, streaming_ns
from analyze.analysis.metrics.utilization import utilization
from analyze.analysis.scope import Scope
from analyze.model import fitted


def padding(scope: Scope, launches: pl.DataFrame) -> Edit:
    """In plain fp32 it changes nothing."""
    return Edit(
        EditOrder.PADDING, "pad_dimensions", lambda table: padded(scope, table, among(launches)), fitted.GPU_RANGE
    )


def padded(scope: Scope, table: pl.DataFrame, chosen: pl.Expr, added_ns: pl.Expr | float = 0) -> pl.DataFrame:
    hardware = utilization(scope).hardware
    ns = library_ns("gemm", computing_ns(hardware), streaming_ns(hardware)) + added_ns
    ns = ns.fill_null(NS * fitted.PADDED_GEMM).clip(None, NS)
    return changed(table, chosen & pl.col("is_misaligned"), ns=ns, is_misaligned=False)
