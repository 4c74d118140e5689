"""A host that stalls: for data, the GPU, memory, warm-up or the profiler."""

from math import ceil
from statistics import median_high

import polars as pl

from analyze.analysis.common import ratio, total
from analyze.analysis.findings.actions import Action, Advice, remove_syncs
from analyze.analysis.findings.compiled_code import compiled_code
from analyze.analysis.findings.finding import LOOP, ON_GPU, OWN_CODE, Found, cause
from analyze.analysis.findings.patterns import IS_BARE_SYNC, avoidable_syncs, idle, pageable_uploads
from analyze.analysis.findings.proofs import ON_HOST, Proof, among, in_idle, in_kernels, in_path, in_syncs
from analyze.analysis.metrics.idle import idle_ns
from analyze.analysis.replay.changes import Change, on_gpu, on_host, without_waits
from analyze.analysis.replay.sample import OUTLIER, sums_by_step
from analyze.analysis.replay.work import StepWork, calls_of
from analyze.model import fitted
from analyze.model.indices import as_index
from analyze.model.intervals import Intervals

_NOTABLE_OVERHEAD = 0.1  # of the traced step; less than this changes no conclusion
_ONE_ALLOCATOR_VARIABLE = (2, 11)  # 2.9 knows the new name, but ignores expandable_segments in it
_IS_LONG_GAP = (pl.col("cause") == "host") & (pl.col("dur_us") > fitted.PAUSE_NS / 1000)


@cause(
    100,
    "The step waits for data",
    "Loading[{is_in_main} in the main process] takes {host_ns} a step[, and the GPU waits for {idle_ns} of that].",
    jobs=LOOP,
)
def dataloader(work: StepWork) -> Found | None:
    scope, loading = work.scope, work.stalls("dataloader")
    if loading.is_empty():
        return None
    spans, is_in_main = Intervals.of(loading), loading["is_in_main_process"].any()
    busy_ns = sum(gpu.compute.length for gpu in scope.devices) / max(len(scope.devices), 1)
    advice = Advice(
        "[{is_in_main}Load in worker processes: set num_workers|Raise num_workers and prefetch_factor]"
        "[ (at least {workers:.0f} to keep up)] on the DataLoader, with persistent_workers=True; "
        "or move decoding offline.",
        is_in_main=is_in_main,
        workers=ceil(spans.length / busy_ns) if is_in_main and busy_ns else None,
    )
    change = on_host(spans, min(fitted.PREFETCHED_BATCH_NS * len(spans.starts) / (spans.length or 1), 1))
    waited_ns = work.per_step(idle_ns(scope, "dataloader")) if scope.has_gpu else None
    evidence = {"is_in_main": is_in_main, "host_ns": work.host_per_step(spans), "idle_ns": waited_ns}
    in_ranges = Proof("ranges", ("calls", "total_cpu_us"), among(loading.rename({"what": "range"}), "range"))
    proofs = [in_ranges, in_idle("dataloader"), in_path("dataloader")]
    return Found(evidence, proofs, Action("loader_workers", advice, change), loading)


@cause(
    110,
    "Copies from pageable memory block the step",
    "In {copies:copy/copies} a step ({moved_bytes}), {exposed_ns} pass with no kernel running[, {place}].",
    jobs=ON_GPU + OWN_CODE,
)
def pageable_copy(work: StepWork) -> Found | None:
    scope, copies = work.scope, work.launches.filter("is_pageable")
    if copies.is_empty():
        return None
    exposed = sum(
        (Intervals.of(copies.filter(pl.col("device") == gpu.device)) & (gpu.busy - gpu.compute)).length
        for gpu in scope.devices
    )
    moved = total(copies, "bytes") / scope.steps if copies["bytes"].count() else None
    advice = Advice(
        "Pin the host tensor (pin_memory=True) and copy with non_blocking=True, on a side stream to overlap it "
        "with compute; or keep the data on the GPU."
    )
    # The host still has to wait for what it downloads. An upload's op ends with a sync, which non_blocking drops.
    uploading_ops = scope.linked.ops[copies.filter(direction="host_to_device")["op_id"].drop_nulls()]
    change = on_gpu(copies, fitted.PINNED_COPY) + on_host(calls_of(copies), fitted.PINNED_COPY)
    change += without_waits(pageable_uploads(work) | Intervals.of(uploading_ops))
    evidence = {"copies": work.count(copies), "moved_bytes": moved, "exposed_ns": work.per_step(exposed)}
    return Found(evidence, [in_kernels(copies)], Action("pinned_memory", advice, change), copies)


@cause(
    120,
    "The allocator goes to the driver during the step",
    "{calls:call} a step to allocate or free memory ({frees:free}) take {host_ns}.",
)
def allocator(work: StepWork) -> Found | None:
    calls = work.stalls("allocator")
    if calls.is_empty() or (work.scope.steps > 1 and calls["step"].n_unique() <= 1):
        return None  # in one step alone, the cache is still filling, which is warm-up
    spans, frees = Intervals.of(calls), calls.filter(call_kind="free")
    advice = Advice(
        "Remove torch.cuda.empty_cache() from the loop. If memory is nearly full or shapes vary, set "
        "[{is_new}PYTORCH_ALLOC_CONF|PYTORCH_CUDA_ALLOC_CONF]=expandable_segments:True. "
        "If this was an early step, warm up for longer.",
        is_new=(work.scope.linked.header.torch_release or ()) >= _ONE_ALLOCATOR_VARIABLE,  # the old name always works
    )
    action = Action("keep_cached_memory", advice, on_host(spans, 0) + without_waits(spans))
    evidence = {"calls": work.count(calls), "frees": work.count(frees), "host_ns": work.host_per_step(spans)}
    return Found(evidence, [in_path("allocator"), in_idle("allocator")], action, calls)


@cause(
    130,
    "Host syncs drain the GPU's queue",
    "The host waits for the GPU {syncs:time} a step[, {place}].",
    jobs=ON_GPU + LOOP,
)
def sync(work: StepWork) -> Found | None:
    syncs = avoidable_syncs(work)
    if syncs.is_empty():
        return None
    drained = idle(work.scope, "sync")
    if syncs.filter(IS_BARE_SYNC).is_empty():
        drained = drained.filter(~IS_BARE_SYNC)
    advice = Advice(
        "Keep values on the GPU: [{trains}accumulate metrics in a tensor and read it every N steps|read a batch's "
        "results only once the next is launched]; replace .item(), .cpu(), nonzero, boolean indexing and `if tensor:` "
        "with masks and torch.where; upload with non_blocking=True."
    )
    action = remove_syncs(work, advice, syncs)
    return Found({"syncs": work.count(syncs)}, [in_syncs(syncs)], action, drained if drained.height else syncs)


@cause(
    160,
    "Warm-up or compilation is inside the window",
    "[The first step takes {times_usual:.1f} times as long as the median of the others.]"
    "[ Compiling or loading kernels takes {compiling_ns} in all.]",
    jobs=(),
)
def warmup(work: StepWork) -> Found | None:
    scope = work.scope
    compiling = scope.stalled("compile") - Intervals.of(compiled_code(scope).recompilations)  # a cause of its own
    compiling_ns = (compiling & work.host_time).length
    first, *others = (scope.slots["slot_end"] - scope.slots["slot_start"]).to_list()
    usual = median_high(others) if others else 0
    is_slow = usual and first > OUTLIER * usual and scope.workload.has_like_steps  # a prefill outlasts its decodes
    if not (is_slow or compiling_ns):
        return None
    change = _like_later_steps(work, compiling) if is_slow else Change()
    change += on_host(compiling, 0) if compiling_ns else Change()
    advice = Advice(
        "Start recording later, or leave the slow steps out with --steps. If it recurs, run with "
        "TORCH_LOGS=recompiles and fix the shapes or mark them dynamic."
    )
    evidence = {"times_usual": first / usual if is_slow else None, "compiling_ns": compiling_ns or None}
    proof = Proof("steps", ("wall_us", "host_us", "gpu_us"))
    return Found(evidence, [proof], Action("record_later", advice, change), work.stalls("compile"))


def _like_later_steps(work: StepWork, compiling: Intervals) -> Change:
    """The first step without pauses that no other has, and with its host and GPU time cut to the others' median."""
    slots, launches = work.scope.slots, work.launches
    starts, ends = as_index(slots["start"]), as_index(slots["end"])
    _, *paused_later = work.pauses.within(starts, ends).tolist()
    first_step = Intervals.of(slots.head(1))
    once = work.pauses & first_step if not any(paused_later) else Intervals.none()
    host_ns = (ends - starts - (work.scope.blocked | compiling | once).within(starts, ends)).tolist()
    gpu_ns = sums_by_step(work.scope, launches, pl.col("dur").sum())[0].tolist()
    host_left, gpu_left = (min(median_high(others) / (first or 1), 1) for first, *others in (host_ns, gpu_ns))
    on_its_gpu = on_gpu(launches.filter(step=slots["step"][0]), gpu_left)
    return on_host(once, 0) + on_host(first_step, host_left) + on_its_gpu


@cause(
    220,
    "The host pauses between launches",
    "{pauses:pause} of over {least_ns}, the longest {longest_ns}."
    "[ The launches that end them are {place}.|{has_ops} The launches that end them are outside any op.]",
    jobs=ON_GPU + LOOP,
)
def host_pause(work: StepWork) -> Found | None:
    if not work.pauses.length:
        return None
    pauses = work.pauses.frame().with_columns(dur=pl.col("end") - pl.col("start"))
    launches = work.launches.select("op", "module_id", "line", "launch_start").drop_nulls("launch_start")
    pauses = pauses.join_asof(launches, left_on="end", right_on="launch_start", strategy="forward")
    advice = Advice(
        "Find what runs there by recording with stacks. Move logging, CPU preprocessing and [{trains}checkpoint|file] "
        "writes off the step; call gc.freeze() after set-up if it is garbage collection; warm up if it is a first call."
    )
    evidence = {"pauses": pauses.height, "least_ns": fitted.PAUSE_NS, "longest_ns": max(pauses["dur"])}
    proofs = [Proof("longest_gaps", ("dur_us", "cause", "op", "module", "line"), _IS_LONG_GAP), in_path("pause")]
    action = Action("remove_pauses", advice, on_host(work.pauses, 0), is_upper_bound=True)
    return Found(evidence | {"has_ops": work.scope.linked.ops.height > 0}, proofs, action, pauses)


@cause(
    900,
    "The profiler slowed the step",
    "[{is_measured}It|Flushing its buffers alone] added {added_ns} a step, {added_share} of the traced time. "
    "That shows as idle time and lowers MFU.",
)
def profiler_overhead(work: StepWork) -> Found | None:
    scope, measured_us = work.scope, work.scope.linked.header.unprofiled_step_us
    measured = scope.device_ns - measured_us * 1000 * scope.device_steps if measured_us else 0
    added = max(measured, idle_ns(scope, "profiler"))
    share = ratio(added, scope.available_ns) or 0
    if share < _NOTABLE_OVERHEAD:
        return None
    advice = Advice("Nothing to fix in the job. For truer host times, record without stacks, memory and shapes.")
    evidence = {"is_measured": measured > 0, "added_ns": work.per_step(added), "added_share": share}
    return Found(evidence, [ON_HOST, in_idle("profiler")], Action("record_less", advice, None))
