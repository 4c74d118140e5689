"""Work that takes too many launches."""

import polars as pl

from analyze.analysis.common import IS_OPTIMIZER, LARGE_SHARE, total
from analyze.analysis.compiled_code import compiled_code
from analyze.analysis.findings.actions import Action, Advice, cuda_graphs
from analyze.analysis.findings.compiling import graphs_of_eager_code
from analyze.analysis.findings.finding import LOOP, ON_GPU, Found, cause
from analyze.analysis.findings.job import is_mostly_compiled, job_of
from analyze.analysis.findings.obstacles import model_syncs, why_no_graphs
from analyze.analysis.findings.patterns import (
    FUSED_UPDATE_LAUNCHES,
    expert_loops,
    idle,
    is_made_in,
    optimizer_is_unfused,
)
from analyze.analysis.findings.places import commonest
from analyze.analysis.findings.proofs import ON_HOST, in_idle, in_kernels
from analyze.analysis.findings.resizing import batch_times, micro_batch_times
from analyze.analysis.findings.wording import since
from analyze.analysis.memory import changes
from analyze.analysis.metrics.throughput import throughput_of
from analyze.analysis.occasions.warmup import is_cold
from analyze.analysis.replay.changes import on_gpu, on_host, without_waits
from analyze.analysis.replay.work import StepWork, calls_of
from analyze.known.catalogue import remedy_for
from analyze.model import fitted
from analyze.model.indices import as_index
from analyze.model.intervals import Intervals

_WORTH_THE_MEMORY = 0.05  # of the step
_IS_PAUSE = (pl.col("cause") == "host") & (pl.col("dur") > fitted.PAUSE_NS)


@cause(
    140,
    "The optimizer is not fused",
    "It makes {launches:launch/launches} a step, [{is_foreach}one pass over the weights per operation|several per "
    "parameter], with {gpu_ns} of GPU time.",
    jobs=ON_GPU + LOOP,
)
def unfused_optimizer(work: StepWork) -> Found | None:
    if not optimizer_is_unfused(work.scope):
        return None
    update = work.launches.filter(IS_OPTIMIZER, pl.col("class") == "optimizer")
    is_foreach = update["is_multi_tensor_kernel"].sum() > update.height / 2
    if update.is_empty():
        return None
    ranges = work.scope.linked.ranges.filter(pl.col("kind").is_in(["optimizer_step", "optimizer"]))
    steps = ranges.filter(kind="optimizer_step").select(
        work.scope.linked.name().alias("name"), dur=pl.col("end") - pl.col("start")
    )
    name = commonest(steps, "name")
    remedy = remedy_for("unfused_optimizer", name)
    facts = {"is_named": name is not None, "is_loop": not is_foreach}
    zeroing = Intervals.of(ranges.filter(kind="optimizer")).contains(as_index(update["launch_start"]))
    advice = Advice(
        remedy.advice + "[{zeroes} Most of its launches only zero gradients: call zero_grad(set_to_none=True).]",
        remedy.frameworks,
        adagrad=since(work.scope, 2, 9),
        zeroes=bool(zeroing.mean() > 1 / 2),
        **facts,
    )
    launches_left = min(FUSED_UPDATE_LAUNCHES * work.scope.steps / (update.height or 1), 1)
    change = on_gpu(update, fitted.FUSED_UPDATE_GPU, launches_left)
    change += on_host(work.leading_to(update), fitted.FUSED_FOREACH_HOST if is_foreach else fitted.FUSED_LOOP_HOST)
    evidence = work.load(update) | {"is_foreach": is_foreach}
    return Found(
        evidence, [in_kernels(update)], Action("fused_optimizer", advice, change, memory=changes.fused_update), update
    )


@cause(
    150,
    "Experts run one at a time",
    "Each forward pass through an expert layer launches {gemms} GEMMs for about {experts} experts; with backward, the "
    "loops make {launches:launch/launches} a step.",
)
def expert_loop(work: StepWork) -> Found | None:
    loops = expert_loops(work.scope)
    if loops.is_empty():
        return None
    looped = work.launches.filter(is_made_in(Intervals.of(loops), work.launches))
    if looped.is_empty():
        return None
    release = work.scope.linked.header.torch_release
    experts, gemms = loops.select(pl.col("experts", "gemms").median()).row(0)
    advice = Advice(
        "Sort tokens by expert and run all experts in one grouped GEMM ([{is_public}F.grouped_mm|{is_private}"
        "torch._grouped_mm|{is_known}torch._grouped_mm, after an upgrade to torch 2.8|F.grouped_mm in torch 2.10 or "
        'later, torch._grouped_mm from 2.8]; in transformers 5, experts_implementation="grouped_mm").',
        is_public=(release or ()) >= (2, 10),
        is_private=(release or ()) >= (2, 8),
        is_known=release is not None,
    )
    # With the pauses in it: the loop's many small objects are what sets the garbage collector off.
    launching, left = Intervals.of(looped.select(start="lead_start", end="launch_end")), fitted.FUSED_LAUNCHES / experts
    gpu_left = (1 - fitted.KERNEL_FIXED_NS / pl.col("dur").clip(1)).clip(fitted.GROUPED_GPU)
    change = on_gpu(looped, gpu_left, left) + on_host(launching, left) + without_waits(launching)
    evidence = {"gemms": gemms, "experts": experts, "launches": work.count(looped)}
    return Found(evidence, [in_kernels(looped)], Action("grouped_gemm", advice, change), looped)


@cause(
    210,
    "Launching kernels one by one holds the step up",
    "As traced, the GPU waits {idle_ns} a step between {launches:launch/launches}, whose median runs for {median_ns}.",
    jobs=ON_GPU + LOOP,
)
def launch_bound(work: StepWork) -> Found | None:
    scope, launches = work.scope, work.launches.select("launch", "launch_start", "launch_end", "graph", "dur", "phase")
    if launches["launch_start"].is_null().all() or (
        scope.steps == 1 and is_cold(scope)
    ):  # a first run is slow all over
        return None
    in_experts = is_made_in(loops := Intervals.of(expert_loops(scope)), work.launches)
    # Pauses, expert loops and an unfused optimizer are causes of their own.
    reasons = ["host", "launch_latency", *([] if optimizer_is_unfused(scope) else ["optimizer"])]
    late = idle(work, *reasons).filter(~_IS_PAUSE)
    late = late.filter(~is_made_in(loops, late)) if loops.length else late
    median_ns = launches.select(pl.col("dur").median()).item()
    evidence = {"idle_ns": work.per_step(total(late)), "launches": work.count(launches), "median_ns": median_ns}
    proofs = [in_idle(*reasons), ON_HOST]
    is_cuda = job_of(scope).device == "cuda"
    if (obstacle := why_no_graphs(work) if is_cuda else None) or not is_cuda:
        # A larger batch spreads any fixed cost over more samples, so it would seem to cure what has another cause.
        is_the_cause = total(late) > LARGE_SHARE * scope.available_ns
        return Found(evidence, proofs, _larger_batch(work, obstacle)) if is_the_cause else None
    if not (is_mostly_compiled(work) or launches["graph"].sum() > launches.height / 2):
        return Found(evidence, proofs, graphs_of_eager_code(work), late)

    remedy, covered, is_sure = _graph_remedy(work)
    covered = covered - work.not_launching - calls_of(launches.filter("graph"))
    covered -= work.leading_to(work.launches.filter(in_experts))
    if optimizer_is_unfused(scope):
        covered -= scope.stalled("optimizer")
    has_syncs = model_syncs(work).height > 0
    advice = Advice(
        remedy + ".[{has_syncs} The syncs inside the model have to go first.]",
        {"trainer": " (torch_compile_mode in TrainingArguments)"},
        has_syncs=has_syncs,
        updates_eagerly=launches.select((IS_OPTIMIZER & ~pl.col("graph")).any()).item(),
    )
    captured = launches.filter(covered.contains(as_index(launches["launch_start"])))
    return Found(evidence, proofs, cuda_graphs(advice, covered, captured, has_syncs or not is_sure), late)


def _graph_remedy(work: StepWork) -> tuple[str, Intervals, bool]:
    """The advice, the host's time that the graph would take over, and whether it is known to hold only launches."""
    code = compiled_code(work.scope)
    if code.unreplayed_runs.height:
        return "Have the compiled code replayed (see graphs_not_replayed)", Intervals.of(code.unreplayed_runs), True
    if work.launches["graph"].sum() > work.launches.height / 2:
        remedy = "Graphs are already in use: capture the rest of the step too"
        return remedy + "[{updates_eagerly} (the optimizer with capturable=True)]", work.host_time, False
    remedy = 'The model is compiled already: have it replayed as a CUDA graph with mode="reduce-overhead"[{setting}]'
    generated = code.time(code.is_generated_code)
    return (remedy, generated, True) if generated.length else (remedy, work.host_time, False)


def _larger_batch(work: StepWork, obstacle: str | None) -> Action:
    action = _less_accumulation(work) or batch_times(work, 2)._replace(
        advice=Advice(
            "Double the batch size[ from {batch}][ ({setting})], so that each launch does more.",
            {"trainer": "per_device_train_batch_size", "deepspeed": "train_micro_batch_size_per_gpu"},
            batch=throughput_of(work.scope).batch,
        )
    )
    advice = action.advice
    advice = Advice(
        advice.template + "[ No graph can replay the step: {obstacle}.]",
        advice.settings,
        **advice.values,
        obstacle=obstacle,
    )
    return action._replace(advice=advice, least_share=LARGE_SHARE)


@cause(
    205,
    "The step accumulates small batches",
    "It makes {passes:pass/passes} forward and backward for each update[, of {batch:sample} each]. Each launches every "
    "kernel again, and reads every weight.",
    jobs=ON_GPU + LOOP,
)
def accumulation(work: StepWork) -> Found | None:
    if not (action := _less_accumulation(work)):
        return None
    throughput = throughput_of(work.scope)
    return Found({"passes": throughput.passes, "batch": throughput.batch}, [ON_HOST], action)


def _less_accumulation(work: StepWork) -> Action | None:
    """The largest batch that divides the passes and fits. If memory is unknown, the smallest step up."""
    scope, throughput = work.scope, throughput_of(work.scope)
    passes = round(throughput.passes)
    # A pipeline needs its micro-batches, and a GAN's passes are not alike.
    if passes < 2 or passes != throughput.passes or not throughput.batch or (scope.linked.groups["role"] == "pp").any():
        return None
    factors = [factor for factor in range(2, passes + 1) if passes % factor == 0]
    from analyze.analysis.memory.outlook import outlook_of

    outlook = outlook_of(scope)
    is_known = bool(outlook and outlook.limit)
    fitting = [one for one in factors if outlook and is_known and outlook.fits([changes.batch_times(one)])]
    factor = max(fitting, default=factors[0])
    advice = Advice(
        "[{is_known}Take|If memory allows, take] {samples:sample} in each pass, and "
        "[{accumulates}accumulate {passes:pass/passes}|stop accumulating][ ({setting})]. The update stays the same.",
        {
            "trainer": "per_device_train_batch_size={samples:.0f}, gradient_accumulation_steps={passes:.0f}",
            "lightning": "batch_size={samples:.0f} on the DataLoader, accumulate_grad_batches={passes:.0f}",
            "deepspeed": "train_micro_batch_size_per_gpu and gradient_accumulation_steps",
        },
        is_known=is_known,
        accumulates=passes > factor,
        samples=throughput.batch * factor,
        passes=passes // factor,
    )
    return micro_batch_times(work, factor)._replace(advice=advice, least_share=_WORTH_THE_MEMORY)
