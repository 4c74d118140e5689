"""What limits the step."""

import polars as pl

from analyze.findings.evidence import HOST_SIDE, Evidence
from analyze.intervals import Intervals
from analyze.metrics.common import IS_KERNEL, total
from analyze.report.vocabulary import MATRIX_CLASSES
from analyze.words import percent

_ONE_STALL = 0.3  # of the step, for one kind of waiting to be the verdict
_ALL_STALLS = 0.45
# With no shapes, a matrix-vector kernel or a tile of 32 rows or fewer shows that the weights' traffic is the limit.
_THIN_KERNEL = r"(?i)gemv|wvsplitk|skinny|_(8|16|32)x\d+x\d+|_MT(\d+x(16|32)|(16|32)x\d+)x|^nvjet\w*?_\d+x(8|16|24|32)_"


def verdict(trace: Evidence, wall: pl.Series) -> tuple[str, str]:
    """The bound, and one sentence that says why."""
    scope = trace.scope
    if not scope.has_gpu:
        loading = trace.share(Intervals.of(trace.stalls("dataloader")).length)
        if loading >= _ONE_STALL:
            return "input", f"Input-bound: loading data takes {percent(loading)} of the step. There is no GPU work."
        return "host", "Host-bound: the trace has no GPU work."

    launches = scope.launches.with_columns(wall)
    transfers = total(launches.filter(~IS_KERNEL & pl.col("name").str.contains("HtoD|DtoH|Host")), "wall_ns")
    loading, on_streams = total(trace.idle("dataloader")), total(trace.idle("stream_wait"))
    comm = sum(line.exposed_comm.length for line in scope.timelines)
    fake = total(trace.idle(*HOST_SIDE)) * (1 - (1 if trace.host_scale is None else trace.host_scale))
    host = total(trace.pieces) - loading - on_streams * bool(comm) - fake
    whole = (scope.device_ns - fake) or 1
    waits = {"input": loading + transfers, "communication": comm + on_streams * bool(comm), "host": host}
    bound = max(waits, key=waits.__getitem__)
    if waits[bound] >= _ONE_STALL * whole or sum(waits.values()) >= _ALL_STALLS * whole:
        what = {
            "input": "waits for data to be loaded" if loading >= transfers else "waits for copies from the host",
            "communication": "does nothing but communicate",
            "host": "waits for the host",
        }[bound]
        step = "the step without the profiler (an estimate)" if fake > 0.02 * whole else "the step"
        return bound, f"{bound.capitalize()}-bound: the GPU {what} for {percent(waits[bound] / whole)} of {step}."

    busy = total(launches.filter(pl.col("class") != "communication"), "wall_ns") - transfers
    computing, guessed = _compute_limited(trace, launches)
    caveat = " Without shapes, this is inferred from kernel names." if 2 * guessed > busy else ""
    if 2 * computing >= busy:
        return "compute", f"Compute-bound: large matrix work takes {percent(computing / whole)} of the step.{caveat}"
    text = f"Memory-bound: kernels limited by memory bandwidth take {percent((busy - computing) / whole)} of the step."
    return "memory", text + caveat


def _compute_limited(trace: Evidence, launches: pl.DataFrame) -> tuple[int, int]:
    """Wall time of matrix work above the roofline's ridge, and of matrix work that only names could place."""
    hardware = trace.found.hardware
    bandwidth = pl.lit(hardware.rates["gbps"] if hardware else None, pl.Float64)
    # Half the ridge, since real kernels get closer to the memory's peak than to the tensor cores'.
    above_ridge = 2 * pl.col("executed") / pl.col("peak_tflops") / 1000 >= pl.col("bytes") / bandwidth
    matrix = launches.filter(pl.col("class").is_in(MATRIX_CLASSES)).join(
        trace.found.work.select("matrix_op", above_ridge=above_ridge), on="matrix_op", how="left"
    )
    computes = pl.col("above_ridge").fill_null(~pl.col("kernel").str.contains(_THIN_KERNEL))
    return total(matrix.filter(computes), "wall_ns"), total(matrix.filter(pl.col("above_ridge").is_null()), "wall_ns")
