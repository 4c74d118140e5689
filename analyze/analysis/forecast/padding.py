"""GEMMs whose dimensions are padded to suit the tensor cores."""

import polars as pl

from analyze.analysis.common import IS_GEMM, share
from analyze.analysis.forecast.kernels import NS, Edit, EditOrder, among, changed
from analyze.analysis.forecast.speeds import LARGE_GEMM_NS, computing_ns, library_ns, streaming_ns
from analyze.analysis.metrics.utilization import utilization
from analyze.analysis.scope import Scope
from analyze.model import fitted


def padding(scope: Scope, launches: pl.DataFrame) -> Edit:
    """In plain fp32 it changes nothing."""
    return Edit(
        EditOrder.PADDING, "pad_dimensions", lambda table: padded(scope, table, among(launches)), fitted.GPU_RANGE
    )


def padded(scope: Scope, table: pl.DataFrame, chosen: pl.Expr, added_ns: pl.Expr | float = 0) -> pl.DataFrame:
    """They do as well as the job's other large GEMMs, which show this GPU's clock and library."""
    if not table["is_misaligned"].any():
        return table
    hardware = utilization(scope).hardware
    usual = library_ns("gemm", computing_ns(hardware), streaming_ns(hardware))
    others = table.filter(
        IS_GEMM, ~pl.col("is_misaligned"), computing_ns(hardware) > LARGE_GEMM_NS, pl.col("precision") != "fp32"
    )
    slowness = others.select(share(NS.sum(), usual.sum())).item() or 1
    ns = (usual * slowness + added_ns).fill_null(NS * fitted.PADDED_GEMM).clip(None, NS)
    return changed(table, chosen & pl.col("is_misaligned"), ns=ns, is_misaligned=False)
