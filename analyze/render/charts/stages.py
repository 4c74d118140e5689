"""Charts of a pipeline's stages."""

import polars as pl

from analyze.render import palette
from analyze.render.charts.model import Columns, Lanes, Places, Stretches, largest, time_axis
from analyze.render.charts.shapes import columns
from analyze.report.model import Report

_COLOURS = {name: palette.ACTIVITY[name] for name in ("forward", "backward", "other")} | {"bubble": palette.IDLE}


def stage_time(report: Report) -> Columns | None:
    stages = report.frame("stages")
    frame = stages.select(pl.col(f"{name}_us").alias(name) for name in _COLOURS)
    axis = time_axis("Time per step", largest(frame.sum_horizontal()))
    places = Places("Stage", [str(stage) for stage in stages["stage"]])
    return columns("The step on each stage", "The mean of each stage's ranks.", "stages", axis, places, frame, _COLOURS)


def stage_timeline(report: Report) -> Lanes | None:
    frame = report.frame("stage_timeline")
    if frame.is_empty():
        return None
    end = frame.select((pl.col("start_us") + pl.col("dur_us")).max()).item()
    axis = time_axis("Time on the job's clock", end)
    frame = frame.with_columns(pl.col("start_us", "dur_us") / axis.scale, lane=pl.col("stage").rle_id())
    parts = [
        Stretches(name, colour, spans)
        for name, colour in _COLOURS.items()
        if (spans := frame.filter(activity=name).select("lane", "start_us", "dur_us").rows())
    ]
    lanes = frame.unique("lane", maintain_order=True).select("stage", "rank").rows()
    labels = [f"Stage {stage}" + ("" if rank is None else f" (rank {rank})") for stage, rank in lanes]
    note = f"Step {frame['step'][0]}. In the bubble, a stage can only wait for the others."
    return Lanes("Stages over time", note, "stage_timeline", axis, labels, parts, end / axis.scale)
