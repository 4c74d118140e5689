"""Give a replayed graph's kernels their own times back, where ROCm's tracer has mixed them up.

It lists a graph's kernels in the right order, but can attach the times in another. A GEMM then seems to take 5 µs and
a copy 90, and layers seem to run out of order.
"""

import polars as pl
from msgspec.structs import replace

from analyze.model.notices import notice
from analyze.model.trace import Trace
from analyze.model.words import counted

_REPLAY = ("correlation", "device", "stream")
_TIMES = ("start", "end", "dur")
# Layers repeat, so a kernel's runs take about the same time. Chance cannot cut their scatter to this share.
_SCATTER_LEFT = 0.2
_FEWEST_RUNS = 4  # of the usual kernel in a replay; fewer show no scatter


def with_graph_times_in_order(trace: Trace) -> Trace:
    if not any(device.is_amd for device in trace.header.devices):
        return trace
    kernels = trace.gpu.with_row_index().filter(pl.col("kind") == "kernel", pl.col("correlation") > 0)
    kernels = kernels.select("index", "name_id", *_REPLAY, *_TIMES).drop_nulls()
    suspects = kernels.filter((pl.col("start").diff() < 0).any().over(_REPLAY))
    if suspects.is_empty():
        return trace
    both = suspects.with_columns(pl.col(_TIMES).sort_by("start").over(_REPLAY).name.prefix("new_"))
    both = both.with_columns(before=_scatter("dur"), after=_scatter("new_dur"), runs=pl.len().over(*_REPLAY, "name_id"))
    is_mixed_up = (pl.col("after").sum() < _SCATTER_LEFT * pl.col("before").sum()) & (
        pl.col("runs").median() >= _FEWEST_RUNS
    )
    repaired = both.filter(is_mixed_up.over(_REPLAY), pl.col("start") != pl.col("new_start"))
    if repaired.is_empty():
        return trace
    gpu = trace.gpu.with_columns(
        trace.gpu[name].clone().scatter(repaired["index"], repaired[f"new_{name}"]) for name in _TIMES
    )
    text = f"{counted(repaired.height, 'replayed kernel')} had the times of others in the same graph."
    return replace(trace, gpu=gpu, notices=[*trace.notices, notice("mixed_up_times", text)])


def _scatter(column: str) -> pl.Expr:
    """How far a kernel's time is from that of its namesakes in the replay, as a squared logarithm."""
    logarithm = pl.col(column).clip(1).log()
    return (logarithm - logarithm.mean().over(*_REPLAY, "name_id")) ** 2
