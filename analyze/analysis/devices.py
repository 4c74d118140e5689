"""What each GPU did when."""

from typing import NamedTuple

import polars as pl

from analyze.analysis.common import IS_COMMUNICATION, IS_COMPUTE, IS_KERNEL, share, summable
from analyze.model.intervals import Intervals
from analyze.model.layout import in_order

# Few and narrow, since sorting copies them. The rest is found by `launch_id`, the row in `Linked.launches`.
_ON_DEVICE = ("device", "stream", "start", "end", "kind", "class", "phase", "exchange_id", "launch_start")


class DeviceActivity(NamedTuple):
    """One device within a window."""

    device: int
    events: pl.DataFrame  # all that have a time, by start, whichever step launched them
    busy: Intervals
    idle: Intervals
    compute: Intervals  # a kernel other than a collective runs
    comm: Intervals
    exposed_comm: Intervals
    overlap: Intervals  # several events run at once

    def within(self, window: Intervals) -> "DeviceActivity":
        times = (self.busy, self.idle, self.compute, self.comm, self.exposed_comm, self.overlap)
        return DeviceActivity(self.device, self.events, *(time & window for time in times))


def device_activities(launches: pl.DataFrame, window: Intervals) -> list[DeviceActivity]:
    """`window` holds all of the launches' work."""
    events = launches[_ON_DEVICE].with_row_index("launch_id")
    return [activity_of(device, events.filter(device=device), window) for device in sorted(events["device"].unique())]


def activity_of(device: int, events: pl.DataFrame, window: Intervals) -> DeviceActivity:
    events = in_order(events.drop_nulls("start"), "start", "end")
    work = events.select("start", "end", "class", "kind")
    busy = Intervals.of(events)
    compute, comm = Intervals.of(work.filter(IS_COMPUTE)), Intervals.of(work.filter(IS_COMMUNICATION))
    earlier_end = pl.col("end").cum_max().shift(fill_value=0)
    overlap = Intervals.of(events.select("start", end=pl.min_horizontal("end", earlier_end)))
    return DeviceActivity(device, events, busy, window - busy, compute, comm, comm - compute, overlap)


def wall_times(launches: pl.DataFrame, devices: list[DeviceActivity]) -> pl.Series:
    """Each GPU event's part of busy time, so that overlapping work is not counted twice.

    Kernels that compute share the time in which any of them runs; collectives, and then copies, get what is exposed.
    """
    compute = sum(gpu.compute.length for gpu in devices)
    exposed = sum(gpu.exposed_comm.length for gpu in devices)
    copies = sum(gpu.busy.length for gpu in devices) - compute - exposed
    dur = pl.col("dur")

    def part_of(wall_ns: int, which: pl.Expr) -> pl.Expr:
        return pl.when(which).then(dur) * share(pl.lit(wall_ns, pl.Int64), dur.filter(which).sum())

    weight = pl.sum_horizontal(
        part_of(compute, IS_COMPUTE),
        part_of(exposed, IS_COMMUNICATION),
        part_of(copies, ~IS_KERNEL & ~IS_COMMUNICATION),
    )
    return launches.select(wall_ns=summable(weight)).to_series()
