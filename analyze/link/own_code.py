"""When the user's own code ran: each line of it from `capture`, or else each function from the stacks."""

import polars as pl

from analyze.model.forest import Forest
from analyze.model.linked import SOURCE_PLACE
from analyze.model.named import NamedTrace
from analyze.model.trace import SPANS
from analyze.names.lines import exact_places, function_places


def own_code(trace: NamedTrace) -> Forest:
    """Its spans have the columns of `SOURCE_PLACE` too."""
    is_exact = trace.lines.height > 0
    spans = trace.lines if is_exact else SPANS.select(trace.frames).filter(~trace.frames["is_library"])
    if is_exact:  # a thread that runs no op, such as a logger that sleeps, holds no step up
        spans = spans.filter(pl.col("thread").is_in(trace.ops["thread"].unique().implode()))
    if spans.is_empty():
        return Forest(spans.hstack(SOURCE_PLACE.from_rows([])))
    name_ids = spans["name_id"].unique()
    places = (exact_places if is_exact else function_places)(trace.names[name_ids])
    return Forest.of(spans.join(places.with_columns(name_id=pl.lit(name_ids)), on="name_id", maintain_order="left"))
