"""A cause for every idle nanosecond."""

import numpy as np
import polars as pl

from analyze.analysis.common import LAUNCH_CALL_NS, LONGEST_DELAY_NS, largest_first, rank_in, share, total
from analyze.analysis.devices import DeviceActivity, activity_of
from analyze.analysis.metrics.waiting import SHORTEST_SILENCE_NS
from analyze.analysis.scope import Scope, once, once_for_steps
from analyze.model.indices import nullable, only_where
from analyze.model.intervals import Intervals
from analyze.model.layout import ID, NEVER, first_that_holds, look_up
from analyze.model.vocabulary import HOST_CAUSES, IDLE_CAUSES

_UNEXPLAINED_NS = 1_000_000  # no launch takes this long to reach an idle GPU
_SYNC_RETURN_NS = 50_000  # what it takes to come back from even a short sync and launch again
_LONGEST_GAPS = 20  # rows of that table; `gaps` has all
_PLACE = ("op", "module_id", "line")
_start, _end, _cause = pl.col("start"), pl.col("end"), pl.col("cause")


@once
def idle_pieces(scope: Scope) -> pl.DataFrame:
    """The idle time of all devices, cut where its cause changes.

    Columns: device, gap_start, gap_end, start, end, dur, cause, what, call_kind, op, module_id, line; `before` and
    `after`, the launches on each side of the gap; and the latter's `phase`, `launch_start` and `origin_time`.
    """
    if scope is not scope.whole:
        return steady_pieces(scope)
    stalls, launches = _stalls(scope).with_row_index("stall_id"), scope.linked.launches
    unrecorded = Intervals.of(scope.linked.unrecorded)
    devices = scope.devices or [activity_of(0, launches.with_row_index("launch_id"), Intervals.none())]
    # Text is wide, so the pieces are cut and sorted with ids in its place.
    parts = [_pieces(gpu, launches, stalls, unrecorded) for gpu in devices]
    of_stall = {name: look_up(stalls[name], "stall_id") for name in ("what", "call_kind", *_PLACE)}
    of_launch = {name: look_up(launches[name], "after") for name in ("phase", "launch_start", "origin_time", *_PLACE)}
    pieces = pl.concat(parts).with_columns(dur=_end - _start, what=of_stall["what"], call_kind=of_stall["call_kind"])
    from_stall = pl.col("what").is_not_null() & (_cause != "optimizer")
    place = {name: pl.when(from_stall).then(of_stall[name]).otherwise(of_launch[name]) for name in _PLACE}
    for name, column in (of_launch | place).items():  # one at a time, to bound the memory
        pieces = pieces.with_columns(column.alias(name))
    return pieces.drop("stall_id")


def _stalls(scope: Scope) -> pl.DataFrame:
    """A sync's effect lasts until the next launch, but no longer than the head start that the host gave up."""
    stalls = scope.linked.stalls
    launched = np.append(scope.linked.launches["launch_start"].drop_nulls().to_numpy(), NEVER)
    next_launch = pl.lit(pl.Series(launched[launched.searchsorted(stalls["end"].to_numpy())]))
    drained_until = pl.min_horizontal(next_launch, _end + pl.max_horizontal(_end - _start, _SYNC_RETURN_NS))
    stalls = stalls.with_columns(end=pl.when(_cause == "sync").then(drained_until).otherwise(_end))
    collectives = stalls.filter(_cause == "communication")
    if collectives.is_empty():
        return stalls
    waiting = scope.stalled("communication").frame()
    waiting = waiting.filter(_end - _start > SHORTEST_SILENCE_NS).join_asof(collectives.drop("end"), on="start")
    return pl.concat([stalls.filter(_cause != "communication"), waiting], how="diagonal")


def _pieces(gpu: DeviceActivity, launches: pl.DataFrame, stalls: pl.DataFrame, unrecorded: Intervals) -> pl.DataFrame:
    """Until the next work is issued, a gap is the host's doing; after that, the launch's."""
    gaps = _gaps(gpu).with_columns(look_up(launches[name], "after") for name in ("launch_start", "launch_end"))
    issued = pl.max_horizontal("launch_start", pl.min_horizontal("launch_end", "gap_end") - LAUNCH_CALL_NS)
    issued = pl.when(pl.col("launch_start").is_null()).then("gap_end").otherwise(issued).clip("gap_start", "gap_end")
    gaps = gaps.with_columns(issued=issued, orphan=pl.col("after").is_not_null() & pl.col("launch_start").is_null())
    gaps = gaps.drop("launch_start", "launch_end")

    waits_for_host = Intervals.of(gaps.select(start="gap_start", end="issued")) - unrecorded
    parts = [(gpu.idle & unrecorded).frame().with_columns(cause=pl.lit("unrecorded"), stall_id=pl.lit(None, ID))]
    present = set(stalls["cause"].unique())
    for cause in (cause for cause in HOST_CAUSES if cause in present):
        own = stalls.filter(_cause == cause)
        active, place = Intervals.of(own), own.select("start", "stall_id")
        parts.append((waits_for_host & active).frame().join_asof(place, on="start").with_columns(cause=pl.lit(cause)))
        waits_for_host -= active
    parts.append(waits_for_host.frame())
    has_dependencies = gpu.events["stream"].n_unique() > 1 or bool((stalls["cause"] == "stream_wait").any())
    waited = pl.col("gap_end") - pl.col("issued")
    why = first_that_holds(
        ((waited > LONGEST_DELAY_NS) & pl.col("before").is_not_null() & has_dependencies, "stream_wait"),
        (waited > _UNEXPLAINED_NS, "unrecorded"),  # though another device is busy
        otherwise="launch_latency",
    )
    queued = gaps.filter(pl.col("issued") < pl.col("gap_end")).select(start="issued", end="gap_end", cause=why)
    if unrecorded.length:
        queued = (Intervals.of(queued) - unrecorded).frame().join_asof(queued.drop("end"), on="start")
    pieces = pl.concat([*parts, queued], how="diagonal").sort("start")
    return (
        pieces.join_asof(gaps, left_on="start", right_on="gap_start")
        .with_columns(
            cause=_cause.fill_null(pl.when("orphan").then(pl.lit("unknown")).otherwise(pl.lit("host"))),
            device=pl.lit(gpu.device, pl.Int64),
        )
        .drop("issued", "orphan")
    )


def _gaps(gpu: DeviceActivity) -> pl.DataFrame:
    events, starts = gpu.events, gpu.events["start"].to_numpy()
    following = starts.searchsorted(gpu.idle.ends)
    last_to_end = events.select(pl.when(_end == _end.cum_max()).then("launch_id").forward_fill()).to_series()
    begun = starts.searchsorted(gpu.idle.starts)
    before = last_to_end.gather(nullable(only_where(begun > 0, begun - 1)))
    after = events["launch_id"].gather(nullable(only_where(following < len(starts), following)))
    return pl.DataFrame({"gap_start": gpu.idle.starts, "gap_end": gpu.idle.ends, "before": before, "after": after})


@once_for_steps
def steady_pieces(scope: Scope) -> pl.DataFrame:
    """Those of the working devices, with only their time inside the steps as `dur`, and without their gaps."""
    pieces = idle_pieces(scope.whole).drop("before", "after", "gap_start", "gap_end")
    inside = scope.window.within(pieces["start"].to_numpy(), pieces["end"].to_numpy())
    is_stray = pl.col("device").is_in(scope.linked.stray_devices)
    return pieces.with_columns(dur=inside).filter((pl.col("dur") > 0) & ~is_stray)


@once_for_steps
def _idle_by_cause(scope: Scope) -> dict[str, int]:
    return dict(steady_pieces(scope).group_by("cause").agg(pl.col("dur").sum()).rows())


def idle_ns(scope: Scope, *causes: str) -> int:
    """Inside the steps."""
    return sum(_idle_by_cause(scope).get(cause, 0) for cause in causes)


@once
def idle_table(scope: Scope) -> pl.DataFrame:
    causes = idle_pieces(scope).group_by("cause").agg(idle_ns=pl.col("dur").sum())
    causes = causes.with_columns(
        idle_share=share("idle_ns", total(causes, "idle_ns")),
        meaning=_cause.replace_strict(IDLE_CAUSES, return_dtype=pl.String),
    )
    return largest_first(causes, "idle_ns", ties=("cause",))


def idle_source_table(scope: Scope) -> pl.DataFrame:
    pieces = idle_pieces(scope)
    sources = (
        pieces.lazy()
        .group_by("cause", *_PLACE)
        .agg(idle_ns=pl.col("dur").sum(), occurrences=pl.len())
        .collect(engine="streaming")  # a slice at a time, to bound the memory
        .with_columns(scope.linked.module(), idle_share=share("idle_ns", total(pieces)))
    )
    return largest_first(sources, "idle_ns", ties=("cause", "op", "module", "line"))


def longest_gap_table(scope: Scope) -> pl.DataFrame:
    pieces = idle_pieces(scope)
    length = pl.col("gap_end") - pl.col("gap_start")
    shortest_shown = length.filter(_start == pl.col("gap_start")).top_k(_LONGEST_GAPS).min()
    return _gap_rows(scope, pieces.filter(length >= shortest_shown)).head(_LONGEST_GAPS)


def gap_table(scope: Scope) -> pl.DataFrame:
    return _gap_rows(scope, idle_pieces(scope))


def _gap_rows(scope: Scope, pieces: pl.DataFrame) -> pl.DataFrame:
    gap = ["device", "gap_start"]
    slots = scope.slots.select("step", "slot_end", gap_start="slot_start")
    # Sorting is slow on wide rows, so each gap's main piece is chosen among numbers alone.
    main = (
        pieces.select(*gap, "dur", kind=rank_in("cause", tuple(IDLE_CAUSES)))
        .with_row_index()
        .sort("gap_start", "device", pl.col("dur").sum().over(*gap, "kind"), "dur", "index")
        .unique(gap, keep="last", maintain_order=True)
    )
    gaps = (
        pieces[main["index"]]
        .join_asof(slots, on="gap_start")
        .with_columns(
            scope.linked.module(),
            *(look_up(scope.linked.launches["kernel"], side).alias(side) for side in ("before", "after")),
            step=pl.when(pl.col("gap_start") < pl.col("slot_end")).then("step"),
            device_id="device",
            call="what",
            start_ns=pl.col("gap_start") - scope.origin,
            dur_ns=pl.col("gap_end") - pl.col("gap_start"),
        )
    )
    return largest_first(gaps, "dur_ns", ties=("start_ns", "device"))
