"""A trace's layers, however they were detected."""

from typing import NamedTuple

import polars as pl

from analyze.link.context import Host, Moments
from analyze.model.forest import Forest
from analyze.model.indices import Index, as_index, first_of, no_rows, take


class Layers(NamedTuple):
    table: pl.DataFrame  # `LAYERS`; a layer's id is its row
    spans: list[Forest]  # the host's time in each layer, with `layer_id`; one for each source, the best first
    of_launches: Index
    source: str | None  # None if there are no layers...
    why_none: str | None  # ...and then the reason, for people


def layers_at(spans: list[Forest], host: Host, moments: Moments) -> Index:
    found = no_rows(len(moments.time))
    for nested in spans:
        owner = host.owner(nested, moments, host.modules.reruns_inherit)
        found = first_of(found, take(as_index(nested.spans["layer_id"]), owner))
    return found
