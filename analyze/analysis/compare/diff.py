"""Explain the change in step time and in peak memory between two traces."""

from collections.abc import Callable
from typing import Any

import polars as pl

from analyze.analysis.compare.changes import Changes
from analyze.analysis.compare.comparison import TracePair, change_of, figure_values
from analyze.analysis.compare.findings import findings_table, of_one_release
from analyze.analysis.compare.iterations import MOSTLY_ALIKE
from analyze.analysis.compare.peaks import Peaks
from analyze.analysis.compare.sides import per_step, stops
from analyze.analysis.compare.taken.outcome import DeedsOutcome, outcome_of
from analyze.analysis.compare.taken.wording import outcome_headline, outcome_notes, outcome_sentence
from analyze.analysis.compare.verdict import explained, other_work, verdict_sentence
from analyze.analysis.compare.waterfall import waterfall_table
from analyze.analysis.compare.yardstick import unprofiled_us
from analyze.model.notices import Notice, notice
from analyze.model.vocabulary import FROM_SHAPES, STATED
from analyze.model.words import duration, number, percent, sentences, size
from analyze.report.model import Figure, Report, empty_report, no_rows, summary_of, tables_of
from analyze.report.query import named_warnings
from analyze.report.schema import schemas


def diff_report(comparison: TracePair, lead: str | None = None) -> Report:
    """`lead` takes the place of the verdict's first words, for a change that a history has judged."""
    base, new = comparison.sides
    peaks, warnings = Peaks(base, new), named_warnings([base, new])
    outcome = outcome_of(comparison)
    title, summary = f"{base.title} → {new.title}", _summary(comparison, peaks, outcome)
    of_memory = {"memory_kinds": peaks.kinds, "memory_modules": peaks.modules}
    if comparison.missing:  # a job that runs out of memory often does so before any step is done
        unmentioned = stops(side for side in comparison.sides if not side.summary["missing"])
        verdict = sentences("The traces do not compare.", comparison.missing, unmentioned, peaks.sentence())
        tables = tables_of("diff", {name: no_rows("diff", name) for name in schemas("diff")} | of_memory)
        return empty_report("diff", title, verdict, summary, warnings).changed(tables=tables, notes=peaks.notes())

    changes, alike = Changes(base, new), comparison.alike
    frames = {
        "figures": _figure_table(figure_values(comparison)),
        "waterfall": waterfall_table(comparison),
        "iterations": alike.table(),
        "iteration_parts": alike.parts(),
        "parts": changes.by("part"),
        "modules": changes.by("module"),
        "categories": changes.by("category"),
        "classes": changes.by("class"),
        "layers": changes.by("stack", "layer"),
        "phases": changes.by("phase"),
        "ops": changes.by("op"),
        "matches": changes.matches(),
        "kernels": changes.kernels(),
        "shapes": changes.shapes(),
        "findings": findings_table(base, new),
        **of_memory,
        "actions": outcome.table(),
    }
    headline = alike.headline() if comparison.basis == "iterations" else _headline(comparison, frames)
    return Report(
        kind="diff",
        title=title,
        verdict=sentences(
            stops(comparison.sides),
            comparison.obstacle
            or (explained(lead, comparison, frames) if lead else verdict_sentence(comparison, summary, frames)),
            other_work(comparison),
            peaks.sentence(),
            outcome_sentence(outcome),
        ),
        headline=[] if comparison.obstacle else [*headline, *outcome_headline(outcome)],
        notes=[
            *changes.notes(),
            *_notes(comparison),
            *_of_stored(comparison),
            *peaks.notes(),
            *outcome_notes(outcome, comparison),
        ],
        summary=summary,
        warnings=[*comparability(comparison), *_too_few(comparison), *_unlike(comparison), *warnings],
        tables=tables_of("diff", frames),
    )


def _summary(comparison: TracePair, peaks: Peaks, outcome: DeedsOutcome) -> dict[str, Any]:
    measure = comparison.measure
    values: dict[str, Any] = {
        "basis": comparison.basis,
        "verdict": measure.verdict if measure else "unsure",
        "change": measure and measure.change,
        "noise": measure and measure.noise,
        "judged": measure and measure.figure,
        "peak_verdict": peaks.verdict,
        "gate": None,
        "gate_message": None,
        **outcome.summary(),
    }
    for name, report in zip(("base", "new"), comparison.sides, strict=True):
        side, gpu_us = report.summary, per_step(report, "gpu_time_us")
        values |= {
            name: report.title,
            f"{name}_steps": side["steps"],
            f"{name}_step_us": side["step_us"],
            f"{name}_gpu_us": None if side["missing"] or gpu_us is None else round(gpu_us, 3),
            f"{name}_unprofiled_us": unprofiled_us(report),
        }
    return summary_of(
        "diff", values | {"gpu_change": measure and change_of(values["base_gpu_us"], values["new_gpu_us"])}
    )


def _notes(comparison: TracePair) -> list[str]:
    if comparison.basis == "iterations":
        return [
            "The verdict compares like iterations, each size as often as the base has it. The other tables are per "
            "step, whatever iterations that holds."
        ]
    notes = ["Everything is per step. Steps of one run understate how much whole runs differ."]
    if comparison.per:
        notes[0] = notes[0].replace("Everything is", f"The verdict is per {comparison.per}, and the tables are")
    if comparison.basis == "unprofiled":
        notes.append(
            "The step is the mean unprofiled one. Kernels take as long as in the trace, and idle time is an estimate."
            if all(side.summary["devices"] for side in comparison.sides)
            else "The step is the mean unprofiled one. The times of ops and modules include the profiler's cost."
        )
    if sum(side.summary["tokens_source"] == STATED for side in comparison.sides) == 1:
        notes.append("Only one trace knows its tokens. Give both to `capture` to compare per token.")
    return notes


def _of_stored(comparison: TracePair) -> list[str]:
    notes = []
    if any(side.details.is_stored for side in comparison.sides):
        notes.append("A stored report has no events, so actions, shapes and each row's own noise are not compared.")
    if not of_one_release(comparison):
        notes.append("The reports are from different releases, so a finding may have come or gone with the rules.")
    return notes


def _unlike(comparison: TracePair) -> list[Notice]:
    alike = comparison.alike
    if not all(side.summary["iterations"] for side in comparison.sides) or alike.covered_share >= MOSTLY_ALIKE:
        return []
    if not alike:
        return [notice("unlike_iterations", "No iteration has one of its kind and size in the other trace.")]
    text = f"In one trace, only {percent(alike.covered_share)} of the time is in iterations that the other has too."
    return [notice("unlike_iterations", text)]


def _figure_table(pairs: dict[str, tuple[float | None, float | None]]) -> pl.DataFrame:
    rows = [
        (name, before, after, None if before is None or after is None else after - before, change_of(before, after))
        for name, (before, after) in pairs.items()
    ]
    values = dict.fromkeys(("base_value", "new_value", "delta_value", "change"), pl.Float64)
    return pl.DataFrame(rows, schema={"figure": pl.String} | values, orient="row")


def _headline(comparison: TracePair, frames: dict[str, pl.DataFrame]) -> list[Figure]:
    """Of the step that is judged. The other step comes last."""
    is_unprofiled = comparison.basis == "unprofiled"
    steps = {"step_us": "Traced step" if is_unprofiled else "Step", "unprofiled_step_us": "Unprofiled step"}
    judged, other = reversed(steps) if is_unprofiled else steps
    shown: dict[str, tuple[str, Callable[[float], str]]] = {
        judged: (steps[judged], duration),
        "decode_us": ("Decode", duration),
        "prefill_us": ("Prefill", duration),
        "gpu_time_us": ("GPU time", duration),
        "gpu_idle_us": ("GPU idle", duration),
        "gpu_events": ("Launches", "{:,.0f}".format),
        "mfu_unprofiled" if is_unprofiled else "mfu": ("MFU", percent),
        "tokens_per_s": ("Tokens/s", number),
        "samples_per_s": ("Samples/s", number),
        "padding_share": ("Padding", percent),
        "peak_allocated_bytes": ("Peak memory", size),
        other: (steps[other], duration),
    }
    headline, (base, new) = [], (side.summary for side in comparison.sides)
    if base["samples_source"] == FROM_SHAPES and base["tokens_source"] == new["tokens_source"] is not None:
        del shown["samples_per_s"]
    values = {name: (before, after) for name, before, after, *_ in frames["figures"].rows()}
    if is_unprofiled and None not in values["gpu_idle_us"]:
        idle = frames["waterfall"].filter(group="idle")
        values["gpu_idle_us"] = idle["base_unprofiled_us"].sum(), idle["new_unprofiled_us"].sum()
    for name, (label, text) in shown.items():
        before, after = values[name]
        if before is not None and after is not None and (before or after):
            detail = percent(change_of(before, after), signed=True)
            if name == "step_us":
                detail += f"; steps traced: {base['steps']} and {new['steps']}"
            elif name == "gpu_idle_us" and is_unprofiled:
                detail += "; an estimate"
            elif base.get(name.replace("_per_s", "_source")) == FROM_SHAPES:
                detail += "; inferred from shapes"
            headline.append(Figure(label, f"{text(before)} → {text(after)}", detail))
    return headline


def comparability(comparison: TracePair) -> list[Notice]:
    notices = []
    for code, key, what in (
        ("different_devices", "device", "ran on"),
        ("different_options", "profiler_options", "has"),
    ):
        before, after = (report.summary[key] or "(unknown)" for report in comparison.sides)
        if before != after:
            notices.append(notice(code, f"The base {what} {before}; the new trace {what} {after}."))
    return notices


def _too_few(comparison: TracePair) -> list[Notice]:
    if not comparison.measure or comparison.measure.noise is not None:
        return []
    one = "iteration of a size" if comparison.basis == "iterations" else "step"
    return [notice("too_few_steps", f"A trace has only one {one}, so the noise is unknown.")]
