"""A diff's answer in words: the change, and what accounts for it."""

from statistics import median
from typing import Any

import polars as pl

from analyze.analysis.common import outer_join
from analyze.analysis.compare import noise
from analyze.analysis.compare.comparison import TracePair, change_of
from analyze.analysis.compare.findings import finding_sentence
from analyze.analysis.compare.sides import in_words
from analyze.analysis.compare.yardstick import units_per_step
from analyze.analysis.serving.figures import one_of
from analyze.model.fitted import RUN_TO_RUN
from analyze.model.vocabulary import FROM_SHAPES, PROFILER_AND_NOISE
from analyze.model.words import duration, number, percent, sentences, signed_duration
from analyze.report.model import Report

_JUDGED_IN_WORDS = {"unprofiled": "the unprofiled step", "traced": "the step", "iterations": "like iterations"}
_NOTABLE_OFFSET = 0.05  # of the step; a smaller change in the other direction is left out, if the figures allow it
_ROUNDING = 0.01  # of the change; a cause that exceeds it by less needs no excuse
_EXPLAINS = 2 / 3  # of the change
_MOST_OF_THE_MODEL = 0.5  # of the time; a module with more would explain any change through those inside it
_delta = pl.col("delta_us")


def judged_in_words(basis: str, per: str | None) -> str:
    if per and basis != "iterations":
        return f"the {'unprofiled ' if basis == 'unprofiled' else ''}time per {per}"
    return _JUDGED_IN_WORDS[basis]


def verdict_sentence(comparison: TracePair, summary: dict[str, Any], frames: dict[str, pl.DataFrame]) -> str:
    spread = "" if summary["noise"] is None else f" ± {percent(summary['noise'])}"
    step = judged_in_words(comparison.basis, comparison.per)
    text = f"{summary['verdict'].capitalize()}: {step} changed by {percent(summary['change'], signed=True)}{spread}"
    if summary["verdict"] == "same":
        return f"{text}, which is within the noise or under {RUN_TO_RUN:.0%}."
    if summary["verdict"] == "unsure":
        few = "of them" if summary["basis"] == "iterations" else "steps"
        return f"{text}, and there are too few {few} to distinguish that from noise."
    return explained(text, comparison, frames)


def explained(lead: str, comparison: TracePair, frames: dict[str, pl.DataFrame]) -> str:
    """`lead` is a sentence about the change, without its full stop. What accounts for that follows it."""
    stick, sides = comparison.yardstick, list(comparison.sides)
    if comparison.basis == "iterations" and comparison.measure:
        main = frames["iteration_parts"].filter(_delta * (comparison.measure.change or 0) > 0).head(1)
        for kind, part, before, after in main.select("kind", "part", "base_us", "new_us").rows():
            lead += f", most of all through {part}: {duration(after)} {one_of(kind)} against {duration(before)}"
        return f"{lead}."

    base_us, new_us = (stick.step_us(side) or 0 for side in sides)
    if comparison.per:  # what follows is about the step, which may have changed the other way
        before, after = (number(stick.amount(side)) for side in sides)
        of_step = percent(change_of(base_us, new_us), signed=True)
        lead += f". A step has {after} {comparison.per}s against {before}, and changed by {of_step}"
    causes = _causes(_activities(frames["waterfall"], new_us - base_us), new_us - base_us, base_us)
    finding = finding_sentence(comparison, frames["findings"], new_us - base_us)
    side = "gpu" if all(side.summary["devices"] for side in sides) else "cpu"
    return sentences(
        f"{lead}." if finding or not causes else f"{lead}, {causes}.",
        finding,
        f"The step changed {causes}." if finding and causes else None,
        _culprit(frames, sides, new_us - base_us, side),
        _unevenness(comparison),
    )


def other_work(comparison: TracePair) -> str | None:
    """What the verdict leaves out if the shapes show that a step holds more or less than it did."""
    unit = comparison.yardstick.unit_from(FROM_SHAPES)
    if not unit or comparison.yardstick.unit or comparison.obstacle or comparison.basis == "iterations":
        return None
    counts = [units_per_step(side, unit) or 0 for side in comparison.sides]
    paddings = [side.summary["padding_share"] for side in comparison.sides]
    what = f"{unit}s"
    if unit == "token" and None not in paddings:
        counts = [count * (1 - padding) for count, padding in zip(counts, paddings, strict=True)]
        what += " besides padding"
    if not all(counts) or abs(counts[1] / counts[0] - 1) <= RUN_TO_RUN:
        return None
    before, after = (
        (comparison.yardstick.step_us(side) or 0) / count for side, count in zip(comparison.sides, counts, strict=True)
    )
    return (
        f"By the shapes, a step has {number(counts[1])} {what} against {number(counts[0])}, so the time per {unit} "
        f"changed by {percent(change_of(before, after), signed=True)}."
    )


def _unevenness(comparison: TracePair) -> str | None:
    measure = comparison.measure
    if not (measure and measure.change and all(measure.samples)):
        return None
    usual = change_of(*map(median, measure.samples))
    is_uneven = usual is not None and abs(measure.change - usual) > max(noise.OPEN_CHANGE, abs(usual))
    return f"A few slow steps make the difference: the median changed by {percent(usual, True)}." if is_uneven else None


def _activities(waterfall: pl.DataFrame, change_us: float) -> pl.DataFrame:
    """In the step that is judged. Only a kernel's time is the same without the profiler."""
    unprofiled = pl.col("delta_unprofiled_us")
    # What no activity explains comes first only if it is most of the change.
    is_minor = (pl.col("activity") == PROFILER_AND_NOISE) & (unprofiled * change_us).is_between(0, change_us**2 / 2)
    waterfall = waterfall.sort(is_minor, maintain_order=True)
    names = [in_words(activity) for activity in waterfall["activity"]]
    return waterfall.select(
        name=pl.Series(names, dtype=pl.String),
        delta_us=pl.coalesce(unprofiled, _delta),
        is_estimate=unprofiled.is_not_null() & (pl.col("group") != "class"),
    )


def _causes(activities: pl.DataFrame, change_us: float, step_us: float) -> str:
    """A cause that is larger than the change always comes with what offsets it."""

    def named(row: dict[str, Any]) -> str:
        return f"{row['name']} ({'about ' if row['is_estimate'] else ''}{signed_duration(row['delta_us'])})"

    with_it, against = (activities.filter(_delta * change_us * sign > 0).rows(named=True) for sign in (1, -1))
    if not with_it:
        return ""
    text, excess_us = f"most of all through {named(with_it[0])}", abs(with_it[0]["delta_us"]) - abs(change_us)
    largest_offset_us = abs(against[0]["delta_us"]) if against else 0
    if largest_offset_us < excess_us - _ROUNDING * abs(change_us):
        return f"{text}, partly offset by other activities ({signed_duration(change_us - with_it[0]['delta_us'])})"
    if largest_offset_us > _NOTABLE_OFFSET * step_us or excess_us > _ROUNDING * abs(change_us):
        return f"{text}, partly offset by {named(against[0])}"
    return text


def _culprit(frames: dict[str, pl.DataFrame], sides: list[Report], change_us: float, side: str) -> str | None:
    """One module by its own time, else one with those inside it, else all of a category."""
    if frames["modules"].is_empty() or not change_us:
        return None
    clear = {name: frames[name].filter(~pl.col("within_noise")) for name in ("modules", "categories")}
    for lead, rows, key in (
        ("Module", clear["modules"], "module"),
        ("Module", _with_those_inside(sides, side), "module"),
        ("The category", clear["categories"], "category"),
    ):
        for name, delta_us in rows.drop_nulls(key).filter(_delta / change_us >= _EXPLAINS).select(key, _delta).rows():
            return f"{lead} {name} explains it: {signed_duration(delta_us)} of {side.upper()} time."
    return None


def _with_those_inside(sides: list[Report], side: str) -> pl.DataFrame:
    """Innermost first."""
    time, own = pl.col(f"total_{side}_us"), pl.col(f"self_{side}_us")
    base, new = (
        report.in_steps("modules").select(
            "module", (time / report.summary["steps"]).alias(name), (time / own.sum()).alias(f"{name}_share")
        )
        for name, report in zip(("base", "new"), sides, strict=True)
    )
    both = outer_join(["module"], base, new).fill_null(0)
    small = both.filter(pl.min_horizontal("base_share", "new_share") <= _MOST_OF_THE_MODEL)
    by_depth = small.sort(pl.col("module").str.len_chars(), "module", descending=True)
    return by_depth.with_columns(delta_us=pl.col("new") - pl.col("base"))
