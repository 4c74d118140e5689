"""GEMMs, attention and convolutions with their costs, for the rules that would make them faster."""

import polars as pl

from analyze.analysis.metrics.utilization import utilization
from analyze.analysis.replay.work import StepWork

PRECISION = pl.coalesce("precision", "op_precision")  # the kernel's name knows best
_dur, _class = pl.col("dur"), pl.col("class")


def matrix_launches(work: StepWork, *classes: str) -> pl.DataFrame:
    """With each launch's share of its op's FLOPs and bytes, and the op's `aligned`, `masked` and `op_precision`.

    Not `once`: it can be a copy of most launches, which would still be held when the replay needs most memory.
    """
    renamed = {"moved": "bytes", "op_ns": "gpu_ns", "op_precision": "precision"}
    ops = utilization(work.scope).work.select("matrix_op", "executed", "aligned", "masked", "peak_tflops", **renamed)
    launches = work.launches.filter(_class.is_in(classes)).join(ops, on="matrix_op", how="left")
    return launches.with_columns(pl.col("executed", "moved") * (_dur / pl.col("op_ns").clip(1)))
