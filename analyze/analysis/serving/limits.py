"""What each iteration has to read and to compute, and the least time that this takes on the device."""

from math import ceil, prod

import polars as pl

from analyze.analysis.common import IS_GEMM, known_sum
from analyze.analysis.metrics.rates import at_peak
from analyze.analysis.metrics.utilization import Utilization, utilization
from analyze.analysis.scope import Scope, once_for_steps
from analyze.costs.speeds import FLOPS_PER_NS
from analyze.model.dtypes import element_bytes
from analyze.model.fitted import RIDGE_SHARE, TOKENS_PER_EXPERT_ROW, USUAL_RIDGE_ROWS
from analyze.model.inputs import Inputs
from analyze.model.layout import look_up

FROM_SHAPES, FROM_OTHER_ITERATION = "shapes", "another iteration"
COVERED = 0.98  # of the matrix time of a part or an iteration; with less known, its sums would be too low
_SAME_MODEL = 0.05  # two iterations of one model differ by less than this share of their GEMMs
_KEYS = ["iteration", "part"]
_COSTS = ("read_bytes", "executed", "compute_ns")
_dur, _part = pl.col("dur"), pl.col("part")


def ridge_rows(usage: Utilization) -> int:
    """With fewer rows, a GEMM in half precision waits for its weights: each row does one FLOP for each byte."""
    hardware = usage.hardware
    peak = hardware and (hardware.tflops.get("bf16") or hardware.tflops.get("fp16"))
    if not (hardware and peak and hardware.gbps):
        return USUAL_RIDGE_ROWS
    return ceil(RIDGE_SHARE * peak * FLOPS_PER_NS / hardware.gbps)


def has_many_rows(scope: Scope, usage: Utilization) -> pl.Expr:
    """For a matrix launch with no shapes: whether its iteration's size makes it compute-bound. Null if unknown."""
    tokens = pl.coalesce(scope.of_iteration("padded_tokens"), scope.of_iteration("tokens"))
    rows = pl.when(_part == "experts").then(tokens / TOKENS_PER_EXPERT_ROW).otherwise(tokens)
    reads_cache = (pl.col("class") == "attention") & scope.of_iteration("kind").eq_missing("decode")
    return pl.when(reads_cache).then(False).otherwise(rows >= ridge_rows(usage))


@once_for_steps
def part_costs(scope: Scope) -> pl.DataFrame:
    """A row for each part of each iteration in the whole trace, so that one can stand in for another.

    Columns: `launches`, `gpu_ns`, `gemm_ns`, `read_bytes` (weights, or the KV cache), `executed` FLOPs, `compute_ns`
    at the peak, and `source`.
    """
    usage = utilization(scope)
    launches = scope.linked.launches.with_columns(scope.work.matrix_op).drop_nulls("iteration")
    # A helper, such as the sum after a split product, reads no weights. So it neither needs shapes nor counts.
    is_main = pl.col("class").is_in(["gemm", "attention"]) & ~pl.col("is_helper_kernel")
    in_ops = launches.group_by("matrix_op").agg(
        pl.col("iteration").first(),
        _part.sort_by(is_main, "dur").last(),
        in_layer=pl.col("layer_id").count() > 0,
        main_ns=_dur.filter(is_main).sum(),
    )
    work = usage.with_peaks(scope.work.matrix).drop_nulls("stored").join(in_ops, on="matrix_op")
    # In a fixed order, so that sums of floats come out the same in every run.
    work = work.sort("matrix_op").with_columns(compute_ns=at_peak("executed"), read_bytes="stored")
    known = work.group_by(_KEYS).agg(*map(known_sum, _COSTS), known_ns=pl.col("main_ns").sum())
    parts = launches.group_by(_KEYS).agg(
        launches=pl.len(),
        gpu_ns=_dur.sum(),
        gemm_ns=_dur.filter(IS_GEMM & is_main & (_part != "attention")).sum(),
        gemms=(IS_GEMM & is_main).sum(),
        matrix_ns=_dur.filter(is_main).sum(),
    )
    is_covered = pl.col("known_ns") >= COVERED * pl.col("matrix_ns")
    parts = parts.join(known, on=_KEYS, how="left").with_columns(
        pl.when(is_covered).then(pl.col(_COSTS)), source=pl.when(is_covered).then(pl.lit(FROM_SHAPES))
    )
    parts = _with_inferred_weights(parts, work.filter(_part == "dense"), scope)
    return _with_paged_cache(parts, launches, scope, usage).sort(_KEYS)


def _with_inferred_weights(parts: pl.DataFrame, dense: pl.DataFrame, scope: Scope) -> pl.DataFrame:
    """Every iteration reads the same dense weights, so an eager prefill shows those of a decode that a graph hides."""
    shown = parts.filter(_part == "dense", pl.col("source").is_not_null())
    if shown.is_empty():
        return parts
    reference = shown.sort("iteration").row(0, named=True)
    own, in_layer = dense.filter(iteration=reference["iteration"]), pl.col("in_layer")
    tokens, requests = scope.of_iteration("tokens"), scope.of_iteration("requests")

    def scaled(column: str) -> pl.Expr:
        """Layers work on every token, and the output GEMM on one of each request."""
        if not own[column].count():
            return pl.lit(None, pl.Float64)
        each = pl.col(column) / pl.col("rows")
        inside, outside = own.select(inside=each.filter(in_layer).sum(), outside=each.filter(~in_layer).sum()).row(0)
        return float(inside) * tokens + float(outside) * requests

    # That iteration may have run a product in several kernels, or one with no weight, such as that for rotary angles.
    fewest, most = sorted((own.height, reference["gemms"]))
    is_alike = pl.col("gemms").is_between((1 - _SAME_MODEL) * fewest, (1 + _SAME_MODEL) * most)
    takes_them = (_part == "dense") & pl.col("source").is_null() & is_alike
    inferred = {
        "read_bytes": pl.lit(reference["read_bytes"]),
        "executed": scaled("executed"),
        "compute_ns": scaled("compute_ns"),
        "source": pl.lit(FROM_OTHER_ITERATION),
    }
    return parts.with_columns(
        pl.when(takes_them).then(value).otherwise(name).alias(name) for name, value in inferred.items()
    )


def _with_paged_cache(parts: pl.DataFrame, launches: pl.DataFrame, scope: Scope, usage: Utilization) -> pl.DataFrame:
    """An engine's attention gets the whole cache. It reads the context, at the bytes that a token is kept in."""
    per_token = _cached_bytes_per_token(launches, scope.linked.inputs)
    if per_token is None or launches["is_windowed_kernel"].any():
        return parts
    by_context = pl.when(_part == "attention").then(scope.of_iteration("context_tokens").cast(pl.Float64) * per_token)
    # More than could be read in the time means that a window or a shared prefix spares some of it, in any iteration.
    if parts.select((by_context > pl.col("gpu_ns") * usage.peak_gbps).any()).item():
        return parts
    return parts.with_columns(read_bytes=pl.coalesce(by_context, "read_bytes"))


def _cached_bytes_per_token(launches: pl.DataFrame, inputs: pl.Series) -> float | None:
    """Over all layers, from the ops that write the cache."""
    writes = launches.filter("is_cache_op").drop_nulls("inputs_id")
    if writes.is_empty():
        return None
    distinct = writes.select("inputs_id").unique()
    texts = distinct.select(look_up(inputs, "inputs_id")).to_series()
    sizes = distinct.with_columns(size=pl.Series(list(map(_written_per_token, texts)), dtype=pl.Float64))
    each_op = writes.select("iteration", "op_id", "reference_op_id", "inputs_id").unique().join(sizes, on="inputs_id")
    totals = each_op.group_by("iteration").agg(pl.col("size").sum())
    return totals.select(pl.col("size").max()).item() or None


def _written_per_token(arguments: str) -> float | None:
    """A cache may pack values and keep scales beside them, so its last axis shows the size."""
    inputs = Inputs.from_json(arguments)
    keys, values, cache, second_cache = map(inputs.shape, range(4))
    size = element_bytes(inputs.dtype(2))
    if not (keys and values and cache and size):
        return None
    if len(keys) == 2 and len(cache) > 2 > len(second_cache):  # latent attention has one entry for both
        return float(cache[-1] * size)
    if len(keys) == len(values) == 3 and len(cache) == 4:  # [pages, tokens, heads, entry]
        return float(keys[1] * cache[-1] + values[1] * (second_cache or cache)[-1]) * size
    return float(prod(keys[1:]) + prod(values[1:])) * size
