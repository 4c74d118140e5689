"""How long work takes on a GPU, from its FLOPs and bytes. Null where those or the peaks are unknown."""

import polars as pl

from analyze.analysis.common import IS_GEMM
from analyze.analysis.metrics.rates import at_peak
from analyze.costs.hardware import Hardware
from analyze.costs.speeds import FLOPS_PER_NS
from analyze.model import fitted

# A GEMM with odd dimensions counts as slowed by them only if nothing else explains its time.
LARGE_GEMM_NS = 20_000  # at the peak; a shorter one is mostly fixed cost
_COMPUTE_BOUND_INTENSITY = 400  # FLOPs a byte: above the ridge of current GPUs, so bandwidth is no excuse
_SLOW_EFFICIENCY = 0.3  # under half of what is attainable
# What work runs in on a GPU that lacks its precision.
_FALLBACKS = {"fp4": "fp8", "fp8": "bf16", "int8": "fp16", "bf16": "fp16", "tf32": "fp32", "fp16": "fp32"}
_ns, _executed, _moved = pl.col("ns"), pl.col("executed"), pl.col("moved")

# Of launches with their op's costs.
_IS_LARGE = (at_peak("executed") > LARGE_GEMM_NS) & (_executed > _COMPUTE_BOUND_INTENSITY * _moved)
_SAYS_SO = pl.col("is_unaligned_kernel") & pl.col("aligned").ne_missing(True)
_LOOKS_SO = ~pl.col("aligned") & _IS_LARGE & (at_peak("executed") < _SLOW_EFFICIENCY * pl.col("dur"))
_USES_TENSOR_CORES = pl.coalesce("op_precision", "precision").is_in(["bf16", "fp16", "tf32"])
IS_MISALIGNED = (IS_GEMM & _USES_TENSOR_CORES & (_SAYS_SO | _LOOKS_SO)).fill_null(False)


def peaks_of(hardware: Hardware) -> dict[str, float]:
    """With those of the precisions that it lacks, at the rate of the one that would stand in."""
    peaks = dict(hardware.tflops)
    for _ in _FALLBACKS:
        peaks = {lacking: peaks[other] for lacking, other in _FALLBACKS.items() if other in peaks} | peaks
    return peaks


def computing_ns(hardware: Hardware | None, precision: pl.Expr | None = None) -> pl.Expr:
    """At the peak of the row's precision, or of this one."""
    peaks = peaks_of(hardware) if hardware else {}
    precision = pl.col("precision") if precision is None else precision
    return _executed / (precision.replace_strict(peaks, default=None, return_dtype=pl.Float64) * FLOPS_PER_NS)


def streaming_ns(hardware: Hardware | None, moved: pl.Expr = _moved) -> pl.Expr:
    """At the peak bandwidth."""
    return moved / pl.lit(hardware.gbps if hardware else None, pl.Float64)


def copying_ns(hardware: Hardware | None) -> pl.Expr:
    """A good kernel that only moves the row's bytes."""
    return fitted.KERNEL_FIXED_NS + streaming_ns(hardware) / fitted.ATTAINABLE_BANDWIDTH


def library_ns(kind: str, computing: pl.Expr, streaming: pl.Expr) -> pl.Expr:
    """A library's kernel for such work. Its arithmetic and its traffic overlap only in part."""
    fixed_ns, multiple = fitted.LIBRARY_KERNELS[kind]
    fixed = fixed_ns if kind == "gemm" else fixed_ns * pl.col("op_share")  # an RNN's one op launches hundreds of GEMMs
    return fixed + multiple * (computing**2 + streaming**2).sqrt()


def with_work_times(factor: pl.Expr | float) -> pl.Expr:
    """A kernel's time with more or less to do. Its fixed cost stays."""
    fixed = pl.min_horizontal(_ns, fitted.KERNEL_FIXED_NS * pl.col("launches"))
    return fixed + (_ns - fixed) * factor
