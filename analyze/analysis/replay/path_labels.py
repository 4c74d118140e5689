"""What each stretch of the graph is: `side`, `activity` and `module_id`, with its `start` and `end` in the trace."""

import numpy as np
import polars as pl
from msgspec import Struct

from analyze.analysis.common import LONGEST_DELAY_NS
from analyze.analysis.replay.changes import Variants
from analyze.analysis.replay.graph import StepGraph
from analyze.analysis.replay.path import CriticalPath
from analyze.analysis.scope import Scope
from analyze.model.fitted import PAUSE_NS
from analyze.model.indices import Index, as_index, nullable, only_where
from analyze.model.intervals import Intervals
from analyze.model.layout import ID
from analyze.model.vocabulary import CLASSES, HOST_CAUSES, PHASES

_WAITS = ("unknown", "launch_latency", "between_kernels")
# There is a label for each event, and as text it would take sixteen times the memory.
_SIDE = pl.Enum(["host", "gpu", "wait"])
_ACTIVITY = pl.Enum(sorted({*HOST_CAUSES, *PHASES, "pause", *CLASSES, *_WAITS}))


class HostCuts(Struct, frozen=True):
    """Where the host's activity changes."""

    stalls: dict[str, Intervals]  # by cause
    # The host's time `until` a launch is that launch's. With no GPU, it is that of the op that is `busy_from` before.
    owners: pl.DataFrame

    @property
    def times(self) -> list[Index]:
        bounds = (bound for spans in self.stalls.values() for bound in (spans.starts, spans.ends))
        return [as_index(self.owners["until"]), as_index(self.owners["busy_from"]), *bounds]


def host_cuts(scope: Scope, graph: StepGraph) -> HostCuts:
    present = set(scope.linked.stalls["cause"].unique())
    stalls = {cause: scope.stalled(cause) for cause in HOST_CAUSES if cause in present}
    if len(graph.queues):
        order = graph.queues.order
        launches, issued = scope.launches.select("phase", "module_id"), graph.queues.issued[order]
        return HostCuts(stalls, launches[graph.queues.launch[order]].with_columns(until=issued, busy_from=issued))
    ops = scope.linked.ops.select("phase", "module_id", until="end", busy_from="start")[scope.ops.roots]
    is_in_sample = pl.col("until").is_between(graph.sample.host_start, graph.sample.host_end)
    return HostCuts(stalls, ops.filter(is_in_sample).sort("until"))


def host_labels(variants: Variants, cuts: HostCuts) -> pl.DataFrame:
    """One row for each piece."""
    starts, owners = variants.starts, cuts.owners
    activity = pl.repeat(None, len(starts), dtype=pl.String, eager=True)
    for cause, spans in reversed(cuts.stalls.items()):
        activity = activity.scatter(np.flatnonzero(spans.contains(starts)), cause)
    is_free = activity.is_null().to_numpy()
    owner = as_index(owners["until"]).searchsorted(starts, side="right")
    is_lead = is_free & (starts < np.append(as_index(owners["busy_from"]), variants.bounds[-1])[owner])
    is_pause = is_lead & (np.bincount(owner, variants.work * is_lead, owners.height + 1)[owner] > PAUSE_NS)
    rows = nullable(only_where(is_free & ~is_pause & (owner < owners.height), owner))
    phase = owners["phase"].gather(rows).cast(pl.String).fill_null("other")
    activity = activity.fill_null(phase).scatter(np.flatnonzero(is_pause), "pause")
    return _labels("host", activity, owners["module_id"].gather(rows), starts, variants.ends)


def gpu_labels(scope: Scope, graph: StepGraph) -> pl.DataFrame:
    """One row for each event."""
    queues = graph.queues
    launches = scope.launches.select("class", "module_id")[queues.launch]
    return _labels("gpu", launches["class"], launches["module_id"], queues.start, queues.end)


def wait_labels(graph: StepGraph, path: CriticalPath) -> pl.DataFrame:
    """One row for each delay on the path, with its time there as `on`."""
    late = np.flatnonzero(path.delay)
    delay, end = path.delay[late], graph.queues.start[late]
    why = np.select([delay > LONGEST_DELAY_NS, path.after_launch[late] != 0], [0, 1], 2)
    activity = pl.Series(_WAITS, dtype=_ACTIVITY).gather(why)
    no_module = pl.repeat(None, len(late), dtype=ID, eager=True)
    labels = _labels("wait", activity, no_module, end - delay.astype(np.int64), end)
    return labels.with_columns(on=delay, off=0.0, slack=0.0)


def _labels(side: str, activity: pl.Series, module_id: pl.Series, start: Index, end: Index) -> pl.DataFrame:
    columns = {"activity": activity.cast(_ACTIVITY), "module_id": module_id, "start": start, "end": end}
    return pl.DataFrame(columns).with_columns(side=pl.lit(side, _SIDE))
