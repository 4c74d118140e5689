"""Which GPUs do the work, and which process drives which."""

import polars as pl

from analyze.model.notices import Notice, notice
from analyze.model.words import duration

_STRAY_SHARE = 0.01  # of the busiest GPU's time; even a pipeline's lightest stage has far more


def stray_devices(gpu: pl.DataFrame) -> tuple[list[int], list[Notice]]:
    """GPUs with next to none of the work, as when every rank copies a number to GPU 0."""
    if gpu["device"].n_unique() == 1:
        return [], []
    times = gpu.group_by("device").agg(pl.col("dur").sum()).sort("device")
    strays = times.filter(pl.col("dur") < _STRAY_SHARE * pl.col("dur").max()).rows()
    listed = ", ".join(f"GPU {device} ({duration(time / 1000)})" for device, time in strays)
    notices = [notice("stray_device", f"Next to no work ran on {listed}.")] if strays else []
    return [device for device, _ in strays], notices


def process_of_devices(gpu: pl.DataFrame, launch_calls: pl.DataFrame) -> dict[int, int]:
    """Where ranks were merged and their correlation ids collide: the process whose launches fit each GPU's work.

    Ranks that run in step fit each other's GPUs as well as their own. Then they are paired in order.
    """
    if launch_calls.select("process", "correlation").unique()["correlation"].is_unique().all():
        return {}
    fits = (
        gpu.select("device", "correlation", "start")
        .join(launch_calls.select("process", "correlation", "launch_start"), on="correlation")
        .group_by("device", "process")
        .agg(fit=(pl.col("launch_start") <= pl.col("start")).sum())
        .sort("fit", "device", "process", descending=[True, False, False])
    )
    paired: dict[int, int] = {}
    for device, process, _ in fits.rows():
        if device not in paired and process not in paired.values():
            paired[device] = process
    is_one_to_one = len(paired) == gpu["device"].n_unique() == launch_calls["process"].n_unique()
    return paired if is_one_to_one else {}
