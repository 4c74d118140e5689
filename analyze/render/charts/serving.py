"""The iterations of a generating model, and the parts of a model."""

from math import ceil

import polars as pl

from analyze.model.vocabulary import HOST_GAP
from analyze.model.words import duration, sentences
from analyze.render import palette
from analyze.render.charts.model import Axis, Bars, Curve, Curves, largest, time_axis
from analyze.render.charts.shapes import shares
from analyze.report.model import Report

_MOST_DOTS = 500  # of each kind; more would only hide each other
_LOG_RATIO = 10  # a prefill this many times a decode would press the decodes flat on a linear axis
_OTHER_IDLE = "other idle time"
_wall = pl.col("wall_us")


def iteration_time(report: Report) -> Curves | None:
    frame = report.frame("iterations").filter(_wall > 0)
    if frame.height < 2:
        return None
    longest, shortest = largest(frame["wall_us"]), frame.select(_wall.min()).item()
    x = time_axis("Start", largest(frame["start_us"]))
    y = time_axis("Wall time", longest, log=longest > _LOG_RATIO * shortest)
    curves, is_thinned = [], False
    for rows in frame.partition_by("kind", maintain_order=True):
        kind, neighbours = rows["kind"][0], ceil(rows.height / _MOST_DOTS)
        is_thinned |= neighbours > 1
        slowest = rows.with_columns(place=pl.int_range(pl.len()) // neighbours).sort("place", "wall_us")
        dots = slowest.unique("place", keep="last", maintain_order=True)
        curves.append(
            Curve(
                kind or "unknown kind",
                palette.ITERATION.get(kind, palette.TOTAL),
                "dots",
                (dots["start_us"] / x.scale).to_list(),
                (dots["wall_us"] / y.scale).to_list(),
                [0.0] * dots.height,
                list(map(_described, dots.select("iteration", "requests", "tokens", "wall_us").rows())),
            )
        )
    note = sentences(
        "A dot is one iteration, as traced.",
        "Where there are too many, it is the slowest of its neighbours." if is_thinned else None,
    )
    return Curves("Iteration time", note, "iterations", x, y, curves)


def _described(row: tuple[int, int | None, int | None, float]) -> str:
    iteration, requests, tokens, wall_us = row
    sizes = (f", {count:,} {noun}" for count, noun in ((requests, "requests"), (tokens, "tokens")) if count)
    return f"iteration {iteration}{''.join(sizes)}: {duration(wall_us)}"


def decode_batches(report: Report) -> Curves | None:
    frame = report.frame("iteration_batches").filter(kind="decode").drop_nulls("requests")
    if frame.height < 2:
        return None
    y = time_axis("Wall time of a decode", largest(frame["p99_us"]))
    lines = (
        ("median", "median_us", palette.ITERATION["decode"]),
        ("p99", "p99_us", palette.paler(palette.WORSE)),
        ("at the hardware's limit", "limit_us", palette.TOTAL),
    )
    curves = [
        Curve(name, colour, "line", known["requests"].to_list(), (known[column] / y.scale).to_list())
        for name, column, colour in lines
        if (known := frame.drop_nulls(column)).height
    ]
    note = "As traced. Where the line is flat, more requests cost next to nothing."
    return Curves("Decode time by batch size", note, "iteration_batches", Axis("Requests in the batch"), y, curves)


def decode_parts(report: Report) -> Bars | None:
    decodes = report.frame("iterations").filter(kind="decode")
    if decodes.is_empty():
        return None
    parts = report.frame("iteration_parts").filter(kind="decode").select(label="part", time="per_iteration_us")
    gap = decodes.select(label=pl.lit(HOST_GAP), time=pl.col("host_gap_us").mean())
    rest = (_wall - pl.col("gpu_us") - pl.col("host_gap_us")).mean().round(3)  # so that shares are of the whole decode
    frame = pl.concat([parts, gap, decodes.select(label=pl.lit(_OTHER_IDLE), time=rest)], how="vertical_relaxed")
    note = (
        f"The mean decode as traced. In the {HOST_GAP} the GPU waits for the host; "
        f"{_OTHER_IDLE} is the rest, such as the gaps between kernels."
    )
    colours = palette.PART | {HOST_GAP: palette.IDLE, _OTHER_IDLE: palette.paler(palette.IDLE)}
    return shares("Parts of a decode", note, "iteration_parts", "Time per decode", frame, colours)


def parts(report: Report) -> Bars | None:
    frame = report.in_steps("parts").select(label="part", time=pl.col("gpu_us") / report.steps)
    signs = [f"{name}s, " for name in ("module", "op") if report.frame(f"{name}s")[name].count()]
    note = f"Detected from {''.join(signs)}kernel names and their order."
    return shares("GPU time by part", note, "parts", "GPU time per step", frame, palette.PART)
