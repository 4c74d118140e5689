"""Charts of the ranks of one job."""

import re

import polars as pl

from analyze.model.words import counted, sentences, signed_duration, some
from analyze.render import palette
from analyze.render.charts.model import MARK, Bars, Columns, Heat, Places, heat_ends, label, largest, time_axis
from analyze.render.charts.shapes import columns, first_rows, runs, shared, times
from analyze.report.model import Report

_MOST_STEPS = 64  # rows of a heat map that can still be distinguished
_LONGEST_TICK = 12  # characters that fit under a column


def rank_time(report: Report) -> Columns | None:
    busy, exposed, compute = (pl.col(f"{name}_per_step_us") for name in ("busy", "exposed_comm", "compute"))
    parts = {
        "compute": (compute, palette.BUSY),
        "exposed communication": (exposed, palette.CLASS["communication"]),
        "exposed copies": ((busy - compute - exposed).round(2).clip(0), palette.CLASS["memory"]),
        "GPU idle": (pl.col("idle_per_step_us"), palette.IDLE),
    }
    # Busy and idle are summed over devices, so their shares of the two together split one step.
    whole, step = busy + pl.col("idle_per_step_us"), pl.col("step_us")
    frame = _compared(report).select(
        *(pl.when(whole > 0).then(time / whole * step).alias(name) for name, (time, _) in parts.items()),
        pl.when(whole.fill_null(0) <= 0).then(step).alias("no GPU work"),
    )
    colours = {name: colour for name, (_, colour) in parts.items()} | {"no GPU work": palette.REST}
    axis = time_axis("Time per step", largest(_compared(report)["step_us"]))
    if frame["no GPU work"].count() == frame.height:  # there is nothing to distinguish it from
        frame, colours = frame.select(step="no GPU work"), {"step": palette.BUSY}
    return columns("The step on each rank", _note(report), "ranks", axis, _ranks(report), frame, colours)


def rank_waits(report: Report) -> Columns | None:
    colours = {"own time": palette.BUSY, "transfer": palette.CLASS["communication"], "waiting": palette.IDLE}
    spent = (pl.col(f"{time}_per_step_us") for time in ("own", "transfer", "wait"))
    frame = _compared(report).select(**dict(zip(colours, spent, strict=True)))
    if not frame["waiting"].count():
        return None
    axis = time_axis("Time per step", largest(_compared(report)["step_us"]))
    return columns("Who waits", _note(report), "ranks", axis, _ranks(report), frame, colours)


def rank_step_time(report: Report) -> Heat | None:
    note = _note(report)
    return _heat(report, "Step time by rank and step", note, "Wall time", pl.col("wall_us").max(), "longest")


def rank_step_wait(report: Report) -> Heat | None:
    note = sentences("The palest rank waits least: it arrives last.", _note(report))
    return _heat(report, "Waiting in collectives, by rank and step", note, "Wait", pl.col("wait_us").min(), "shortest")


def _heat(report: Report, title: str, note: str, measure: str, extreme: pl.Expr, word: str) -> Heat | None:
    """Where cells must be shared, they keep the extreme, which a mean would hide."""
    traces = _compared(report).select("rank", "trace").with_row_index("place")
    frame = report.frame("rank_steps").drop_nulls("step").join(traces, on=["rank", "trace"], nulls_equal=True)
    steps = frame.select(pl.col("step").unique().sort()).with_row_index("row")
    height, rows = runs([str(step) for step in steps["step"]], _MOST_STEPS)
    width, places = shared(_ranks(report))
    cells = frame.join(steps, on="step").group_by(pl.col("row") // height, pl.col("place") // width).agg(time=extreme)
    if not cells["time"].count():
        return None
    axis, known = time_axis(measure, largest(cells["time"])), {(row, place): time for row, place, time in cells.rows()}
    values = [axis.scaled(known.get((row, place)) for place in range(len(places.labels))) for row in range(len(rows))]
    sharing = f"A cell is the {word} of {width} × {height} ranks and steps." if width * height > 1 else None
    return Heat(title, sentences(note, sharing), "rank_steps", axis, places, "Step", rows, values, heat_ends(values))


def straggler(report: Report) -> Bars | None:
    is_worst = pl.col("trace") == pl.col("trace").first()
    frame = report.frame("straggler_places").filter(is_worst, pl.col("delta_us") != 0, kind="activity")
    frame = frame.sort(pl.col("delta_us").abs(), descending=True, maintain_order=True).select("delta_us", label="place")
    rows = first_rows(frame, "activities").sort(pl.col("delta_us") < 0, maintain_order=True).rows()
    bars = [(name, delta, palette.of_activity(name), signed_duration(delta)) for delta, name in rows]
    whose = "The worst one's" if report.frame("stragglers").height > 1 else "Its"
    waits_less = any(name == "communication" and delta < 0 for delta, name in rows)
    note = sentences(
        _named(report),
        f"{whose} step against the median of the ranks that keep pace.",
        "They spend longer in communication, where they wait for it." if waits_less else None,
    )
    return times("Where the straggler lost the time", note, "straggler_places", "Difference per step", bars)


def _compared(report: Report) -> pl.DataFrame:
    """Only those have a cycle. Another trace, such as a server's frontend, has times that would set the scale."""
    return report.frame("ranks").drop_nulls("cycle")


def _note(report: Report) -> str:
    others = report.frame("ranks")["cycle"].null_count()
    left_out = f"Not drawn: {counted(others, 'trace')} that the comparison leaves out." if others else None
    return sentences(_named(report, MARK), left_out)


def _ranks(report: Report) -> Places:
    """A rank with a file for each of the profiler's cycles is there once for each."""
    later_cycle = pl.when(pl.col("cycle") > 0).then(pl.format(" ({})", pl.col("cycle") + 1)).otherwise(pl.lit(""))
    ranks = _compared(report)
    files = _own_words(ranks["trace"].to_list())
    rows = ranks.select("rank", "trace", later_cycle).rows()
    labels = [label(files[trace], _LONGEST_TICK) if rank is None else f"{rank}{cycle}" for rank, trace, cycle in rows]
    return Places("Rank", labels, marked=ranks["is_straggler"].cast(pl.Boolean).arg_true().to_list())


def _own_words(files: list[str]) -> dict[str, str]:
    """Each name without the words that all have, since there is room for little of it."""
    words = {name: re.findall(r"[^\W_]+", name) for name in files}
    common = {word for own in list(words.values())[:1] for word in own}.intersection(*words.values())
    return {name: " ".join(word for word in own if word not in common) or name for name, own in words.items()}


def _named(report: Report, mark: str = "") -> str:
    ranks = report.frame("stragglers")["rank"].drop_nulls().sort().to_list()
    end = f" ({mark})." if mark else "."
    if len(ranks) > 1:
        return f"Ranks {some(ranks)} are stragglers{end}"
    return f"Rank {ranks[0]} is the straggler{end}" if ranks else ""
