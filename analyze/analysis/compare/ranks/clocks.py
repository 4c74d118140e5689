"""Put the ranks on one clock, by the collectives that they share."""

import heapq
from collections import defaultdict

import polars as pl

_BEYOND_SCATTER = 2  # times the ends' own scatter; clocks that seem nearer than this are taken to agree
_TOGETHER_NS = 200_000  # from the usual distance between two ranks' ends
_MOSTLY_TOGETHER = 0.75  # of the ends; ranks that share a GPU or CPU cores finish in turns, which shows no offset
_apart = pl.col("end") - pl.col("first_end")


def clock_offsets(messages: pl.DataFrame) -> dict[int, int]:
    """How far each trace's clock is ahead of the first that it shares collectives with, directly or through others."""
    neighbours = defaultdict(list)
    for first, other, ahead, doubt in _pairs(messages).rows():
        neighbours[first].append((doubt, other, ahead))
        neighbours[other].append((doubt, first, -ahead))
    offsets: dict[int, int] = {}
    for root in sorted(neighbours):
        surest = [(0.0, root, 0)]
        while surest:
            _, key, offset = heapq.heappop(surest)
            if key not in offsets:
                offsets[key] = offset
                for doubt, other, ahead in neighbours[key]:
                    heapq.heappush(surest, (doubt, other, offset + ahead))
    return offsets


def _pairs(messages: pl.DataFrame) -> pl.DataFrame:
    """Two traces, how far the second's clock is ahead, and a `doubt` to choose among pairs by.

    A collective that needs all of its ranks ends on all at about the same time. A send and its receive need not, and
    only set limits: nothing arrives before it was sent.
    """
    together = pl.col("ends_together")
    usable = messages.filter(together | pl.col("is_send") | pl.col("is_receive")).drop_nulls("match")
    usable = usable.select("match", "id", "start", "end", "ends_together", "is_send", "is_receive")
    firsts = usable.unique("match", keep="first").select("match", pl.col("id", "start", "end").name.prefix("first_"))
    pairs = usable.join(firsts, on="match").filter(pl.col("id") != pl.col("first_id"))
    shown = _apart.filter(together | ~together.any())
    pairs = pairs.group_by("first_id", "id").agg(
        least=(pl.col("start") - pl.col("first_end")).filter(~pl.col("is_receive")).max(),
        most=(pl.col("end") - pl.col("first_start")).filter(~pl.col("is_send")).min(),
        usual=shown.median(),
        scatter=(shown - shown.median()).abs().median(),
        sure=together.sum(),
        close=((_apart - shown.median()).abs() <= _TOGETHER_NS).filter(together).sum(),
    )
    least, most, usual = pl.col("least"), pl.col("most"), pl.col("usual")
    may_agree = (least.fill_null(0) <= 0) & (most.fill_null(0) >= 0)
    ends_tell = pl.col("close").sum() >= _MOSTLY_TOGETHER * pl.col("sure").sum()
    seem_apart = ends_tell & (pl.col("sure") > 0) & (usual.abs() > _BEYOND_SCATTER * pl.col("scatter"))
    within = pl.min_horizontal(pl.max_horizontal(usual, least), most)
    estimate = pl.when((least > most).fill_null(False)).then(usual).otherwise(within)  # limits can clash
    ahead = pl.when(may_agree & ~seem_apart).then(0).otherwise(estimate).round().cast(pl.Int64)
    return pairs.select("first_id", "id", ahead=ahead, doubt=1 / (1 + pl.col("sure"))).sort("first_id", "id")
