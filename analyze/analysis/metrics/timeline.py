"""Busy, idle and overlap per device and per step, and what the host did meanwhile."""

import polars as pl

from analyze.analysis.common import BLOCKS_HOST, IS_MODEL_WORK, IS_RERUN, LAUNCH_TOTALS, largest_first, share
from analyze.analysis.metrics.rates import kernel_efficiency
from analyze.analysis.metrics.utilization import utilization
from analyze.analysis.scope import Scope, once
from analyze.model.intervals import Intervals
from analyze.model.linked import PHASE
from analyze.model.vocabulary import PHASES

_TIMES = ("gpu_busy_ns", "gpu_idle_ns", "stream_overlap_ns", "host_overlap_ns", "comm_ns", "exposed_comm_ns")
_wait = (pl.col("start") - pl.col("launch_start")).clip(0)
# Kernels of a graph wait for each other, not for their launch.
LAUNCH_LATENCY = _wait.filter((pl.col("launch_start") >= pl.col("end").cum_max().shift()) & ~pl.col("graph"))


@once
def _device_times(scope: Scope) -> list[dict[str, Intervals]]:
    return [
        {
            "gpu_busy_ns": gpu.busy,
            "gpu_idle_ns": gpu.idle,
            "stream_overlap_ns": gpu.overlap,
            "host_overlap_ns": gpu.busy - scope.blocked,
            "compute_ns": gpu.compute,
            "comm_ns": gpu.comm,
            "exposed_comm_ns": gpu.exposed_comm,
        }
        for gpu in scope.devices
    ]


def device_table(scope: Scope) -> pl.DataFrame:
    waits = (
        scope.launches.select("device", "start", "end", "launch_start", "graph")
        .sort("start")
        .group_by(device_id="device")
        .agg(launch_latency_ns=LAUNCH_LATENCY.median(), queue_wait_ns=_wait.median())
    )
    lengths = {name: [times[name].length for times in _device_times(scope)] for name in (*_TIMES, "compute_ns")}
    table = pl.DataFrame({"device_id": [gpu.device for gpu in scope.devices], **lengths}).cast(pl.Int64)
    table = table.join(waits, on="device_id", how="left", maintain_order="left")
    return table.with_columns(gpu_idle_share=share("gpu_idle_ns", scope.window.length))


def step_table(scope: Scope) -> pl.DataFrame:
    usage, flops = utilization(scope), pl.col("flops").cast(pl.Float64)
    work = usage.work.group_by("step").agg(
        kernel_efficiency(),
        needed_flops=pl.when(flops.count() > 0).then(flops.filter(IS_MODEL_WORK).sum()),
        rerun_flops=flops.filter(IS_RERUN).sum(),
    )
    table = pl.concat([scope.slots, scope.slots.clear(1)]).with_columns(  # the last row is for time outside steps
        wall_ns=scope.by_step(scope.window),
        host_blocked_ns=scope.by_step(scope.blocked),
        **{name: sum(scope.by_step(times[name]) for times in _device_times(scope)) for name in _TIMES},
    )
    for sums in (scope.launches.group_by("step").agg(**LAUNCH_TOTALS), work):
        table = table.join(sums, on="step", how="left", nulls_equal=True, maintain_order="left")
    reruns = pl.col("rerun_flops").fill_null(0) if usage.recompute_flops is not None else pl.lit(None, pl.Float64)
    if usage.model.is_from_shapes:
        model = pl.col("needed_flops")
    else:
        each = None if usage.model.count is None else usage.model.count / scope.steps
        model = pl.when(pl.col("step").is_not_null()).then(pl.lit(each, pl.Float64))
    working = sum(gpu.device not in scope.linked.stray_devices for gpu in scope.devices)
    per_flop = pl.lit(usage.share_of_peak(1, max(working, 1)), pl.Float64)
    return (
        table.with_columns(
            pl.col("launches", "gpu_ns").fill_null(0),
            pl.col(_TIMES).cast(pl.Int64),
            start_ns=pl.col("slot_start") - scope.origin,
            host_ns=pl.col("end") - pl.col("start"),
            model_flops=model,
            mfu=share(model * per_flop, pl.col("wall_ns")),
            hfu=share((model + reruns) * per_flop, pl.col("wall_ns")),
        )
    ).filter(pl.col("step").is_not_null() | (pl.col("wall_ns") + pl.col("launches") > 0))


def blocked_table(scope: Scope) -> pl.DataFrame:
    stalls = scope.stalls.filter(BLOCKS_HOST)
    inside = scope.window.within(stalls["start"].to_numpy(), stalls["end"].to_numpy())
    table = (
        stalls.with_columns(scope.linked.module(), call="what", blocked_ns=inside)
        .filter(pl.col("blocked_ns") > 0)
        .group_by("call", "op", "module", "line")
        .agg(pl.col("blocked_ns").sum(), calls=pl.len())
    )
    return largest_first(table, "blocked_ns", ties=("call", "op", "module", "line"))


def host_timeline(scope: Scope) -> pl.DataFrame:
    reruns = scope.linked.reruns.select("start", "end", phase=pl.lit("recompute", PHASE))
    ops = pl.concat([scope.outermost_ops, reruns])
    loading = Intervals.of(scope.linked.stalls.filter(pl.col("cause") == "dataloader")) & scope.window
    activities = {"blocked": scope.blocked, "dataloader": loading - scope.blocked}
    taken = scope.blocked | loading
    for phase in PHASES:
        activities[phase] = (Intervals.of(ops.filter(pl.col("phase") == phase)) & scope.window) - taken
    activities["backward"] -= activities["recompute"]
    spans = pl.concat(span.frame().with_columns(activity=pl.lit(name)) for name, span in activities.items())
    return spans.sort("start", "activity").with_columns(
        start_ns=pl.col("start") - scope.origin, dur_ns=pl.col("end") - pl.col("start")
    )
