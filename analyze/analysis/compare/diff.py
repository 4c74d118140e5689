"""Explain the change in step time between two traces."""

from collections.abc import Callable
from typing import Any

import polars as pl

from analyze.analysis.common import outer_join, ratio
from analyze.analysis.compare import noise
from analyze.analysis.compare.changes import Changes
from analyze.analysis.compare.figures import FIGURES, LIKE_ITERATION, SUMMED
from analyze.analysis.compare.iterations import LikeIterations
from analyze.analysis.compare.parts import named_warnings, per_step, step_parts
from analyze.analysis.compare.verdict import verdict_sentence
from analyze.model.notices import Notice, notice
from analyze.model.vocabulary import FROM_ITERATIONS
from analyze.model.words import duration, percent, size
from analyze.report.model import Figure, Report, summary_of, tables_of

_MOSTLY_ALIKE = 0.5  # of the time; with less in like iterations, they hardly stand for the trace


def diff_report(base: Report, new: Report) -> Report:
    changes, figures, waterfall = Changes(base, new), _figures(base, new), _waterfall(base, new)
    alike = LikeIterations(base, new)
    values, iteration_parts = _summary(base, new), alike.parts()
    if alike and values["basis"] == "traced" and _steps_differ(base, new, alike):
        figures = pl.concat([figures, _figure_table([(LIKE_ITERATION, *alike.times_us())])])
        values |= _of_like_iterations(alike)
    summary = summary_of("diff", values)
    frames = {
        "figures": figures,
        "waterfall": waterfall,
        "iterations": alike.table(),
        "iteration_parts": iteration_parts,
        "parts": changes.parts(),
        "modules": changes.by("module"),
        "categories": changes.by("category"),
        "classes": changes.by("class"),
        "layers": changes.by("stack", "layer"),
        "phases": changes.by("phase"),
        "ops": changes.by("op"),
        "matches": changes.matches(),
        "kernels": changes.kernels(),
        "shapes": changes.shapes(),
        "findings": _findings(base, new),
    }
    notes = ["Everything is per step. Steps of one run understate how much whole runs differ."]
    if summary["basis"] == "unprofiled":
        notes.append("The verdict is about the steps without the profiler; the tables explain the traced ones.")
    if summary["basis"] == "iterations":
        notes[0] = (
            "The verdict compares like iterations, each size as often as the base has it. The other tables are per "
            "step, whatever iterations that holds."
        )
    return Report(
        kind="diff",
        title=f"{base.title} → {new.title}",
        verdict=verdict_sentence(summary, frames, [base, new]),
        headline=alike.headline() if summary["basis"] == "iterations" else _headline(summary, figures),
        notes=[*changes.notes(), *notes],
        summary=summary,
        warnings=[*_comparability(base, new, summary), *_unlike(base, new, alike), *named_warnings([base, new])],
        tables=tables_of("diff", frames),
    )


def _samples(report: Report, basis: str) -> list[float]:
    if basis == "traced":
        return report.frame("steps").drop_nulls("step")["wall_us"].to_list()
    return report.details.unprofiled_steps_us


def _summary(base: Report, new: Report) -> dict[str, Any]:
    sides = {"base": base.summary, "new": new.summary}
    basis = "unprofiled" if all(side["unprofiled_step_us"] for side in sides.values()) else "traced"
    before, after = (side["unprofiled_step_us" if basis == "unprofiled" else "step_us"] for side in sides.values())
    samples = _samples(base, basis), _samples(new, basis)
    change, spread = _change(before, after), ratio(noise.half_width(*samples), before)
    values: dict[str, Any] = {"base": base.title, "new": new.title, "basis": basis, "change": change, "noise": spread}
    for name, report in (("base", base), ("new", new)):
        side = report.summary
        values |= {
            f"{name}_steps": side["steps"],
            f"{name}_step_us": side["step_us"],
            f"{name}_gpu_us": round(per_step(report, "gpu_time_us") or 0.0, 3),
            f"{name}_unprofiled_us": side["unprofiled_step_us"],
        }
    return values | {
        "gpu_change": _change(values["base_gpu_us"], values["new_gpu_us"]),
        "verdict": "unsure" if change is None else noise.judge(change, spread, min(map(len, samples))),
    }


def _steps_differ(base: Report, new: Report, alike: LikeIterations) -> bool:
    """An engine's steps hold whatever came. Elsewhere a marked step is the same work, and so is the same mix."""
    if base.summary["engine"] or new.summary["engine"]:
        return True
    is_unmarked = any(side.summary["step_source"] in (None, FROM_ITERATIONS) for side in (base, new))
    return is_unmarked and not alike.is_same_mix


def _of_like_iterations(alike: LikeIterations) -> dict[str, Any]:
    change, (spread, fewest) = _change(*alike.times_us()), alike.spread()
    verdict = "unsure" if change is None else noise.judge(change, spread, fewest)
    return {"basis": "iterations", "change": change, "noise": spread, "verdict": verdict}


def _unlike(base: Report, new: Report, alike: LikeIterations) -> list[Notice]:
    if not (base.summary["iterations"] and new.summary["iterations"]) or alike.covered_share >= _MOSTLY_ALIKE:
        return []
    if not alike:
        return [notice("unlike_iterations", "No iteration has one of its kind and size in the other trace.")]
    text = f"In one trace, only {percent(alike.covered_share)} of the time is in iterations that the other has too."
    return [notice("unlike_iterations", text)]


def _change(before: float | None, after: float | None) -> float | None:
    return after / before - 1 if before and after is not None else None


def _figures(base: Report, new: Report) -> pl.DataFrame:
    def value(report: Report, name: str) -> float | None:
        return per_step(report, name) if name in SUMMED else report.summary[name]

    return _figure_table([(name, value(base, name), value(new, name)) for name in FIGURES])


def _figure_table(pairs: list[tuple[str, float | None, float | None]]) -> pl.DataFrame:
    rows = [
        (name, before, after, None if before is None or after is None else after - before, _change(before, after))
        for name, before, after in pairs
    ]
    values = dict.fromkeys(("base_value", "new_value", "delta_value", "change"), pl.Float64)
    return pl.DataFrame(rows, schema={"figure": pl.String} | values, orient="row")


def _waterfall(base: Report, new: Report) -> pl.DataFrame:
    sides = (step_parts(report).rename({"per_step_us": name}) for report, name in ((base, "base_us"), (new, "new_us")))
    return (
        outer_join(["part", "group"], *sides)
        .with_columns(pl.col("base_us", "new_us").fill_null(0).round(3))
        .with_columns(delta_us=(pl.col("new_us") - pl.col("base_us")).round(3))
        .sort(-pl.col("delta_us").abs(), "part")
    )


def _findings(base: Report, new: Report) -> pl.DataFrame:
    sides = (
        report.frame("findings").select(
            "code", "title", pl.col("saving_us").alias(f"{name}_us"), pl.lit(True).alias(name)
        )
        for report, name in ((base, "base"), (new, "new"))
    )
    status = (
        pl.when(pl.col("base").is_null()).then(pl.lit("came")).when(pl.col("new").is_null()).then(pl.lit("went"))
    ).otherwise(pl.lit("stayed"))
    table = outer_join(["code", "title"], *sides).with_columns(status=status)
    return table.sort(pl.col("status") == "stayed", -pl.max_horizontal("base_us", "new_us"), "code", nulls_last=True)


def _headline(summary: dict[str, Any], figures: pl.DataFrame) -> list[Figure]:
    shown: dict[str, tuple[str, Callable[[float], str]]] = {
        "decode_us": ("Decode", duration),
        "prefill_us": ("Prefill", duration),
        "step_us": ("Step", duration),
        "unprofiled_step_us": ("Unprofiled step", duration),
        "gpu_time_us": ("GPU time", duration),
        "gpu_idle_us": ("GPU idle", duration),
        "gpu_events": ("Launches", "{:,.0f}".format),
        "mfu": ("MFU", percent),
        "peak_allocated_bytes": ("Peak memory", size),
    }
    headline = []
    for name, before, after, _, change in figures.drop_nulls(["base_value", "new_value"]).rows():
        if name in shown and (before or after):
            label, text = shown[name]
            detail = percent(change, signed=True)
            if name == "step_us":
                detail += f"; steps traced: {summary['base_steps']} and {summary['new_steps']}"
            headline.append(Figure(label, f"{text(before)} → {text(after)}", detail))
    return headline


def _comparability(base: Report, new: Report, summary: dict[str, Any]) -> list[Notice]:
    notices = []
    for code, key, what in (
        ("different_devices", "device", "ran on"),
        ("different_options", "profiler_options", "has"),
    ):
        before, after = (report.summary[key] or "(unknown)" for report in (base, new))
        if before != after:
            notices.append(notice(code, f"The base {what} {before}; the new trace {what} {after}."))
    if summary["noise"] is None:
        one = "iteration of a size" if summary["basis"] == "iterations" else "step"
        notices.append(notice("too_few_steps", f"A trace has only one {one}, so the noise is unknown."))
    return notices
