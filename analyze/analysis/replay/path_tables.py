"""The critical path by what is on it: class and module on the GPU, activity and module on the host."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from analyze.analysis.common import LONGEST_DELAY_NS, largest_first, outer_join, share, summable
from analyze.analysis.replay.changes import Change, Variants
from analyze.analysis.replay.model import step_model
from analyze.analysis.replay.network import Network
from analyze.analysis.replay.path import critical_path
from analyze.analysis.replay.path_labels import gpu_labels, host_cuts, host_labels, wait_labels
from analyze.analysis.scope import Scope, once_for_steps

_SAME_STEP = 0.03  # a steady round within this share of the step is scaled to it
_ROUNDING_NS = 1
_KIND = ["side", "activity"]
_ROW = [*_KIND, "module"]
_AS_TEXT = pl.Schema(dict.fromkeys(_KIND, pl.String))


class Paths:
    """The paths of one step: as traced, without the profiler, and after some changes."""

    def __init__(self, scope: Scope, changes: Sequence[Change] = ()) -> None:
        model = step_model(scope)
        self._scope, self._model, self._changes = scope, model, changes
        graph = model.graph
        self._network = Network(graph, every_event=True)
        cuts = host_cuts(scope, graph)
        self._variants = Variants(graph, changes, [*cuts.times, model.own_shares.starts])
        self._labels = pl.concat([host_labels(self._variants, cuts), gpu_labels(scope, graph)])
        self._unprofiled = self._rows(self._spans(with_slack=False), model.unprofiled_ns)

    def as_traced(self) -> tuple[pl.DataFrame, pl.DataFrame]:
        """The table, and the spans for a timeline."""
        spans = self._spans(is_traced=True)
        timed = spans.select(*_KIND, "start", "end", is_on_path=pl.col("on") > 0)
        return self._table(spans, self._model.traced_ns), timed

    def after_changes(self, step_ns: float) -> pl.DataFrame:
        return self._table(self._spans(changes=self._changes), step_ns)

    def _spans(self, is_traced: bool = False, changes: Sequence[Change] = (), with_slack: bool = True) -> pl.DataFrame:
        """Every piece of host time, event and delay, with its time `on` and `off` the path, and its `slack`."""
        variants, graph = self._variants, self._model.graph
        work = variants.work if is_traced else variants.work * self._model.own_shares.at(variants.starts)
        durations = variants.durations(work, changes)
        path = critical_path(self._network, graph, durations, with_slack)
        moment = graph.moments.searchsorted(variants.starts, side="right")
        time = np.concatenate([variants.host_work(work, changes), durations.gpu])
        on = time * np.concatenate([path.host[moment], path.gpu])
        slack = np.concatenate([path.host_slack[moment], path.gpu_slack])
        return pl.concat([self._labels.with_columns(on=on, off=time - on, slack=slack), wait_labels(graph, path)])

    def _table(self, spans: pl.DataFrame, step_ns: float) -> pl.DataFrame:
        """With the unprofiled step beside it, whose path can differ."""
        unprofiled = self._unprofiled.select(*_ROW, unprofiled_ns="per_step_ns")
        table = outer_join(_ROW, self._rows(spans, step_ns), unprofiled)
        table = table.with_columns(pl.col("unprofiled_ns", "per_step_ns", "off_path_ns").fill_null(0))
        step_share = share("per_step_ns", step_ns).round(9)  # in older polars, later digits vary with the threads
        return largest_first(table.with_columns(step_share=step_share), "per_step_ns", "off_path_ns", ties=(*_ROW,))

    def _rows(self, spans: pl.DataFrame, step_ns: float) -> pl.DataFrame:
        """Like layers share a row."""
        slack = pl.when(pl.col("off") > 0).then(pl.col("slack").clip(0))
        rows = (
            spans.with_columns(summable(pl.col("on", "off")), slack=slack)
            .group_by(*_KIND, "module_id")
            .agg(pl.col("on", "off").sum(), pl.col("slack").min())
            .group_by(*_KIND, self._scope.linked.module("generic_path").alias("module"))
            .agg(per_step_ns=pl.col("on").sum(), off_path_ns=pl.col("off").sum(), slack_ns=pl.col("slack").min())
            .cast(_AS_TEXT)
            .filter((pl.col("per_step_ns") != 0) | (pl.col("off_path_ns") > 0))
        )
        return _in_step(rows, self._model.graph.sample.weight, step_ns)


@once_for_steps
def _as_traced(scope: Scope) -> tuple[pl.DataFrame, pl.DataFrame]:
    return Paths(scope).as_traced()


def critical_path_table(scope: Scope) -> pl.DataFrame:
    return _as_traced(scope)[0]


def path_timeline(scope: Scope) -> pl.DataFrame:
    return _timeline(_as_traced(scope)[1], scope.origin)


def _in_step(rows: pl.DataFrame, weight: float, step_ns: float) -> pl.DataFrame:
    """A traced step that began with an empty queue is longer than a steady one. That much gets a row of its own."""
    steady_ns = float(rows["per_step_ns"].sum()) * weight
    rest = step_ns - steady_ns if steady_ns < (1 - _SAME_STEP) * step_ns else 0
    scale = weight * (step_ns - rest) / steady_ns if steady_ns else weight
    rows = rows.with_columns(summable(pl.col("per_step_ns", "off_path_ns") * scale))
    if rest > _ROUNDING_NS:
        row = pl.DataFrame({"side": ["wait"], "activity": ["not_steady"], "per_step_ns": [rest], "off_path_ns": [0.0]})
        rows = pl.concat([rows, row], how="diagonal")
    return rows


def _timeline(spans: pl.DataFrame, origin: int) -> pl.DataFrame:
    """Neighbours of one kind are joined. The gaps between kernels, a microsecond each, go with them."""
    on_path = spans.filter("is_on_path", pl.col("activity") != "between_kernels").sort("start")
    is_apart = pl.col("start") - pl.col("end").shift() > LONGEST_DELAY_NS
    stretch = pl.struct(_KIND).rle_id() + is_apart.fill_null(False).cum_sum()
    return (
        on_path.group_by(stretch.alias("stretch"), maintain_order=True)
        .agg(pl.col(*_KIND, "start").first(), pl.col("end").max())
        .cast(_AS_TEXT)
        .with_columns(start_ns=pl.col("start") - origin, dur_ns=pl.col("end") - pl.col("start"))
    )
