"""The verdict on a job, and its headline figures."""

from collections.abc import Callable
from typing import Any

import polars as pl

from analyze.analysis.common import LEAST_SHARE, ratio
from analyze.analysis.compare.sides import in_words
from analyze.model.words import counted, duration, percent, sentences, some
from analyze.report.model import Figure

_NOTABLE_TRANSFER = 0.1  # of the step
NOTES = [
    "A rank's own time is its step without the time in which it could only wait for a collective. A straggler has "
    "more of it than the ranks that keep pace, so a rank that only passes a delay on is none."
]
INFERRED_WAITS = (
    "A wait for a collective on the CPU leaves no record. It is inferred from the host's silence until one ends."
)


def verdict(
    summary: dict[str, Any], ranks: pl.DataFrame, stragglers: pl.DataFrame, stages: pl.DataFrame, all_match: bool
) -> str:
    """`ranks` are those that count."""
    if summary["stragglers"] is None:
        return "The straggler is unknown: no collectives match between ranks."
    if stragglers.is_empty():
        is_whole = all_match and ranks["rank"].n_unique() >= (summary["world_size"] or 0)
        return sentences(_without_straggler(summary, ranks, stages.height > 1, is_whole), _of_pipeline(stages))
    worst = stragglers.row(0, named=True)
    is_alone = stragglers.height == 1
    return sentences(
        _who(stragglers, summary["step_us"]),
        _where(worst, "It" if is_alone else _name(worst)),
        _passed_on(ranks, stragglers),
        f"Without the {'straggler' if is_alone else 'stragglers'} the step would take about "
        f"{duration(summary['step_without_stragglers_us'])} (an estimate).",
        _of_pipeline(stages),
    )


def _name(row: dict[str, Any]) -> str:
    return row["trace"] if row["rank"] is None else f"Rank {row['rank']}"


def _who(stragglers: pl.DataFrame, step_us: float) -> str:
    worst = stragglers.row(0, named=True)
    cost_us = worst["cost_ns"] / 1000
    cost = f"{duration(cost_us)} a step longer in collectives ({percent(ratio(cost_us, step_us))} of the step)"
    if stragglers.height == 1:
        when = f" in {worst['late_steps']} of {worst['steps']} steps" if worst["late_steps"] < worst["steps"] else ""
        return f"{_name(worst)} is the straggler{when}: {'on average ' if when else ''}the others wait {cost}."
    names = stragglers.sort("rank", "trace").select(pl.coalesce(pl.col("rank").cast(pl.String), "trace")).to_series()
    take_turns = (stragglers["late_steps"] * 2 <= stragglers["steps"]).all()
    who = f"Ranks {some(names.to_list())} are {'late in different steps' if take_turns else 'stragglers'}"
    return f"{who}: for the worst, the others wait {cost}."


def _where(row: dict[str, Any], who: str) -> str | None:
    if row["activity"] is None:
        return None
    excess = f"(+{duration(row['excess_ns'] / 1000)})"
    if row["cause"] == "late_start":
        return f"{who} loses most by entering the step late {excess}; the cause lies before or between the steps."
    is_outside_ops = row["group"] == "other" and row["side"] == "host"
    activity = "host time outside ops" if is_outside_ops else in_words(row["activity"])
    lost = f"{who} loses most in {activity} {excess}" + (f", in {row['place']}." if row["place"] else ".")
    if row["cause"] != "slower_kernels":
        return lost
    longer = f"take {percent(row['slowdown'])} longer there"
    if row["has_shapes"]:
        return f"{lost} The same kernels on the same shapes {longer}, which points to a weak or throttled GPU."
    return f"{lost} The same kernels {longer}: a weak GPU, or larger inputs, as no shapes are recorded."


def _passed_on(ranks: pl.DataFrame, stragglers: pl.DataFrame) -> str | None:
    waits_long = pl.col("wait_per_step_ns") >= stragglers["cost_ns"][0] / 2
    waiting = ranks.filter(waits_long, ~pl.col("is_straggler"))
    relays = waiting.filter(pl.col("rank").is_in(waiting["waits_for"].implode()))["rank"].unique().sort().to_list()
    if not relays:
        return None
    if len(relays) == 1:
        return f"Rank {relays[0]} is late too, but only because it waits itself."
    return f"Ranks {some(relays)} are late too, but only because they wait themselves."


def _without_straggler(summary: dict[str, Any], ranks: pl.DataFrame, is_pipeline: bool, is_whole: bool) -> str:
    step = summary["step_us"] * 1000
    longest, transfer = ranks.select(pl.col("wait_per_step_ns").max(), pl.col("transfer_per_step_ns").min()).row(0)
    if longest is None:
        return "No rank has more work than the rest, but their collectives do not match, so waiting is unknown."
    if longest > LEAST_SHARE * step:
        worst = ranks.filter(pl.col("wait_per_step_ns") == longest).row(0, named=True)
        whom = "" if worst["waits_for"] is None else f", mostly for rank {worst['waits_for']}"
        return (
            f"No {'stage' if is_pipeline else 'rank'} is clearly slower than the rest, but time is lost waiting. "
            f"{_name(worst)} waits longest{whom}: {duration(longest / 1000)} a step ({percent(longest / step)})."
        )
    clear = f"no rank keeps the others waiting for more than {LEAST_SHARE:.0%} of the step"
    if transfer is None or transfer <= (_NOTABLE_TRANSFER if is_whole else LEAST_SHARE) * step:
        return f"No straggler: {clear}."
    held = f"Collectives still hold every rank for {percent(transfer / step)} of the step or more"
    if is_whole:
        return f"No straggler: {clear}. {held}, which is transfer."
    return f"No straggler shows in these traces. {held}: that is transfer, or waiting for a rank that they do not show."


def _of_pipeline(stages: pl.DataFrame) -> str | None:
    if stages.height <= 1:
        return None
    slowest = stages.sort("imbalance", descending=True, nulls_last=True, maintain_order=True).row(0, named=True)
    bubble = percent(stages.select(pl.col("bubble_share").mean()).item())
    balance = "their work is even"
    if (slowest["imbalance"] or 0) > LEAST_SHARE:
        balance = f"stage {slowest['stage']} works {percent(slowest['imbalance'])} longer than their mean"
    return f"The bubble takes {bubble} of the {stages.height} stages' time, and {balance}."


def headline(summary: dict[str, Any], ranks: pl.DataFrame, has_gpu: bool) -> list[Figure]:
    def spread(values: pl.Expr, text: Callable[[float | None], str]) -> tuple[str, str]:
        low, middle, high = ranks.select(low=values.min(), middle=values.median(), high=values.max()).row(0)
        if middle is None:
            return text(middle), ""
        return text(middle), "median" if text(low) == text(high) else f"median; {text(low)} to {text(high)}"

    def time(label: str, column: str) -> Figure:
        return Figure(label, *spread(pl.col(column) / 1000, duration))

    on_gpu = [time("Exposed comm", "exposed_comm_per_step_ns"), time("GPU idle", "idle_per_step_ns")]
    return [
        _compared(summary, ranks),
        time("Step", "step_ns"),
        time("Waiting", "wait_per_step_ns"),
        *(on_gpu if has_gpu else []),
        Figure("MFU", *spread(pl.col("mfu"), percent)),
    ]


def _compared(summary: dict[str, Any], ranks: pl.DataFrame) -> Figure:
    """A folder can have more traces than ranks: one for each of the profiler's cycles, or a server's frontend."""
    count, others = ranks["member"].n_unique(), summary["traces"] - ranks.height
    details = (
        f"of {summary['world_size']:,}" if count <= (summary["world_size"] or 0) else None,
        f"in {ranks.height:,} traces" if ranks.height > count else None,
        f"not compared: {counted(others, 'other trace')}" if others else None,
    )
    return Figure("Ranks", f"{count:,}", "; ".join(filter(None, details)))
