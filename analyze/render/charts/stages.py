"""Charts of a pipeline's stages."""

import polars as pl

from analyze.model.fitted import RUN_TO_RUN
from analyze.model.words import sentences, some
from analyze.render import palette
from analyze.render.charts.model import MARK, Columns, Lanes, Places, Stretches, largest, time_axis
from analyze.render.charts.shapes import columns
from analyze.report.model import Report

_COLOURS = {name: palette.ACTIVITY[name] for name in ("forward", "backward", "other")} | {"bubble": palette.IDLE}


def stage_time(report: Report) -> Columns | None:
    stages = report.frame("stages")
    frame = stages.select(pl.col(f"{name}_us").alias(name) for name in _COLOURS)
    axis = time_axis("Time per step", largest(frame.sum_horizontal()))
    slow, which = _slow_stages(report)
    marked = [place for place, stage in enumerate(stages["stage"]) if stage in slow]
    places = Places("Stage", [str(stage) for stage in stages["stage"]], marked=marked)
    note = sentences(which, "The mean of each stage's ranks.")
    return columns("The step on each stage", note, "stages", axis, places, frame, _COLOURS)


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
    slow, which = _slow_stages(report)
    marked = [lane for lane, (stage, _) in enumerate(lanes) if stage in slow]
    note = sentences(which, f"Step {frame['step'][0]}. In the bubble, a stage can only wait for the others.")
    return Lanes("Stages over time", note, "stage_timeline", axis, labels, parts, end / axis.scale, marked)


def _slow_stages(report: Report) -> tuple[list[int], str | None]:
    """Those that the verdict names, and a sentence on them: the stragglers' stages, or else the one with most work."""
    stages = report.frame("stages")
    if stages.height <= 1:
        return [], None
    if slow := report.frame("stragglers")["stage"].drop_nulls().unique().sort().to_list():
        which = f"Stage {slow[0]} has" if len(slow) == 1 else f"Stages {some(slow)} have"
        return slow, f"{which} a straggler ({MARK})."
    imbalance = pl.col("imbalance")
    slow = stages.filter(imbalance == imbalance.max(), imbalance > RUN_TO_RUN)["stage"].head(1).to_list()
    return slow, f"Stage {slow[0]} works longest ({MARK})." if slow else None
