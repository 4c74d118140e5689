"""Charts of a diff and of scaling."""

from dataclasses import replace

import polars as pl

from analyze.known.namesakes import GEMM_CODE_NAME
from analyze.model.words import duration, sentences, signed_duration
from analyze.render import palette
from analyze.render.charts.model import Axis, Bars, Curve, Curves, label, largest, size_axis, time_axis
from analyze.render.charts.shapes import MOST_ROWS, first_rows, times
from analyze.render.charts.shapes import waterfall as waterfall_of
from analyze.render.kernel_labels import distinct_labels
from analyze.report.model import Report

_LONGEST_IN_LEGEND = 30  # characters


def waterfall(report: Report) -> Bars | None:
    is_unprofiled = report.summary["basis"] == "unprofiled"
    delta, step = ("delta_unprofiled_us", "unprofiled_us") if is_unprofiled else ("delta_us", "step_us")
    frame = report.frame("waterfall").select(delta_us=delta, label="activity").drop_nulls("delta_us")
    if frame.is_empty():
        return None
    base, new = report.summary[f"base_{step}"], report.summary[f"new_{step}"]
    moves = first_rows(frame.filter(pl.col("delta_us") != 0), "activities").select("label", "delta_us").rows()
    return waterfall_of(
        f"From the old {'unprofiled ' if is_unprofiled else ''}step to the new",
        sentences(
            "Wall time by class and idle cause, largest change first.",
            "Idle time is an estimate." if is_unprofiled else None,
        ),
        "waterfall",
        time_axis("Time per step", max(base, new)),
        [("base step", base, duration(base)), ("new step", new, duration(new))],
        [(name, delta, signed_duration(delta), palette.of_activity(name)) for name, delta in moves],
    )


def part_changes(report: Report) -> Bars | None:
    if report.summary["basis"] != "iterations":
        return largest_changes(report, "part")
    frame = report.frame("iteration_parts").filter(pl.col("delta_us") != 0).head(MOST_ROWS)
    bars = [
        (f"{kind or 'iteration'}: {part}", delta, _change_colour(delta, False), f"{duration(base)} → {duration(new)}")
        for kind, part, base, new, delta in frame.select("kind", "part", "base_us", "new_us", "delta_us").rows()
    ]
    note = "GPU time in the mean iteration of each kind, over the sizes that both traces have."
    return times("Like iterations, part by part", note, "iteration_parts", "Change in time per iteration", bars)


def largest_changes(report: Report, key: str) -> Bars | None:
    """By part, module, op or kernel."""
    table = f"{key}s"
    changed = report.frame(table).filter(pl.col("delta_us") != 0)
    frame = changed.head(MOST_ROWS)
    if not report.frame(table)[key].count():
        return None
    if key == "kernel":
        frame = frame.with_columns(distinct_labels(report.frame(table), frame).str.replace(GEMM_CODE_NAME, "GEMM $0"))
    rows = frame.select("delta_us", "within_noise").rows()
    colours = [_change_colour(delta, is_noise) for delta, is_noise in rows]
    note = sentences(
        f"The {frame.height} largest of {changed.height:,} changes." if frame.height < changed.height else None,
        "Self GPU time, or CPU time if a trace has no GPU work.",
        "Grey, marked ~, is within the noise." if palette.REST in colours else None,
    )
    texts = [f"~ {signed_duration(delta)}" if is_noise else signed_duration(delta) for delta, is_noise in rows]
    bars = zip(frame[key], frame["delta_us"], colours, texts, strict=True)
    return times(f"Largest changes by {key}", note, table, "Change in time per step", list(bars))


def _change_colour(delta: float, is_noise: bool) -> str:
    if is_noise:
        return palette.REST
    return palette.WORSE if delta > 0 else palette.BETTER


def time_growth(report: Report, group: str) -> Curves | None:
    frame = report.frame("growth").filter(pl.col("per_step_us") > 0)
    step = frame.filter(pl.col("group") == "step")
    if step.is_empty() or (group == "category" and group not in report.frame("growth")["group"]):
        return None
    others = frame.filter(pl.col("group") == group).partition_by("name", maintain_order=True)
    axis = time_axis("Time per step", largest(step["per_step_us"]), log=True)
    colours = [palette.INK, *palette.of_categories([rows["name"][0] for rows in others]).values()]
    curves = [_curve(rows, "per_step_us", axis, colour) for rows, colour in zip([step, *others], colours, strict=False)]
    note = sentences(
        "In brackets, the exponent between the two largest sizes.",
        f"The {len(curves) - 1} largest of {len(others)}." if len(others) >= len(curves) else None,
        "The step is unprofiled; the rest is as traced." if report.summary["basis"] == "unprofiled" else None,
    )
    return Curves(f"Growth by {group}", note, "growth", _size_axis(report), axis, [*curves, *_guides(curves[0])])


def memory_growth(report: Report) -> Curves | None:
    rows = report.frame("growth").filter(pl.col("peak_allocated_bytes") > 0)
    if rows.height < 2:
        return None
    axis = size_axis("Peak allocated memory", largest(rows["peak_allocated_bytes"]), log=True)
    curve = _curve(rows, "peak_allocated_bytes", axis, palette.BUSY)
    note = "In brackets, the exponent between the two largest sizes."
    return Curves("Growth of peak memory", note, "growth", _size_axis(report), axis, [curve, *_guides(curve)])


def _size_axis(report: Report) -> Axis:
    return Axis("Size", log=True, ticks=report.frame("sizes")["size"].to_list())


def _curve(rows: pl.DataFrame, column: str, axis: Axis, colour: str) -> Curve:
    name, exponent = rows.select("name", "exponent").row(-1)
    name = label(name, _LONGEST_IN_LEGEND) + ("" if exponent is None else f" ({exponent:.2f})")
    return Curve(name, colour, "line", rows["size"].to_list(), (rows[column] / axis.scale).to_list())


def _guides(curve: Curve) -> list[Curve]:
    ends, first = [curve.x[0], curve.x[-1]], curve.y[0]
    return [
        replace(curve, name=name, colour=colour, style="guide", x=ends, y=[first, first * (ends[1] / ends[0]) ** power])
        for name, colour, power in (("linear (1)", "#7C8596", 1), ("quadratic (2)", "#B4BAC6", 2))
    ]
