"""Findings about a host that stalls: for data, the GPU, memory, warm-up or the profiler."""

from math import ceil
from statistics import median_high

import polars as pl

from analyze.analysis.common import total
from analyze.analysis.findings import versions
from analyze.analysis.findings.evidence import Evidence, Finding
from analyze.analysis.findings.proofs import ON_HOST, Proof, among, in_idle, in_kernels, in_path, in_syncs
from analyze.analysis.replay.changes import Change, on_gpu, on_host, without_waits
from analyze.analysis.replay.sample import OUTLIER, sums_by_step
from analyze.analysis.replay.work import PAUSE_NS, calls_of
from analyze.model.indices import as_index
from analyze.model.intervals import Intervals
from analyze.model.words import counted, duration, percent, sentences, size

_NOTABLE_OVERHEAD = 0.1  # of the traced step; less than this changes no conclusion
_TIMING_SYNCS = 2  # a bare synchronize before and after a step is how people time it
_PREFETCHED_NS = 100_000  # to take a finished batch from a queue
_IS_BARE_SYNC = pl.col("op").is_null() & pl.col("call_kind").eq_missing("device_sync")
_IS_LONG_GAP = (pl.col("cause") == "host") & (pl.col("dur_us") > PAUSE_NS / 1000)

# Shares of a time that are left after a fix, from steps that were mended and timed again.
_PINNED = 0.1  # a pinned copy is several times faster, and most of the rest overlaps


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
        proofs=[
            Proof("ranges", ("calls", "total_cpu_us"), among(loading.rename({"what": "range"}), "range")),
            in_idle("dataloader"),
            in_path("dataloader"),
        ],
        change=on_host(spans, min(_PREFETCHED_NS * len(spans.starts) / (spans.length or 1), 1)),
    )


def sync(evidence: Evidence) -> Finding | None:
    syncs, drained = avoidable_syncs(evidence), evidence.idle("sync")
    if syncs.is_empty():
        return None
    if syncs.filter(_IS_BARE_SYNC).is_empty():
        drained = drained.filter(~_IS_BARE_SYNC)
    reading = "accumulate metrics in a tensor and read it every N steps"
    if not evidence.trains:
        reading = "read a batch's results only once the next is launched"
    return Finding(
        title="Host syncs drain the GPU's queue",
        evidence=f"The host waits for the GPU {evidence.count(syncs, 'time')} a step"
        f"{evidence.mostly(drained if drained.height else syncs)}.",
        fix=f"Keep values on the GPU: {reading}; replace .item(), "
        ".cpu(), nonzero, boolean indexing and `if tensor:` with masks and torch.where; upload with non_blocking=True.",
        proofs=[in_syncs(syncs)],
        change=without_syncs(evidence, syncs),
    )


def avoidable_syncs(evidence: Evidence) -> pl.DataFrame:
    syncs = evidence.stalls("sync")
    if syncs.filter(_IS_BARE_SYNC).height <= _TIMING_SYNCS * evidence.scope.steps:
        syncs = syncs.filter(~_IS_BARE_SYNC)
    # A large upload from pageable memory blocks however it is asked for, and has a finding of its own.
    return syncs.filter(~_uploads(evidence).contains(as_index(syncs["start"])))


def without_syncs(evidence: Evidence, syncs: pl.DataFrame) -> Change:
    """A wait for work that is not in the file would only move to the GPU."""
    calls, reads = Intervals.of(syncs), evidence.launches.filter(direction="device_to_host")
    return without_waits(calls) + on_host((calls | calls_of(reads)) - evidence.unrecorded, 0)


def _uploads(evidence: Evidence) -> Intervals:
    return calls_of(evidence.launches.filter("is_pageable", ~pl.col("graph"), direction="host_to_device"))


def allocator(evidence: Evidence) -> Finding | None:
    calls = evidence.stalls("allocator")
    if calls.is_empty() or (evidence.scope.steps > 1 and calls["step"].n_unique() <= 1):
        return None  # in one step alone, the cache is still filling, which is warm-up
    spans = Intervals.of(calls)
    frees = calls.filter(pl.col("call_kind") == "free")
    return Finding(
        title="The allocator goes to the driver during the step",
        evidence=f"{evidence.count(calls, 'call')} a step to allocate or free memory "
        f"({evidence.count(frees, 'free')}) take {evidence.host_per_step(spans)}.",
        fix="Remove torch.cuda.empty_cache() from the loop. If memory is nearly full or shapes vary, set "
        f"{versions.allocator_variable(evidence.scope.linked.header)}=expandable_segments:True. "
        "If this was an early step, warm up for longer.",
        proofs=[in_path("allocator"), in_idle("allocator")],
        change=on_host(spans, 0) + without_waits(spans),
    )


def host_pause(evidence: Evidence) -> Finding | None:
    pauses = evidence.pauses.frame().with_columns(dur=pl.col("end") - pl.col("start"))
    if pauses.is_empty():
        return None
    launches = evidence.launches.select("op", "module_id", "line", "launch_start").drop_nulls("launch_start")
    pauses = pauses.join_asof(launches, left_on="end", right_on="launch_start", strategy="forward")
    longest = duration(pauses.select(pl.col("dur").max()).item() / 1000)
    place = evidence.place(pauses) or ("outside any op" if evidence.scope.linked.ops.height else None)
    return Finding(
        title="The host pauses between launches",
        evidence=sentences(
            f"{counted(pauses.height, 'pause')} of over {duration(PAUSE_NS / 1000)}, the longest {longest}.",
            place and f"The launches that end them are {place}.",
        ),
        fix="Find what runs there by recording with stacks. Move logging, CPU preprocessing and "
        f"{'checkpoint' if evidence.trains else 'file'} writes off the step; call gc.freeze() after set-up if it is "
        "garbage collection; warm up if it is a first call.",
        proofs=[Proof("longest_gaps", ("dur_us", "cause", "op", "module", "line"), _IS_LONG_GAP), in_path("pause")],
        change=on_host(evidence.pauses, 0),
        is_upper_bound=True,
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
        evidence=f"In {evidence.count(copies, 'copy', 'copies')} a step ({moved}), {evidence.per_step(exposed)} pass "
        f"with no kernel running{evidence.mostly(copies)}.",
        fix="Pin the host tensor (pin_memory=True) and copy with non_blocking=True, on a side stream to overlap it "
        "with compute; or keep the data on the GPU.",
        proofs=[in_kernels(copies)],
        change=on_gpu(copies, _PINNED)
        + on_host(calls_of(copies), _PINNED)
        + without_waits(_uploads(evidence) | Intervals.of(uploading_ops)),
    )


def warmup(evidence: Evidence) -> Finding | None:
    scope, signs, change = evidence.scope, [], Change()
    compiling = scope.stalled("compile") - Intervals.of(evidence.recompilations)  # that has a finding of its own
    first, *others = (scope.slots["slot_end"] - scope.slots["slot_start"]).to_list()
    usual = median_high(others) if others else 0
    is_comparable = scope.workload.has_like_steps  # a prefill is longer than the decodes after it
    if usual and first > OUTLIER * usual and is_comparable:
        change += _like_later_steps(evidence, compiling)
        signs.append(f"The first step takes {first / usual:.1f} times as long as the median of the others.")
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
        proofs=[Proof("steps", ("wall_us", "host_us", "gpu_us"))],
        change=change,
    )


def _like_later_steps(evidence: Evidence, compiling: Intervals) -> Change:
    """The first step without pauses that no other has, and with its host and GPU time cut to the others' median."""
    slots, launches = evidence.scope.slots, evidence.launches
    starts, ends = as_index(slots["start"]), as_index(slots["end"])
    _, *paused_later = evidence.pauses.within(starts, ends).tolist()
    first_step = Intervals.of(slots.head(1))
    once = evidence.pauses & first_step if not any(paused_later) else Intervals.none()
    host_ns = (ends - starts - (evidence.scope.blocked | compiling | once).within(starts, ends)).tolist()
    gpu_ns = sums_by_step(evidence.scope, launches, pl.col("dur").sum())[0].tolist()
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
        proofs=[ON_HOST, in_idle("profiler")],
        change=None,
    )
