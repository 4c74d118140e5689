"""A host that waits: for data, the GPU, memory or the profiler."""

from math import ceil

import polars as pl

from analyze.analysis.common import ratio, total
from analyze.analysis.findings.actions import Action, Advice, allocator_variable, remove_syncs
from analyze.analysis.findings.finding import LOOP, ON_GPU, OWN_CODE, Found, cause
from analyze.analysis.findings.obstacles import built_on
from analyze.analysis.findings.patterns import IS_BARE_SYNC, avoidable_syncs, idle, pageable_uploads
from analyze.analysis.findings.places import commonest, place_of
from analyze.analysis.findings.proofs import ON_HOST, Proof, among, in_idle, in_kernels, in_path, in_syncs
from analyze.analysis.metrics.idle import idle_ns
from analyze.analysis.occasions.signs import signs_of
from analyze.analysis.occasions.usual import usual_of
from analyze.analysis.replay.calls import blocking_launches
from analyze.analysis.replay.changes import on_gpu, on_host, without_waits
from analyze.analysis.replay.work import Claim, StepWork, calls_of
from analyze.known.catalogue import remedy_for
from analyze.model import fitted
from analyze.model.indices import as_index
from analyze.model.intervals import Intervals
from analyze.model.words import some

_NOTABLE_OVERHEAD = 0.1  # of the traced step; less than this changes no conclusion
_NEARLY_ALL = 0.9
_AT_ONCE_NS = 500_000  # time for a little Python between two ops
_TINY_BYTES = 16 << 10  # a copy of less is of a constant or an index, and hardly a batch


@cause(
    5,
    "Every launch waits for its kernel",
    "Each of {launches:launch/launches} a step returns only when its kernel is done, so the host and the GPU take "
    "turns.",
    is_always_listed=True,
)
def launch_blocking(work: StepWork) -> Found | None:
    blocking = blocking_launches(work.scope)
    if blocking.is_empty():
        return None
    advice = Advice(
        "Unset [{is_amd}HIP_LAUNCH_BLOCKING and AMD_SERIALIZE_KERNEL, which are|{is_cuda}CUDA_LAUNCH_BLOCKING, which is"
        "|the variable that makes launches synchronous, which is] only for debugging.[ {setting}]",
        {"trainer": "full_determinism=True in TrainingArguments sets it too."},
    )
    calls = calls_of(blocking)
    change = without_waits(calls) + on_host(calls, fitted.UNBLOCKED_LAUNCH)
    action = Action("launch_without_waiting", advice, change, is_free=True)
    return Found({"launches": work.count(blocking)}, [ON_HOST], action, claim=Claim(calls))


@cause(
    100,
    "The step waits for data",
    "Loading[{is_in_main} in the main process] takes {host_ns} a step[, and the GPU waits for {idle_ns} of that]."
    "[ The loader has {workers:worker}.][{is_one_fetch} Nearly all of it is in one fetch.]",
    jobs=LOOP,
)
def dataloader(work: StepWork) -> Found | None:
    scope, loading = work.scope, work.stalls("dataloader")
    if loading.is_empty():
        return None
    spans, is_in_main = Intervals.of(loading), loading["is_in_main_process"].any()
    change = on_host(spans, min(fitted.PREFETCHED_BATCH_NS * len(spans.starts) / (spans.length or 1), 1))
    waited_ns = work.per_step(total(idle(work, "dataloader"))) if scope.has_gpu else None
    loaders = scope.linked.header.settings.loaders
    workers = None if is_in_main or not loaders else loaders[0].num_workers or None
    is_one_fetch = not is_in_main and _is_one_fetch(work, spans)
    evidence = {
        "is_in_main": is_in_main,
        "host_ns": work.host_per_step(spans),
        "idle_ns": waited_ns,
        "workers": workers,
        "is_one_fetch": is_one_fetch,
    }
    in_ranges = Proof("ranges", ("calls", "total_cpu_us"), among(loading.rename({"what": "range"}), "range"))
    proofs = [*([in_idle("dataloader")] if waited_ns else []), in_ranges, in_path("dataloader")]
    advice = _more_workers(work, spans, is_in_main, is_one_fetch, workers)
    return Found(evidence, proofs, Action("loader_workers", advice, change), loading)


def _is_one_fetch(work: StepWork, loading: Intervals) -> bool:
    """A loader that cannot keep up looks so in a short trace, and so does one that starts an epoch."""
    return work.scope.steps > 1 and int((loading.ends - loading.starts).max()) > _NEARLY_ALL * loading.length


def _more_workers(
    work: StepWork, loading: Intervals, is_in_main: bool, is_one_fetch: bool, workers: int | None
) -> Advice:
    """Workers that hold the step up work all of the time, so each step needs all that they do in it."""
    scope = work.scope
    busy_ns = sum(gpu.compute.length for gpu in scope.devices) / max(len(scope.devices), 1)
    loading_ns = loading.length if is_in_main else (workers or 0) * scope.window.length
    needed = ceil(loading_ns / busy_ns) if loading_ns and busy_ns else None
    cores = scope.linked.header.settings.cpu_cores
    is_persistent = any(loader.persistent_workers for loader in scope.linked.header.settings.loaders or ())
    return Advice(
        "[{is_in_main}Load in worker processes: set|Raise] {setting}[ (at least {needed:.0f} to keep up)]."
        "[ The job has only {cores:core}, so also make each sample cheaper, as by decoding it offline.]"
        "[{is_one_fetch} If that fetch began an epoch, pass persistent_workers=True instead.]",
        {None: "num_workers on the DataLoader", "trainer": "dataloader_num_workers in TrainingArguments"},
        is_in_main=is_in_main,
        is_one_fetch=is_one_fetch and not is_persistent,
        needed=needed,
        cores=cores if cores and needed and needed > cores else None,
    )


@cause(
    110,
    "Copies [{uploads}from|to] pageable memory block the step",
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
    uploads, loaders = copies.filter(direction="host_to_device"), scope.linked.header.settings.loaders
    mostly_uploads = total(uploads) >= total(copies) / 2
    advice = Advice(
        "[{is_for_host}The host then computes on what it downloads. Keep those tensors on the GPU and compute there, "
        "or do it only every N steps.|{downloads}Download less: reduce it on the GPU first, or fetch it only when it "
        "is needed. What must come back goes faster into a pinned buffer, with "
        "copy_(non_blocking=True).|{is_constant}Each is tiny, and blocks all the same. Make such tensors on the GPU, "
        "once if they do not change.|{pins}The loader pins its batches, so this is another tensor. Keep it on the GPU "
        "if it does not change; otherwise pin it, and copy with non_blocking=True.|{setting}|Pin the host tensor "
        "(pin_memory=True, on the DataLoader if it is a batch) and copy with non_blocking=True. If it is the same in "
        "every step, keep it on the GPU.]",
        {
            "trainer": 'Set dataloader_pin_memory=True and accelerator_config={{"non_blocking": True}} in '
            "TrainingArguments."
        },
        downloads=not mostly_uploads,
        is_for_host=not mostly_uploads and _feeds_host_work(work, copies),
        is_constant=moved is not None and total(copies, "bytes") < _TINY_BYTES * copies.height,
        pins=bool(loaders) and all(loader.pin_memory for loader in loaders),
    )
    # The host still has to wait for what it downloads. An upload's op ends with a sync, which non_blocking drops.
    change = on_gpu(copies, fitted.PINNED_COPY) + on_host(calls_of(copies), fitted.PINNED_COPY)
    change += without_waits(pageable_uploads(work) | work.in_ops_of(uploads))
    evidence = {"copies": work.count(copies), "moved_bytes": moved, "exposed_ns": work.per_step(exposed)}
    action = Action("pinned_memory", advice, change)
    return Found(evidence | {"uploads": mostly_uploads}, [in_kernels(copies)], action, copies)


def _feeds_host_work(work: StepWork, downloads: pl.DataFrame) -> bool:
    """Most of their time is in those that an earlier finding's work follows at once."""
    ends = as_index(work.scope.linked.ops["end"].gather(downloads["op_id"]))
    is_followed = work.claimed.within(ends, ends + _AT_ONCE_NS) > 0
    return total(downloads.filter(is_followed)) > total(downloads) / 2


@cause(
    120,
    "The allocator goes to the driver during the step",
    "{calls:call} a step to allocate or free memory ({frees:free}) take {host_ns}.",
)
def allocator(work: StepWork) -> Found | None:
    scope, calls = work.scope, work.stalls("allocator")
    if calls.is_empty():
        return None
    spans, frees = Intervals.of(calls), calls.filter(call_kind="free")
    # The cache is emptied inside an op when memory runs out, and outside any by empty_cache().
    is_marked = (Intervals.of(signs_of(scope).calls_of("empty_cache")) & spans).length > 0
    emptying = frees.filter(pl.col("op").is_null()) if is_marked or not scope.linked.has_stacks else frees.clear()
    advice = Advice(
        "[{empties}{setting}|{is_unsure}Remove any torch.{device}.empty_cache() from the loop. If there is none, "
        "memory is nearly full: set {variable}=expandable_segments:True.|{is_full}Memory is nearly full, so the cache "
        "is emptied to make room. Set {variable}=expandable_segments:True, or lower the batch size.|The cache grows in "
        "every step. If shapes change, set {variable}=expandable_segments:True. If not, something keeps tensors from "
        "step to step.]",
        {
            None: "Remove torch.{device}.empty_cache() from the loop. It gives back memory that the next step needs.",
            "trainer": "Unset torch_empty_cache_steps in TrainingArguments, and remove any empty_cache() of your own.",
        },
        empties=emptying.height > 0 and scope.linked.ops.height > 0,
        is_unsure=emptying.height > 0,
        is_full=frees.height > 0,
        variable=allocator_variable(scope),
    )
    action = Action("keep_cached_memory", advice, on_host(spans, 0) + without_waits(spans))
    evidence = {"calls": work.count(calls), "frees": work.count(frees), "host_ns": work.host_per_step(spans)}
    return Found(evidence, [in_path("allocator"), in_idle("allocator")], action, emptying if emptying.height else calls)


@cause(
    130,
    "Host syncs drain the GPU's queue",
    "The host waits for the GPU {syncs:time} a step[, {place}].[ The saving also needs those in {others} to go.]",
    jobs=ON_GPU + LOOP,
)
def sync(work: StepWork) -> Found | None:
    syncs = avoidable_syncs(work)
    if syncs.is_empty():
        return None
    drained, stays = idle(work, "sync"), built_on(work, syncs)
    if stays.any() and not stays.all():
        syncs = syncs.filter(~stays)
        drained = drained.filter(pl.col("op").is_in(syncs["op"].implode()))
    if syncs.filter(IS_BARE_SYNC).is_empty():
        drained = drained.filter(~IS_BARE_SYNC)
    rows = drained if drained.height else syncs
    place = place_of(work.scope, rows)
    # The copy before a sync shows whether it is an upload's.
    launches = work.all_launches.select("name", "launch_start").drop_nulls()
    own = syncs.filter(pl.col("op").eq_missing(place.op)).sort("end")
    own = own.join_asof(launches, left_on="end", right_on="launch_start")
    remedy = remedy_for("sync", place.op, commonest(own, "name"))
    in_model = place.module is not None
    advice = Advice(
        remedy.advice,
        remedy.frameworks,
        op=place.op,
        in_model=in_model,
        outside_model=not in_model,
        is_read=remedy.is_read,
    )
    others = some(sorted(set(syncs["op"].drop_nulls()) - {place.op})) or None
    action = remove_syncs(work, advice, syncs)._replace(is_upper_bound=stays.all())
    return Found({"syncs": work.count(syncs), "others": others}, [in_syncs(syncs)], action, rows)


@cause(
    900,
    "The profiler slowed the step",
    "[{is_measured}It|Flushing its buffers alone] added {added_ns} a step, {added_share} of the traced time. "
    "That shows as idle time and lowers MFU.",
)
def profiler_overhead(work: StepWork) -> Found | None:
    scope, measured_us = work.scope, work.scope.linked.header.unprofiled_step_us
    measured = (usual_of(scope).step_ns - measured_us * 1000) * scope.device_steps if measured_us else 0
    added = max(measured, idle_ns(scope, "profiler"))
    share = ratio(added, scope.available_ns) or 0
    if share < _NOTABLE_OVERHEAD:
        return None
    recorded = {
        "stacks": scope.linked.has_stacks,
        "memory": scope.linked.memory.height,
        "shapes": scope.linked.has_shapes,
    }
    advice = Advice(
        "Nothing to fix in the job.[ For truer host times, record without {options}.]",
        options=" or ".join(name for name, is_there in recorded.items() if is_there) or None,
    )
    evidence = {"is_measured": measured > 0, "added_ns": work.per_step(added), "added_share": share}
    return Found(evidence, [ON_HOST, in_idle("profiler")], Action("record_less", advice, None))
