"""The data that the page's script draws, trimmed to limits. Whatever is trimmed says so in a note."""

from dataclasses import astuple, dataclass
from typing import Any

import polars as pl

from analyze.model.vocabulary import MODEL_PHASES
from analyze.model.words import counted, size
from analyze.render import palette
from analyze.render.advice import advice_of
from analyze.render.cells import visible
from analyze.render.charts import featured_charts
from analyze.render.charts.model import Timeline
from analyze.render.excerpts import is_empty
from analyze.render.flame.stacks import boxes, kernel_names
from analyze.render.html.lanes import timeline_data
from analyze.render.html.tables import forms, table_data
from analyze.render.views import contents_of
from analyze.report.model import Report, Table
from analyze.report.per_step import extent_of


@dataclass(frozen=True)
class Limits:
    """As much as a browser shows without delay. A page that is still too large to mail gets half of each."""

    rows: int = 5000
    event_rows: int = 1000
    spans: int = 200_000
    boxes: int = 20_000
    modules: int = 10_000

    def halved(self) -> "Limits":
        return Limits(*(max(limit // 2, 1) for limit in astuple(self)))


def payload(report: Report, limits: Limits) -> dict[str, Any]:
    drawn = featured_charts(report)
    timeline = drawn.pop("timeline", None)
    contents = contents_of(report) if report.kind == "trace" and report.is_whole else None
    has_views = contents and contents.has_times and contents.has_events
    modules, stacks = (forms(report.table(name)) if has_views else [] for name in ("modules", "flame"))
    tables = list(report.tables.values())
    if report.is_whole:
        cited = {one.table for one in report.pointers.values()} | {chart.table for chart in drawn.values()}
        tables = [*(one for one in tables if one.schema.name in cited or not is_empty(one)), report.table("summary")]
    findings = [(one, report.pointers[one.code]) for one in advice_of(report) if one.code in report.pointers]
    return {
        "charts": [{"name": name, "shape": type(chart).__name__, "chart": chart} for name, chart in drawn.items()],
        "heat": palette.HEAT,
        "timeline": timeline_data(timeline, report.frame("steps"), limits.spans)
        if isinstance(timeline, Timeline)
        else None,
        "trees": [_tree(report, form, limits.modules) for form in modules if form.frame["module"].count()],
        "flames": [found for form in stacks if (found := _flames(report, form, limits.boxes))],
        "tables": [
            table_data(
                table, findings, limits.event_rows if table.schema.per_event and report.is_whole else limits.rows
            )
            for table in tables
        ],
    }


def _tree(report: Report, table: Table, most: int) -> dict[str, Any]:
    frame, side = table.frame, "gpu" if report.summary["devices"] else "cpu"
    # A parent takes at least as long as its child and comes before it, so it is kept whenever the child is.
    kept = frame.sort(f"total_{side}_us", descending=True, maintain_order=True).head(most)
    kept = frame.join(kept.select("module"), on="module", how="semi", nulls_equal=True, maintain_order="left")
    places = {module: index for index, module in enumerate(kept["module"]) if module is not None}
    phase_names = [phase for phase in MODEL_PHASES if frame[f"{phase}_{side}_us"].sum()]
    times = [pl.col(f"{part}_{side}_us").fill_null(0) for part in ("total", "self", *phase_names)]
    rows = kept.select("module", "category", "parent", "at_peak_bytes", *times).rows()
    nodes = [
        {
            "path": "(outside modules)" if module is None else visible(module),
            "name": "(outside modules)" if module is None else visible(module.removeprefix(f"{parent}.")),
            "category": visible(category or ""),
            "parent": places.get(parent),
            "total": total,
            "self": own,
            "phases": phases,
            "atPeak": size(held),
        }
        for module, category, parent, held, total, own, *phases in rows
    ]
    note = f"{side.upper()} time {extent_of(report, table)}."
    if "backward" in phase_names:
        note += " Backward work goes to the module that made it."
    if peak := frame["self_at_peak_bytes"].sum():
        is_lower = peak < report.frame("modules")["self_at_peak_bytes"].sum()
        note += f" At peak is what a module and those in it held of the {size(float(peak))} at the peak of GPU memory"
        note += " in whole steps; the trace's peak is higher." if is_lower else "."
    if left_out := frame.height - kept.height:
        note += f" The quickest are left out ({counted(left_out, 'row')}); their time stays in their parents."
    return {
        "note": note,
        "whole": frame[f"self_{side}_us"].sum() or 0,
        "phases": [{"name": phase, "colour": palette.ACTIVITY[phase]} for phase in phase_names],
        "rest": palette.REST,
        "hasMemory": bool(peak),
        "nodes": nodes,
    }


def _flames(report: Report, table: Table, most: int) -> list[dict[str, Any]]:
    flames = []
    for measure in ("gpu", "cpu"):
        found, left_out = boxes(report, table, measure, most)
        if found:
            thin = f"The thinnest are left out ({counted(left_out, 'frame')}); their time stays in their callers."
            used = {box.colour for box in found if measure == "gpu"}
            flames.append(
                {
                    "measure": measure.upper(),
                    "extent": extent_of(report, table),
                    "note": thin if left_out else "",
                    "legend": [{"name": name, "colour": hue} for name, hue in palette.CLASS.items() if hue in used],
                    "boxes": found,
                    "kernels": kernel_names(report, found) if measure == "gpu" else [],
                }
            )
    return flames
