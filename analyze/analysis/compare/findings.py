"""The findings that came and went between two traces, and the one that goes with the change."""

import polars as pl

from analyze.analysis.common import outer_join
from analyze.analysis.compare.comparison import TracePair
from analyze.model.layout import first_that_holds
from analyze.model.words import duration
from analyze.report.model import Report

_SIDES = ("base", "new")
_TEXTS = ("title", "evidence", "fix", "place")
_OF_THE_CHANGE = 1 / 3  # a finding that costs less is not what a reader should look at first


def findings_table(base: Report, new: Report) -> pl.DataFrame:
    """Its words are the new trace's, where that has the finding."""
    sides = (
        report.frame("findings").select(
            "code",
            *(pl.col(text).alias(f"{name}_{text}") for text in ("title", "evidence", "fix")),
            pl.coalesce("line", "module").cast(pl.String).alias(f"{name}_place"),
            *(pl.col(f"saving_{time}").alias(f"{name}_{time}") for time in ("us", "unprofiled_us")),
            pl.col("saving_bytes").alias(f"{name}_saving_bytes"),
        )
        for name, report in zip(_SIDES, (base, new), strict=True)
    )
    came, went = pl.col("base_title").is_null(), pl.col("new_title").is_null()
    table = outer_join(["code"], *sides).with_columns(
        *(pl.coalesce(f"new_{text}", f"base_{text}").alias(text) for text in _TEXTS),
        status=first_that_holds((came, "came"), (went, "went"), otherwise="stayed"),
    )
    return table.sort(pl.col("status") == "stayed", -pl.max_horizontal("base_us", "new_us"), "code", nulls_last=True)


def of_one_release(comparison: TracePair) -> bool:
    """If not, a finding can come or go with the rules, while the job stays the same."""
    base, new = comparison.sides
    return base.details.keys_lacking == new.details.keys_lacking


def finding_sentence(comparison: TracePair, findings: pl.DataFrame, change_us: float) -> str | None:
    """The costliest that came with a slower step, or went with a faster one."""
    status, side, lead = ("came", "new", "New finding") if change_us > 0 else ("went", "base", "Finding gone")
    cost = pl.col(f"{side}_unprofiled_us" if comparison.basis == "unprofiled" else f"{side}_us")
    notable = findings.filter(cost >= _OF_THE_CHANGE * abs(change_us), status=status).sort(-cost, "code")
    if notable.is_empty() or not of_one_release(comparison):
        return None
    title, place, cost_us = notable.select("title", "place", cost).row(0)
    return f"{lead}: {title} (about {duration(cost_us)} a step{f'; {place}' if place else ''})."
