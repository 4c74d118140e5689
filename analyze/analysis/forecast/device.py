"""The same kernels on another GPU, by the roofline: each keeps its share of whichever peak limits it."""

import polars as pl

from analyze.analysis.forecast.kernels import CLASS_OF, Edit, Stage, changed
from analyze.analysis.forecast.speeds import peaks_of, with_work_times
from analyze.costs.hardware import Hardware
from analyze.costs.speeds import FLOPS_PER_NS
from analyze.model import fitted
from analyze.model.vocabulary import MATRIX_CLASSES

USUAL_PRECISION = "bf16"  # of a matrix kernel that does not show its own


def scaled_to(traced: Hardware, target: Hardware) -> Edit:
    """Communication and copies over the host's link take as long as they did."""
    precision = pl.col("precision").fill_null(USUAL_PRECISION)

    def least_time(hardware: Hardware) -> pl.Expr:
        """For work of unknown size, only in proportion: large matrix work computes, and all else moves bytes."""
        peak = precision.replace_strict(peaks_of(hardware), default=None, return_dtype=pl.Float64) * FLOPS_PER_NS
        computes = CLASS_OF.is_in(MATRIX_CLASSES) & ~pl.col("is_thin_kernel")
        return (
            pl.when(pl.col("executed") > 0)
            .then(pl.max_horizontal(pl.col("executed") / peak, pl.col("moved") / hardware.gbps))
            .when(computes)
            .then(1 / peak)
            .otherwise(1 / hardware.gbps)
        )

    ns = with_work_times((least_time(target) / least_time(traced)).fill_null(1))
    return Edit(Stage.DEVICE, "device", lambda table: changed(table, pl.col("is_on_device"), ns=ns), fitted.GPU_RANGE)
