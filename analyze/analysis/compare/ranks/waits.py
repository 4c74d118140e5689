"""Split each matched collective into waiting and transfer."""

import polars as pl

_start, _dur = pl.col("start"), pl.col("end") - pl.col("start")


def with_waits(messages: pl.DataFrame) -> pl.DataFrame:
    """Adds `wait_ns`, until the last rank arrived, and that rank's trace as `last_id`. Times must be on one clock.

    The last rank of a collective spends least time in it, so no rank waits for longer than it outlasts that one.
    A send can end before its receive begins, so there only the clock tells.
    """
    is_single = pl.col("is_send") | pl.col("is_receive")
    has_clock = is_single | pl.col("ends_together")
    lateness = pl.when(has_clock).then(_start).otherwise(-_dur)
    matches = (
        messages.drop_nulls("match")
        .select("match", "id", "start", dur=_dur, lateness=lateness)
        .group_by("match")
        .agg(
            last_start=_start.max(),
            shortest=pl.col("dur").min(),
            last_id=pl.col("id").get(pl.col("lateness").arg_max()),
        )
    )
    until_last = pl.when(has_clock).then(pl.col("last_start") - _start)
    longest = pl.when(is_single).then(_dur).otherwise(_dur - pl.col("shortest"))
    wait = pl.when(pl.col("match").is_not_null()).then(pl.min_horizontal(until_last, longest))
    waits = messages.join(matches, on="match", how="left", maintain_order="left").with_columns(wait_ns=wait)
    return waits.drop("last_start", "shortest")


def lost_waiting(messages: pl.DataFrame) -> pl.DataFrame:
    """`lost_ns` by `id`, `step` and `last_id`: waiting that held the rank. What ran beside its work cost nothing.

    Waits that overlap count once, for the one that began first.
    """
    waits = messages.filter(pl.col("match").is_not_null())
    waits = waits.select("id", "step", "last_id", "start", "held_ns", until=_start + pl.col("wait_ns"))
    until = pl.col("until")
    counted = until.cum_max().shift().over("id")
    lost = pl.min_horizontal((until - pl.max_horizontal(_start, counted)).clip(0), "held_ns").round()
    waits = waits.sort("id", "start", -until).with_columns(lost_ns=lost)
    return waits.group_by("id", "step", "last_id").agg(pl.col("lost_ns").sum())
