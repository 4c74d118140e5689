"""Split each matched collective into waiting and transfer."""

import polars as pl

_start, _dur = pl.col("start"), pl.col("end") - pl.col("start")


def with_waits(messages: pl.DataFrame) -> pl.DataFrame:
    """Adds `wait_ns`, until the last rank arrived, and that rank's trace as `last_id`. Times must be on one clock.

    The last rank of a collective spends least time in it, so no rank waits for longer than it outlasts that one.
    A send can end before its receive begins, so there only the clock shows it.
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


def lost_waiting(messages: pl.DataFrame, channels: pl.DataFrame) -> pl.DataFrame:
    """`lost_ns` by `id`, `step` and `last_id`: waiting that held the rank. What ran beside its work cost nothing.

    Waits that overlap count once, for the one that began first.
    """
    columns = ("id", "channel", "step", "last_id", "start", "end", "wait_ns", "held_ns", "is_send", "is_receive")
    waits = messages.filter(pl.col("match").is_not_null()).select(columns)
    waits = _longest_of_each_queue(waits.join(channels.select("id", "channel", "group"), on=["id", "channel"]))
    until = _start + pl.col("wait_ns")
    counted = until.cum_max().shift().over("id")
    lost = pl.min_horizontal((until - pl.max_horizontal(_start, counted)).clip(0), "held_ns").round()
    waits = waits.sort("id", "start", -until).with_columns(lost_ns=lost)
    return waits.group_by("id", "step", "last_id").agg(pl.col("lost_ns").sum())


def _longest_of_each_queue(waits: pl.DataFrame) -> pl.DataFrame:
    """Gloo runs several collectives of a group at once. A rank that is late for all of them delays the others once."""
    is_single = pl.col("is_send") | pl.col("is_receive")
    follows = (_start < pl.col("end").cum_max().shift()) & (pl.col("step") == pl.col("step").shift())
    begins_queue = is_single | ~follows.over("id", "group", is_single).fill_null(False)
    waits = waits.sort("id", "group", is_single, "start", "end").with_columns(queue=begins_queue.cum_sum())
    waits = waits.with_columns(pl.col("held_ns").sum().over("queue"))
    return waits.sort("wait_ns", maintain_order=True).unique("queue", keep="last", maintain_order=True)
