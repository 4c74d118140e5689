"""The few figures that open the report of one trace, and the notes that qualify them."""

from typing import Any

from analyze.analysis.common import LEAST_SHARE
from analyze.analysis.lacks import died_before_tracing
from analyze.analysis.metrics.memory import shows_memory
from analyze.analysis.metrics.throughput import throughput_of
from analyze.analysis.metrics.utilization import utilization
from analyze.analysis.occasions.usual import occasions_in_words
from analyze.analysis.replay.model import step_model
from analyze.analysis.scope import Scope, once
from analyze.analysis.summary import idle_share_at, iteration_figures, summary_values, totals
from analyze.model.linked import Linked
from analyze.model.vocabulary import (
    FROM_FSDP,
    FROM_LIGHTNING,
    FROM_ORDER,
    FROM_SHAPES,
    FROM_STACK_FRAMES,
    FROM_UPDATES,
    MFU_SIGNS,
    MfuKind,
)
from analyze.model.words import UNKNOWN, counted, duration, number, percent, size
from analyze.report.model import Figure, Overview

_NOTABLE_OUTSIDE = 0.01  # of the window; less shows in no figure
_NOTABLE_WAIT = 0.05  # of the step
_NOTABLY_SLOWED = 1.1  # times the unprofiled step; below this, the traced figures describe the job well enough
_ONLY_WHAT_IS_THERE = "Tables and plots count only the events that the file has, so they describe no whole step."


@once
def overview_of(scope: Scope) -> Overview:
    summary, iterations = summary_values(scope), iteration_figures(scope)
    of_memory = _of_memory(scope, summary)
    if died_before_tracing(scope.linked):
        return of_memory
    if summary["missing"]:
        caveats = [_ONLY_WHAT_IS_THERE] if scope.workload.runs else []
        return Overview([*_partial_headline(summary), *of_memory.headline], [*caveats, *of_memory.notes])
    if not scope.workload.runs:
        recorded = Figure("Recorded", summary["profiler_options"] or "launches", "what it can say of a replay")
        return Overview([recorded, _layers(summary)], [])
    found = [*(iterations.notes(summary) if iterations else ()), *_notes(scope, summary), *replay_notes(scope.steady)]
    if step_model(scope).graph.inferred_waits:
        found.append("Some waits for streams or events are not recorded, so the plan and the critical path infer them.")
    of_time = _headline(scope, summary, iterations.headline(summary) if iterations else [])
    first, second = (
        (of_memory.headline, of_time) if scope.linked.header.ran_out_of_memory else (of_time, of_memory.headline)
    )
    return Overview([*first, *second, _layers(summary)], [*found, *of_memory.notes])


def _headline(scope: Scope, summary: dict[str, Any], of_iterations: list[Figure]) -> list[Figure]:
    is_serving = not scope.workload.has_like_steps and bool(of_iterations)
    # Where the profiler made much of the traced step, the figures of the job as it really runs come first.
    is_slowed = not is_serving and 0 < _NOTABLY_SLOWED * step_model(scope).unprofiled_ns < summary["step_us"] * 1000
    step = Figure("Traced step" if is_slowed else "Step", duration(summary["step_us"]), _step_detail(summary))
    unprofiled = [*_unprofiled_step(scope, summary), *_usual_step(scope, summary)]
    has_mfu = summary["devices"] or summary["mfu"] is not None
    mfu = [_mfu(summary, utilization(scope).mfu_kind, is_slowed)] if has_mfu else []
    comm = _exposed_comm(scope.steady, summary)
    if is_serving:  # the host gap and the parts say it better than idle time and GEMM share
        figures = [step, *unprofiled, *comm]
    elif is_slowed:
        figures = [*unprofiled, *mfu, *_unprofiled_idle(scope.steady, summary), step, *_gemms(scope, summary), *comm]
    else:
        figures = [step, *unprofiled, *_traced_idle(scope.steady, summary), *_gemms(scope, summary), *comm, *mfu]
    return [*of_iterations, *figures, *_rates(summary, is_slowed), *_padding(scope, summary)]


def _unprofiled_step(scope: Scope, summary: dict[str, Any]) -> list[Figure]:
    if summary["unprofiled_step_us"]:
        detail = f"the profiler changed it by {percent(summary['profiler_overhead'], signed=True)}"
        if (model := step_model(scope)).outliers_ns:
            detail = f"a usual one; with the slow steps, as in the plan, {duration(model.unprofiled_ns / 1000)}"
        return [Figure("Unprofiled step", duration(summary["unprofiled_step_us"]), detail)]
    if summary["estimated_step_us"] >= (1 - LEAST_SHARE) * summary["step_us"]:
        return []
    low, high = map(duration, _step_range(summary))
    detail = f"an estimate, likely {low} to {high}"
    return [Figure("Unprofiled step", f"≈ {duration(summary['estimated_step_us'])}", detail)]


def _usual_step(scope: Scope, summary: dict[str, Any]) -> list[Figure]:
    if not (occasions := occasions_in_words(scope)):
        return []
    return [Figure("Usual step", duration(summary["usual_step_us"]), f"as traced, without {occasions}")]


def _step_range(summary: dict[str, Any]) -> list[float]:
    """Its fast end and its slow one, or nothing for a measured step."""
    return [] if summary["unprofiled_step_us"] else [summary[f"estimated_step_{end}_us"] for end in ("low", "high")]


def _unprofiled_detail(at_ends: list[float | None], traced: float) -> str:
    """For a share of the unprofiled step, given what it is at the ends of that step's range."""
    likely = f", likely {' to '.join(map(percent, at_ends))}" if at_ends else ""
    return f"unprofiled{likely}; {percent(traced)} as traced"


def _unprofiled_idle(steady: Scope, summary: dict[str, Any]) -> list[Figure]:
    if not summary["devices"]:
        return []
    at_ends = [idle_share_at(steady, step_us * 1000) for step_us in _step_range(summary)]
    detail = _unprofiled_detail(at_ends, summary["step_idle_share"])
    if steady.blocked.length > _NOTABLE_WAIT * steady.window.length:
        detail += f", with the {_blocked(steady)}"
    return [Figure("GPU idle", ("≈ " if at_ends else "") + percent(summary["estimated_idle_share"]), detail)]


def _traced_idle(steady: Scope, summary: dict[str, Any]) -> list[Figure]:
    if not summary["devices"]:
        return []
    detail = f"of the step: {duration(totals(steady)['gpu_idle_us'] / steady.device_steps)}"
    if steady.blocked.length:
        detail += f"; {_blocked(steady)}"
    return [Figure("GPU idle", percent(summary["step_idle_share"]), detail)]


def _blocked(steady: Scope) -> str:
    return f"host blocked on the GPU for {duration(totals(steady)['host_blocked_us'] / steady.steps)}"


def _gemms(scope: Scope, summary: dict[str, Any]) -> list[Figure]:
    if not summary["devices"]:
        return []
    launches = counted(round(totals(scope.steady)["gpu_events"] / summary["steps"]), "launch", "launches")
    return [Figure("GEMM share", percent(summary["gemm_share"]), f"of kernel time; {launches} a step")]


def _exposed_comm(steady: Scope, summary: dict[str, Any]) -> list[Figure]:
    exposed_us = totals(steady)["exposed_comm_us"] / steady.device_steps
    if not exposed_us:
        return []
    return [Figure("Exposed comm", percent(exposed_us / summary["step_us"]), f"{duration(exposed_us)} a step")]


def _rates(summary: dict[str, Any], is_slowed: bool) -> list[Figure]:
    figures: list[Figure] = []
    for unit in ("tokens", "samples"):
        is_inferred = summary[f"{unit}_source"] == FROM_SHAPES
        if (rate := summary[f"{unit}_per_s"]) and not (figures and is_inferred):
            value, basis = number(rate), "for the unprofiled step" if summary["unprofiled_step_us"] else "as traced"
            if is_slowed and not summary["unprofiled_step_us"]:
                estimate = rate * summary["step_us"] / summary["estimated_step_us"]
                value, basis = f"≈ {number(estimate)}", f"for the unprofiled step; {value} as traced"
            if is_inferred:
                basis += f"; {number(summary[f'{unit}_per_step'])} a step, inferred from shapes"
            figures.append(Figure(f"{unit.capitalize()}/s", value, basis))
    return figures


def _padding(scope: Scope, summary: dict[str, Any]) -> list[Figure]:
    if not (share := summary["padding_share"]):
        return []
    detail = f"of the tokens in {counted(len(throughput_of(scope).masks), 'batch', 'batches')}"
    if summary["tokens_source"] == FROM_SHAPES:
        detail += "; Tokens/s includes it"
    return [Figure("Padding", percent(share), detail)]


def _counts_note(scope: Scope, summary: dict[str, Any]) -> list[str]:
    units = [unit for unit in ("tokens", "samples") if summary[f"{unit}_source"] == FROM_SHAPES]
    if not units or (units == ["samples"] and summary["tokens_per_s"]):
        return []
    shapes = " and ".join(str(list(shape)).replace(" ", "") for shape in throughput_of(scope).shown_by)
    if "tokens" in units:
        return [f"Tokens are inferred from the embedding's indices, first {shapes}, and include any padding."]
    return [f"Samples are inferred from the first layer's input, {shapes}. For a graph, they are its nodes."]


def _partial_headline(summary: dict[str, Any]) -> list[Figure]:
    """What a trace that cannot be judged still shows."""
    if summary["steps"]:
        figures = [Figure("Step", duration(summary["step_us"]), "as far as the file shows; it may have taken longer")]
    else:
        figures = [Figure("Step", UNKNOWN, f"none was finished in {duration(summary['window_us'])}")]
    if summary["unprofiled_step_us"]:
        figures.append(Figure("Unprofiled step", duration(summary["unprofiled_step_us"]), "measured by `capture`"))
    in_file = f"in the file; they take {duration(summary['gpu_time_us'])}" if summary["gpu_events"] else "in the file"
    return [*figures, Figure("GPU events", number(summary["gpu_events"]), in_file)]


def _of_memory(scope: Scope, summary: dict[str, Any]) -> Overview:
    peak, reserved = summary["peak_allocated_bytes"], size(summary["peak_reserved_bytes"])
    figures = [] if peak is None else [Figure("Peak memory", size(peak), f"allocated; {reserved} reserved")]
    if not shows_memory(scope):
        return Overview(figures, [])
    from analyze.analysis.memory.figures import memory_headline, memory_notes

    return Overview([*figures, *memory_headline(scope, summary)], memory_notes(scope, summary))


def _layers(summary: dict[str, Any]) -> Figure:
    source = summary["layer_source"]
    if source is None:
        detail = f"{summary['no_layers_reason']}; name them with --layer-pattern"
    else:
        detail = "inferred from the order of the work" if source == FROM_ORDER else f"from {source}"
    return Figure("Layers", number(summary["layers"]), detail)


def _step_detail(summary: dict[str, Any]) -> str:
    device = f" on {summary['device']}" if summary["device"] else ""
    if summary["step_source"] is None and summary["iterations"]:
        engine = f" of {summary['engine']}" if summary["engine"] else ""
        return f"the whole trace: {counted(summary['iterations'], 'iteration')}{engine}{device}"
    if summary["steps"] == 1:
        return f"1 step{device}"
    spread = f"median {duration(summary['step_median_us'])} ± {duration(summary['step_spread_us'])}"
    noun = "inferred steps" if summary["step_source"] == FROM_UPDATES else "steps"
    return f"{summary['steps']} {noun}{device}; {spread}"


def _mfu(summary: dict[str, Any], kind: MfuKind, is_slowed: bool) -> Figure:
    """That of the unprofiled step if the profiler slowed it, and else as traced."""
    if summary["model_flops"] is None:
        return Figure("MFU", UNKNOWN, "FLOPs unknown: record shapes, or pass --flops-per-step")
    if summary["mfu"] is None:
        why = "peak unknown: pass --peak-tflops" if summary["model_flops"] else "no matrix work"
        return Figure("MFU", UNKNOWN, why)
    mfu, sign, details = summary["mfu"], MFU_SIGNS[kind], []
    if is_slowed:
        mfu, ends = summary["estimated_mfu"], reversed(_step_range(summary))
        at_ends = [mfu * summary["estimated_step_us"] / step_us if step_us else None for step_us in ends]
        details.append(_unprofiled_detail(at_ends, summary["mfu"]))
        sign = sign or (MFU_SIGNS["estimate"] if at_ends else "")
    is_from_shapes = summary["model_flops_low"] is not None
    if kind == "estimate":
        details.append(_mfu_range(summary, mfu) if is_from_shapes else "FLOPs estimated from parameters")
    if is_from_shapes and summary["unknown_flops_share"]:
        details.append(f"FLOPs unknown for {percent(summary['unknown_flops_share'])} of matrix time")
    if summary["mfu_unprofiled"] is not None and not is_slowed:
        details.append(f"{percent(summary['mfu_unprofiled'])} unprofiled")
    hfu = summary["hfu"] and summary["hfu"] * (mfu / summary["mfu"] if summary["mfu"] else 1)
    details.append(f"HFU {percent(hfu)}")
    if summary["kernel_efficiency"] is not None:
        details.append(f"kernel efficiency {percent(summary['kernel_efficiency'])}")
    return Figure("MFU", sign + percent(mfu), "; ".join(details))


def _mfu_range(summary: dict[str, Any], mfu: float) -> str:
    low, high = (
        None if flops is None else mfu * flops / (summary["model_flops"] or 1)
        for flops in (summary["model_flops_low"], summary["model_flops_high"])
    )
    allowed = f"at least {percent(low)}" if high is None else f"{percent(low)} to {percent(high)}"
    return "attention estimated" if percent(low) == percent(high) else f"attention estimated: {allowed}"


def _from_shapes(linked: Linked, summary: dict[str, Any]) -> str:
    if not summary["attention_flops"]:
        return "shapes"
    backward = ", backward twice forward" if "backward" in linked.ops["phase"] else ""
    return f"shapes, attention as in PaLM (not halved when causal{backward})"


def _notes(scope: Scope, summary: dict[str, Any]) -> list[str]:
    linked, options, usage, found = scope.linked, scope.options, utilization(scope), []
    if summary["mfu"] is not None and scope.workload.has_like_steps:
        source = _from_shapes(linked, summary) if usage.model.is_from_shapes else usage.model.source
        found.append(f"MFU uses {usage.peak_source}. FLOPs are from {source}.")
    found += _counts_note(scope, summary)
    if usage.model.has_packing:
        found.append(
            "The trace only bounds the lengths of packed sequences, so their FLOPs and efficiency are estimates. "
            "model_flops_low and model_flops_high give the range."
        )
    if usage.model.has_hidden_mask:
        found.append(
            "The trace does not show the mask of flex or Transformer Engine attention, so all its keys count. That is "
            "right for a causal mask, and too high for a window or packed documents. Kernel efficiency leaves it out."
        )
    if options.steps is not None:
        found.append(f"Only steps {options.steps} are covered.")
    if options.iterations is not None:
        chosen = (
            f"{options.iterations} iterations" if options.iterations.isalpha() else f"iterations {options.iterations}"
        )
        found.append(f"Only {chosen} are covered, and each counts as a step.")
    if linked.step_source is None and not summary["iterations"]:
        found.append("The trace marks no steps, so all of it counts as one. Name your own range with --step-pattern.")
    if linked.step_source == FROM_UPDATES:
        found.append("The trace marks no steps, so they are inferred from the optimizer's updates.")
    outside_us = summary["window_us"] - summary["steps"] * summary["step_us"]
    if outside_us > _NOTABLE_OUTSIDE * summary["window_us"]:
        found.append(
            f"{duration(outside_us)} of the trace lies outside its steps, as when earlier work was still queued. "
            "Totals include that time; figures per step, MFU, the verdict and findings do not."
        )
    if matched := summary["graph_matched_share"]:
        found.append(f"{percent(matched)} of replayed GPU time has its ops from a capture or a run without graphs.")
    if options.graphs and matched is None:
        found.append("No graph is replayed here, so --graphs changes nothing.")
    if fused := summary["fused_across_modules_share"]:
        found.append(
            f"{percent(fused)} of GPU time is in compiled kernels that serve several modules. Each counts toward one: "
            "that of its matrix product, else of its reduction, else of most of its work."
        )
    if linked.module_source is None:
        found.append("No modules: record with `capture`, or with stacks, for module tables.")
    if linked.module_source in (FROM_STACK_FRAMES, FROM_LIGHTNING):
        found.append(f"Modules come from {linked.module_source}, and their categories from class names.")
    if linked.module_source == FROM_FSDP:
        found.append(f"Modules come from {linked.module_source}, so only those that it shards are known.")
    return found


def replay_notes(scope: Scope) -> list[str]:
    """What the verdict, the plan and every prediction rest on."""
    model = step_model(scope)
    header, steps, found = scope.linked.header, model.graph.sample.steps, []
    if not header.unprofiled_step_us:
        found.append(
            "The profiler slows the host, so its traced times are too long. The unprofiled step, which the verdict "
            "and predictions describe, is an estimate; `capture` measures it."
        )
    elif header.unprofiled_after_profiler:
        found.append("The unprofiled step was timed after the profiler had run, which can leave the host slower.")
    if model.outliers_ns:
        found.append(
            f"Some traced steps are much slower than the rest, which adds {duration(model.outliers_ns / 1000)} to the "
            "mean. The plan, the critical path and predictions add that to the measured step; "
            "leave them out with --steps."
        )
    if not model.fits_measurement:
        found.append(
            "The step that `capture` measured is far from what the traced steps would take without the profiler. "
            "Their times are scaled to it, so predictions are rough."
        )
    if (unexplained := model.graph.unexplained_ns * model.graph.sample.weight) > _NOTABLE_WAIT * model.traced_ns:
        found.append(
            f"For {duration(unexplained / 1000)} a step, a stream waits for nothing that the trace shows. "
            "Predictions keep those waits as they are."
        )
    if len(steps) < scope.steps:
        found.append(
            f"Predictions and the critical path come from steps {steps[0]} to {steps[-1]}, which stand for all."
        )
    return found
