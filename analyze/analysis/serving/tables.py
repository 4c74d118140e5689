"""The iterations, and their summaries by kind, batch size and part."""

import numpy as np
import polars as pl

from analyze.analysis.common import known_sum, rank_in, share
from analyze.analysis.metrics.idle import idle_pieces
from analyze.analysis.metrics.rates import rate
from analyze.analysis.metrics.utilization import utilization
from analyze.analysis.scope import Scope, once
from analyze.analysis.serving.limits import COVERED, FROM_OTHER_ITERATION, FROM_SHAPES, part_costs
from analyze.costs.speeds import FLOPS_PER_NS
from analyze.model.indices import Index, as_index
from analyze.model.intervals import Intervals
from analyze.model.vocabulary import HOST_CAUSES, ITERATION_KINDS

_TAIL = 0.99
_wall, _decoding, _part = pl.col("wall_ns"), pl.col("decoding"), pl.col("part")
KIND_ORDER = rank_in("kind", ITERATION_KINDS)
# Summed over the requests that get a token. In floats, since a product of counts and times can overflow.
WAITED_NS = (_decoding * _wall.cast(pl.Float64) + pl.col("stalled") * pl.col("stall_ns").cast(pl.Float64)).sum()
# Decodes check several tokens for each request, and no trace says how many of those were accepted.
SPECULATES = ((pl.col("kind") == "decode") & (pl.col("tokens") > pl.col("requests"))).any()


@once
def iteration_table(scope: Scope) -> pl.DataFrame:
    replayed = scope.launches.group_by("iteration").agg(replayed_ns=pl.col("dur").filter("graph").sum())
    table = iterations_with_stalls(scope)
    for sums in (_sums_of_parts(part_costs(scope)), replayed):
        table = table.join(sums, on="iteration", how="left", maintain_order="left")

    devices = max(len(scope.devices) - len(scope.linked.stray_devices), 1)
    gaps_ns = pl.Series(_host_gaps(table, scope)) if scope.has_gpu else pl.lit(None, pl.Float64)
    moved = pl.col("weight_bytes") + pl.col("kv_bytes").fill_null(0)
    reading_ns = moved / utilization(scope).peak_gbps / devices
    computing_ns = pl.col("compute_ns") / devices
    limit_ns = _limit_ns(reading_ns, computing_ns)
    limit = pl.when(computing_ns > reading_ns).then(pl.lit("compute")).when(reading_ns > 0).then(pl.lit("bandwidth"))
    return table.with_columns(
        pl.col("weight_bytes", "kv_bytes").cast(pl.Int64, strict=False),
        rate("executed", "wall_ns") / devices,
        start_ns=pl.col("slot_start") - scope.origin,
        context_length=share("context_tokens", pl.col("requests")).round(1),
        host_gap_ns=gaps_ns / devices,
        graph_share=share("replayed_ns", pl.col("gpu_ns")),
        gbps=share(moved, _wall) / devices,
        limit=limit,
        limit_ns=limit_ns,
        limit_share=share(limit_ns, _wall),
    )


def _limit_ns(reading_ns: pl.Expr, computing_ns: pl.Expr) -> pl.Expr:
    """The longer of the two. It is unknown without the bytes."""
    return pl.when(computing_ns > reading_ns).then(computing_ns).otherwise(reading_ns)


@once
def iterations_with_stalls(scope: Scope) -> pl.DataFrame:
    """Adds `wall_ns`, and for one that generates: the prefills just before it, and how many of its requests waited."""
    iterations = scope.linked.iterations  # all of them: a prefill that is not chosen still stalls a decode that is
    is_prefill = pl.col("kind").eq_missing("prefill")
    opens = ~pl.col("follows") | ~is_prefill.shift(fill_value=False)
    table = iterations.with_columns(wall_ns=pl.col("slot_end") - pl.col("slot_start"), run=opens.cum_sum())
    table = table.with_columns(before=pl.when("follows").then(_decoding.shift()))  # from outside the run
    table = table.with_columns(pl.col("before").first().over("run"))
    new = pl.when(is_prefill).then("requests")
    # A long prompt comes in several chunks, and is in the requests of each.
    joined = pl.when(pl.col("before") > 0).then(new.max().over("run")).otherwise(new.sum().over("run"))
    waiting = pl.min_horizontal(_decoding - joined, "before").clip(0)
    prefill_ns = pl.when(is_prefill).then(_wall).sum().over("run")
    table = table.with_columns(stalled=pl.when(~is_prefill & (prefill_ns > 0)).then(waiting).fill_null(0))
    return scope.in_steps(table.with_columns(stall_ns=pl.when(pl.col("stalled") > 0).then(prefill_ns).otherwise(0)))


def _sums_of_parts(costs: pl.DataFrame) -> pl.DataFrame:
    gemm_ns, source = pl.col("gemm_ns"), pl.col("source")
    has_weights = gemm_ns > 0
    is_known = (gemm_ns.filter(source.is_not_null()).sum() >= COVERED * gemm_ns.sum()) & has_weights.any()
    is_inferred = source.eq_missing(FROM_OTHER_ITERATION).any()
    attention = pl.col("read_bytes").filter(_part == "attention")
    return costs.group_by("iteration").agg(
        pl.col("launches", "gpu_ns").sum(),
        *(pl.when(is_known).then(known_sum(name)).alias(name) for name in ("executed", "compute_ns")),
        weight_bytes=pl.when(is_known).then(pl.col("read_bytes").filter(has_weights).sum()),
        weight_source=pl.when(is_known & is_inferred)
        .then(pl.lit(FROM_OTHER_ITERATION))
        .when(is_known)
        .then(pl.lit(FROM_SHAPES)),
        kv_bytes=attention.first(),
    )


def _host_gaps(iterations: pl.DataFrame, scope: Scope) -> Index:
    """Summed over the devices that work."""
    starts, ends = as_index(iterations["slot_start"]), as_index(iterations["slot_end"])
    is_stray = pl.col("device").is_in(scope.linked.stray_devices)
    pieces = idle_pieces(scope.whole)
    hosts = pieces.filter(pl.col("cause").is_in([*HOST_CAUSES, "host"]) & ~is_stray).select("device", "start", "end")
    gaps = np.zeros(iterations.height, dtype=np.int64)
    for own in hosts.partition_by("device"):
        gaps += Intervals.of(own).within(starts, ends)
    return gaps


def iteration_batch_table(scope: Scope) -> pl.DataFrame:
    return summarised(iteration_table(scope), "requests")


def summarised(iterations: pl.DataFrame, *keys: str) -> pl.DataFrame:
    """By kind, and then by these."""
    tail = _wall.sort().gather((pl.len() * _TAIL).ceil().cast(pl.Int64) - 1).first()
    has_limit, has_tokens = pl.col("limit_ns").is_not_null(), pl.col("tokens").is_not_null()
    medians = [name for name in ("requests", "tokens", "context_length") if name not in keys]
    summary = iterations.group_by("kind", *keys).agg(
        pl.col(*medians, "host_gap_ns", "limit_ns", "gbps", "tflops").median(),
        pl.col("limit").drop_nulls().mode().sort().first(),
        iterations=pl.len(),
        total_ns=_wall.sum(),
        median_ns=_wall.median(),
        p99_ns=tail,
        max_ns=_wall.max(),
        per_token_ns=pl.when(not iterations.select(SPECULATES).item()).then(share(WAITED_NS, _decoding.sum())),
        tokens_per_s=share(pl.col("tokens").cast(pl.Float64).sum() * 1e9, _wall.filter(has_tokens).sum()),
        # Of the medians, as the times beside it are. One iteration that compiles would decide a share of sums.
        limit_share=share(pl.col("limit_ns").median(), _wall.filter(has_limit).median()),
    )
    summary = summary.with_columns(time_share=share("total_ns", pl.col("total_ns").sum()))
    return summary.sort(KIND_ORDER, *keys, nulls_last=True)


@once
def iteration_part_table(scope: Scope) -> pl.DataFrame:
    iterations, usage, costs = iteration_table(scope), utilization(scope), part_costs(scope)
    counts = iterations.group_by("kind").agg(iterations=pl.len())
    own = costs.join(iterations.select("iteration", "kind"), on="iteration")
    # A router's GEMM is a small share of its part, so a rate over the part's time would say nothing.
    own = own.with_columns(pl.when(_part != "routing").then(pl.col("read_bytes", "executed")))
    gpu_ns, read = pl.col("gpu_ns"), pl.col("read_bytes")
    limit_ns = _limit_ns(read / usage.peak_gbps, pl.col("compute_ns"))
    table = own.group_by("kind", "part").agg(
        pl.col("launches", "gpu_ns").sum(),
        read_bytes=read.mean().round().cast(pl.Int64, strict=False),
        gbps=share(read.sum(), gpu_ns.filter(read.is_not_null()).sum()),
        tflops=share(pl.col("executed").sum() / FLOPS_PER_NS, gpu_ns.filter(pl.col("executed").is_not_null()).sum()),
        limit_share=share(limit_ns.sum(), gpu_ns.filter(limit_ns.is_not_null()).sum()),
    )
    table = table.join(counts, on="kind", nulls_equal=True).with_columns(
        per_iteration_ns=gpu_ns / pl.col("iterations"),
        launches_per_iteration=pl.col("launches") / pl.col("iterations"),
        gpu_share=share("gpu_ns", gpu_ns.sum().over("kind")),
    )
    return table.sort(KIND_ORDER, -gpu_ns, "part")
