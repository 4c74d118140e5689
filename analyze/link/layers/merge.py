"""Put together the layers that two sources found in different stretches of the work."""

from itertools import count
from typing import NamedTuple

import polars as pl

from analyze.link.layers.result import Layers
from analyze.model.indices import as_index, first_of, nullable, take
from analyze.model.layout import between_equals, look_up
from analyze.model.vocabulary import FROM_ORDER, PARTLY_INFERRED


class _Build(NamedTuple):
    """What two forward passes through one stack have in common."""

    depth: int
    has_fused_attention: bool
    width: int | None  # the commonest among its GEMMs

    def may_be(self, other: "_Build") -> bool:
        return self[:2] == other[:2] and (self.width == other.width or None in (self.width, other.width))


def merged(first: Layers, second: Layers, launches: pl.DataFrame) -> Layers:
    """A launch that both place stays with the first. The launches have `class` and `width`."""
    if second.source is None:
        return first
    if first.source is None:
        return second
    renamed = second.table.with_columns(pl.col("stack").replace(_stack_names(first, second, launches)))
    table = pl.concat([first.table, renamed]).unique(maintain_order=True)
    ids = renamed.join(table.with_row_index("layer_id"), on=table.columns, maintain_order="left")["layer_id"]
    spans = [nested.with_columns(layer_id=ids.gather(nested.spans["layer_id"])) for nested in second.spans]
    of_launches = first_of(first.of_launches, take(as_index(ids), second.of_launches))
    return Layers(table, [*first.spans, *spans], of_launches, _source(first.source, second.source), None)


def with_gaps_filled(layers: Layers, launches: pl.DataFrame) -> Layers:
    """Unexplained work between two kernels of one layer is in it too, as attention is between the pieces of a graph."""
    known = pl.when("graph").then(nullable(layers.of_launches))
    stretch = pl.struct("step", "phase").rle_id()
    work = launches.select("has_reference", "has_own_module", known=known, stretch=stretch)
    is_unexplained = ~pl.col("has_reference") & ~pl.col("has_own_module")
    between = work.select(pl.when(is_unexplained).then(between_equals("known", "stretch"))).to_series()
    return layers._replace(of_launches=first_of(layers.of_launches, as_index(between)))


def _source(first: str, second: str) -> str:
    if first == second or first.endswith(PARTLY_INFERRED) or FROM_ORDER not in (first, second):
        return first
    return (second if first == FROM_ORDER else first) + PARTLY_INFERRED


def _stack_names(first: Layers, second: Layers, launches: pl.DataFrame) -> dict[str, str]:
    """A stack that is built as one of the first's is that one, as when a graph decodes what eager code prefilled."""
    known = _builds(first, launches)
    names: dict[str, str] = {}
    are_paths = FROM_ORDER not in (first.source, second.source)
    for stack, build in _builds(second, launches).items():
        alike = [name for name, other in known.items() if build.may_be(other) and name not in names.values()]
        if are_paths and stack in known:
            names[stack] = stack
        elif len(alike) == 1:
            names[stack] = alike[0]
        else:
            spare = (stack if number == 0 else f"stack {number}" for number in count())
            names[stack] = next(name for name in spare if name not in known and name not in names.values())
    return names


def _builds(layers: Layers, launches: pl.DataFrame) -> dict[str, _Build]:
    work = launches.select("class", "width", layer_id=nullable(layers.of_launches))
    width = pl.col("width").filter((pl.col("class") == "gemm") & (pl.col("width") > 0)).mode().min()
    kinds = work.group_by(look_up(layers.table["stack"], "layer_id")).agg((pl.col("class") == "attention").any(), width)
    depths = layers.table.group_by("stack", maintain_order=True).len()
    rows = depths.join(kinds, on="stack", how="left", maintain_order="left").rows()
    return {stack: _Build(*build) for stack, *build in rows}
