"""Another batch size."""

import polars as pl

from analyze.analysis.common import IS_COMMUNICATION, IS_GEMM
from analyze.analysis.forecast.kernels import HOST_NS, LAUNCHES, MOVED, NS, Edit, EditOrder, changed
from analyze.analysis.forecast.speeds import computing_ns, library_ns, streaming_ns, with_work_times
from analyze.analysis.metrics.utilization import utilization
from analyze.analysis.scope import Scope
from analyze.model import fitted

_GROWS = ~pl.col("is_of_weights")


def batch_times(scope: Scope, factor: float) -> Edit:
    """The host launches as many kernels as before."""
    name = f"batch_factor={factor:g}"
    return Edit(EditOrder.BATCH, name, lambda table: _grown(scope, table, factor), fitted.BATCH_RANGE)


def fewer_tokens(scope: Scope, share: float) -> Edit:
    """The same samples, with less padding."""
    return batch_times(scope, share)._replace(name="fewer_tokens")


def micro_batch_times(scope: Scope, factor: float) -> Edit:
    """The same samples in a step, in passes that each take this many times as many."""

    def apply(table: pl.DataFrame) -> pl.DataFrame:
        in_passes = _GROWS | (pl.col("in_model") & ~IS_COMMUNICATION)
        amounts = (NS, LAUNCHES, HOST_NS, MOVED, pl.col("executed"))
        fewer = {amount.meta.output_name(): amount / factor for amount in amounts}
        return changed(_grown(scope, table, factor), in_passes, **fewer)

    return Edit(EditOrder.BATCH, f"micro_batch_factor={factor:g}", apply, fitted.BATCH_RANGE)


def _grown(scope: Scope, table: pl.DataFrame, factor: float) -> pl.DataFrame:
    """A kernel keeps its fixed cost, and a GEMM reads its weight once however many rows it has."""
    hardware, stored = utilization(scope).hardware, pl.col("stored").fill_null(0)
    moved = pl.when(IS_GEMM).then(stored + (MOVED - stored) * factor).otherwise(MOVED * factor)
    before = library_ns("gemm", computing_ns(hardware), streaming_ns(hardware))
    after = library_ns("gemm", computing_ns(hardware) * factor, streaming_ns(hardware, moved))
    fixed = pl.min_horizontal(NS, fitted.LIBRARY_KERNELS["attention"][0] * pl.col("op_share"))
    ns = (
        pl.when(IS_GEMM)
        .then(NS * after / before)
        .when(pl.col("class") == "attention", pl.col("op_share").is_not_null())
        .then(fixed + (NS - fixed) * factor)
        .fill_null(with_work_times(factor))
    )
    return changed(table, _GROWS, ns=ns, moved=moved, executed=pl.col("executed") * factor)
