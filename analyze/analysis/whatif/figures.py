"""The figures of `whatif` before and after, and their words."""

from typing import Any

import polars as pl

from analyze.analysis.common import IS_MODEL_WORK, ratio
from analyze.analysis.findings.actions import Action
from analyze.analysis.findings.predictions import Predictions, batch_factor_of
from analyze.analysis.forecast.device import USUAL_PRECISION
from analyze.analysis.forecast.speeds import peaks_of
from analyze.analysis.headline import replay_notes
from analyze.analysis.metrics.throughput import throughput_of
from analyze.analysis.metrics.utilization import Utilization, utilization
from analyze.analysis.replay.model import step_model
from analyze.analysis.scope import Scope
from analyze.costs.hardware import Hardware
from analyze.model.vocabulary import MFU_SIGNS, ROUGH, UPPER_BOUND, MfuKind
from analyze.model.words import duration, duration_range, number, percent, sentences
from analyze.report.model import Figure, in_us

_NO_CHANGE = 0.0005  # of the step: it would be printed as 0.0%
_WAITS = {
    "between_kernels": "the gaps between kernels",
    "launch_latency": "launches on their way to the GPU",
}


def figures(scope: Scope, predictions: Predictions, actions: list[Action], target: Hardware | None) -> dict[str, Any]:
    usage, throughput, batch_factor = utilization(scope), throughput_of(scope), batch_factor_of(actions)
    recasts = {
        old: new
        for action in sorted(actions, key=lambda one: one.name != "tf32")
        for old, new in action.recasts.items()
    }
    before_ns, after_ns = predictions.step(), predictions.step(actions)
    low_ns, high_ns = predictions.likely_range(actions)
    ideal_ns = ratio(usage.ideal_ns, scope.device_steps)
    at_new_peak = _ideal_ratio(usage, target, recasts)
    values = {
        "step_us": in_us(step_model(scope).traced_ns),
        "baseline_step_us": in_us(before_ns),
        "predicted_step_us": in_us(after_ns),
        "change": ratio(after_ns - before_ns, before_ns),
        "baseline_mfu": ratio(ideal_ns, before_ns),
        "predicted_mfu": ratio(ideal_ns and at_new_peak and ideal_ns * at_new_peak * batch_factor, after_ns),
        "device": usage.device,
        "predicted_device": target.name if target else usage.device,
        "predicted_low_us": in_us(low_ns),
        "predicted_high_us": in_us(high_ns),
        "baseline_gpu_us": in_us(predictions.gpu_busy()) if scope.has_gpu else None,
        "predicted_gpu_us": in_us(predictions.gpu_busy(actions)) if scope.has_gpu else None,
    }
    work = {"tokens": throughput.tokens, "samples": throughput.samples}
    for unit, count in work.items():
        values[f"baseline_{unit}_per_s"] = ratio(count, before_ns / 1e9)
        values[f"predicted_{unit}_per_s"] = ratio(count and count * batch_factor, after_ns / 1e9)
    return values


def _ideal_ratio(usage: Utilization, target: Hardware | None, recasts: dict[str, str]) -> float | None:
    """How the time of the model's FLOPs at the peak changes with the GPU or the precision; None if unknown."""
    if not target and not recasts:
        return 1
    if not usage.hardware:
        return None
    work = usage.work.filter(IS_MODEL_WORK).group_by("precision").agg(pl.col("flops").cast(pl.Float64).sum())
    flops = {precision: count for precision, count in work.rows() if precision and count} or {USUAL_PRECISION: 1}
    old, new = peaks_of(usage.hardware), peaks_of(target or usage.hardware)
    rated = {precision: count for precision, count in flops.items() if precision in old and precision in new}
    return ratio(
        sum(count / new[recasts.get(precision, precision)] for precision, count in rated.items()),
        sum(count / old[precision] for precision, count in rated.items()),
    )


def limit(path: pl.DataFrame, column: str) -> str | None:
    """The side that has most of the critical path, and its largest activity."""
    if not (step_ns := path[column].sum()):
        return None
    shares = path.group_by("side", "activity", maintain_order=True).agg(share=pl.col(column).sum() / step_ns)
    shares = shares.with_columns(whole=pl.col("share").sum().over("side"))
    side, activity, share, whole = shares.sort("whole", "share", descending=True, maintain_order=True).row(0)
    if side == "wait":
        return f"{_WAITS.get(activity, 'waiting that the trace does not explain')}, {share:.0%} of the step"
    return f"{'the GPU' if side == 'gpu' else 'the host'}, {whole:.0%} of the step ({activity} {share:.0%})"


def verdict(values: dict[str, Any]) -> str:
    before, after = duration(values["baseline_step_us"]), duration(values["predicted_step_us"])
    is_same = abs(values["change"] or 0) < _NO_CHANGE
    if values["changes"] is None:
        outcome = f"With nothing changed, the unprofiled step is {before}."
    elif is_same:
        outcome = f"The step would stay at {before}."
    else:
        how_sure = {ROUGH: "roughly", UPPER_BOUND: "at best"}.get(values["estimate"], "about")
        outcome = f"The step would go from {before} to {how_sure} {after} ({percent(values['change'], signed=True)})."
    next_limit = values["predicted_limit"]
    return sentences(outcome, next_limit and f"The limit {'is' if is_same else 'is then'} {next_limit}.")


def headline(summary: dict[str, Any], mfu_kind: MfuKind, of_memory: list[Figure], batch_factor: float) -> list[Figure]:
    if summary["changes"] is None:
        unchanged = Figure("Unprofiled step", duration(summary["baseline_step_us"]), "name a change to predict another")
        return [unchanged, _replayed(summary)]
    likely = duration_range(summary["predicted_low_us"], summary["predicted_high_us"])
    step = f"likely {likely}; from {duration(summary['baseline_step_us'])}; all without the profiler"
    found = [Figure("Predicted step", duration(summary["predicted_step_us"]), step)]
    if summary["predicted_gpu_us"] is not None:
        found.append(
            Figure("GPU busy", duration(summary["predicted_gpu_us"]), f"from {duration(summary['baseline_gpu_us'])}")
        )
    if summary["baseline_mfu"] is not None and summary["predicted_mfu"] is not None:
        before, after = (MFU_SIGNS[mfu_kind] + percent(summary[f"{when}_mfu"]) for when in ("baseline", "predicted"))
        found.append(Figure("MFU", after, f"from {before}"))
    for unit in ("tokens", "samples"):
        if rate := summary[f"predicted_{unit}_per_s"]:
            found.append(
                Figure(f"{unit.capitalize()}/s", number(rate), f"from {number(summary[f'baseline_{unit}_per_s'])}")
            )
    if summary["predicted_step_us"] and not (summary["predicted_tokens_per_s"] or summary["predicted_samples_per_s"]):
        before, after = (number(ratio(1e6, summary[f"{when}_step_us"])) for when in ("baseline", "predicted"))
        gain = batch_factor * summary["baseline_step_us"] / summary["predicted_step_us"]
        per_sample = Figure("Samples/s", f"{gain:.2f}×", "as many as now")
        found.append(Figure("Steps/s", after, f"from {before}") if batch_factor == 1 else per_sample)
    return [*found, *of_memory, _replayed(summary)]


def _replayed(summary: dict[str, Any]) -> Figure:
    detail = f"with nothing changed, as traced; the trace has {duration(summary['step_us'])}"
    return Figure("Replayed step", duration(summary["replayed_step_us"]), detail)


def notes(summary: dict[str, Any], scope: Scope) -> list[str]:
    found = ["Predictions come from replaying the trace's dependencies, so they are estimates."]
    if summary["estimate"] == ROUGH:
        found.append(
            f"The figures for the {summary['predicted_device']} are rough: each kernel keeps its share of the compute "
            "or memory peak, and the host, communication and copies from the host stay as they are."
        )
    if summary["estimate"] == UPPER_BOUND:
        found.append("One of the fixes is taken to remove all of its time, which a real one seldom does.")
    return found + replay_notes(scope)
