"""One trace against the device's limits: the roofline."""

import polars as pl

from analyze.model.words import counted, duration, number, percent, sentences
from analyze.render import palette
from analyze.render.charts.model import Axis, Bars, Curve, Curves, label, largest, time_axis
from analyze.render.charts.shapes import first_rows, stacked_bars
from analyze.report.model import Report

_MOST_DOTS = 300  # more would only hide each other
_LONGEST_OP, _LONGEST_SHAPES = 80, 120  # characters in a tooltip
_ROOF_COLOURS = (palette.INK, "#7C8596", "#B4BAC6")


def roofline(report: Report) -> Curves | None:
    drawable = report.frame("roofline").filter(pl.col("intensity") > 0, pl.col("tflops") > 0)
    dots = drawable.sort("gpu_us", descending=True, maintain_order=True).head(_MOST_DOTS)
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
            [
                f"{label(op, _LONGEST_OP)} {label(shapes or '', _LONGEST_SHAPES)}: {duration(time)}"
                for op, shapes, time in rows.select("op", "shapes", "gpu_us").rows()
            ],
        )
        for rows in dots.partition_by("class", maintain_order=True)
        for name in rows["class"].head(1)
    ]
    roofs, total = _roofs(dots), report.summary["gpu_time_us"]
    covered = f", {percent(float(dots['gpu_us'].sum()) / total)} of GPU time" if total else ""
    note = sentences(
        f"A dot is one op and shape with FLOPs, its area its time: {counted(dots.height, 'dot')}{covered}.",
        "Bytes are estimates.",
        None if roofs else "The device's limits are unknown.",
    )
    x, y = Axis("Arithmetic intensity", "FLOP/byte", log=True), Axis("Achieved rate", "TFLOP/s", log=True)
    return Curves("Roofline", note, "roofline", x, y, [*curves, *roofs])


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
    note = "GPU time beyond what the compute or bandwidth limit allows, for ops where that can be estimated."
    colours = {"time at the limit": palette.REST, "lost": palette.WORSE}
    texts = [f"{duration(time)} lost" for time in frame["lost"]]
    return stacked_bars("Time lost to the roofline", note, "roofline", axis, frame, colours, texts)
