"""Choose the part of a trace that `analyze merge` copies."""

from functools import cache

import polars as pl

from analyze.analysis.scope import Scope
from analyze.model.excerpt import Cut, Span, TraceExcerpt, key_of

_LABELS = ("step", "phase", "module", "stack", "layer")


def excerpt_of(scope: Scope) -> TraceExcerpt:
    linked, is_cut = scope.linked, scope.options.steps is not None or scope.options.iterations is not None
    launches = scope.launches.select(
        "start", "correlation", linked.name(), "step", "phase", linked.module(), *linked.layer()
    )

    @cache  # kernels share their labels, which saves most of the memory
    def named(*values: object) -> dict[str, object]:
        return {name: value for name, value in zip(_LABELS, values, strict=True) if value is not None}

    labels = {key_of(*row[:3]): named(*row[3:]) for row in launches.iter_rows()}
    header = linked.header
    earlier_work = _earlier_work(scope.slots) if is_cut else header.earlier_work
    return TraceExcerpt(labels, _cut(scope) if is_cut else None, header.base_time_ns, earlier_work, header.is_cut)


def _earlier_work(slots: pl.DataFrame) -> list[Span]:
    firsts = slots.filter(pl.col("step").diff().ne_missing(1))
    return firsts.select("start", end=pl.max_horizontal("start", "slot_start")).rows()


def _cut(scope: Scope) -> Cut:
    runs = scope.slots.with_columns(run=pl.col("step") - pl.int_range(pl.len()))
    on_gpu = (
        scope.launches.drop_nulls("start").select("step", "start", "end").join(runs.select("step", "run"), on="step")
    )

    def spans(events: pl.DataFrame) -> list[tuple[int, int]]:
        return sorted(events.group_by("run").agg(pl.col("start").min(), pl.col("end").max()).drop("run").rows())

    correlations = pl.concat([scope.launches["correlation"], scope.in_steps(scope.linked.calls)["correlation"]])
    return Cut(spans(runs), spans(on_gpu), frozenset(correlations.filter(correlations > 0).unique()))
