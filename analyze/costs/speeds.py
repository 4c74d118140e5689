"""What an op's time says where its shapes and its name leave two readings."""

import polars as pl

from analyze.costs.hardware import Hardware

FLOPS_PER_NS = 1000  # at 1 TFLOP/s
ABOVE_RATED_CLOCK = 1.2  # GeForce cards reach 1.16 times their rated peak
_CAUSAL_SHARE = 0.5  # of the pairs that MFU counts


def _outruns(flops: pl.Expr, peak_tflops: pl.Expr | float) -> pl.Expr:
    return ((pl.col("gpu_ns") > 0) & (flops > pl.col("gpu_ns") * FLOPS_PER_NS * peak_tflops)).fill_null(False)


def with_tf32_templates(work: pl.DataFrame, hardware: Hardware | None) -> pl.DataFrame:
    """A template's name does not show TF32. One switch allows it for the whole job, so any sign of it counts."""
    is_open = pl.col("is_generated") & (pl.col("precision") == "fp32")
    shows_it = (pl.col("precision") == "tf32") & (pl.col("class") == "gemm")  # convolutions have their own switch
    if hardware and "fp32" in hardware.tflops and "tf32" in hardware.tflops:
        shows_it |= is_open & _outruns(pl.col("executed"), ABOVE_RATED_CLOCK * hardware.tflops["fp32"])
    return work.with_columns(precision=pl.when(is_open & shows_it.any()).then(pl.lit("tf32")).otherwise("precision"))


def without_refuted_counts(work: pl.DataFrame, hardware: Hardware | None) -> pl.DataFrame:
    """Where shapes are only an upper bound, work that would beat the peak did far less than they show.

    Attention too fast even for a causal mask has a window or documents, and such a template got slices of its buffers.
    """
    if hardware is None:
        return work
    peak = pl.col("precision").replace_strict(hardware.tflops, default=None, return_dtype=pl.Float64)
    is_refuted = pl.col("executed").is_null() & _outruns(_CAUSAL_SHARE * pl.col("flops"), peak)
    is_product = pl.col("is_generated") & (pl.col("class") == "gemm")
    is_refuted |= is_product & _outruns(pl.col("executed"), ABOVE_RATED_CLOCK * peak)
    costs = pl.col("flops", "flops_low", "flops_high", "executed", "bytes")
    return work.with_columns(pl.when(~is_refuted).then(costs))
