"""Small pieces that many tables share."""

import polars as pl

from analyze.model.fitted import RUN_TO_RUN

IS_COMMUNICATION = pl.col("class") == "communication"
IS_GEMM = pl.col("class") == "gemm"
IS_KERNEL = pl.col("kind") == "kernel"
IS_COMPUTE = IS_KERNEL & ~IS_COMMUNICATION
IS_RERUN = pl.col("phase").eq_missing("recompute")
IS_OPTIMIZER = pl.col("phase").eq_missing("optimizer")
IS_MODEL_WORK = ~IS_RERUN & ~IS_OPTIMIZER  # what MFU counts
BLOCKS_HOST = pl.col("cause").is_in(["sync", "queue_full"])
LAUNCH_TOTALS = {"launches": pl.len(), "gemm_launches": IS_GEMM.sum(), "gpu_ns": pl.col("dur").sum()}

LEAST_SHARE = RUN_TO_RUN  # of the step; a smaller difference could not be seen
LARGE_SHARE = 0.08  # of the step: about a tenth. Whatever takes more must be explained
OUTLIER = 1.5  # times the median step: well beyond the spread between warm steps
LAUNCH_CALL_NS = 10_000  # a launch call has queued its work within this; what it takes beyond is something else
LONGEST_DELAY_NS = 50_000  # work that could start, and has not after this long, waits for something
_TICKS_PER_NS = 1024  # a float holds any whole number of these exactly, up to two hours


def total(frame: pl.DataFrame, column: str = "dur") -> int:
    return int(frame[column].sum() or 0)


def ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None


def share(part: pl.Expr | str, whole: pl.Expr | float | None) -> pl.Expr:
    """Null, not infinite, where the whole is 0 or unknown."""
    part = pl.col(part) if isinstance(part, str) else part
    whole = whole if isinstance(whole, pl.Expr) else pl.lit(whole, pl.Float64)
    return part.cast(pl.Float64) / pl.when(whole != 0).then(whole)


def known_sum(column: str) -> pl.Expr:
    """A sum of FLOPs or bytes, as a float since it can pass 2**63; null if none is known."""
    return pl.when(pl.col(column).count() > 0).then(pl.col(column).cast(pl.Float64).sum()).alias(column)


def summable(time_ns: pl.Expr) -> pl.Expr:
    """Rounded so that sums are exact. Otherwise their last digit depends on the order in which threads add."""
    return (time_ns * _TICKS_PER_NS).round() / _TICKS_PER_NS


def in_phase(column: str, phase: str) -> pl.Expr:
    return pl.col(column).filter(pl.col("phase") == phase).sum()


def rank_in(column: str, order: tuple[str, ...]) -> pl.Expr:
    """A label's place in `order`; null comes last."""
    return pl.col(column).cast(pl.Enum(order)).to_physical().fill_null(len(order))


def largest_first(frame: pl.DataFrame, *values: str, ties: tuple[str, ...]) -> pl.DataFrame:
    """Ties go in alphabetical order."""
    tie_keys = [pl.col(name).cast(pl.String) if frame[name].dtype == pl.Enum else pl.col(name) for name in ties]
    return frame.sort(*values, *tie_keys, descending=[True] * len(values) + [False] * len(ties), nulls_last=True)


def outer_join(keys: list[str], *frames: pl.DataFrame) -> pl.DataFrame:
    """Null keys match each other, so that unattributed work keeps its row."""
    joined = frames[0]
    for frame in frames[1:]:
        joined = joined.join(frame, on=keys, how="full", coalesce=True, nulls_equal=True)
    return joined
