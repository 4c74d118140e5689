"""The data that the page's script draws, trimmed to limits. Whatever is trimmed says so in a note."""

from dataclasses import astuple, dataclass
from typing import Any

import polars as pl

from analyze.model.vocabulary import MODEL_PHASES
from analyze.model.words import counted, number
from analyze.render import data, palette
from analyze.render.cells import header, visible
from analyze.render.charts import featured_charts
from analyze.render.charts.model import Timeline
from analyze.render.excerpts import excerpt, whole
from analyze.render.extent import is_whole
from analyze.render.flame.stacks import boxes
from analyze.render.html.lanes import timeline_data
from analyze.report.model import Report, Table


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
    has_views = report.kind == "trace" and is_whole(report)
    tables = [*report.tables.values(), *([report.table("summary")] if is_whole(report) else [])]
    return {
        "charts": [{"name": name, "shape": type(chart).__name__, "chart": chart} for name, chart in drawn.items()],
        "heat": palette.HEAT,
        "timeline": timeline_data(timeline, limits.spans) if isinstance(timeline, Timeline) else None,
        "tree": _tree(report, limits.modules) if has_views else None,
        "flames": _flames(report, limits.boxes) if has_views else [],
        "tables": [
            _table(table, limits.event_rows if table.schema.per_event and len(tables) > 1 else limits.rows)
            for table in tables
        ],
    }


def _table(table: Table, most: int) -> dict[str, Any]:
    schema, frame = table.schema, table.frame.head(most)
    is_plain = pl.selectors.numeric() | pl.selectors.boolean()
    # A query can give dates and NaN, which `cell` does not take.
    plain = frame.with_columns((~is_plain).cast(pl.String), pl.selectors.float().fill_nan(None))
    described = {column.name: column for column in schema.columns}
    columns: list[dict[str, Any]]
    if schema.name == "summary" and table.frame.height == 1:
        keys, values = zip(*whole(table, None).rows, strict=True)
        texts = {"Key": keys, "Value": values, "Meaning": [described[key].about for key in keys]}
        columns = [{"header": name, "texts": cells} for name, cells in texts.items()]
    else:
        rows = excerpt(table, plain, plain.columns).rows
        columns = [
            {
                "header": visible(header(described[name], described)),
                "name": visible(name),
                "about": described[name].about,
                "texts": [row[index] for row in rows],
                "values": plain[name].cast(pl.Float64).to_list() if plain[name].dtype.is_numeric() else None,
            }
            for index, name in enumerate(plain.columns)
        ]
    note = ""
    if frame.height < table.frame.height:
        remedy = "--format csv" if schema.name == "query" else f"--table {schema.name} --format csv"
        note = (
            f"The page holds the first {number(frame.height)} of {number(table.frame.height)} rows; {remedy} has all."
        )
    return {
        "name": schema.name,
        "title": schema.title,
        "about": visible(schema.about),
        "note": note,
        "total": table.frame.height,
        "held": frame.height,
        "columns": columns,
        "csv": data.delimited(frame, bom=True).decode(),
    }


def _tree(report: Report, most: int) -> dict[str, Any] | None:
    frame, side = report.in_steps("modules"), "gpu" if report.summary["devices"] else "cpu"
    if not frame["module"].count():
        return None
    # A parent takes at least as long as its child and comes before it, so it is kept whenever the child is.
    kept = frame.sort(f"total_{side}_us", descending=True, maintain_order=True).head(most)
    kept = frame.join(kept.select("module"), on="module", how="semi", nulls_equal=True, maintain_order="left")
    places = {module: index for index, module in enumerate(kept["module"]) if module is not None}
    steps = report.summary["steps"]
    times = [pl.col(f"{part}_{side}_us").fill_null(0) / steps for part in ("total", "self", *MODEL_PHASES)]
    nodes = [
        {
            "path": "(outside modules)" if module is None else visible(module),
            "name": "(outside modules)" if module is None else visible(module.removeprefix(f"{parent}.")),
            "category": visible(category or ""),
            "parent": places.get(parent),
            "total": total,
            "self": own,
            "phases": phases,
        }
        for module, category, parent, total, own, *phases in kept.select("module", "category", "parent", *times).rows()
    ]
    note = f"{side.upper()} time per step. Backward work goes to the module that made it."
    if left_out := frame.height - kept.height:
        note += f" The quickest are left out ({counted(left_out, 'row')}); their time stays in their parents."
    return {
        "note": note,
        "whole": (frame[f"self_{side}_us"].sum() or 0) / steps,
        "phases": [{"name": phase, "colour": palette.ACTIVITY[phase]} for phase in MODEL_PHASES],
        "rest": palette.REST,
        "nodes": nodes,
    }


def _flames(report: Report, most: int) -> list[dict[str, Any]]:
    flames = []
    for measure in ("gpu", "cpu"):
        found, left_out = boxes(report, measure, most)
        if found:
            note = f"The thinnest are left out ({counted(left_out, 'frame')}); their time stays in their callers."
            used = {box.colour for box in found if measure == "gpu"}
            legend = [{"name": name, "colour": colour} for name, colour in palette.CLASS.items() if colour in used]
            flames.append(
                {"measure": measure.upper(), "note": note if left_out else "", "legend": legend, "boxes": found}
            )
    return flames
