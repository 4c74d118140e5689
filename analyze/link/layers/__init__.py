"""Which layer each piece of work belongs to. `find_layers` is the one way in."""

from typing import TYPE_CHECKING

import polars as pl

from analyze.link.context import Host
from analyze.link.layers.from_names import layers_from_matches, layers_from_modules, layers_from_pattern
from analyze.link.layers.merge import merged, with_gaps_filled
from analyze.link.layers.result import Layers
from analyze.model.indices import Mask, exists
from analyze.model.vocabulary import MATRIX_CLASSES
from analyze.names.rules import ClassRule

if TYPE_CHECKING:
    from analyze.link.graphs.matches import Matches


_WORTH_INFERRING = 0.05  # of matrix time; less than this outside the layers holds no stack that matters


def find_layers(
    host: Host, launches: pl.DataFrame, matches: "Matches | None", rules: list[ClassRule], pattern: str | None
) -> Layers:
    """By the user's pattern if there is one. Else by modules, and by the order of the work where none can be seen."""
    layers = layers_from_modules(host) if pattern is None else layers_from_pattern(host, pattern)
    if matches and matches.layer_source:
        matched = layers_from_matches(matches.launches, matches.layer_source)
        layers = with_gaps_filled(merged(matched, layers, launches.with_columns(width=0)), launches)
    rest = _unseen_work(launches, layers) if layers.source else None
    if pattern is not None or (layers.source and rest is None):
        return layers
    from analyze.link.layers.from_order import layers_from_order  # only now is it worth compiling its patterns

    inferred, widths = layers_from_order(host, launches, rest, rules)
    return merged(layers, inferred, launches.with_columns(width=widths)) if layers.source else inferred


def _unseen_work(launches: pl.DataFrame, layers: Layers) -> Mask | None:
    """Work with neither a layer nor a module of its own. None if there is too little."""
    work = launches.select("class", "dur", is_unseen=~pl.col("has_own_module") & pl.Series(~exists(layers.of_launches)))
    matrix = work.filter(pl.col("class").is_in(MATRIX_CLASSES))
    is_enough = matrix.select(pl.col("dur").filter("is_unseen").sum() > _WORTH_INFERRING * pl.col("dur").sum()).item()
    return work["is_unseen"].to_numpy() if is_enough else None
