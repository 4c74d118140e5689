"""Layers that ranges or stack frames name."""

import polars as pl

from analyze.link.context import Host
from analyze.link.layers.result import Layers, layers_at
from analyze.link.modules.tree import DEFAULT_STACK
from analyze.model.forest import Forest
from analyze.model.indices import as_index, no_rows
from analyze.model.layout import Layout
from analyze.model.linked import LAYERS
from analyze.model.trace import SPANS
from analyze.model.vocabulary import FROM_LAYER_PATTERN
from analyze.names.ranges import layers_by_pattern

_LAYER_OF_NAME = Layout(SPANS.only("name_id"), LAYERS)


def layers_from_pattern(host: Host, pattern: str) -> Layers:
    """Names that differ in more than the index are stacks of their own."""
    trace = host.trace
    spans = pl.concat([SPANS.select(trace.ranges), SPANS.select(trace.frames.filter("is_module"))])
    name_ids = spans["name_id"].unique()
    places = layers_by_pattern(trace.names.gather(name_ids), pattern)
    matched = _LAYER_OF_NAME.from_rows(
        (name_id, place[0] or DEFAULT_STACK, place[1]) for name_id, place in zip(name_ids, places, strict=True) if place
    )
    if matched.is_empty():
        return _none(host, "no range matches the pattern")
    return _from_spans(host, spans.join(matched, on="name_id"), FROM_LAYER_PATTERN)


def layers_from_modules(host: Host) -> Layers:
    modules = host.modules
    if not modules.table["layer"].count():
        return _none(host, "no module repeats")
    places = modules.table.select("stack", "layer").with_row_index("module_id")
    spans = modules.calls.spans.join(places, on="module_id", maintain_order="left")
    return _from_spans(host, spans, modules.source)


def layers_from_matches(matched: pl.DataFrame, source: str) -> Layers:
    """`matched` has a `stack` and `layer` for each launch."""
    table, placed = _numbered(LAYERS.select(matched).with_row_index("start"))
    return Layers(table, [], as_index(placed["layer_id"]), source, None)


def _numbered(places: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The layers, with stacks listed as they first ran; and the places with their `layer_id`."""
    table = (
        places.drop_nulls("layer")
        .group_by("stack", "layer")
        .agg(pl.col("start").min())
        .sort(pl.col("start").min().over("stack"), "stack", "layer")
        .drop("start")
    )
    ids = table.with_row_index("layer_id")
    return table, places.join(ids, on=["stack", "layer"], how="left", maintain_order="left")


def _none(host: Host, why: str) -> Layers:
    return Layers(LAYERS.from_rows([]), [], no_rows(len(host.launched.time)), None, why)


def _from_spans(host: Host, spans: pl.DataFrame, source: str | None) -> Layers:
    table, spans = _numbered(spans)
    nested = [Forest.of(spans.select("thread", "start", "end", "layer_id"))]
    return Layers(table, nested, layers_at(nested, host, host.launched), source, None)
