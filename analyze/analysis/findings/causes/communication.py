"""Communication in a loop, by the kind of parallelism."""

from math import ceil

import numpy as np
import polars as pl

from analyze.analysis.common import IS_COMMUNICATION, IS_COMPUTE, IS_GEMM, total
from analyze.analysis.findings.actions import Action, Advice, hide_communication
from analyze.analysis.findings.finding import LOOP, ON_GPU, Found, Jobs, cause
from analyze.analysis.findings.patterns import backward_passes
from analyze.analysis.findings.places import commonest
from analyze.analysis.findings.proofs import Proof, among
from analyze.analysis.findings.wording import since
from analyze.analysis.metrics.exposure import exposure_of
from analyze.analysis.metrics.idle import idle_ns
from analyze.analysis.replay.changes import Change, on_gpu, on_host
from analyze.analysis.replay.work import StepWork
from analyze.model import fitted
from analyze.model.indices import as_index
from analyze.model.intervals import Intervals
from analyze.model.layout import look_up
from analyze.model.vocabulary import POINT_TO_POINT

_IN_GROUPS: Jobs = (*LOOP, lambda scope: scope.linked.exchanges.height > 0)
_SMALL_BYTES = 2 << 20  # below this, a collective's time is mostly latency on today's links
_MANY_CALLS = 32  # a step; DDP's own buckets are fewer
_BUCKET_BYTES = 25 << 20  # DDP's default
_QUARTER = 0.25
_FEWEST_GATHERS = 3  # a step; the first of a forward pass has nothing to hide behind
_MOSTLY = 0.5
_FEWEST_STAGES = 2

_role, _operation, _left = pl.col("role"), pl.col("operation"), pl.col("left")
_REDUCES_GRADIENTS = (_role == "dp") & _operation.is_in(["all_reduce", "reduce_scatter"])
_WAITED = (pl.col("exposed_ns") + pl.col("host_wait_ns")).alias("waited_ns")
_UNHIDDEN = 1 - pl.col("hidden_ns") / pl.col("dur")
_CHECK_RANKS = " Part of that can be waiting for a slower rank, which `analyze ranks` shows."


def _exchanges(work: StepWork, *conditions: pl.Expr | bool) -> pl.DataFrame:
    chosen = exposure_of(work.scope).chosen.filter(*conditions).with_columns(_WAITED)
    return chosen.filter(~work.claimed.contains(as_index(chosen["issued"])))


def _launches(work: StepWork, exchanges: pl.DataFrame) -> pl.DataFrame:
    return work.launches.join(exchanges, on="exchange_id", how="semi")


def _shortened(work: StepWork, exchanges: pl.DataFrame, left: pl.Expr | float, count: float = 1) -> Change:
    """With `left` of each one's time, and `count` of their calls."""
    exchanges = exchanges.with_columns(left=left).with_columns(_left.cast(pl.Float64).fill_nan(1).clip(0, 1))
    launches = work.launches.join(exchanges.select("exchange_id", "left"), on="exchange_id")
    change = on_gpu(launches, _left, count)
    if count < 1:
        change += on_host(work.leading_to(launches), count)
    waited = exchanges.filter("is_on_host", pl.col("host_wait_ns") > 0)
    if waited.height:
        mean_left = total(waited.select(dur=_left * pl.col("host_wait_ns"))) / max(total(waited, "host_wait_ns"), 1)
        waiting = exposure_of(work.scope).on_host & Intervals.of(waited.with_columns(start="issued"))
        change += on_host(waiting, mean_left)
    return change


def _may_carry_gradients(work: StepWork) -> pl.Expr:
    """Exchanges of a data-parallel group, or in training of one whose use is unknown."""
    is_unknown = look_up(work.scope.linked.groups["role_source"], "group_id").is_null()
    return _role.eq_missing("dp") | (is_unknown & work.scope.workload.trains)


def _in_waits(role: str, exchanges: pl.DataFrame) -> Proof:
    rows = (_role == role) & among(exchanges, "collective")
    return Proof("group_waits", ("exposed_us", "calls", "module", "phase"), rows)


@cause(
    500,
    "Many small collectives",
    "{calls:collective} a step carry {mean_bytes} on average, and take {comm_ns}. Even the smallest take {latency_ns}.",
    jobs=_IN_GROUPS,
)
def small_collectives(work: StepWork) -> Found | None:
    can_merge, steps = _operation.is_in(["all_reduce", "all_gather", "reduce_scatter", "rooted"]), work.scope.steps
    small = _exchanges(work, can_merge, _may_carry_gradients(work), pl.col("bytes") < _SMALL_BYTES)
    if small.height < _MANY_CALLS * steps:
        return None
    by_size, quarter = small.sort("bytes").select("bytes", "dur"), ceil(small.height * _QUARTER)
    least_bytes, latency = by_size.head(quarter).median().row(0)
    most_bytes, longest = by_size.tail(quarter).median().row(0)
    seen_rate = (longest - latency) / (most_bytes - least_bytes) if most_bytes > least_bytes else 0
    sent = total(small, "bytes")
    buckets = steps * ceil(sent / steps / _BUCKET_BYTES)
    needed = buckets * latency + sent * max(seen_rate, 1 / fitted.LINK_BYTES_PER_NS)
    advice = Advice(
        "[{is_sharded}Each sharded unit is too small: have FSDP wrap larger blocks.|Send gradients in buckets: use "
        "DistributedDataParallel, or reduce one flat buffer.]",
        is_sharded=(small["operation"] == "reduce_scatter").any(),
    )
    change = _shortened(work, small, needed / max(total(small), 1), buckets / small.height)
    times = {"comm_ns": work.per_step(total(small)), "latency_ns": latency}
    evidence = times | {"calls": work.count(small), "mean_bytes": sent / small.height}
    proof = Proof("collectives", ("message_bytes", "calls", "comm_us"), pl.col("message_bytes") < _SMALL_BYTES)
    return Found(evidence, [proof], Action("gradient_buckets", advice, change), _launches(work, small))


@cause(
    510,
    "Gradients are reduced after every micro-batch",
    "{passes:backward pass/backward passes} a step each reduce the gradients. All but the last could skip that: "
    "{comm_ns} of communication.",
    jobs=_IN_GROUPS,
)
def reduce_every_microbatch(work: StepWork) -> Found | None:
    reductions = _exchanges(work, _REDUCES_GRADIENTS).drop_nulls("issued").sort("issued")
    if reductions.is_empty():
        return None
    passes = reductions.join_asof(backward_passes(work), left_on="issued", right_on="begun").drop_nulls("pass")
    early = passes.filter(pl.col("pass") < pl.col("pass").max().over("step", "update"))
    # Backward passes that reduce other amounts train other parameters, as in a GAN.
    amounts = passes.group_by("step", "update", "pass").agg(pl.col("bytes").cast(pl.Float64).sum())
    repeats = amounts.filter(pl.col("bytes").n_unique().over("step", "update") == 1)
    early = early.join(repeats, on=["step", "update", "pass"], how="semi")
    if early.is_empty():
        return None
    advice = Advice(
        "[{is_sharded}If whole gradients fit in memory, call model.set_requires_gradient_sync(False) for all "
        "micro-batches but the last (no_sync() in FSDP1).|Run all micro-batches but the last under "
        "`with model.no_sync():`, forward included.]",
        is_sharded=(early["operation"] == "reduce_scatter").any(),
    )
    evidence = {"passes": work.count(amounts), "comm_ns": work.per_step(total(early))}
    proof = Proof("groups", ("calls", "bytes", "comm_us"), _role == "dp")
    return Found(evidence, [proof], Action("no_sync", advice, _shortened(work, early, 0)), _launches(work, early))


@cause(
    520,
    "FSDP's all-gathers are not prefetched",
    "The GPU computes nothing during {exposed_share} of the {calls:all-gather} a step: {exposed_ns}. Each could run "
    "beside the block before it.",
    jobs=ON_GPU + _IN_GROUPS,
)
def fsdp_prefetch(work: StepWork) -> Found | None:
    in_model = pl.col("phase").is_in(["forward", "backward", "recompute"]) & pl.col("module_id").is_not_null()
    gathers = _exchanges(work, _role == "dp", _operation == "all_gather", ~pl.col("is_on_host"), in_model)
    exposed = total(gathers, "exposed_ns")
    if gathers.height < _FEWEST_GATHERS * work.scope.steps or exposed <= _MOSTLY * total(gathers):
        return None
    gathers = _with_cover(work, gathers, IS_COMPUTE)
    advice = Advice(
        "[In FSDP2, name each block's successor with set_modules_to_forward_prefetch and "
        "set_modules_to_backward_prefetch{has_explicit}.] In FSDP1, pass forward_prefetch=True and BACKWARD_PRE. "
        "If memory allows, keep the weights gathered: reshard_after_forward=False, or SHARD_GRAD_OP in FSDP1.",
        has_explicit=since(work.scope, 2, 5),
    )
    action = Action("prefetch_weights", advice, _shortened(work, gathers, _UNHIDDEN))
    times = {"exposed_share": exposed / total(gathers), "exposed_ns": work.per_step(exposed)}
    return Found(times | {"calls": work.count(gathers)}, [_in_waits("dp", gathers)], action, _launches(work, gathers))


def _with_cover(work: StepWork, exchanges: pl.DataFrame, covers: pl.Expr) -> pl.DataFrame:
    """Adds `hidden_ns`: as much of each one's exposed time as the work since the one before it could cover."""
    ordered = exchanges.drop_nulls("start").sort("start")
    in_steps = ordered.join(work.scope.slots.select("step", "slot_start"), on="step", how="left", maintain_order="left")
    after = in_steps.select(pl.coalesce(pl.col("end").shift().over("step"), "slot_start", "start").clip(None, "start"))
    covering = Intervals.of(work.launches.select("start", "end", "kind", "class").filter(covers))
    cover = covering.within(as_index(after.to_series()), as_index(ordered["start"]))
    return ordered.with_columns(hidden_ns=pl.min_horizontal("exposed_ns", pl.Series(cover)))


@cause(
    530,
    "The last gradient bucket is exposed",
    "After backward's last kernel, the GPU waits {exposed_ns} a step for {calls:reduction}[ ({sent_bytes})]."
    + _CHECK_RANKS,
    jobs=ON_GPU + _IN_GROUPS,
)
def last_bucket(work: StepWork) -> Found | None:
    done = work.launches.filter(IS_COMPUTE, phase="backward").group_by("step").agg(backward_end=pl.col("end").max())
    reductions = _exchanges(work, _REDUCES_GRADIENTS, ~pl.col("is_on_host"), pl.col("phase") == "backward")
    tail_ns = pl.min_horizontal("exposed_ns", pl.col("end") - pl.max_horizontal("start", "backward_end"))
    last = reductions.join(done, on="step").with_columns(hidden_ns=tail_ns).filter(pl.col("hidden_ns") > 0)
    if last.is_empty():
        return None
    advice = Advice(
        "Leave less for the end: [{is_sharded}shard the first layers on their own|lower {setting}]. Reducing in {half} "
        "with [{is_sharded}reduce_dtype|{half}_compress_hook] halves what is left, if it is fp32 now, and rounds the "
        "gradients.",
        {
            None: "bucket_cap_mb",
            "trainer": "ddp_bucket_cap_mb in TrainingArguments",
            "lightning": "bucket_cap_mb of DDPStrategy",
            "deepspeed": "reduce_bucket_size in zero_optimization",
        },
        is_sharded=(last["operation"] == "reduce_scatter").any(),
    )
    action = Action("smaller_last_bucket", advice, _shortened(work, last, _UNHIDDEN), is_upper_bound=True)
    sent = None if last["bytes"].has_nulls() else total(last, "bytes") / work.scope.steps
    evidence = {"exposed_ns": work.per_step(total(last, "hidden_ns")), "calls": work.count(last), "sent_bytes": sent}
    return Found(evidence, [_in_waits("dp", last)], action, _launches(work, last))


@cause(
    540,
    "Tensor-parallel collectives hold up the layers",
    "The GPU computes nothing during {exposed_ns} of {calls:call} a step. The GEMMs before them could cover "
    "{covered_ns}." + _CHECK_RANKS,
    jobs=ON_GPU + _IN_GROUPS,
)
def tensor_parallel(work: StepWork) -> Found | None:
    calls = _exchanges(work, _role == "tp", ~pl.col("is_on_host"))
    if not (exposed := total(calls, "exposed_ns")):
        return None
    calls = _with_cover(work, calls, IS_GEMM)
    advice = Advice(
        "Overlap them with their GEMMs: [async tensor parallel under torch.compile{has_async}, or ]tp_comm_overlap "
        "with sequence parallelism in Megatron. Keep the group within one node, and no larger than memory demands.",
        has_async=since(work.scope, 2, 5),
    )
    action = Action("overlap_with_gemms", advice, _shortened(work, calls, _UNHIDDEN), is_upper_bound=True)
    times = {"exposed_ns": work.per_step(exposed), "covered_ns": work.per_step(total(calls, "hidden_ns"))}
    return Found(times | {"calls": work.count(calls)}, [_in_waits("tp", calls)], action, _launches(work, calls))


@cause(
    550,
    "The pipeline has a bubble",
    "This stage waits for its neighbours for {waited_share} of the step. With {batches:micro-batch/micro-batches} "
    "(inferred from its messages) and {stages:.0f} even stages, filling and draining take {bubble_share}."
    "[{is_uneven} The rest is transfer, or a slower stage, which `analyze ranks` names.]",
    jobs=_IN_GROUPS,
)
def pipeline_bubble(work: StepWork) -> Found | None:
    scope, transfers = work.scope, _exchanges(work, _role == "pp")
    waited = total(transfers, "waited_ns")
    stages = scope.linked.groups["size"].gather(transfers["group_id"]).drop_nulls()
    messages = scope.linked.messages.join(transfers.select("exchange_id", "step"), on="exchange_id")
    each_way = messages.filter(_operation.is_in(["send", "receive"])).group_by("step", "operation", "peer").len()
    if not waited or stages.is_empty() or each_way.is_empty() or stages[0] < _FEWEST_STAGES:
        return None
    batches, fill = float(np.median(each_way["len"].to_numpy())), stages[0] - 1
    bubble = fill / (batches + fill)  # Narayanan et al. 2021, section 2.2.1, as a share of the whole step
    advice = Advice(
        "Halve the bubble: split the batch into {batches} micro-batches if each still fills the GPU, or interleave "
        "two stages on each rank (ScheduleInterleaved1F1B).",
        batches=2 * batches,
    )
    halved, share = min(bubble * scope.available_ns, waited) / 2, waited / (scope.available_ns or 1)
    exposed_share = pl.when("is_on_host").then(1).otherwise(pl.col("exposed_ns") / pl.col("dur").clip(1))
    change = _shortened(work, transfers, 1 - halved / waited * exposed_share)
    shares = {"waited_share": share, "bubble_share": bubble, "is_uneven": share > bubble * (1 + _QUARTER)}
    proof = Proof("groups", ("exposed_us", "host_wait_us", "calls"), _role == "pp")
    action = Action("more_micro_batches", advice, change, is_upper_bound=True)
    return Found(shares | {"batches": batches, "stages": stages[0]}, [proof], action, _launches(work, transfers))


@cause(
    560,
    "Communication is not hidden behind compute",
    "The GPU computes nothing during {exposed_ns} of communication a step, "
    "[{exposed_share} of its time|in collectives that run on the CPU].",
    jobs=ON_GPU + LOOP,
)
def exposed_communication(work: StepWork) -> Found | None:
    scope, host_ns = work.scope, idle_ns(work.scope, "communication")
    unclaimed = Intervals.of(work.launches.select("start", "end", "class").filter(IS_COMMUNICATION))
    gpu_ns = sum((gpu.exposed_comm & unclaimed).length for gpu in scope.devices)
    if not gpu_ns + host_ns:
        return None
    exchanges = _exchanges(work, True).with_columns(dur="waited_ns", is_data_parallel=_may_carry_gradients(work))
    operation = commonest(exchanges, "operation")
    for_gradients = scope.workload.trains and total(exchanges.filter("is_data_parallel")) >= total(exchanges) / 2
    advice = Advice(
        "Run `analyze ranks` first: a collective's time includes waiting for the slowest rank. Then [{is_on_host}use "
        "the nccl backend for GPU tensors|{is_routing}start each exchange early, with async_op=True, beside work that "
        "does not need it, such as the batch before|{is_sharded}keep weights gathered if memory allows "
        "(reshard_after_forward=False), or shard within one node only|{for_gradients}do more work for each reduction: "
        "a larger batch on each rank, or accumulation under no_sync()|split the model over fewer GPUs, and keep those "
        "on one node's fastest links].",
        is_on_host=host_ns > gpu_ns,
        is_routing=operation in ("all_to_all", *POINT_TO_POINT),
        is_sharded=for_gradients and operation in ("all_gather", "reduce_scatter"),
        for_gradients=for_gradients,
    )
    share = None if host_ns > gpu_ns else gpu_ns / sum(gpu.comm.length for gpu in scope.devices)
    evidence = {"exposed_ns": work.per_step(gpu_ns + host_ns), "exposed_share": share}
    proof = Proof("groups", ("exposed_us", "host_wait_us", "comm_us"))
    action = hide_communication(work, advice, scope.stalled("communication"))
    return Found(evidence, [proof], action, work.launches.filter(IS_COMMUNICATION))
