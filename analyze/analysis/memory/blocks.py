"""The allocator's events as blocks: each is born at one position, and freed at a later one."""

import numpy as np
import polars as pl

from analyze.model.indices import Index, as_index, nullable
from analyze.model.layout import ID, Layout
from analyze.model.linked import MEMORY, Linked
from analyze.model.trace import CENSUS

BEFORE = -1  # the position at which blocks from before the recording are born
NOT_FREED = 1 << 40  # a position after all others
LARGEST_SLACK = 1 << 20  # the allocator hands out a cached block whole if no more than this would be left of it
BLOCKS = Layout(
    MEMORY.only("address", "start", "step", "phase", "layer_id", "op_id", "line"),
    CENSUS.only("bytes", "kind", "module", "holder", "dims", "dtype"),
    born=(pl.Int64, "the position of its allocation"),
    freed=(pl.Int64, "the first position at which it is gone"),
    own_bytes=(pl.Int64, "its tensor's, without the allocator's slack, where that is known"),
    run=(ID, "the forward and backward pass that it was made in or before, in `Passes`"),
    is_inferred=(pl.Boolean, "it is from before the recording, and no census names it"),
    has_weights_shape=(pl.Boolean, "its tensor has the shape of one of the model's weights, or the transpose"),
    is_kept=(pl.Boolean, "a census at a failure shows it to be left over from an earlier step"),
)
_PLACE = ("start", "step", "phase", "layer_id", "op_id", "line")


def paired(linked: Linked, rows: pl.Series) -> pl.DataFrame:
    """Of these rows of `Linked.memory`, in the order of birth.

    A block whose release went unrecorded ends when its address is used again.
    """
    address, change, position = pl.col("address"), pl.col("change"), pl.col("position")
    events = linked.memory.select(address, change)[rows].with_columns(position=pl.int_range(pl.len()))
    ordered = events.drop_nulls("address").sort("address", "position")
    next_use = pl.when(address == address.shift(-1)).then(position.shift(-1)).otherwise(NOT_FREED)
    made = ordered.with_columns(freed=next_use).filter(change > 0).select(address, "freed", born=position, bytes=change)
    older = ordered.filter(change < 0, address.ne_missing(address.shift()))
    older = older.select(address, freed=position, born=pl.lit(BEFORE, pl.Int64), bytes=-change)
    blocks = pl.concat([older, made]).sort("born", "freed")
    places = linked.memory.select(*_PLACE, "module_id", holder="op")[rows[nullable(as_index(blocks["born"]))]]
    return blocks.hstack(places.with_columns(linked.module()).drop("module_id"))


def as_blocks(*parts: pl.DataFrame) -> pl.DataFrame:
    """One table of `BLOCKS`. Unless a part says otherwise, its blocks are there from before to after the recording."""
    joined = pl.concat([BLOCKS.from_rows([]), *parts], how="diagonal_relaxed")
    filled = joined.with_columns(
        pl.col("born").fill_null(BEFORE),
        pl.col("freed").fill_null(NOT_FREED),
        pl.col("own_bytes").fill_null(pl.col("bytes")),
        pl.col("is_inferred", "is_kept", "has_weights_shape").fill_null(False),
    )
    return BLOCKS.select(filled).cast(BLOCKS.schema)


def is_live(position: float) -> pl.Expr:
    return (pl.col("born") <= position) & (pl.col("freed") > position)


def levels(blocks: pl.DataFrame, events: int) -> Index:
    """The bytes of these blocks before the first event and after each, so position `p` is at index `p + 1`."""
    changes, sizes = np.zeros(events + 2, dtype=np.int64), as_index(blocks["bytes"])
    np.add.at(changes, as_index(blocks["born"]) + 1, sizes)
    np.subtract.at(changes, np.minimum(as_index(blocks["freed"]), events) + 1, sizes)
    return np.cumsum(changes[:-1])
