"""The model's FLOPs and the device's peak, from which MFU and HFU follow."""

from typing import NamedTuple

import polars as pl
from msgspec import Struct

from analyze.analysis.common import IS_KERNEL, IS_MODEL_WORK, IS_OPTIMIZER, IS_RERUN, known_sum, ratio, total
from analyze.analysis.scope import Scope, once_for_steps
from analyze.costs.hardware import Hardware, device_in_use, identify
from analyze.costs.speeds import FLOPS_PER_NS
from analyze.model.notices import Notice, notice
from analyze.model.options import Options
from analyze.model.vocabulary import MATRIX_CLASSES, MfuKind
from analyze.model.words import counted, percent

_NEGLIGIBLE = 0.01  # a share of work that changes no decision
_WORTH_NAMING = 0.001  # of the ideal time, for a precision to be listed with the peak
_MOST = 0.5
_STAND_IN = "fp16"  # for a precision with no peak: every GPU has this one, and MFU is usually quoted against it
_MOST_MISFITS = 5  # warnings; more would bury the report
# FLOPs for each parameter and token: forward, and in backward the gradient of the input and that of the weight.
_FORWARD, _INPUT_GRADIENT, _WEIGHT_GRADIENT = 2, 2, 2


class ModelFlops(Struct, frozen=True):
    count: int | None = None
    source: str | None = None  # for people
    is_from_shapes: bool = False
    is_estimate: bool = False  # from the number of parameters
    # The least and the most that shapes allow. There is no most while some FLOPs are unknown.
    low: int | None = None
    high: int | None = None
    has_packing: bool = False  # attention over packed sequences, whose lengths the trace only bounds
    has_hidden_mask: bool = False  # attention under a mask that the trace does not show

    @property
    def doubtful_share(self) -> float:
        """How much of the count may be too much."""
        return 1 - self.low / self.count if self.count and self.low is not None else 0


class Utilization(NamedTuple):
    device: str | None
    hardware: Hardware | None
    work: pl.DataFrame  # `Scope.matrix_work` with `peak_tflops` and `ideal_ns`
    peak_by_precision: pl.Expr
    flops_from_shapes: int  # the model's, as far as they are certain
    model: ModelFlops
    recompute_flops: int | None
    unknown_share: float | None  # of matrix time, whose FLOPs are unknown; None with no matrix time
    has_matrix_work: bool
    peak_tflops: float | None
    peak_source: str | None

    def with_peaks(self, matrix_work: pl.DataFrame) -> pl.DataFrame:
        return matrix_work.with_columns(peak_tflops=self.peak_by_precision)

    def share_of_peak(self, flops: float | None, device_ns: float) -> float | None:
        return ratio(flops, device_ns * FLOPS_PER_NS * (self.peak_tflops or 0))

    @property
    def ideal_ns(self) -> float | None:
        """Device time that the model's FLOPs would take at the peak."""
        return self.share_of_peak(self.model.count, 1)

    @property
    def mfu_kind(self) -> MfuKind:
        model = self.model
        if model.is_from_shapes and (self.unknown_share or 0) > model.doubtful_share:
            return "lower_bound"
        return "estimate" if model.is_estimate or model.has_packing or model.has_hidden_mask else "exact"

    @property
    def peak_gbps(self) -> pl.Expr:
        """Memory bandwidth, which is also bytes in a nanosecond."""
        return pl.lit(self.hardware.gbps if self.hardware else None, pl.Float64)


@once_for_steps
def utilization(scope: Scope) -> Utilization:
    linked, options = scope.linked, scope.options
    device = device_in_use(linked.header.devices, [gpu.device for gpu in scope.devices]) if scope.has_gpu else None
    hardware = identify(device)
    peak = _peak_by_precision(hardware, options.peak_tflops)
    for_mfu = peak.fill_null(hardware.tflops[_STAND_IN]) if hardware else peak
    work = scope.matrix_work.with_columns(peak_tflops=peak, ideal_ns=pl.col("flops") / for_mfu / FLOPS_PER_NS)
    known = work.drop_nulls("flops")
    needed = known.filter(IS_MODEL_WORK)
    timed = _matrix_time(scope, known).filter(~IS_OPTIMIZER)
    unknown_share = ratio(total(timed.filter(~pl.col("known"))), total(timed))

    model = _model_flops(scope, options, needed, unknown_share)
    if model.is_from_shapes or (unknown_share is not None and unknown_share <= _MOST):
        weights = needed.group_by("precision").agg(weight=known_sum("flops"))
    else:  # shapes say too little, so the precision that takes most time stands for all
        weights = timed.drop_nulls("precision").group_by("precision").agg(weight=pl.col("dur").sum())
        weights = weights.top_k(1, by="weight")
    by_precision = dict(weights.filter(pl.col("weight") > 0).sort("weight", "precision", descending=True).rows())
    if model.count and not by_precision:
        by_precision = {None: model.count}
    peak_tflops, peak_source = _blended_peak(by_precision, hardware, options.peak_tflops)
    return Utilization(
        device=(device.name if device else "") or (hardware.name if hardware else None),
        hardware=hardware,
        work=work,
        peak_by_precision=peak,
        flops_from_shapes=_flops(needed, "flops_low"),
        model=model,
        recompute_flops=None if model.count is None else _recompute_flops(scope, work),
        unknown_share=unknown_share,
        has_matrix_work=timed.height > 0,
        peak_tflops=peak_tflops,
        peak_source=peak_source,
    )


def executed_flops(scope: Scope) -> dict[str, int | None]:
    """By class, reruns and the optimizer's work included. None if work of a class ran and none of it is known."""
    known = scope.matrix_work.drop_nulls("flops")
    ran = set(_matrix_time(scope, known)["class"].unique())
    flops = dict(known.group_by("class").agg(pl.col("flops").cast(pl.Int128).sum()).rows())
    return {
        label: flops.get(label, None if label in ran else 0) if scope.linked.has_shapes else None
        for label in MATRIX_CLASSES
    }


def utilization_notices(scope: Scope) -> list[Notice]:
    linked, usage, notices = scope.linked, utilization(scope), []
    is_serving = not scope.workload.has_like_steps
    if usage.has_matrix_work and linked.has_ops and not linked.has_shapes and usage.model.count is None:
        notices.append(notice("no_shapes", "The trace has no input shapes.", is_serving=is_serving))
    if scope.has_gpu and usage.has_matrix_work and usage.peak_tflops is None and not usage.hardware:
        what = usage.device or "this trace's GPU"
        notices.append(notice("unknown_device", f"No dense peak is known for {what}."))
    if usage.model.is_from_shapes and (usage.unknown_share or 0) > _NEGLIGIBLE:
        text = f"FLOPs are unknown for {percent(usage.unknown_share)} of GEMM, attention and convolution time."
        notices.append(notice("partial_flops", text, is_serving=is_serving))
    return notices + _misfit_notices(scope)


def _misfit_notices(scope: Scope) -> list[Notice]:
    """One for each way in which a user's formula failed, with the first op that it failed on."""
    tables = [work for work in (scope.matrix_work, scope.streaming_work) if work["misfit"].count()]
    if not tables:
        return []
    failed = pl.concat(work.select("misfit", "op", "inputs_id") for work in tables).drop_nulls("misfit")
    cases = failed.with_columns(scope.shapes()).sort("misfit", "op", "shapes")
    cases = cases.group_by("misfit", maintain_order=True).agg(pl.col("op", "shapes").first(), pl.len())
    return [
        notice("rule_misfit", f"No result from {misfit}, in {counted(calls, 'call')} such as {op} on {shapes or '[]'}.")
        for misfit, op, shapes, calls in cases.head(_MOST_MISFITS).rows()
    ]


def _flops(work: pl.DataFrame, column: str = "flops") -> int:
    return int(work[column].cast(pl.Int128).sum() or 0)


def _recompute_flops(scope: Scope, work: pl.DataFrame) -> int | None:
    reruns = work.filter(IS_RERUN)
    unexplained = total(scope.launches, "graph") - total(scope.launches, "has_reference")
    hides_reruns = not scope.linked.has_ops or unexplained > _MOST * scope.launches.height
    return None if hides_reruns or (reruns.height and not reruns["flops"].count()) else _flops(reruns)


def _matrix_time(scope: Scope, known: pl.DataFrame) -> pl.DataFrame:
    """`class`, `phase`, `precision` and `dur` of all matrix work, and whether its FLOPs are `known`."""
    if not scope.has_gpu:
        return scope.matrix_work.select(
            "class", "phase", "precision", dur="cpu_ns", known=pl.col("flops").is_not_null()
        )
    is_known = pl.col("matrix_op").is_in(known["matrix_op"].implode()).fill_null(False)
    kernels = scope.launches.select("class", "kind", "phase", "precision", "dur", known=is_known)
    return kernels.filter(IS_KERNEL & pl.col("class").is_in(MATRIX_CLASSES))


def _peak_by_precision(hardware: Hardware | None, given: float | None) -> pl.Expr:
    if given or not hardware:
        return pl.lit(given, pl.Float64)
    return pl.col("precision").replace_strict(hardware.tflops, default=None, return_dtype=pl.Float64)


def _model_flops(scope: Scope, options: Options, needed: pl.DataFrame, unknown_share: float | None) -> ModelFlops:
    """`needed` is the work of known FLOPs, without reruns and the optimizer's."""
    if options.flops_per_step:
        return ModelFlops(round(options.flops_per_step * scope.steps), "--flops-per-step")
    header = scope.linked.header
    # Only stated tokens count: of those that shapes show, not every one passes every parameter.
    params, tokens = options.params or header.parameters, options.tokens_per_step or header.tokens_per_step
    # With experts, most parameters sit out each token, so only the user can give their number.
    if params and tokens and (options.params or ((unknown_share or 0) > _MOST and not _has_experts(scope))):
        trained = params if options.params or header.trainable_parameters is None else header.trainable_parameters
        per_token = _FORWARD * params
        if _trains(scope):
            per_token += _INPUT_GRADIENT * params + _WEIGHT_GRADIENT * trained
        attention = _flops(needed.filter(pl.col("class") == "attention"))
        with_attention = "plus" if attention else "without"
        source = f"estimate: {per_token / params:.3g} × parameters × tokens, {with_attention} attention"
        return ModelFlops(round(per_token * tokens * scope.steps) + attention, source, is_estimate=True)
    if needed.height or (scope.linked.has_shapes and unknown_share is None):
        return _from_shapes(needed, unknown_share)
    return ModelFlops()


def _from_shapes(needed: pl.DataFrame, unknown_share: float | None) -> ModelFlops:
    bounded = needed.filter(pl.col("flops_low") < pl.col("flops_high"))
    hidden_masks = bounded["executed"].null_count()
    return ModelFlops(
        _flops(needed),
        "shapes, with attention estimated" if bounded.height else "shapes",
        is_from_shapes=True,
        low=_flops(needed, "flops_low"),
        high=None if unknown_share else _flops(needed, "flops_high"),
        has_packing=hidden_masks < bounded.height,
        has_hidden_mask=hidden_masks > 0,
    )


def _has_experts(scope: Scope) -> bool:
    return bool(scope.launches.select(((pl.col("purpose") == "routing") | pl.col("is_expert_kernel")).any()).item())


def _trains(scope: Scope) -> bool:
    ops = scope.in_steps(scope.linked.ops.select("step", "phase"))
    by_kernels = scope.launches.select((pl.col("is_backward_kernel") | pl.col("is_update_kernel")).any()).item()
    return bool(by_kernels or (ops["phase"] == "backward").any())


def _blended_peak(
    by_precision: dict[str | None, float], hardware: Hardware | None, given: float | None
) -> tuple[float | None, str | None]:
    """One peak that gives the same ideal time as each precision's FLOPs at that precision's peak, and its source."""
    if given:
        return given, f"{given:g} TFLOP/s from --peak-tflops"
    if not hardware or not by_precision:
        return None, None
    peaks = hardware.tflops
    times = {name: weight / peaks.get(name or "", peaks[_STAND_IN]) for name, weight in by_precision.items()}
    named = [_peak_of(hardware, name) for name, time in times.items() if time >= _WORTH_NAMING * sum(times.values())]
    caveat = f"; {hardware.caveat}" if hardware.caveat else ""
    peak = sum(by_precision.values()) / sum(times.values())
    return round(peak, 6), f"{hardware.name} dense peak: {', '.join(named)}{caveat}"


def _peak_of(hardware: Hardware, precision: str | None) -> str:
    if precision in hardware.tflops:
        return hardware.describe(precision)
    what = f"{precision}, which has none listed" if precision else "work of unknown precision"
    return f"{hardware.describe(_STAND_IN)} for {what}"
