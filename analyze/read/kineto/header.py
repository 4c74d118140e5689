"""The few facts we take from outside the event list. Host and user names are never among them."""

import re
from typing import Any

import orjson

from analyze.model.header import (
    CompiledCall,
    CompilerRecord,
    Device,
    Header,
    JobSettings,
    Loader,
    ProcessGroup,
    RowLengths,
)
from analyze.read.kineto.memory_facts import failed_request, memory_record
from analyze.read.kineto.repair import repair
from analyze.read.kineto.values import as_list, as_object, as_positive, as_switch, as_text, as_whole

CAPTURE_KEY = "kinetoscope"
CAPTURE_FORMAT = 1
EXCERPT_KEY = "kinetoscopeExcerpt"  # what `merge` knew and the events that it copied do not show
_AMD_WARP = 64  # NVIDIA's is 32
_FEWEST_THREADS_PER_PROCESSOR = 768  # on the first CUDA GPUs; no GPU has that many processors
_WIDEST_ROW = 1 << 32  # tokens; beyond any model, and sums of such rows still fit a column
_KEYS = ("deviceProperties", "distributedInfo", "baseTimeNanoseconds", CAPTURE_KEY, EXCERPT_KEY)


def header_keys(head: bytes, tail: bytes) -> tuple[dict[str, Any], bool]:
    """The keys, and whether their syntax is sound. If it is not, only those that we use."""
    text = head + b'"traceEvents":0' + tail if head else b"{}" + tail
    try:
        return orjson.loads(text), True
    except orjson.JSONDecodeError:
        return {key: value for key in _KEYS if (value := _salvaged(text, key)) is not None}, False


def _salvaged(text: bytes, key: str) -> Any:
    found = re.search(rb'"%s"\s*:' % key.encode(), text)
    repaired = found and repair(text[found.end() :], lambda *_: True)
    try:
        return orjson.loads(repaired[0]) if repaired else None
    except orjson.JSONDecodeError:
        return None


def header_of(keys: dict[str, Any]) -> Header:
    job, facts = as_object(keys.get("distributedInfo")), as_object(keys.get(CAPTURE_KEY))
    rank = as_whole(job.get("rank", facts.get("rank")))
    excerpt, failure = as_object(keys.get(EXCERPT_KEY)), as_object(facts.get("out_of_memory"))
    samples = [as_positive(sample) for sample in as_list(facts.get("unprofiled_steps_us"))]
    return Header(
        devices=[_device(as_object(entry)) for entry in as_list(keys.get("deviceProperties"))],
        rank=rank,
        world_size=as_whole(job.get("world_size", facts.get("world_size"))),
        process_groups=[_process_group(as_object(entry)) for entry in as_list(job.get("pg_config"))],
        base_time_ns=as_whole(keys.get("baseTimeNanoseconds")) or 0,
        is_cut=excerpt.get("is_cut") is True,
        earlier_work=_spans(excerpt.get("earlier_work_ns")),
        from_capture="format" in facts,
        newer_format=(as_whole(facts.get("format")) or 0) > CAPTURE_FORMAT,
        torch_version=as_text(facts.get("torch_version")),
        job_device=as_text(facts.get("device")),
        stopped_by=as_text(facts.get("stopped_by")) or None,
        failed_allocations=None if "stopped_by" in facts else as_whole(as_object(facts.get("allocator")).get("ooms")),
        label=as_text(facts.get("label")),
        recorded_at=as_text(facts.get("recorded_at")),
        commit=as_text(facts.get("commit")),
        is_dirty=as_switch(facts.get("is_dirty")),
        size=as_positive(facts.get("size")),
        parameters=as_whole(facts.get("parameters")),
        trainable_parameters=as_whole(facts.get("trainable_parameters")),
        tokens_per_step=as_positive(facts.get("tokens_per_step")),
        samples_per_step=as_positive(facts.get("samples_per_step")),
        masks=[mask for entry in as_list(facts.get("masks")) if (mask := _row_lengths(as_object(entry)))],
        peak_allocated_bytes=as_whole(facts.get("peak_allocated_bytes")),
        peak_reserved_bytes=as_whole(facts.get("peak_reserved_bytes")),
        unprofiled_step_us=as_positive(facts.get("unprofiled_step_us")),
        unprofiled_steps_us=[sample for sample in samples if sample],
        unprofiled_after_profiler=facts.get("unprofiled_after_profiler") is True,
        compiler=_compiler_record(facts),
        settings=_job_settings(as_object(facts.get("settings")), failure),
        memory=memory_record(as_object(facts.get("memory"))),
        failed_request=failed_request(failure),
        notes={
            f"{group}.{key}": value if isinstance(value, str) else orjson.dumps(value).decode()
            for group in ("options", "lines", "settings", "allocator", "user")
            for key, value in as_object(facts.get(group)).items()
            if group != "settings" or value not in (None, [])
        },
    )


def _job_settings(stored: dict[str, Any], failure: dict[str, Any]) -> JobSettings:
    return JobSettings(
        anomaly_mode=as_switch(stored.get("anomaly_mode")),
        launch_blocking=as_switch(stored.get("launch_blocking")),
        deterministic=as_switch(stored.get("deterministic")),
        fill_uninitialized_memory=as_switch(stored.get("fill_uninitialized_memory")),
        cudnn_benchmark=as_switch(stored.get("cudnn_benchmark")),
        matmul_tf32=as_switch(stored.get("matmul_tf32")),
        cudnn_tf32=as_switch(stored.get("cudnn_tf32")),
        cpu_cores=as_whole(stored.get("cpu_cores")) or None,
        frameworks=_texts(stored.get("frameworks")) or _texts(failure.get("frameworks")),
        loaders=[_loader(entry) for entry in map(as_object, as_list(stored.get("loaders"))) if entry],
    )


def _loader(stored: dict[str, Any]) -> Loader:
    return Loader(
        num_workers=as_whole(stored.get("num_workers")),
        pin_memory=as_switch(stored.get("pin_memory")),
        persistent_workers=as_switch(stored.get("persistent_workers")),
        prefetch_factor=as_whole(stored.get("prefetch_factor")),
        batch_size=as_whole(stored.get("batch_size")),
    )


def _row_lengths(stored: dict[str, Any]) -> RowLengths | None:
    width, listed = as_whole(stored.get("width")) or 0, as_list(stored.get("lengths"))
    lengths = [length for length in map(as_whole, listed) if length is not None and length <= width]
    return RowLengths(width, lengths) if 0 < width < _WIDEST_ROW and 0 < len(lengths) == len(listed) else None


def _spans(listed: Any) -> list[tuple[int, int]]:
    pairs = (map(as_whole, pair) for pair in map(as_list, as_list(listed)) if len(pair) == 2)
    return [(start, end) for start, end in pairs if start is not None and end is not None and start <= end]


def _process_group(entry: dict[str, Any]) -> ProcessGroup:
    ranks = [rank for rank in map(as_whole, as_list(entry.get("ranks"))) if rank is not None]
    return ProcessGroup(
        name=as_text(entry.get("pg_name")),
        description=as_text(entry.get("pg_desc")),
        backend=as_text(entry.get("backend_config")),
        size=as_whole(entry.get("pg_size")) or len(ranks) or None,
        ranks=ranks,
    )


def _device(entry: dict[str, Any]) -> Device:
    major, minor = as_whole(entry.get("computeMajor")), as_whole(entry.get("computeMinor"))
    return Device(
        id=as_whole(entry.get("id")),
        name=as_text(entry.get("name")) or "",
        capability=None if major is None else f"{major}.{minor or 0}",
        processors=_processors(entry),
        memory_bytes=as_whole(entry.get("totalGlobalMem")),
        is_amd=entry.get("warpSize") == _AMD_WARP or "maxSharedMemoryPerMultiProcessor" in entry,
    )


def _processors(entry: dict[str, Any]) -> int | None:
    stated = as_whole(entry.get("numSms", entry.get("maxComputeUnits")))
    if stated:
        return stated
    # torch's Python exporter writes the processor count under this key, where Kineto has a true thread count.
    misfiled = as_whole(entry.get("maxThreadsPerMultiprocessor"))
    return misfiled if misfiled and misfiled < _FEWEST_THREADS_PER_PROCESSOR else None


def _compiler_record(facts: dict[str, Any]) -> CompilerRecord:
    """What capture's metadata says of torch.compile and CUDA graphs. docs/capture.md has the format."""
    compiled, counters = as_object(facts.get("compiled")), as_object(facts.get("compiler"))
    modules = [_fields(entry, 2) for entry in as_list(compiled.get("modules"))]
    paths = {index: path for index, (category, path) in enumerate(modules) if as_text(category) and as_text(path)}

    def call(entry: Any) -> CompiledCall:
        op, module, is_fused, is_rerun = _fields(entry, 4)
        index = as_whole(module)
        return CompiledCall(str(op), None if index is None else paths.get(index), bool(is_fused), bool(is_rerun))

    return CompilerRecord(
        categories={path: modules[index][0] for index, path in paths.items()},
        runs={number: list(map(call, as_list(calls))) for number, calls in _numbered(compiled.get("runs")).items()},
        captures={number: str(text) for number, text in _numbered(facts.get("graph_captures")).items()},
        break_reasons=_texts([_fields(entry, 1)[0] for entry in as_list(counters.get("graph_breaks"))]),
        recompile_reasons=_texts(counters.get("recompilations")),
        graph_skip_reasons=_texts(counters.get("cudagraph_skips")),
        wants_graphs=counters.get("cudagraphs_asked") is True,
    )


def _fields(entry: Any, count: int) -> list[Any]:
    """Exactly this many: a later release may add some."""
    return [*as_list(entry), *[None] * count][:count]


def _numbered(value: Any) -> dict[int, Any]:
    return {number: item for key, item in as_object(value).items() if (number := as_whole(key)) is not None}


def _texts(value: Any) -> list[str]:
    return [item for item in as_list(value) if as_text(item)]
