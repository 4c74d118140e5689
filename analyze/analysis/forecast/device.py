"""The same kernels on another GPU of the same maker."""

import polars as pl

from analyze.analysis.forecast.kernels import CLASS_OF, LAUNCHES, NS, Edit, EditOrder, changed
from analyze.analysis.forecast.speeds import peaks_of, streaming_ns, with_work_times
from analyze.costs.hardware import Hardware
from analyze.model import fitted
from analyze.model.vocabulary import MATRIX_CLASSES

USUAL_PRECISION = "bf16"  # of a matrix kernel that does not show its own
_HALF_AS_MANY_LANES = ("6.0", "7.0", "7.5", "8.0")  # 64 for fp32 in a multiprocessor, where the others have 128


def _core_speed(hardware: Hardware) -> float:
    """In proportion to its multiprocessors times their clock."""
    return hardware.tflops["fp32"] * (2 if hardware.capability in _HALF_AS_MANY_LANES else 1)


def scaled_to(traced: Hardware, target: Hardware) -> Edit:
    """Only as much of a kernel as its bytes explain follows the bandwidth. The rest follows the tensor cores' peak in
    matrix work, and the cores' speed in any other. The two parts overlap, and add as squares.
    """
    is_matrix, old, new = CLASS_OF.is_in(MATRIX_CLASSES), peaks_of(traced), peaks_of(target)
    peak_ratios = {precision: old[precision] / new[precision] for precision in old if precision in new}
    of_matrix = pl.col("precision").fill_null(USUAL_PRECISION).replace_strict(peak_ratios, default=1.0)
    of_cores = pl.when(is_matrix).then(of_matrix).otherwise(_core_speed(traced) / _core_speed(target))
    without_shapes = pl.when("is_thin_kernel").then(1).when(is_matrix).then(0).otherwise(fitted.USUAL_BANDWIDTH)
    working = (NS - fitted.KERNEL_FIXED_NS * LAUNCHES).clip(1)
    of_bytes = (streaming_ns(traced) / working).fill_null(without_shapes).clip(0, 1)
    factor = ((of_bytes * traced.gbps / target.gbps) ** 2 + (1 - of_bytes**2) * of_cores**2).sqrt()
    ns = with_work_times(factor)
    is_checked = traced.tflops == target.tflops
    gpu_range = fitted.SAME_DESIGN_RANGE if is_checked else fitted.OTHER_DESIGN_RANGE
    return Edit(EditOrder.DEVICE, "device", lambda table: changed(table, pl.col("is_on_device"), ns=ns), gpu_range)
