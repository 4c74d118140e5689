"""One trace against the device's limits: the roofline."""

from typing import Any

import polars as pl

from analyze.model.words import counted, duration, number, percent, sentences
from analyze.render import palette
from analyze.render.charts.model import Axis, Bars, Curve, Curves, label, largest, time_axis
from analyze.render.charts.shapes import first_rows, stacked_bars
from analyze.report.model import Report

_MOST_DOTS = 300  # more would only hide each other
_LEAST_DOT = 0.002  # of the heaviest one's time; tiny ops are decades slower, and would squeeze the rest into a corner
_LONGEST_OP, _LONGEST_SHAPES = 80, 120  # characters in a tooltip
_ROOF_COLOURS = (palette.INK, "#7C8596", "#B4BAC6")


def roofline(report: Report) -> Curves | None:
    time = pl.col("gpu_us")
    drawable = report.in_steps("roofline").filter(pl.col("intensity") > 0, pl.col("tflops") > 0)
    drawable = drawable.with_columns(pl.col("gpu_us", "lost_us") / report.steps)
    dots = drawable.filter(time >= _LEAST_DOT * time.max()).sort(time, descending=True, maintain_order=True)
    dots = dots.head(_MOST_DOTS)
    if dots.is_empty():
        return None
    heaviest = largest(dots["gpu_us"])
    curves = [
        Curve(
            label(name),
            palette.of_class(name),
            "dots",
            rows["intensity"].to_list(),
            rows["tflops"].to_list(),
            [time / heaviest for time in rows["gpu_us"]],
            [f"{_named(row)}: {duration(row['gpu_us'])} a step" for row in rows.rows(named=True)],
        )
        for rows in dots.partition_by("class", maintain_order=True)
        for name in rows["class"].head(1)
    ]
    roofs, covered = _roofs(dots), _covered(report, dots["gpu_us"])
    note = sentences(
        f"A dot is one op and shape with FLOPs, larger for more time: {counted(dots.height, 'dot')}{covered}.",
        f"Not drawn: {drawable.height - dots.height:,} with the least time." if dots.height < drawable.height else None,
        _worst(dots),
        "Bytes are estimates.",
        None if roofs else "The device's limits are unknown.",
    )
    x, y = Axis("Arithmetic intensity", "FLOP/byte", log=True), Axis("Achieved rate", "TFLOP/s", log=True)
    return Curves("Roofline", note, "roofline", x, y, [*curves, *roofs])


def _covered(report: Report, per_step_us: pl.Series) -> str:
    total = report.details.steady_totals["gpu_time_us"] / report.steps
    return f", {percent(float(per_step_us.sum()) / total)} of GPU time" if total else ""


def _named(dot: dict[str, Any]) -> str:
    return f"{label(dot['op'], _LONGEST_OP)} {label(dot['shapes'] or '', _LONGEST_SHAPES)}".strip()


def _worst(dots: pl.DataFrame) -> str | None:
    """A picture has no tooltips, so the dot that matters most is named."""
    losing = dots.filter(pl.col("lost_us") > 0).sort("lost_us", descending=True, maintain_order=True)
    if losing.is_empty():
        return None
    dot = losing.row(0, named=True)
    name = sentences(label(dot["op"], _LONGEST_OP), label(dot["shapes"] or ""))
    return f"{name} loses most: {duration(dot['lost_us'])} a step, at {number(dot['tflops'])} TFLOP/s."


def _roofs(dots: pl.DataFrame) -> list[Curve]:
    intensities = dots["intensity"].to_list()
    limits = dots.drop_nulls("peak_tflops").unique("peak_tflops", keep="first", maintain_order=True)
    roofs = []
    rows = limits.select("precision", "peak_tflops", "peak_gbps").rows()
    for index, (precision, peak, gbps) in enumerate(rows):
        ridges = [1000 * other / gbps for _, other, _ in rows] if gbps else []
        left, right = min(intensities + ridges) / 2, max(intensities + ridges) * 2
        x = [left, ridges[index], right] if gbps else [left, right]
        y = [min(peak, intensity * gbps / 1000) if gbps else peak for intensity in x]
        name = f"{label(precision)} limit: {number(peak)} TFLOP/s" + (f", {number(gbps)} GB/s" if gbps else "")
        roofs.append(Curve(name, _ROOF_COLOURS[index % len(_ROOF_COLOURS)], "guide", x, y))
    return roofs


def roofline_loss(report: Report) -> Bars | None:
    lost, gpu = pl.col("lost_us").sum() / report.steps, pl.col("gpu_us").sum() / report.steps
    frame = (
        report.in_steps("roofline")
        .drop_nulls("lost_us")
        .group_by(label="op", maintain_order=True)
        .agg((gpu - lost).alias("time at the limit"), lost=lost, total=gpu)
        .sort("lost", descending=True, maintain_order=True)
    )
    if not frame["lost"].sum():
        return None
    frame = first_rows(frame, "ops")
    axis = time_axis("GPU time per step", largest(frame["total"]))
    note = (
        "GPU time beyond what the compute or bandwidth limit allows, "
        f"for the ops where that can be estimated{_covered(report, frame['total'])}."
    )
    colours = {"time at the limit": palette.REST, "lost": palette.WORSE}
    texts = [f"{duration(time)} lost" for time in frame["lost"]]
    return stacked_bars("Time lost to the roofline", note, "roofline", axis, frame, colours, texts)
