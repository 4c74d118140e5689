"""The critical path by what is on it: class and module on the GPU, activity and module on the host."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from analyze.analysis.common import largest_first, share
from analyze.analysis.replay.changes import Change, HostShares, Variants
from analyze.analysis.replay.graph import StepGraph
from analyze.analysis.replay.path import CriticalPath, critical_path
from analyze.analysis.replay.queues import LONGEST_DELAY_NS, Floats
from analyze.analysis.scope import Scope
from analyze.model.indices import Index, as_index, nullable, only_where
from analyze.model.intervals import Intervals

# The first that applies wins, as for idle time.
_HOST_STALLS = ("dataloader", "compile", "allocator", "profiler", "sync", "optimizer", "communication")
_PAUSE_NS = 2_000_000  # no op takes this long to reach its launch, so the time is not that op's
_SAME_STEP = 0.03  # a steady round within this share of the step is scaled to it
_ROUNDING_NS = 1
_PART = ("side", "activity", "module")


@dataclass(frozen=True)
class PathTables:
    parts: pl.DataFrame  # by side, activity and module
    totals: pl.DataFrame  # by side and activity
    timeline: pl.DataFrame  # when the path's work ran in the trace


def path_tables(
    scope: Scope, graph: StepGraph, step_ns: float, own: HostShares | None = None, changes: Sequence[Change] = ()
) -> PathTables:
    """The rows add up to `step_ns`. With `own`, the profiler's time is left out."""
    stalls = {cause: time for cause in _HOST_STALLS if (time := scope.stalled(cause)).length}
    owners = _owners(scope, graph)
    cuts = [as_index(owners["until"]), *(bound for spans in stalls.values() for bound in (spans.starts, spans.ends))]
    variants = Variants(graph, changes, [*cuts, *([own.starts] if own else [])])
    work = variants.work * own.at(variants.starts) if own else variants.work
    durations = variants.durations(work, changes)
    path = critical_path(graph, durations)
    spans = pl.concat(
        [
            _host_spans(variants, variants.host_work(work, changes), path, owners, stalls),
            *_gpu_spans(scope, graph, durations.gpu, path),
        ]
    )
    parts = _in_step(_summed(scope, spans), graph.sample.weight, step_ns)
    totals = parts.group_by("side", "activity").agg(
        pl.col("per_step_ns", "off_path_ns", "step_share").sum(), pl.col("slack_ns").min()
    )
    return PathTables(
        largest_first(parts, "per_step_ns", "off_path_ns", ties=_PART),
        largest_first(totals, "per_step_ns", "off_path_ns", ties=_PART[:2]),
        _timeline(scope, spans),
    )


def _owners(scope: Scope, graph: StepGraph) -> pl.DataFrame:
    """The host's time `until` a launch is that launch's; with no GPU, that of the op that ends then."""
    if len(graph.queues):
        order = graph.queues.order
        launches = scope.launches.select("phase", "module_id")[graph.queues.launch[order]]
        return launches.with_columns(until=graph.queues.issued[order], busy_from=graph.queues.issued[order])
    ops = scope.linked.ops.select("phase", "module_id", until="end", busy_from="start")[scope.ops.roots]
    return ops.filter(pl.col("until").is_between(graph.sample.host_start, graph.sample.host_end)).sort("until")


def _host_spans(
    variants: Variants, work: Floats, path: CriticalPath, owners: pl.DataFrame, stalls: dict[str, Intervals]
) -> pl.DataFrame:
    starts, until = variants.starts, as_index(owners["until"])
    owner = until.searchsorted(starts, side="right")
    activity = pl.Series([None] * len(starts), dtype=pl.String)
    for cause, spans in reversed(stalls.items()):
        activity = activity.scatter(np.flatnonzero(spans.contains(starts)), cause)
    is_free = activity.is_null().to_numpy()
    is_lead = is_free & (starts < np.append(as_index(owners["busy_from"]), variants.bounds[-1])[owner])
    is_pause = np.bincount(owner, variants.work * is_lead, len(until) + 1)[owner] > _PAUSE_NS
    owner_rows = nullable(only_where(is_free & ~(is_pause & is_lead) & (owner < len(until)), owner))
    phase = owners["phase"].cast(pl.String).gather(owner_rows).fill_null("other")
    moment = variants.graph.moments.searchsorted(starts, side="right")
    return _spans(
        "host",
        activity.fill_null(phase).scatter(np.flatnonzero(is_pause & is_lead), "pause"),
        owners["module_id"].gather(owner_rows),
        (starts, variants.ends),
        work * path.host[moment],
        work * (1 - path.host[moment]),
        path.host_slack[moment],
    )


def _gpu_spans(scope: Scope, graph: StepGraph, dur: Floats, path: CriticalPath) -> list[pl.DataFrame]:
    queues = graph.queues
    launches = scope.launches.select(pl.col("class").cast(pl.String), "module_id")[queues.launch]
    times = queues.start, queues.end
    work = _spans(
        "gpu", launches["class"], launches["module_id"], times, dur * path.gpu, dur * (1 - path.gpu), path.gpu_slack
    )
    late = np.flatnonzero(path.delay)
    delay, start = path.delay[late], queues.start[late]
    why = np.select([delay > LONGEST_DELAY_NS, path.after_launch[late] != 0], [0, 1], 2)
    activity = pl.Series(["unknown", "launch_latency", "between_kernels"]).gather(why)
    times = start - delay.astype(np.int64), start
    return [work, _spans("wait", activity, launches["module_id"].clear(len(late)), times, delay, 0 * delay, 0 * delay)]


def _spans(
    side: str,
    activity: pl.Series,
    module_id: pl.Series,
    times: tuple[Index, Index],
    on: Floats,
    off: Floats,
    slack: Floats,
) -> pl.DataFrame:
    columns = {"activity": activity, "module_id": module_id, "start": times[0], "end": times[1]}
    return pl.DataFrame({**columns, "on": on, "off": off, "slack": slack}).with_columns(side=pl.lit(side))


def _summed(scope: Scope, spans: pl.DataFrame) -> pl.DataFrame:
    """Like layers share a row."""
    slack = pl.col("slack").filter(pl.col("off") > 0).min().clip(0)
    return (
        spans.with_columns(module=scope.linked.module("generic_path"))
        .group_by(_PART)
        .agg(per_step_ns=pl.col("on").sum(), off_path_ns=pl.col("off").sum(), slack_ns=slack)
        .filter((pl.col("per_step_ns") != 0) | (pl.col("off_path_ns") > 0))
    )


def _in_step(parts: pl.DataFrame, weight: float, step_ns: float) -> pl.DataFrame:
    """A traced step that began with an empty queue is longer than a steady one. That much gets a row of its own."""
    steady_ns = float(parts["per_step_ns"].sum()) * weight
    rest = step_ns - steady_ns if steady_ns < (1 - _SAME_STEP) * step_ns else 0
    scale = weight * (step_ns - rest) / steady_ns if steady_ns else weight
    parts = parts.with_columns(pl.col("per_step_ns", "off_path_ns") * scale)
    if rest > _ROUNDING_NS:
        row = pl.DataFrame({"side": ["wait"], "activity": ["not_steady"], "per_step_ns": [rest], "off_path_ns": [0.0]})
        parts = pl.concat([parts, row], how="diagonal")
    return parts.with_columns(step_share=share("per_step_ns", step_ns))


def _timeline(scope: Scope, spans: pl.DataFrame) -> pl.DataFrame:
    """Neighbours of one kind are joined. The gaps between kernels, a microsecond each, go with them."""
    on_path = spans.filter(pl.col("on") > 0, pl.col("activity") != "between_kernels").sort("start")
    is_apart = pl.col("start") - pl.col("end").shift() > LONGEST_DELAY_NS
    stretch = pl.struct("side", "activity").rle_id() + is_apart.fill_null(False).cum_sum()
    return (
        on_path.group_by(stretch.alias("stretch"), maintain_order=True)
        .agg(pl.col("side", "activity", "start").first(), pl.col("end").max())
        .with_columns(start_ns=pl.col("start") - scope.origin, dur_ns=pl.col("end") - pl.col("start"))
    )
