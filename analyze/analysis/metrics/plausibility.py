"""A last guard: figures that cannot be right get a warning with the likely cause."""

import polars as pl

from analyze.analysis.metrics.rates import at_peak
from analyze.analysis.metrics.utilization import Utilization, utilization
from analyze.analysis.scope import Scope
from analyze.costs.speeds import ABOVE_RATED_CLOCK
from analyze.model.notices import Notice, notice
from analyze.model.options import Options
from analyze.model.words import number, percent

_LOWEST_MFU = 1e-6  # even a tiny model decoding one token at a time reaches more
_HIGHEST_PEAK_TFLOPS = 50_000  # several times any GPU's, in any precision
_FAR_BELOW_SHAPES = 0.1  # a user's count may leave out attention or padding, but not nine tenths of what shapes show
_UNITS = {
    "params": "the number of parameters, such as 7e9",
    "tokens_per_step": "the number of tokens that this rank takes in a step",
    "flops_per_step": "FLOPs for one step of this rank, such as 3e14",
    "peak_tflops": "TFLOP/s for one GPU, such as 989",
}


def plausibility_notices(scope: Scope) -> list[Notice]:
    usage, options = utilization(scope), scope.options
    mfu = usage.share_of_peak(usage.model.count, scope.available_ns)
    if too_fast := _faster_than_peak(scope, usage, options):
        return [too_fast]
    least = usage.share_of_peak(usage.model.low, scope.available_ns) if usage.model.is_from_shapes else mfu
    if least is not None and least > 1:
        cause = _given(options) or "Causal attention counts in full, and GeForce cards run above their rated clock."
        return [notice("above_peak", f"MFU is {percent(mfu)}. {cause}")]
    if (options.peak_tflops or 0) > _HIGHEST_PEAK_TFLOPS:
        return [notice("implausible_option", f"No GPU has such a peak. {_given(options, 'peak_tflops')}")]
    count_options = ("flops_per_step",) if options.flops_per_step else ("params", "tokens_per_step")
    if usage.model.is_from_shapes or not usage.model.count or not (given := _given(options, *count_options)):
        return []
    if usage.model.count < _FAR_BELOW_SHAPES * usage.flops_from_shapes:
        times = number(round(usage.flops_from_shapes / usage.model.count))
        return [notice("implausible_option", f"The trace's shapes alone show {times} times as many FLOPs. {given}")]
    if mfu is not None and mfu < _LOWEST_MFU:
        return [notice("implausible_option", f"MFU is only {mfu:.1g}. {given}")]
    return []


def _faster_than_peak(scope: Scope, usage: Utilization, options: Options) -> Notice | None:
    """Calls of one op and shape count together, so that one rounded duration does not."""
    least = at_peak("executed") * pl.col("flops_low") / pl.col("flops").clip(1)  # an estimate may just be too high
    ops = (
        usage.work.filter(pl.col("gpu_ns") > 0)
        .group_by("op", "inputs_id", "precision", "class")
        .agg(speed=least.sum() / pl.col("gpu_ns").sum())
        .filter(pl.col("speed") > ABOVE_RATED_CLOCK)
    )
    if ops.is_empty():
        return None
    worst = ops.with_columns(scope.shapes()).sort("speed", "op", "shapes", descending=True).row(0, named=True)
    if options.peak_tflops:
        cause = _given(options, "peak_tflops")
    elif worst["class"] == "attention":
        cause = "It likely skips keys that a mask, padding or a window hides, which its shapes do not show."
    else:
        cause = (
            "It likely ran in a lower precision or on less data than its inputs show, as for sparse, quantised, "
            "sharded or padded tensors. If not, pass the GPU's peak with --peak-tflops."
        )
    what = f"{worst['op']} on {worst['shapes']} runs at {worst['speed']:.3g} times the {worst['precision']} peak."
    return notice("above_peak", f"{what} {cause}")


def _given(options: Options, *names: str) -> str:
    """Sentences on what these options, or all, should be. Empty if none was given."""
    values = {name: getattr(options, name) for name in names or _UNITS}
    return " ".join(
        f"--{name.replace('_', '-')} is {value:g}; it takes {_UNITS[name]}." for name, value in values.items() if value
    )
