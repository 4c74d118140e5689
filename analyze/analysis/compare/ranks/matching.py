"""Find each collective on all of its ranks, and each send's receive.

A *line* is a run of messages that its ranks go through in the same order: one operation in one group, or all that one
rank sends to another.
"""

import numpy as np
import polars as pl

from analyze.model.indices import Index, as_index
from analyze.model.layout import ID
from analyze.model.vocabulary import NEED_ALL_RANKS, POINT_TO_POINT

OF_LINE = ("line", "is_send", "is_receive", "ends_together", "has_one_size", "is_counted_alike", "has_unknown_peers")
_AGREEING_CLOCKS_NS = 100_000  # ends this close together are those of the same collective
_LONGEST_SHIFT = 200  # collectives by which recordings can be apart, if their clocks do not show it
_COMPARED = 500  # collectives; enough to distinguish one shift from the next
_FEWEST_COMPARED = 3
_AS_EVEN = 2  # times the least scatter; such shifts cannot be distinguished by it
_ONE_SIZE = ("all_reduce", "all_gather", "reduce_scatter")  # on all of their ranks
_CLOCK_DOUBT_NS = 1_000_000  # aligned clocks are never this far apart
_PAIR = 2
_operation, _rank, _peer = pl.col("operation"), pl.col("rank"), pl.col("peer")


def lines_of(channels: pl.DataFrame) -> pl.DataFrame:
    """Adds `line`, null for what cannot be matched, and the columns of `OF_LINE`.

    The channels need their trace's `rank` and `cycle`.
    """
    sends, receives = _operation == "send", _operation == "receive"
    is_single = sends | receives
    keys = {
        "sender": pl.when(sends).then(_rank).when(receives).then(_peer),
        "receiver": pl.when(sends).then(_peer).when(receives).then(_rank),
        "what": pl.when(~is_single).then(_operation),
    }
    channels = channels.with_columns(**keys, is_send=sends, is_receive=receives).with_row_index("line")
    line = pl.col("line").cast(ID).min().over("cycle", "group", *keys)
    fits_group = (pl.col("id").n_unique().over("line") <= pl.col("group_size")).fill_null(True)
    return (
        channels.with_columns(line=pl.when(~is_single | (_rank.is_not_null() & _peer.is_not_null())).then(line))
        .with_columns(
            ends_together=_operation.is_in(NEED_ALL_RANKS) & pl.col("is_known_group") & fits_group,
            has_one_size=_operation.is_in(_ONE_SIZE),
            has_unknown_peers=(_operation == "send_and_receive") & pl.col("group_size").ne_missing(_PAIR),
            # Older releases of torch count sends and receives too, which each rank has its own number of.
            is_counted_alike=~_operation.is_in(POINT_TO_POINT).any().over("cycle", "group"),
        )
        .drop(*keys)
    )


def matched(messages: pl.DataFrame) -> pl.DataFrame:
    """Adds `match`, which the messages of one collective share. It is null for those that only one trace has.

    The messages need `id`, `slot`, `has_steps` and the columns of `lines_of`.
    """
    sequence, own = pl.col("sequence"), ("line", "id")
    messages = _split_by_size(_without_uneven_lines(messages))
    is_numbered = sequence.is_not_null() & pl.col("is_counted_alike") & sequence.is_unique().over(own)
    messages = messages.with_columns(is_numbered=is_numbered).with_columns(pl.col("is_numbered").all().over("line"))
    messages = messages.with_columns(
        run=pl.when(~pl.col("is_numbered")).then("slot"),
        place=pl.when("is_numbered").then(sequence).otherwise(pl.int_range(pl.len()).over(*own, "slot")),
    )
    messages = messages.join(_shifts(messages), on=["line", "run", "id"], how="left", maintain_order="left")
    messages = messages.with_columns(pl.col("place") + pl.col("shift").fill_null(0)).with_row_index("match")
    key = ("line", "run", "place")
    is_shared = pl.col("line").is_not_null() & (pl.len().over(key) > 1)
    match = pl.when(is_shared).then(pl.col("match").cast(ID).min().over(key))
    return messages.with_columns(match=match).drop("is_numbered", "is_counted_alike", "sequence", "shift", *key)


def _without_uneven_lines(messages: pl.DataFrame) -> pl.DataFrame:
    """Sends and receives with no peer go by their order only if all ranks make as many, as in a ring or all-to-all.

    A pipeline's stages do not, and there the order would pair ranks that never met.
    """
    counted = messages.with_columns(count=pl.len().over("line", "slot", "id"))
    is_uneven = pl.col("has_unknown_peers") & (pl.col("count").n_unique().over("line", "slot") > 1)
    return counted.with_columns(line=pl.when(~is_uneven).then("line")).drop("count")


def _split_by_size(messages: pl.DataFrame) -> pl.DataFrame:
    """Each size gets a line of its own, so that one lost record cannot pair collectives of different sizes."""
    size = pl.col("message_bytes")
    sized = messages.with_columns(
        size=pl.when(pl.col("has_one_size") & size.is_not_null().all().over("line")).then(size)
    )
    line = pl.when(pl.col("line").is_not_null()).then(pl.col("row").cast(ID).min().over("line", "size"))
    return sized.with_row_index("row").with_columns(line=line).drop("row", "size", "has_one_size")


def without_impossible(messages: pl.DataFrame) -> pl.DataFrame:
    """Undoes matches that end on one rank before they begin on another. Times must be on one clock."""
    apart = (pl.col("start").max() - pl.col("end").min()).over("match")
    return messages.with_columns(match=pl.when(~pl.col("ends_together") | (apart <= _CLOCK_DOUBT_NS)).then("match"))


def _shifts(messages: pl.DataFrame) -> pl.DataFrame:
    """Where recordings need not begin with the same collective, how far each is ahead of the longest."""
    run = ("line", "run")
    counts = messages.drop_nulls(run).group_by(*run, "id").agg(pl.col("has_steps").first(), count=pl.len())
    is_unsure = (pl.col("count").n_unique() > 1) | (~pl.col("has_steps").all() & (pl.len() > 1))
    unsure = counts.filter(is_unsure.over(run))
    ends = messages.join(unsure, on=[*run, "id"], how="semi", maintain_order="left").group_by(*run, "id").agg("end")
    rows = []
    for (line, slot), traces in ends.sort(-pl.col("end").list.len().cast(pl.Int64), "id").group_by(run):
        longest = as_index(traces["end"][0])
        for key, own in zip(traces["id"][1:], traces["end"][1:], strict=True):
            rows.append((line, slot, key, best_shift(longest, as_index(own))))
    return pl.DataFrame(rows, {"line": ID, "run": pl.Int64, "id": ID, "shift": pl.Int64}, orient="row")


def best_shift(reference: Index, ends: Index) -> int:
    """The one that pairs `ends[i]` with `reference[i + shift]` so that their distance is most nearly constant."""

    def distances(shift: int) -> Index:
        ours, theirs = ends[max(-shift, 0) :], reference[max(shift, 0) :]
        shared = min(len(ours), len(theirs), _COMPARED)
        return ours[:shared] - theirs[:shared]

    middle = len(ends) // 2
    by_clock = int(np.abs(reference - ends[middle]).argmin()) - middle
    if np.median(np.abs(distances(by_clock))) <= _AGREEING_CLOCKS_NS:
        return by_clock
    fewest = min(max(len(ends) // 2, _FEWEST_COMPARED), len(ends), _COMPARED)
    tried = {}
    for shift in (*range(-min(len(ends), _LONGEST_SHIFT), min(len(reference), _LONGEST_SHIFT)), by_clock):
        if len(apart := distances(shift)) >= fewest:
            offset = np.median(apart)
            tried[shift] = (float(np.median(np.abs(apart - offset))), -len(apart), abs(offset))
    least = min(scatter for scatter, _, _ in tried.values())
    return min((shift for shift in tried if tried[shift][0] <= _AS_EVEN * least), key=lambda shift: tried[shift][1:])
