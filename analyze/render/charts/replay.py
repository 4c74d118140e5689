"""What the replay of the step shows: the plan and the critical path."""

import polars as pl

from analyze.model.words import counted, duration, sentences, size
from analyze.render import palette
from analyze.render.charts.model import Bars, Series, largest, series, size_axis, time_axis
from analyze.render.charts.shapes import shares, times
from analyze.render.path_words import activity_meaning, activity_name, by_activity
from analyze.render.plan import BASIS, Plan, plan_of
from analyze.report.model import Report

_VISIBLE_SHARE = 0.02  # of a step; a thinner slice of a stack has no room to show its colour
_OWN_BAR = 0.005  # of the step; smaller activities share one
_STEPS = {"before": "unprofiled_us", "after": "per_step_us"}


def plan(report: Report) -> Bars | None:
    found = plan_of(report)
    if not found or not found.stages:
        return None
    if found.start_us is None:
        return _peaks(found)
    is_for_memory = found.start_peak and not all(stage.speedup for stage in found.stages)
    start = f"{found.start_step} · peak {found.start_peak}" if is_for_memory else found.start_step
    bars = [(found.start.lower(), found.start_us, palette.TOTAL, start)]
    for stage in found.stages:
        colour = palette.paler(palette.BETTER) if stage.is_at_best else palette.BETTER
        text = " · ".join(filter(None, (stage.step, stage.speedup or (stage.peak and f"peak {stage.peak}"))))
        bars.append(
            (f"{stage.place}. {stage.name}", stage.step_us or 0, colour if stage.speedup else palette.REST, text)
        )
    note = sentences(f"{BASIS.capitalize()}, each with the changes above it.", found.caveats)
    return times(f"{found.title}: the step, change by change", note, "plan", "Time per step", bars)


def _peaks(found: Plan) -> Bars | None:
    """For a job that ran out of memory before any step was done."""
    values = [found.start_bytes, *(stage.peak_bytes for stage in found.stages)]
    if not any(values):
        return None
    axis = size_axis("Peak allocated memory", largest(values))
    labels = [found.start.lower(), *(f"{stage.place}. {stage.name}" for stage in found.stages)]
    peaks = Series("", axis.scaled(values), [palette.WORSE, *(palette.BETTER for _ in found.stages)])
    note = "Estimates, each with the changes above it."
    return Bars(
        f"{found.title}: the peak, change by change", note, "plan", axis, labels, [peaks], list(map(size, values))
    )


def critical_path(report: Report) -> Bars | None:
    on_path = by_activity(report.frame("critical_path")).filter(pl.col("per_step_us") > 0)
    small = on_path.filter(pl.col("step_share") < _OWN_BAR)
    parts = on_path.filter(pl.col("step_share") >= _OWN_BAR).select("side", "activity", "per_step_us").rows()
    colours = {activity_name(side, activity): palette.of_path(side, activity) for side, activity, _ in parts}
    rows = [(activity_name(side, activity), time) for side, activity, time in parts]
    rows.append((counted(small.height, "smaller activity", "smaller activities"), small["per_step_us"].sum()))
    frame = pl.DataFrame(rows, schema={"label": pl.String, "time": pl.Float64}, orient="row")
    meaning = parts and activity_meaning(*parts[0][:2])
    note = sentences(
        "The chain of work that sets the step's time, as traced. Other work runs beside it.",
        f"“{rows[0][0]}”: {meaning}." if meaning else None,
    )
    return shares("The critical path", note, "critical_path", "Time per step on the path", frame, colours)


def path_before_and_after(report: Report) -> Bars | None:
    frame = by_activity(report.frame("critical_path"))
    steps = _STEPS if report.summary["changes"] else {"now": "per_step_us"}
    totals = [float(frame[column].sum()) for column in steps.values()]
    if not any(totals):
        return None
    axis = time_axis("Time per step on the path", max(totals))
    parts: list[Series] = []
    for name, colour, rows in _stack(frame, list(steps.values())):
        while any(colour == part.colours[0] for part in parts):  # the optimizer runs on both sides
            colour = palette.paler(colour)
        parts.append(series(name, colour, axis.scaled(float(rows[column].sum()) for column in steps.values())))
    title = "The critical path, before and after" if len(steps) > 1 else "The critical path"
    note = f"{BASIS.capitalize()}. Work that is off the path does not show."
    return Bars(title, note, "critical_path", axis, list(steps), parts, [duration(total) for total in totals])


def _stack(frame: pl.DataFrame, columns: list[str]) -> list[tuple[str, str, pl.DataFrame]]:
    """Each activity's name, colour and rows; thin ones share the last. Classes come first, to keep their colours."""
    on_path = frame.filter(pl.any_horizontal(pl.col(columns) != 0))
    is_visible = pl.any_horizontal(pl.col(columns) > _VISIBLE_SHARE * pl.col(columns).sum())
    parts = [
        (activity_name(side, row["activity"][0]), palette.of_path(side, row["activity"][0]), row)
        for side in ("gpu", "host", "wait")
        for row in on_path.filter(is_visible, pl.col("side") == side).iter_slices(1)
    ]
    thin = on_path.filter(~is_visible)
    return [*parts, ("smaller activities", palette.REST, thin)] if thin.height else parts
