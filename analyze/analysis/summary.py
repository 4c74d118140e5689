"""The figures of the `summary`."""

from typing import TYPE_CHECKING, Any

import polars as pl

from analyze.analysis.common import IS_GEMM, IS_KERNEL, IS_MODEL_WORK, ratio, total
from analyze.analysis.lacks import lacks_of
from analyze.analysis.metrics.layers import layers_go_by_class, model_goes_by_class
from analyze.analysis.metrics.limits import limit_step_ns
from analyze.analysis.metrics.memory import peaks, shows_memory
from analyze.analysis.metrics.rates import kernel_efficiency
from analyze.analysis.metrics.throughput import throughput_of
from analyze.analysis.metrics.timeline import LAUNCH_LATENCY
from analyze.analysis.metrics.utilization import executed_flops, utilization
from analyze.analysis.occasions.usual import usual_of
from analyze.analysis.replay.model import step_model
from analyze.analysis.scope import Scope, once
from analyze.analysis.verdict import verdict
from analyze.analysis.withheld import OF_ITERATIONS, OF_THE_REPLAY, known_values
from analyze.model.vocabulary import FROM_MODULE_RANGES
from analyze.model.words import sentences
from analyze.report.model import TraceDetails, in_us
from analyze.report.schema import schemas

if TYPE_CHECKING:
    from analyze.analysis.serving.figures import IterationFigures

_OF_MEMORY = (
    *("peak_step", "peak_phase", "peak_op", "peak_module", "memory_growth_bytes", "out_of_memory_bytes"),
    *("needed_bytes", "memory_limit_bytes", "largest_batch_factor", "largest_batch"),
)


@once
def summary_values(scope: Scope) -> dict[str, Any]:
    """In the schema's order, without the trace's name."""
    steady, lacks = scope.steady, lacks_of(scope)
    values = totals(scope) | _step(steady) | _flops(scope) | _job(scope) | _compiled(scope)
    values |= _iterations(scope) | _judgement(scope) | _unprofiled(steady) | _memory(scope)
    values = known_values(values, lacks)
    return {column.name: values[column.name] for column in schemas("trace")["summary"].columns[1:]}


def details(scope: Scope) -> TraceDetails:
    return TraceDetails(
        mfu_kind=utilization(scope).mfu_kind,
        unprofiled_steps_us=scope.linked.header.unprofiled_steps_us,
        unprofiled_after_profiler=scope.linked.header.unprofiled_after_profiler,
        stray_devices=scope.linked.stray_devices,
        steady_totals=known_values(totals(scope.steady), lacks_of(scope)),
        layers_go_by_class=layers_go_by_class(scope),
        model_goes_by_class=model_goes_by_class(scope),
    )


def _judgement(scope: Scope) -> dict[str, Any]:
    lacks, (bound, sentence) = lacks_of(scope), verdict(scope)
    iterations = None if lacks.missing else iteration_figures(scope)
    return {
        "bound": bound,
        "verdict": sentences(sentence, iterations.sentence() if iterations else None),
        "missing": lacks.missing,
        "stopped_by": lacks.stopped_by,
        "ran_out_of_memory": scope.linked.header.ran_out_of_memory,
    }


def _memory(scope: Scope) -> dict[str, Any]:
    if not shows_memory(scope):
        return dict.fromkeys(_OF_MEMORY)
    from analyze.analysis.memory.figures import memory_values

    return memory_values(scope)


def _unprofiled(steady: Scope) -> dict[str, Any]:
    """The step without the profiler, measured or estimated, and the figures that change with it."""
    measured_us = steady.linked.header.unprofiled_step_us
    if lacks_of(steady).missing:
        return {"estimated_step_us": measured_us} | dict.fromkeys(OF_THE_REPLAY)
    model = step_model(steady)
    step_ns = measured_us * 1000 if measured_us else model.unprofiled_ns
    low, high = model.extremes or (None, None)
    return {
        "estimated_step_us": measured_us or in_us(step_ns),
        "estimated_step_low_us": low and in_us(low.step_ns),
        "estimated_step_high_us": high and in_us(high.step_ns),
        "estimated_mfu": _mfu_at(steady, step_ns),
        "estimated_idle_share": idle_share_at(steady, step_ns),
        "usual_step_us": in_us(usual_of(steady).step_ns),
        "limit_step_us": in_us(limit_step_ns(steady)),
    }


def _unmeasured(steady: Scope) -> pl.DataFrame:
    """The launches that a measured step lacks, as it is a usual one. An estimate is of the mean step."""
    launches = steady.launches.select("matrix_op", steady.wall_ns)
    return (
        launches.filter(usual_of(steady).is_occasional) if steady.linked.header.unprofiled_step_us else launches.clear()
    )


def _mfu_at(steady: Scope, step_ns: float) -> float | None:
    """If the unprofiled step takes this long."""
    usage, flops = utilization(steady), utilization(steady).model.count
    if flops and usage.model.is_from_shapes and (unmeasured := _unmeasured(steady)).height:
        flops -= total(usage.work.filter(IS_MODEL_WORK).join(unmeasured, on="matrix_op", how="semi"), "flops")
    return usage.share_of_peak(flops, step_ns * steady.device_steps)


def idle_share_at(steady: Scope, step_ns: float) -> float | None:
    """If the unprofiled step takes this long, with the GPU's work as traced."""
    busy_ns = sum(gpu.busy.length for gpu in steady.devices) - total(_unmeasured(steady), "wall_ns")
    busy = ratio(busy_ns, step_ns * steady.steps * len(steady.devices))
    return None if busy is None else max(1 - busy, 0.0)


@once
def iteration_figures(scope: Scope) -> "IterationFigures | None":
    if scope.iterations.is_empty():
        return None
    from analyze.analysis.serving.figures import IterationFigures

    return IterationFigures(scope)


def _iterations(scope: Scope) -> dict[str, Any]:
    linked, figures = scope.linked, iteration_figures(scope)
    return (figures.summary() if figures else dict.fromkeys(OF_ITERATIONS)) | {
        "workload": linked.workload,
        "engine": linked.engine,
        "iterations": scope.iterations.height,
        "iteration_source": linked.iteration_source,
    }


def _compiled(scope: Scope) -> dict[str, Any]:
    launches = scope.launches.select("graph", "has_reference", "is_across_modules", "dur")
    across = total(launches.filter("is_across_modules")) if launches["is_across_modules"].count() else None
    return {
        "graph_matched_share": ratio(total(launches.filter("has_reference")), total(launches.filter("graph"))),
        "fused_across_modules_share": ratio(across, total(launches)),
    }


@once
def totals(scope: Scope) -> dict[str, Any]:
    launches = scope.launches.select("kind", "class", "dur")
    only_kernels = launches.filter(IS_KERNEL)
    busy = sum(gpu.busy.length for gpu in scope.devices)
    return {
        "window_us": in_us(scope.window.length),
        "devices": len(scope.devices),
        "gpu_events": launches.height,
        "gpu_time_us": in_us(total(launches)),
        "kernels": only_kernels.height,
        "kernel_time_us": in_us(total(only_kernels)),
        "gpu_busy_us": in_us(busy),
        "gpu_idle_us": in_us(scope.device_ns - busy),
        "gpu_idle_share": ratio(scope.device_ns - busy, scope.device_ns),
        "exposed_comm_us": in_us(sum(gpu.exposed_comm.length for gpu in scope.devices)),
        "host_blocked_us": in_us(scope.blocked.length),
        "gemm_share": ratio(total(only_kernels.filter(IS_GEMM)), total(only_kernels)),
    }


def _step(steady: Scope) -> dict[str, Any]:
    wall = pl.col("slot_end") - pl.col("slot_start")
    median, spread = steady.slots.select(median=wall.median(), spread=wall.std()).row(0)
    return {
        "steps": 0 if lacks_of(steady).whole_step else steady.steps,
        "step_source": steady.linked.step_source,
        "step_us": in_us(steady.window.length / steady.steps),
        "step_median_us": in_us(median),
        "step_spread_us": in_us(spread),
        "step_idle_share": totals(steady)["gpu_idle_share"],
    }


def _flops(scope: Scope) -> dict[str, Any]:
    usage, device_ns, executed = utilization(scope), scope.steady.available_ns, executed_flops(scope)
    model, reruns = usage.model.count, usage.recompute_flops
    return {
        "device": usage.device,
        "gemm_flops": executed["gemm"],
        "conv_flops": executed["convolution"],
        "attention_flops": executed["attention"],
        "model_flops": model,
        "model_flops_low": usage.model.low,
        "model_flops_high": usage.model.high,
        "recompute_flops": reruns,
        "flops_source": usage.model.source,
        "unknown_flops_share": usage.unknown_share,
        "mfu": usage.share_of_peak(model, device_ns),
        "hfu": None if model is None or reruns is None else usage.share_of_peak(model + reruns, device_ns),
        "kernel_efficiency": usage.with_peaks(scope.matrix_work).select(kernel_efficiency()).item(),
        "peak_tflops": usage.peak_tflops,
        "peak_source": usage.peak_source,
    }


def _usual_us(steady: Scope, step_us: float) -> float:
    """The traced step that a measured one is to be compared with."""
    return step_us if lacks_of(steady).missing else step_us - step_model(steady).outliers_ns / 1000


def _job(scope: Scope) -> dict[str, Any]:
    linked, header, options, steady = scope.linked, scope.linked.header, scope.options, scope.steady
    lacks, step_us = lacks_of(scope), round(steady.window.length / steady.steps / 1000, 3)
    unprofiled, throughput = header.unprofiled_step_us, throughput_of(scope)
    seconds = None if lacks.missing and not unprofiled else (unprofiled or step_us) / 1e6
    may_lack_layers = lacks.whole_step or header.is_cut or (lacks.gpu_work and scope.has_gpu)  # else the ops show all
    launches = scope.launches.select("start", "end", "launch_start", "graph").sort("start")
    allocated, reserved = peaks(scope)
    recorded = {
        "ops": linked.has_ops,
        "shapes": linked.has_shapes,
        "stacks": linked.has_stacks,
        "memory": linked.memory.height > 0,
        "module ranges": linked.module_source == FROM_MODULE_RANGES,
    }
    return {
        "launch_latency_us": in_us(launches.select(LAUNCH_LATENCY.median()).item()),
        "layers": None if may_lack_layers else linked.layers.height or None,
        "layer_source": linked.layer_source,
        "no_layers_reason": linked.no_layers_reason,
        "peak_allocated_bytes": allocated,
        "peak_reserved_bytes": reserved,
        "rank": header.rank,
        "world_size": header.world_size,
        "unprofiled_step_us": unprofiled,
        "profiler_overhead": unprofiled and _usual_us(steady, step_us) / unprofiled - 1,
        "mfu_unprofiled": unprofiled and _mfu_at(steady, unprofiled * 1000),
        "tokens_per_step": throughput.tokens,
        "tokens_per_s": ratio(throughput.tokens, seconds),
        "tokens_source": throughput.tokens_source,
        "samples_per_step": throughput.samples,
        "samples_per_s": ratio(throughput.samples, seconds),
        "samples_source": throughput.samples_source,
        "padding_share": throughput.padding_share,
        "parameters": round(options.params) if options.params else header.parameters,
        "size": header.size,
        "recorded_at": header.recorded_at,
        "commit": header.commit,
        "profiler_options": ", ".join(name for name, is_there in recorded.items() if is_there),
    }
