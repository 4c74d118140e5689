"""Work that takes too many launches."""

import polars as pl

from analyze.analysis.common import IS_GEMM, IS_KERNEL, IS_OPTIMIZER, LARGE_SHARE, total
from analyze.analysis.compiled_code import compiled_code
from analyze.analysis.findings.actions import Action, Advice, cuda_graphs
from analyze.analysis.findings.finding import LOOP, ON_GPU, Found, cause
from analyze.analysis.findings.job import is_mostly_compiled, job_of, shapes_vary
from analyze.analysis.findings.patterns import expert_loops, idle, is_made_in
from analyze.analysis.findings.places import commonest
from analyze.analysis.findings.proofs import ON_HOST, in_idle, in_kernels
from analyze.analysis.findings.wording import since
from analyze.analysis.memory.changes import batch_times, fused_update
from analyze.analysis.occasions.warmup import is_cold
from analyze.analysis.replay.changes import on_gpu, on_host, without_waits
from analyze.analysis.replay.work import StepWork, calls_of
from analyze.analysis.scope import Scope, once
from analyze.known.catalogue import remedy_for
from analyze.model import fitted
from analyze.model.indices import as_index
from analyze.model.intervals import Intervals
from analyze.model.words import some

_FUSED_UPDATE_LAUNCHES = 4  # in a step; an update with fewer has nothing to fuse
_MANY_SIZINGS = 16  # in a step; a few boolean masks can be rewritten, but a detector is built on them
_IS_PAUSE = (pl.col("cause") == "host") & (pl.col("dur") > fitted.PAUSE_NS)


@once
def _optimizer_is_unfused(scope: Scope) -> bool:
    update = scope.launches.filter(IS_OPTIMIZER, IS_KERNEL, ~pl.col("graph"))
    fused = update.filter(pl.col("is_fused_kernel") | pl.col("is_update_kernel"))
    if total(update.filter(IS_GEMM)) > total(update) / 2:
        return False  # an optimizer such as Muon, which has no fused form
    return update.height >= _FUSED_UPDATE_LAUNCHES * scope.steps and total(fused) < total(update) / 2


@cause(
    140,
    "The optimizer is not fused",
    "It makes {launches:launch/launches} a step, [{is_foreach}one pass over the weights per operation|several per "
    "parameter], with {gpu_ns} of GPU time.",
    jobs=ON_GPU + LOOP,
)
def unfused_optimizer(work: StepWork) -> Found | None:
    if not _optimizer_is_unfused(work.scope):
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
    launches_left = min(_FUSED_UPDATE_LAUNCHES * work.scope.steps / (update.height or 1), 1)
    change = on_gpu(update, fitted.FUSED_UPDATE_GPU, launches_left)
    change += on_host(work.leading_to(update), fitted.FUSED_FOREACH_HOST if is_foreach else fitted.FUSED_LOOP_HOST)
    evidence = work.load(update) | {"is_foreach": is_foreach}
    return Found(evidence, [in_kernels(update)], Action("fused_optimizer", advice, change, memory=fused_update), update)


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
    remedy, covered, is_sure = _graph_remedy(work)
    in_experts = is_made_in(loops := Intervals.of(expert_loops(scope)), work.launches)
    # Pauses, expert loops and an unfused optimizer are causes of their own.
    covered = covered - work.not_launching - calls_of(launches.filter("graph"))
    reasons = ["host", "launch_latency"]
    if _optimizer_is_unfused(scope):
        covered -= scope.stalled("optimizer")
    else:
        reasons.append("optimizer")
    late = idle(work, *reasons).filter(~_IS_PAUSE)
    if loops.length:
        covered -= work.leading_to(work.launches.filter(in_experts))
        late = late.filter(~is_made_in(loops, late))
    median_ns = launches.select(pl.col("dur").median()).item()
    evidence = {"idle_ns": work.per_step(total(late)), "launches": work.count(launches), "median_ns": median_ns}
    proofs = [in_idle(*reasons), ON_HOST]
    syncs = work.stalls("sync")
    outside_experts = work.launches.select("step", "inputs_id").filter(~in_experts)
    sizing_ops = None if loops.length else _sized_by_data(syncs, work.scope.steps)
    is_cuda = job_of(scope).device == "cuda"
    if not is_cuda or sizing_ops or shapes_vary(scope, outside_experts):
        advice = Advice(
            "[Many sizes depend on the data ({sizing_ops}), which rules out replaying the step as a graph.|{is_cuda}"
            "Shapes change from step to step, which rules out replaying the step as a graph.]"
            " Raise the batch size[{setting}], so that each launch does more. The saving is for twice the "
            "batch, and as many samples as a step has now.",
            {"trainer": " (per_device_train_batch_size, in exchange for any gradient_accumulation_steps)"},
            sizing_ops=sizing_ops,
        )
        action = Action("larger_batch", advice, on_host(covered, 1 / 2), True, LARGE_SHARE, memory=batch_times(2))
        return Found(evidence, proofs, action)

    has_syncs = syncs["module_id"].count() > 0 or bool(_sized_by_data(syncs, 0))  # a graph cannot hold one
    advice = Advice(
        remedy + ", or raise the batch size so that each launch does more."
        "[{has_syncs} The syncs inside the model have to go first.]",
        has_syncs=has_syncs,
        updates_eagerly=launches.select((IS_OPTIMIZER & ~pl.col("graph")).any()).item(),
    )
    captured = launches.filter(covered.contains(as_index(launches["launch_start"])))
    action = cuda_graphs(advice, covered, captured, is_upper_bound=has_syncs or not is_sure)
    return Found(evidence, proofs, action, late)


def _sized_by_data(syncs: pl.DataFrame, steps: int) -> str | None:
    """The ops among these that wait for the size of their result, if they are many for so many steps."""
    ops = [op for op in sorted(syncs["op"].drop_nulls().unique()) if remedy_for("sync", op).sizes_vary]
    return some(ops) if syncs["op"].is_in(ops).sum() > _MANY_SIZINGS * steps else None


def _graph_remedy(work: StepWork) -> tuple[str, Intervals, bool]:
    """The advice, the host's time that the graph would take over, and whether it is known to hold only launches."""
    code = compiled_code(work.scope)
    if code.unreplayed_runs.height:
        return "Have the compiled code replayed (see graphs_not_replayed)", Intervals.of(code.unreplayed_runs), True
    if work.launches["graph"].sum() > work.launches.height / 2:
        remedy = "Graphs are already in use: capture the rest of the step too"
        return remedy + "[{updates_eagerly} (the optimizer with capturable=True)]", work.host_time, False
    if is_mostly_compiled(work):
        remedy = 'The model is compiled already: have it replayed as a CUDA graph with mode="reduce-overhead"'
        generated = code.time(code.is_generated_code)
        return (remedy, generated, True) if generated.length else (remedy, work.host_time, False)
    remedy = (
        "Replay the whole step as a CUDA graph with torch.cuda.graph "
        '(torch.compile with mode="reduce-overhead" replays the model alone, and fuses it too)'
    )
    return remedy, work.host_time, True
