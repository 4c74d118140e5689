"""What the host and the GPUs did when, as one frame of spans.

A span has a `side` (path, host, gpu or idle), a `device_id` and `stream` where they apply, `start` and `end` in
nanoseconds, a `kind` (activity, class or cause) with its `colour`, and the DETAILS that its table gives.
A stretch of the critical path also has a `path_side`: host, gpu or wait.
"""

import polars as pl

from analyze.model.words import counted, duration, sentences
from analyze.render import palette
from analyze.render.charts.model import Timeline
from analyze.report.model import Report

DETAILS = ("kernel", "op", "module", "phase", "call", "line", "before", "after")


def timeline(report: Report) -> Timeline | None:
    everything = pl.concat(
        [
            _path(report.frame("path_timeline")),
            _spans(report.frame("host_timeline"), "host", "activity", palette.ACTIVITY, palette.REST),
            _spans(report.frame("launches"), "gpu", "class", palette.CLASS, palette.REST),
            _spans(report.frame("gaps"), "idle", "cause", {"host": palette.IDLE}, palette.IDLE),
        ],
        how="diagonal_relaxed",
    )
    placed, window_ns = everything.drop_nulls("end"), round(report.summary["window_us"] * 1000)
    if placed.is_empty() or window_ns <= 0:
        return None
    unplaced = everything.height - placed.height
    not_drawn = f"Not drawn: {counted(unplaced, 'event')} with no usable time." if unplaced else None
    note = sentences(_path_extent(report), not_drawn)
    steps = report.frame("steps").drop_nulls(["step", "start_us"]).select("step", "start_us").rows()
    title = "CPU and GPU timeline" if report.summary["devices"] else "CPU timeline"
    return Timeline(title, note, "gaps", placed, [(step, round(start * 1000)) for step, start in steps], window_ns)


def _spans(frame: pl.DataFrame, side: str, kind: str, colours: dict[str, str], default: str) -> pl.DataFrame:
    start, length = ((pl.col(name) * 1000).round().cast(pl.Int64) for name in ("start_us", "dur_us"))
    return frame.select(
        *(pl.col(name).cast(pl.Int64) for name in ("device_id", "stream") if name in frame.columns),
        *(pl.col(name).cast(pl.String) for name in DETAILS if name in frame.columns),
        side=pl.lit(side),
        start=start,
        end=start + length,
        kind=pl.col(kind).cast(pl.String),
    ).with_columns(colour=pl.col("kind").replace_strict(colours, default=default, return_dtype=pl.String))


def _path(frame: pl.DataFrame) -> pl.DataFrame:
    colours = pl.Series([palette.of_path(*part) for part in frame.select("side", "activity").rows()], dtype=pl.String)
    spans = _spans(frame, "path", "activity", palette.ACTIVITY, palette.REST)
    return spans.with_columns(colour=colours, path_side=frame["side"].cast(pl.String))


def _path_extent(report: Report) -> str | None:
    """None if the path covers every step."""
    path = report.frame("path_timeline")
    if path.is_empty():
        return None
    first, last = path.select(pl.col("start_us").min(), end=(pl.col("start_us") + pl.col("dur_us")).max()).row(0)
    middles = report.frame("steps").drop_nulls("step").select(pl.col("start_us") + pl.col("wall_us") / 2).to_series()
    if middles.is_between(first, last).all():
        return None
    extent = f"from {duration(max(first, 0))} to {duration(last)}"
    return f"The critical path covers only the steps that were replayed, {extent}."
