"""Findings about communication, each for one kind of parallelism."""

from math import ceil

import numpy as np
import polars as pl

from analyze.analysis.common import IS_COMPUTE, IS_GEMM, total
from analyze.analysis.findings import versions
from analyze.analysis.findings.evidence import Evidence, Finding
from analyze.analysis.findings.proofs import Proof, among
from analyze.analysis.replay.changes import Change, on_gpu, on_host
from analyze.model.indices import as_index
from analyze.model.intervals import Intervals
from analyze.model.layout import look_up
from analyze.model.words import counted, duration, number, percent, sentences, size

_SMALL_BYTES = 2 << 20  # below this, a collective's time is mostly latency on today's links
_MANY_CALLS = 32  # a step; DDP's own buckets are fewer
_BUCKET_BYTES = 25 << 20  # DDP's default
_FASTEST_BYTES_PER_NS = 100  # assumed for a bucket where the trace's own sizes do not show the rate
_QUARTER = 0.25
_FEWEST_GATHERS = 3  # a step; the first of a pass has nothing to hide behind
_MOSTLY = 0.5
_FEWEST_STAGES = 2

_role, _operation, _left = pl.col("role"), pl.col("operation"), pl.col("left")
_REDUCES_GRADIENTS = (_role == "dp") & _operation.is_in(["all_reduce", "reduce_scatter"])
_WAITED = (pl.col("exposed_ns") + pl.col("host_wait_ns")).alias("waited_ns")
_CHECK_RANKS = "Part of that can be waiting for a slower rank, which `analyze ranks` shows."


def _exchanges(evidence: Evidence, *conditions: pl.Expr) -> pl.DataFrame:
    return evidence.exchanges.filter(*conditions).with_columns(_WAITED)


def _shortened(evidence: Evidence, exchanges: pl.DataFrame, left: pl.Expr | float, count: float = 1) -> Change:
    """With `left` of each one's time, and `count` of their calls."""
    exchanges = exchanges.with_columns(left=left).with_columns(_left.cast(pl.Float64).fill_nan(1).clip(0, 1))
    launches = evidence.launches.join(exchanges.select("exchange_id", "left"), on="exchange_id")
    change = on_gpu(launches, _left, count)
    if count < 1:
        change += on_host(evidence.leading_to(launches), count)
    waited = exchanges.filter("is_on_host", pl.col("host_wait_ns") > 0)
    if waited.height:
        mean_left = total(waited.select(dur=_left * pl.col("host_wait_ns"))) / max(total(waited, "host_wait_ns"), 1)
        change += on_host(evidence.exposure.on_host & Intervals.of(waited.with_columns(start="issued")), mean_left)
    return change


def may_carry_gradients(evidence: Evidence) -> pl.Expr:
    """Of `evidence.exchanges`: those of a data-parallel group, or in training of one whose use is unknown."""
    is_unknown = look_up(evidence.scope.linked.groups["role_source"], "group_id").is_null()
    return _role.eq_missing("dp") | (is_unknown & evidence.trains)


def _in_waits(role: str, rows: pl.Expr) -> Proof:
    return Proof("group_waits", ("exposed_us", "calls", "module", "phase"), (_role == role) & rows)


def small_collectives(evidence: Evidence) -> Finding | None:
    can_merge = _operation.is_in(["all_reduce", "all_gather", "reduce_scatter", "rooted"])
    small = _exchanges(evidence, can_merge, may_carry_gradients(evidence), pl.col("bytes") < _SMALL_BYTES)
    steps = evidence.scope.steps
    if small.height < _MANY_CALLS * steps:
        return None
    by_size, quarter = small.sort("bytes").select("bytes", "dur"), ceil(small.height * _QUARTER)
    (least_bytes, latency), (most_bytes, longest) = (
        by_size.head(quarter).median().row(0),
        by_size.tail(quarter).median().row(0),
    )
    seen_rate = (longest - latency) / (most_bytes - least_bytes) if most_bytes > least_bytes else 0
    buckets = steps * ceil(total(small, "bytes") / steps / _BUCKET_BYTES)
    needed = buckets * latency + total(small, "bytes") * max(seen_rate, 1 / _FASTEST_BYTES_PER_NS)
    is_in_modules = small["module_id"].count() > _MOSTLY * small.height
    return Finding(
        title="Many small collectives",
        evidence=f"{evidence.count(small, 'collective')} a step carry {size(total(small, 'bytes') / small.height)} "
        f"on average, and take {evidence.per_step(total(small))}. Even the smallest take {duration(latency / 1000)}.",
        fix=sentences(
            "Send gradients in buckets: use DistributedDataParallel, or reduce one flat buffer.",
            "Under FSDP wrap larger blocks; for SyncBatchNorm try plain BatchNorm." if is_in_modules else None,
        ),
        proofs=[Proof("collectives", ("message_bytes", "calls", "comm_us"), pl.col("message_bytes") < _SMALL_BYTES)],
        change=_shortened(evidence, small, needed / max(total(small), 1), buckets / small.height),
    )


def reduce_every_microbatch(evidence: Evidence) -> Finding | None:
    reductions = _exchanges(evidence, _REDUCES_GRADIENTS).drop_nulls("issued").sort("issued")
    if reductions.is_empty():
        return None
    passes = reductions.join_asof(_backward_passes(evidence), left_on="issued", right_on="begun").drop_nulls("pass")
    early = passes.filter(pl.col("pass") < pl.col("pass").max().over("step", "update"))
    # Passes that reduce other amounts train other parameters, as in a GAN.
    amounts = passes.group_by("step", "update", "pass").agg(pl.col("bytes").cast(pl.Float64).sum())
    repeats = amounts.filter(pl.col("bytes").n_unique().over("step", "update") == 1)
    early = early.join(repeats, on=["step", "update", "pass"], how="semi")
    if early.is_empty():
        return None
    is_sharded = (early["operation"] == "reduce_scatter").any()
    fix = "Run all micro-batches but the last under `with model.no_sync():`, forward included."
    if is_sharded:
        fix = (
            "If whole gradients fit in memory, call model.set_requires_gradient_sync(False) for all micro-batches "
            "but the last (no_sync() in FSDP1)."
        )
    return Finding(
        title="Gradients are reduced after every micro-batch",
        evidence=f"{evidence.count(amounts, 'backward pass', 'backward passes')} a step each reduce the gradients. "
        f"All but the last could skip that: {evidence.per_step(total(early))} of communication.",
        fix=fix,
        proofs=[Proof("groups", ("calls", "bytes", "comm_us"), _role == "dp")],
        change=_shortened(evidence, early, 0),
    )


def _backward_passes(evidence: Evidence) -> pl.DataFrame:
    """When each had `begun`, its number as `pass`, and the number of the optimizer's `update` that it leads to."""
    phase, ops = pl.col("phase"), evidence.scope.linked.ops
    # Hooks and a backend's threads run ops between backward's nodes. Only a new pass makes nodes.
    makes_node = pl.col("op_id").is_in(ops["origin_id"].drop_nulls().implode())
    telling = ((phase == "forward") & makes_node) | phase.is_in(["backward", "optimizer"])
    work = ops.select("op_id", "start", "phase").filter(telling).sort("start")
    runs = work.filter(phase.ne_missing(phase.shift())).with_columns(update=(phase == "optimizer").cum_sum())
    return runs.filter(phase == "backward").select("update", begun="start").with_row_index("pass")


def fsdp_prefetch(evidence: Evidence) -> Finding | None:
    gathers = _exchanges(evidence, _role == "dp", _operation == "all_gather", ~pl.col("is_on_host"))
    gathers = gathers.filter(
        pl.col("phase").is_in(["forward", "backward", "recompute"]), pl.col("module_id").is_not_null()
    )
    exposed = total(gathers, "exposed_ns")
    if gathers.height < _FEWEST_GATHERS * evidence.scope.steps or exposed <= _MOSTLY * total(gathers):
        return None
    gathers = _with_cover(evidence, gathers, IS_COMPUTE)
    in_fsdp2 = (
        "In FSDP2, name each block's successor with set_modules_to_forward_prefetch and "
        "set_modules_to_backward_prefetch"
    )
    explicit = versions.offered(evidence.scope.linked.header, versions.EXPLICIT_PREFETCH, in_fsdp2)
    return Finding(
        title="FSDP's all-gathers are not prefetched",
        evidence=f"The GPU computes nothing during {percent(exposed / total(gathers))} of the "
        f"{evidence.count(gathers, 'all-gather')} a step: {evidence.per_step(exposed)}. Each could run beside the "
        "block before it.",
        fix=sentences(
            explicit and f"{explicit}.",
            "In FSDP1, pass forward_prefetch=True and BACKWARD_PRE.",
            "If memory allows, keep the weights gathered: reshard_after_forward=False, or SHARD_GRAD_OP in FSDP1.",
        ),
        proofs=[_in_waits("dp", among(gathers, "collective"))],
        change=_shortened(evidence, gathers, 1 - pl.col("hidden_ns") / pl.col("dur")),
    )


def _with_cover(evidence: Evidence, exchanges: pl.DataFrame, covers: pl.Expr) -> pl.DataFrame:
    """Adds `hidden_ns`: as much of each one's exposed time as the work since the one before it could cover."""
    ordered = exchanges.drop_nulls("start").sort("start")
    in_steps = ordered.join(
        evidence.scope.slots.select("step", "slot_start"), on="step", how="left", maintain_order="left"
    )
    since = in_steps.select(pl.coalesce(pl.col("end").shift().over("step"), "slot_start", "start").clip(None, "start"))
    work = Intervals.of(evidence.launches.select("start", "end", "kind", "class").filter(covers))
    cover = work.within(as_index(since.to_series()), as_index(ordered["start"]))
    return ordered.with_columns(hidden_ns=pl.min_horizontal("exposed_ns", pl.Series(cover)))


def last_bucket(evidence: Evidence) -> Finding | None:
    backward = evidence.launches.filter(IS_COMPUTE, pl.col("phase") == "backward")
    done = backward.group_by("step").agg(backward_end=pl.col("end").max())
    reductions = _exchanges(evidence, _REDUCES_GRADIENTS, ~pl.col("is_on_host"), pl.col("phase") == "backward")
    tail_start = pl.max_horizontal("start", "backward_end")
    last = reductions.join(done, on="step").with_columns(
        tail_ns=pl.min_horizontal("exposed_ns", pl.col("end") - tail_start)
    )
    last = last.filter(pl.col("tail_ns") > 0)
    if last.is_empty():
        return None
    sent = f" ({size(total(last, 'bytes') / evidence.scope.steps)})" if not last["bytes"].has_nulls() else ""
    return Finding(
        title="The last gradient bucket is exposed",
        evidence=sentences(
            f"After backward's last kernel, the GPU waits {evidence.per_step(total(last, 'tail_ns'))} a step for "
            f"{evidence.count(last, 'reduction')}{sent}.",
            _CHECK_RANKS,
        ),
        fix="Leave less for the end: lower bucket_cap_mb, or under FSDP shard the first layers on their own. "
        "Reducing in bf16 (bf16_compress_hook, or FSDP's reduce_dtype) halves what is left.",
        proofs=[_in_waits("dp", among(last, "collective"))],
        change=_shortened(evidence, last, 1 - pl.col("tail_ns") / pl.col("dur")),
        is_upper_bound=True,
    )


def tensor_parallel(evidence: Evidence) -> Finding | None:
    calls = _exchanges(evidence, _role == "tp", ~pl.col("is_on_host"))
    exposed = total(calls, "exposed_ns")
    if not exposed:
        return None
    calls = _with_cover(evidence, calls, IS_GEMM)
    in_torch = "async tensor parallel under torch.compile"
    compiled = versions.offered(evidence.scope.linked.header, versions.ASYNC_TENSOR_PARALLEL, in_torch)
    ways = ", or ".join(filter(None, [compiled, "tp_comm_overlap with sequence parallelism in Megatron"]))
    return Finding(
        title="Tensor-parallel collectives hold up the layers",
        evidence=sentences(
            f"The GPU computes nothing during {evidence.per_step(exposed)} of {evidence.count(calls, 'call')} a step. "
            f"The GEMMs before them could cover {evidence.per_step(total(calls, 'hidden_ns'))}.",
            _CHECK_RANKS,
        ),
        fix=f"Overlap them with their GEMMs: {ways}. Keep the group within one node, and no larger than memory "
        "demands.",
        proofs=[_in_waits("tp", among(calls, "collective"))],
        change=_shortened(evidence, calls, 1 - pl.col("hidden_ns") / pl.col("dur")),
        is_upper_bound=True,
    )


def pipeline_bubble(evidence: Evidence) -> Finding | None:
    scope, transfers = evidence.scope, _exchanges(evidence, _role == "pp")
    waited = total(transfers, "waited_ns")
    stages = scope.linked.groups["size"].gather(transfers["group_id"]).drop_nulls()
    messages = scope.linked.messages.join(transfers.select("exchange_id", "step"), on="exchange_id")
    each_way = messages.filter(_operation.is_in(["send", "receive"])).group_by("step", "operation", "peer").len()
    if not waited or stages.is_empty() or each_way.is_empty() or stages[0] < _FEWEST_STAGES:
        return None
    batches, fill = float(np.median(each_way["len"].to_numpy())), stages[0] - 1
    bubble = fill / (batches + fill)  # Narayanan et al. 2021, section 2.2.1, as a share of the whole step
    halved = min(bubble * scope.available_ns, waited) / 2
    exposed_part = pl.when("is_on_host").then(1).otherwise(pl.col("exposed_ns") / pl.col("dur").clip(1))
    is_uneven = evidence.share(waited) > bubble * (1 + _QUARTER)
    return Finding(
        title="The pipeline has a bubble",
        evidence=sentences(
            f"This stage waits for its neighbours for {percent(evidence.share(waited))} of the step. With "
            f"{counted(batches, 'micro-batch', 'micro-batches')} (inferred from its messages) and {stages[0]} even "
            f"stages, filling and draining take {percent(bubble)}.",
            "The rest is transfer, or a slower stage, which `analyze ranks` names." if is_uneven else None,
        ),
        fix=f"Halve the bubble: split the batch into {number(2 * batches)} micro-batches if each still fills the "
        "GPU, or interleave two stages on each rank (ScheduleInterleaved1F1B).",
        proofs=[Proof("groups", ("exposed_us", "host_wait_us", "calls"), _role == "pp")],
        change=_shortened(evidence, transfers, 1 - halved / waited * exposed_part),
        is_upper_bound=True,
    )
