"""The same kernels on another GPU, by the roofline: each keeps its share of whichever peak limits it."""

import difflib

import polars as pl

from analyze.analysis.common import IS_COMMUNICATION
from analyze.analysis.metrics.utilization import utilization
from analyze.analysis.replay.changes import Change, beyond_fixed_cost
from analyze.analysis.replay.work import step_work
from analyze.analysis.scope import Scope
from analyze.costs.hardware import Hardware, catalogue, identify
from analyze.costs.speeds import FLOPS_PER_NS
from analyze.model.errors import AnalyzeError, UnreadableError
from analyze.model.header import Device
from analyze.model.vocabulary import HOST_COPIES, MATRIX_CLASSES

# What work runs in on a GPU that lacks its precision.
_FALLBACKS = {"fp4": "fp8", "fp8": "bf16", "int8": "fp16", "bf16": "fp16", "tf32": "fp32", "fp16": "fp32"}
USUAL_PRECISION = "bf16"  # of a matrix kernel that does not show its own
_USUAL_FORM = "SXM"  # what a bare "H100" means to most
_MAKERS = {"NVIDIA", "GEFORCE", "TESLA", "AMD", "INSTINCT", "INTEL"}


def named_device(name: str) -> Hardware:
    """By its name in the hardware table, by words that only one entry has, or as a trace names it."""
    words = _words(name)
    exact = [entry for entry in catalogue() if _words(entry.name) in (words, words | {_USUAL_FORM})]
    fitting = exact or [entry for entry in catalogue() if words and words <= _words(entry.name)]
    if len(fitting) == 1:
        return fitting[0]
    if not fitting and (as_reported := _as_reported(name)):
        return as_reported
    names = [entry.name for entry in catalogue()]
    close = [entry.name for entry in fitting] or difflib.get_close_matches(name.upper(), names) or names
    problem = "fits several GPUs" if fitting else "is not in the hardware table"
    raise AnalyzeError(f"--device {name} {problem}. Use one of: {', '.join(close)}.")


def _as_reported(name: str) -> Hardware | None:
    """A name alone may leave several entries, of which its memory size identifies one."""
    sizes = [
        int(word.removesuffix("GB")) for word in _words(name) if word.removesuffix("GB").isdecimal() and "GB" in word
    ]
    return identify(Device(name=name, memory_bytes=sizes[0] << 30 if sizes else None))


def _words(name: str) -> set[str]:
    return set("".join(letter if letter.isalnum() else " " for letter in name.upper()).split()) - _MAKERS


def peaks_of(hardware: Hardware) -> dict[str, float]:
    """With those of the precisions that it lacks, at the rate of the one that would stand in."""
    peaks = dict(hardware.tflops)
    for _ in _FALLBACKS:
        peaks = {lacking: peaks[other] for lacking, other in _FALLBACKS.items() if other in peaks} | peaks
    return peaks


def on_device(scope: Scope, target: Hardware, recasts: dict[str, str]) -> Change:
    """Communication and copies over the host's link take as long as they did."""
    usage = utilization(scope)
    traced = usage.hardware
    if traced is None:
        raise UnreadableError(
            f"--device scales from the peaks of the GPU that ran, and those of {usage.device or 'this trace'} "
            "are unknown. Scale its work yourself, as in --gpu class:gemm=0.5."
        )
    work = usage.work.select(
        "matrix_op", executed=pl.coalesce("executed", "flops"), moved="bytes", op_precision="precision"
    )
    launches = step_work(scope).launches.join(work, on="matrix_op", how="left", maintain_order="left")
    precision = pl.coalesce("op_precision", "precision", pl.lit(USUAL_PRECISION)).replace(recasts)

    def least_time(hardware: Hardware) -> pl.Expr:
        """For work of unknown size, only in proportion: large matrix work computes, and all else moves bytes."""
        peak = precision.replace_strict(peaks_of(hardware), default=None, return_dtype=pl.Float64) * FLOPS_PER_NS
        computes = pl.col("class").is_in(MATRIX_CLASSES) & ~pl.col("is_thin_kernel")
        return (
            pl.when(pl.col("executed") > 0)
            .then(pl.max_horizontal(pl.col("executed") / peak, pl.col("moved") / hardware.gbps))
            .when(computes)
            .then(1 / peak)
            .otherwise(1 / hardware.gbps)
        )

    ratio = (least_time(target) / least_time(traced)).fill_null(1)
    is_on_device = ~IS_COMMUNICATION & ~pl.col("direction").is_in([*HOST_COPIES, "peer"]).fill_null(False)
    return beyond_fixed_cost(launches.filter(is_on_device), ratio)
