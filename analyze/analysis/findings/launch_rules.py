"""Findings about work that takes too many launches."""

import polars as pl

from analyze.analysis.common import IS_GEMM, IS_KERNEL, IS_OPTIMIZER, total
from analyze.analysis.findings import versions
from analyze.analysis.findings.evidence import IS_PAUSE, Evidence, Finding, made_in
from analyze.analysis.findings.proofs import ON_HOST, in_idle, in_kernels
from analyze.analysis.replay.changes import on_gpu, on_host, without_waits
from analyze.analysis.replay.work import calls_of
from analyze.model.indices import as_index
from analyze.model.intervals import Intervals
from analyze.model.words import duration, number, sentences

WORTH_A_GRAPH = 0.1  # of the step; every step has some small gaps, and a graph needs fixed shapes and addresses
_FUSED_UPDATE_LAUNCHES = 4  # in a step; an update with fewer has nothing to fuse

# Shares of a time that are left after a fix, from steps that were mended and timed again.
_FUSED_UPDATE_GPU = 0.4  # one pass over the state, where an unfused update makes three or more
_FUSED_FOREACH_HOST, _FUSED_LOOP_HOST = 0.5, 0.2  # gathering the tensors remains
_SMALL_KERNEL_NS = 2500  # what starting and draining add to each kernel, and grouping saves
_GROUPED_GPU = 0.15  # at least, however small the kernels were
_GROUPED_LAUNCHES = 2  # a grouped layer takes about as long to launch as this many single experts
GRAPH_HOST = 0.02  # one call launches it all
GRAPH_GAP = 0.4  # the nodes of a graph follow each other more closely


def _optimizer_is_unfused(evidence: Evidence) -> bool:
    update = evidence.launches.filter(pl.col("phase") == "optimizer", IS_KERNEL, ~pl.col("graph"))
    fused = update.filter(pl.col("is_fused_kernel") | pl.col("is_update_kernel"))
    if total(update.filter(IS_GEMM)) > total(update) / 2:
        return False  # an optimizer such as Muon, which has no fused form
    return update.height >= _FUSED_UPDATE_LAUNCHES * evidence.scope.steps and total(fused) < total(update) / 2


def launch_bound(evidence: Evidence) -> Finding | None:
    launches = evidence.launches.select("launch", "launch_start", "launch_end", "graph", "dur")
    if launches["launch_start"].is_null().all():
        return None
    remedy, covered, is_sure = _graph_remedy(evidence)
    # Pauses, expert loops and an unfused optimizer have findings of their own.
    covered = covered - evidence.not_launching - calls_of(launches.filter("graph"))
    if evidence.expert_loops.height:
        covered -= evidence.leading_to(evidence.expert_work)
    causes = ["host", "launch_latency"]
    if _optimizer_is_unfused(evidence):
        covered -= evidence.scope.stalled("optimizer")
    else:
        causes.append("optimizer")
    late = evidence.idle(*causes).filter(~IS_PAUSE)
    late = late.filter(~made_in(Intervals.of(evidence.expert_loops), late))
    captured = launches.filter(~pl.col("graph"), covered.contains(as_index(launches["launch_start"])))
    has_syncs = evidence.stalls("sync")["module_id"].count() > 0  # a graph cannot hold one
    typical = duration(launches.select(pl.col("dur").median()).item() / 1000)
    return Finding(
        title="Launching kernels one by one holds the step up",
        evidence=f"As traced, the GPU waits {evidence.per_step(total(late))} a step between "
        f"{evidence.count(launches, 'launch', 'launches')}, whose median runs for {typical}.",
        fix=sentences(
            f"{remedy}, or raise the batch size so that each launch does more.",
            "The syncs inside the model have to go first." if has_syncs else None,
        ),
        proofs=[in_idle(*causes), ON_HOST],
        change=on_host(covered, GRAPH_HOST) + on_gpu(captured, 1, GRAPH_GAP),
        is_upper_bound=has_syncs or not is_sure,
        least_share=WORTH_A_GRAPH,
    )


def _graph_remedy(evidence: Evidence) -> tuple[str, Intervals, bool]:
    """The advice, the host's time that the graph would take over, and whether it is known to hold only launches."""
    launches, everything = evidence.launches, evidence.host_time
    if evidence.unreplayed_runs.height:
        return "Have the compiled code replayed (see graphs_not_replayed)", Intervals.of(evidence.unreplayed_runs), True
    if launches["graph"].sum() > launches.height / 2:
        updates_eagerly = launches.select((IS_OPTIMIZER & ~pl.col("graph")).any()).item()
        how = " (the optimizer with capturable=True)" if updates_eagerly else ""
        return f"Graphs are already in use: capture the rest of the step too{how}", everything, False
    if evidence.is_mostly_compiled:
        remedy = 'The model is compiled already: have it replayed as a CUDA graph with mode="reduce-overhead"'
        generated = evidence.compiled.time(evidence.compiled.is_generated_code)
        return (remedy, generated, True) if generated.length else (remedy, everything, False)
    remedy = (
        "Replay the whole step as a CUDA graph with torch.cuda.graph "
        '(torch.compile with mode="reduce-overhead" replays the model alone, and fuses it too)'
    )
    return remedy, everything, True


def unfused_optimizer(evidence: Evidence) -> Finding | None:
    if not _optimizer_is_unfused(evidence):
        return None
    update = evidence.launches.filter(IS_OPTIMIZER, pl.col("class") == "optimizer")
    is_foreach = update["is_multi_tensor_kernel"].sum() > update.height / 2
    how = "one pass over the weights per operation" if is_foreach else "several per parameter"
    launches_left = min(_FUSED_UPDATE_LAUNCHES * evidence.scope.steps / (update.height or 1), 1)
    adagrad = versions.offered(evidence.scope.linked.header, versions.FUSED_ADAGRAD, "Adagrad")
    can_fuse = ", ".join(filter(None, ["Adam", "AdamW", "SGD", adagrad]))
    return Finding(
        title="The optimizer is not fused",
        evidence=f"It makes {evidence.count(update, 'launch', 'launches')} a step, {how}, "
        f"with {evidence.per_step(total(update))} of GPU time.",
        fix=f"Pass fused=True to the optimizer, or compile its step. These take it: {can_fuse}.",
        proofs=[in_kernels(update)],
        change=on_gpu(update, _FUSED_UPDATE_GPU, launches_left)
        + on_host(evidence.leading_to(update), _FUSED_FOREACH_HOST if is_foreach else _FUSED_LOOP_HOST),
    )


def expert_loop(evidence: Evidence) -> Finding | None:
    loops = evidence.expert_loops
    if loops.is_empty():
        return None
    work = evidence.expert_work
    experts, gemms = loops.select(pl.col("experts", "gemms").median()).row(0)
    # With the pauses in it: the loop's many small objects are what sets the garbage collector off.
    launching, left = Intervals.of(work.select(start="lead_start", end="launch_end")), _GROUPED_LAUNCHES / experts
    gpu_left = (1 - _SMALL_KERNEL_NS / pl.col("dur").clip(1)).clip(_GROUPED_GPU)
    return Finding(
        title="Experts run one at a time",
        evidence=f"Each pass through an expert layer launches {number(gemms)} GEMMs for about {number(experts)} "
        f"experts; with backward, the loops make {evidence.count(work, 'launch', 'launches')} a step.",
        fix="Sort tokens by expert and run all experts in one grouped GEMM "
        f"({versions.grouped_gemm(evidence.scope.linked.header)}; in transformers 5, "
        'experts_implementation="grouped_mm").',
        proofs=[in_kernels(work)],
        change=on_gpu(work, gpu_left, left) + on_host(launching, left) + without_waits(launching),
    )
