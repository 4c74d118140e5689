"""Findings about a GPU that waits for its host."""

from math import ceil
from statistics import median_high

import polars as pl

from analyze.analysis.common import IS_GEMM, IS_KERNEL, IS_OPTIMIZER, total
from analyze.analysis.findings import versions
from analyze.analysis.findings.evidence import IS_PAUSE, PAUSE_NS, Evidence, Finding, made_in
from analyze.analysis.replay.changes import Change, on_gpu, on_host, without_waits
from analyze.analysis.replay.sample import OUTLIER
from analyze.model.indices import as_index
from analyze.model.intervals import Intervals
from analyze.model.words import counted, duration, number, percent, sentences, size

_WORTH_A_GRAPH = 0.1  # of the step; every step has some small gaps, and a graph needs fixed shapes and addresses
_NOTABLE_OVERHEAD = 0.1  # of the traced step; less than this changes no conclusion
_TIMING_SYNCS = 2  # a bare synchronize before and after a step is how people time it
_FUSED_UPDATE_LAUNCHES = 4  # in a step; an update with fewer has nothing to fuse
_PREFETCHED_NS = 100_000  # to take a finished batch from a queue

# Shares of a time that are left after a fix, from steps that were mended and timed again.
_PINNED = 0.1  # a pinned copy is several times faster, and most of the rest overlaps
_FUSED_UPDATE_GPU = 0.4  # one pass over the state, where an unfused update makes three or more
_FUSED_FOREACH_HOST, _FUSED_LOOP_HOST = 0.5, 0.2  # gathering the tensors remains
_SMALL_KERNEL_NS = 2500  # what starting and draining add to each kernel, and grouping saves
_GROUPED_GPU = 0.15  # at least, however small the kernels were
_GROUPED_LAUNCHES = 2  # a grouped layer takes about as long to launch as this many single experts
GRAPH_HOST = 0.02  # one call launches it all
GRAPH_GAP = 0.4  # the nodes of a graph follow each other more closely


def dataloader(evidence: Evidence) -> Finding | None:
    loading = evidence.stalls("dataloader")
    if loading.is_empty():
        return None
    spans = Intervals.of(loading)
    if loading["is_in_main_process"].any():
        busy_ns = sum(gpu.compute.length for gpu in evidence.scope.devices) / max(len(evidence.scope.devices), 1)
        workers = f" (at least {ceil(spans.length / busy_ns)} to keep up)" if busy_ns else ""
        where, remedy = " in the main process", f"Load in worker processes: set num_workers{workers}"
    else:
        where, remedy = "", "Raise num_workers and prefetch_factor"
    idle = f", and the GPU waits for {evidence.per_step(evidence.idle_ns('dataloader'))} of that"
    return Finding(
        title="The step waits for data",
        evidence=f"Loading{where} takes {evidence.host_per_step(spans)} a step"
        f"{idle if evidence.scope.has_gpu else ''}.",
        fix=f"{remedy} on the DataLoader, with persistent_workers=True; or move decoding offline.",
        table="idle_sources",
        change=on_host(spans, min(_PREFETCHED_NS * len(spans.starts) / (spans.length or 1), 1)),
    )


def sync(evidence: Evidence) -> Finding | None:
    syncs, drained = evidence.stalls("sync"), evidence.idle("sync")
    is_bare = pl.col("op").is_null() & pl.col("call_kind").eq_missing("device_sync")
    if syncs.filter(is_bare).height <= _TIMING_SYNCS * evidence.scope.steps:
        syncs, drained = syncs.filter(~is_bare), drained.filter(~is_bare)
    # A large upload from pageable memory blocks however it is asked for, and has a finding of its own.
    syncs = syncs.filter(~_uploads(evidence).contains(as_index(syncs["start"])))
    if syncs.is_empty():
        return None
    calls = Intervals.of(syncs)
    reads = evidence.launches.filter(pl.col("direction") == "device_to_host")
    return Finding(
        title="Host syncs drain the GPU's queue",
        evidence=f"The host waits for the GPU {evidence.count(syncs, 'time')} a step"
        f"{evidence.mostly(drained if drained.height else syncs)}.",
        fix="Keep values on the GPU: accumulate metrics in a tensor and read it every N steps; replace .item(), "
        ".cpu(), nonzero, boolean indexing and `if tensor:` with masks and torch.where; upload with non_blocking=True.",
        table="blocked",
        change=without_waits(calls) + on_host(calls | _calls_of(reads), 0),
    )


def _calls_of(launches: pl.DataFrame) -> Intervals:
    return Intervals.of(launches.select(start="launch_start", end="launch_end"))


def _uploads(evidence: Evidence) -> Intervals:
    return _calls_of(evidence.launches.filter("is_pageable", ~pl.col("graph"), direction="host_to_device"))


def allocator(evidence: Evidence) -> Finding | None:
    calls = evidence.stalls("allocator")
    if calls.is_empty() or (evidence.scope.steps > 1 and calls["step"].n_unique() <= 1):
        return None  # in one step alone, the cache is still filling, which is warm-up
    frees = calls.filter(pl.col("call_kind") == "free")
    return Finding(
        title="The allocator goes to the driver during the step",
        evidence=f"{evidence.count(calls, 'call')} a step to allocate or free memory "
        f"({evidence.count(frees, 'free')}) take {evidence.host_per_step(Intervals.of(calls))}.",
        fix="Remove torch.cuda.empty_cache() from the loop. If memory is nearly full or shapes vary, set "
        f"{versions.allocator_variable(evidence.scope.linked.header)}=expandable_segments:True. "
        "If this was an early step, warm up for longer.",
        table="idle_sources",
        change=on_host(Intervals.of(calls), 0) + without_waits(Intervals.of(calls)),
    )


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
    covered = covered - evidence.not_launching - _calls_of(launches.filter("graph"))
    if evidence.expert_loops.height:
        covered -= evidence.leading_to(_expert_work(evidence))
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
        table="idle_sources",
        change=on_host(covered, GRAPH_HOST) + on_gpu(captured, 1, GRAPH_GAP),
        is_upper_bound=has_syncs or not is_sure,
        least_share=_WORTH_A_GRAPH,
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


def host_pause(evidence: Evidence) -> Finding | None:
    pauses = evidence.pauses.frame().with_columns(dur=pl.col("end") - pl.col("start"))
    if pauses.is_empty():
        return None
    launches = evidence.launches.select("op", "module_id", "line", "launch_start").drop_nulls("launch_start")
    pauses = pauses.join_asof(launches, left_on="end", right_on="launch_start", strategy="forward")
    longest = duration(pauses.select(pl.col("dur").max()).item() / 1000)
    return Finding(
        title="The host pauses between launches",
        evidence=f"{counted(pauses.height, 'pause')} of over {duration(PAUSE_NS / 1000)}, the longest {longest}. "
        f"The launches that end them are {evidence.place(pauses) or 'outside any op'}.",
        fix="Find what runs there by recording with stacks. Move logging, CPU preprocessing and checkpoint writes off "
        "the step; call gc.freeze() after set-up if it is garbage collection; warm up if it is a first call.",
        table="longest_gaps",
        change=on_host(evidence.pauses, 0),
        is_upper_bound=True,
    )


def unfused_optimizer(evidence: Evidence) -> Finding | None:
    if not _optimizer_is_unfused(evidence):
        return None
    update = evidence.launches.filter(IS_OPTIMIZER, pl.col("class") == "optimizer")
    is_foreach = update["is_multi_tensor_kernel"].sum() > update.height / 2
    how = "one pass over the weights per operation" if is_foreach else "several per parameter"
    launches_left = min(_FUSED_UPDATE_LAUNCHES * evidence.scope.steps / (update.height or 1), 1)
    return Finding(
        title="The optimizer is not fused",
        evidence=f"It makes {evidence.count(update, 'launch', 'launches')} a step, {how}, "
        f"with {evidence.per_step(total(update))} of GPU time.",
        fix="Pass fused=True to the optimizer (Adam, AdamW, SGD, Adagrad), or compile its step.",
        table="ranges",
        change=on_gpu(update, _FUSED_UPDATE_GPU, launches_left)
        + on_host(evidence.leading_to(update), _FUSED_FOREACH_HOST if is_foreach else _FUSED_LOOP_HOST),
    )


def _expert_work(evidence: Evidence) -> pl.DataFrame:
    return evidence.launches.filter(made_in(Intervals.of(evidence.expert_loops), evidence.launches))


def expert_loop(evidence: Evidence) -> Finding | None:
    loops = evidence.expert_loops
    if loops.is_empty():
        return None
    work = _expert_work(evidence)
    experts, gemms = loops.select(pl.col("experts", "gemms").median()).row(0)
    # With the pauses in it: the loop's many small objects are what sets the garbage collector off.
    launching, left = Intervals.of(work.select(start="lead_start", end="launch_end")), _GROUPED_LAUNCHES / experts
    gpu_left = (1 - _SMALL_KERNEL_NS / pl.col("dur").clip(1)).clip(_GROUPED_GPU)
    return Finding(
        title="Experts run one at a time",
        evidence=f"Each pass through an expert layer launches {number(gemms)} GEMMs for about {number(experts)} "
        f"experts; with backward, the loops make {evidence.count(work, 'launch', 'launches')} a step.",
        fix="Sort tokens by expert and run all experts in one grouped GEMM "
        f"({versions.grouped_gemm(evidence.scope.linked.header)}; in transformers, "
        'experts_implementation="grouped_mm").',
        table="layer_profile",
        change=on_gpu(work, gpu_left, left) + on_host(launching, left) + without_waits(launching),
    )


def pageable_copy(evidence: Evidence) -> Finding | None:
    copies = evidence.launches.filter("is_pageable")
    if copies.is_empty():
        return None
    exposed = sum(
        (Intervals.of(copies.filter(pl.col("device") == gpu.device)) & (gpu.busy - gpu.compute)).length
        for gpu in evidence.scope.devices
    )
    moved = size(total(copies, "bytes") / evidence.scope.steps if copies["bytes"].count() else None)
    # The host still has to wait for what it downloads. An upload's op ends with a sync, which non_blocking drops.
    uploading_ops = evidence.scope.linked.ops[copies.filter(direction="host_to_device")["op_id"].drop_nulls()]
    return Finding(
        title="Copies from pageable memory block the step",
        evidence=f"{evidence.count(copies, 'copy', 'copies')} a step ({moved}) take {evidence.per_step(exposed)} with "
        f"no kernel running{evidence.mostly(copies)}.",
        fix="Pin the host tensor (pin_memory=True) and copy with non_blocking=True, on a side stream to overlap it "
        "with compute; or keep the data on the GPU.",
        table="kernels",
        change=on_gpu(copies, _PINNED)
        + on_host(_calls_of(copies), _PINNED)
        + without_waits(_uploads(evidence) | Intervals.of(uploading_ops)),
    )


def warmup(evidence: Evidence) -> Finding | None:
    scope, signs, change = evidence.scope, [], Change()
    compiling = evidence.scope.stalled("compile") - Intervals.of(
        evidence.recompilations
    )  # that has a finding of its own
    first, *others = (scope.slots["slot_end"] - scope.slots["slot_start"]).to_list()
    if others and first > OUTLIER * median_high(others) > 0:
        change += _like_later_steps(evidence, compiling)
        signs.append(
            f"The first step takes {first / median_high(others):.1f} times as long as the median of the others."
        )
    if compiling_ns := (compiling & evidence.host_time).length:
        change += on_host(compiling, 0)
        signs.append(f"Compiling or loading kernels takes {duration(compiling_ns / 1000)} in all.")
    if not signs:
        return None
    return Finding(
        title="Warm-up or compilation is inside the window",
        evidence=sentences(*signs),
        fix="Start recording later, or leave the slow steps out with --steps. If it recurs, run with "
        "TORCH_LOGS=recompiles and fix the shapes or mark them dynamic.",
        table="steps",
        change=change,
    )


def _like_later_steps(evidence: Evidence, compiling: Intervals) -> Change:
    """The first step without pauses that no other has, and with its host and GPU time cut to the others' median."""
    slots, launches = evidence.scope.slots, evidence.launches
    starts, ends = as_index(slots["start"]), as_index(slots["end"])
    _, *paused_later = evidence.pauses.within(starts, ends).tolist()
    first_step = Intervals.of(slots.head(1))
    once = evidence.pauses & first_step if not any(paused_later) else Intervals.union(starts[:0], ends[:0])
    host_ns = (ends - starts - (evidence.scope.blocked | compiling | once).within(starts, ends)).tolist()
    by_step = dict(launches.group_by("step").agg(pl.col("dur").sum()).rows())
    gpu_ns = [by_step.get(step, 0) for step in slots["step"]]
    host_left, gpu_left = (min(median_high(others) / (first or 1), 1) for first, *others in (host_ns, gpu_ns))
    on_its_gpu = on_gpu(launches.filter(step=slots["step"][0]), gpu_left)
    return on_host(once, 0) + on_host(first_step, host_left) + on_its_gpu


def profiler_overhead(evidence: Evidence) -> Finding | None:
    scope, measured_us = evidence.scope, evidence.scope.linked.header.unprofiled_step_us
    measured = scope.device_ns - measured_us * 1000 * scope.device_steps if measured_us else 0
    added = max(measured, evidence.idle_ns("profiler"))
    if evidence.share(added) < _NOTABLE_OVERHEAD:
        return None
    culprit = "It" if measured > 0 else "Flushing its buffers alone"
    return Finding(
        title="The profiler slowed the step",
        evidence=f"{culprit} added {evidence.per_step(added)} a step, {percent(evidence.share(added))} of the traced "
        "time. That shows as idle time and lowers MFU.",
        fix="Nothing to fix in the job. For truer host times, record without stacks, memory and shapes.",
        table="idle",
        change=None,
    )
