"""Join GPU events to the calls that launched them, and say where that cannot be trusted."""

import polars as pl

from analyze.link.devices import process_of_devices
from analyze.model.layout import in_order, look_up
from analyze.model.notices import Notice, notice
from analyze.model.vocabulary import KERNEL_LAUNCHES, LAUNCHING_CALLS
from analyze.model.words import counted, duration, percent

_CLOCK_SLACK_NS = 1000  # old traces round to whole microseconds
_start, _correlation, _kind = pl.col("start"), pl.col("correlation"), pl.col("kind")
IS_JOBS_KERNEL = (_kind == "kernel") & ~pl.col("is_copy_kernel")  # and not the driver's way to copy or fill


def join_launches(
    gpu: pl.DataFrame, calls: pl.DataFrame, processes: pl.Series
) -> tuple[pl.DataFrame, pl.DataFrame, list[Notice]]:
    """GPU events in launch order, with `call_id`, `thread`, `launch_start`, `launch_end` and `graph`.

    The calls get `is_lost`.
    """
    may_launch = _kind.is_in(LAUNCHING_CALLS).fill_null(False)
    candidates = (
        calls.filter(_correlation > 0)
        .filter(may_launch | ~_correlation.is_in(_correlation.filter(may_launch).implode()))
        .select(
            "correlation", "call_id", "thread", graph=_kind == "graph_launch", launch_start="start", launch_end="end"
        )
        .sort("launch_start", "thread")
    )
    keys, repeats = ["correlation"], candidates.clear()
    if candidates["correlation"].n_unique() < candidates.height:
        # An id is unique within its process. Which process that is for a GPU event matters only if ranks were merged.
        candidates = candidates.with_columns(look_up(processes, "thread"))
        if owners := process_of_devices(gpu, candidates):
            gpu = gpu.with_columns(process=pl.col("device").replace_strict(owners, return_dtype=processes.dtype))
            keys.append("process")
        repeats = candidates.filter(pl.len().over(keys) > 1)
    ambiguous = gpu.join(repeats, on=keys, how="semi") if repeats.height else repeats
    joined = (gpu.join(repeats, on=keys, how="anti") if ambiguous.height else gpu).join(candidates, on=keys, how="left")
    if ambiguous.height:
        joined = pl.concat([joined, _join_repeats(ambiguous, repeats, keys).select(joined.columns)])
    joined = joined.with_columns(pl.col("graph").fill_null(False))
    launches = in_order(joined, "launch_start", "start", "device", "stream", "dur", "correlation", "name")
    calls = calls.with_columns(is_lost=pl.col("call_id").is_in(_lost_launches(launches, calls).implode()))
    return launches, calls, _link_notices(launches, calls, ambiguous.height)


def _join_repeats(gpu: pl.DataFrame, calls: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    """A repeated id means the last launch before the event; clocks can be off, so failing that, the first."""
    is_first = pl.col("launch_start") == pl.col("launch_start").min().over(keys)
    calls = calls.with_columns(at=pl.when(is_first).then(0).otherwise("launch_start")).sort("at")
    events = gpu.with_columns(at=_start.fill_null(0)).sort("at")
    return events.join_asof(calls, on="at", by=keys, check_sortedness=False)


def _link_notices(launches: pl.DataFrame, calls: pl.DataFrame, ambiguous: int) -> list[Notice]:
    # One call can start several kernels (a graph, a batch of copies); the same id twice from a kernel launch cannot.
    single = calls["call_id"].filter(calls["kind"] == "kernel_launch")
    is_orphan = pl.col("launch_start").is_null()
    counts = launches.select(
        shared=pl.col("call_id")
        .filter((_kind == "kernel") & pl.col("call_id").is_in(single.implode()))
        .is_duplicated()
        .sum(),
        zero=(is_orphan & (_correlation <= 0)).sum(),
        orphans=is_orphan.sum(),
        orphan_ns=pl.col("dur").filter(is_orphan).sum(),
        early=(_start + _CLOCK_SLACK_NS < pl.col("launch_start")).sum(),
    ).row(0, named=True)

    notices = []
    if untrusted := max(ambiguous, counts["shared"]) + counts["zero"]:
        text = f"{counted(untrusted, 'GPU event')} with a zero or repeated correlation id."
        notices.append(notice("duplicate_correlation", text))
    if orphans := counts["orphans"]:
        text = f"{counted(orphans, 'GPU event')} ({duration(counts['orphan_ns'] / 1000)}) with no launch record."
        notices.append(notice("missing_launch", text))
    if early := counts["early"]:
        notices.append(notice("kernel_before_launch", f"{counted(early, 'GPU event')} that start before their launch."))
    if lost := int(calls["is_lost"].sum()):
        notices.append(notice("missing_kernel", f"{counted(lost, 'launch', 'launches')} with no kernel."))
    return notices


def replay_notices(launches: pl.DataFrame) -> list[Notice]:
    """Needs `has_reference`. A stray memset in a graph whose kernels are all known is not worth a warning."""
    if not launches["graph"].any():
        return []
    replayed = launches.select("graph", "has_reference", "kind", "is_copy_kernel", "dur").filter("graph")
    unknown = replayed.filter(~pl.col("has_reference"))
    if unknown.height == replayed.height:
        return [notice("graph_replay", f"{counted(unknown.height, 'GPU event')} replayed from graphs.")]
    if unknown.filter(IS_JOBS_KERNEL).is_empty():
        return []
    share = percent(int(unknown["dur"].sum()) / (int(replayed["dur"].sum()) or 1))
    text = f"{counted(unknown.height, 'GPU event')}, {share} of replayed time, found no match."
    return [notice("graph_replay", text)]


def _lost_launches(launches: pl.DataFrame, calls: pl.DataFrame) -> pl.Series:
    lost = calls.filter(
        _kind.is_in(KERNEL_LAUNCHES),
        _correlation > 0,
        ~_correlation.is_in(launches["correlation"].implode()),
    )
    if lost.is_empty():
        return lost["call_id"]
    lost = _outside_captures(lost.select("call_id", "thread", "start", "end").sort("start"), calls)
    # A driver call inside a runtime call is the same launch, and only one of them has the kernel's id.
    found = launches.select("thread", "launch_start", "launch_end").drop_nulls()
    overlaps = ((pl.col("launch_start") < pl.col("end")) & (pl.col("launch_end") > _start)).fill_null(False)
    for side in ("backward", "forward"):
        neighbours = lost.join_asof(
            found, left_on="start", right_on="launch_start", by="thread", strategy=side, check_sortedness=False
        )
        lost = neighbours.filter(~overlaps).select("call_id", "thread", "start", "end")
    return lost["call_id"]


def _outside_captures(lost: pl.DataFrame, calls: pl.DataFrame) -> pl.DataFrame:
    """Launches run nothing while a graph is captured."""
    edges = calls.filter(_kind.is_in(["begin_capture", "end_capture"]))
    edges = edges.select("start", opens=_kind == "begin_capture").sort("start")
    starts_inside = edges.height > 0 and not edges["opens"][0]
    return lost.join_asof(edges, on="start").filter(~pl.col("opens").fill_null(starts_inside))
