"""The timeline's spans in lanes, few enough for a browser."""

from typing import Any

import polars as pl

from analyze.model.vocabulary import IDLE_CAUSES
from analyze.model.words import duration, number, sentences
from analyze.render import palette
from analyze.render.cells import header, visible
from analyze.render.charts.model import Timeline
from analyze.render.charts.timeline import DETAILS
from analyze.render.path_words import activity_meaning, activity_name
from analyze.report.schema import Column

_MOST_STREAMS = 6  # on one device; the quieter ones share a lane
_LANE = ("side", "device_id", "lane_stream")
_LOOK = ("side", "path_side", "kind", "colour", *DETAILS)
_TOP_LANES = {"path": "Critical path", "host": "CPU"}
_KINDS = {"host": "Activity", "gpu": "Class", "idle": "Cause"}
_NEIGHBOURS = {"before": "Kernel before", "after": "Kernel after"}
_start, _end, _busy = pl.col("start"), pl.col("end"), pl.col("busy")


def timeline_data(chart: Timeline, steps: pl.DataFrame, most: int) -> dict[str, Any]:
    spans = _with_lanes(chart.spans.with_columns(busy=_end - _start, count=pl.lit(1, pl.Int64)))
    long, short = _long_and_short(spans, most)
    summed, note = _summed(short, spans.height, most - long.height, chart.window_ns)
    spans = pl.concat([long, summed], how="diagonal_relaxed")
    looks = spans.select(_LOOK).unique(maintain_order=True).with_row_index("look")
    spans = spans.join(looks, on=_LOOK, nulls_equal=True, maintain_order="left").sort(
        *(pl.col("side") != side for side in _TOP_LANES),
        *("device_id", "side", "lane_stream", "start"),
        nulls_last=True,
        maintain_order=True,
    )
    lanes = [
        {
            "label": _label(rows),
            "side": rows["side"][0],
            # Differences are small and repeat, so they compress well.
            "advance": rows.select(_start - _start.shift(fill_value=0)).to_series().to_list(),
            "slack": (rows["end"] - rows["start"] - rows["busy"]).to_list(),
            **{name: rows[name].to_list() for name in ("busy", "count", "look")},
        }
        for rows in spans.partition_by(_LANE, maintain_order=True)
    ]
    # The last step ends where it does, and not with the trace: a job that failed has an unfinished one after it.
    wall_us = dict(steps.select("step", "wall_us").rows())
    return {
        "title": chart.title,
        "note": sentences(note, chart.note),
        "window": chart.window_ns,
        "steps": [(step, start, start + round(1000 * wall_us[step])) for step, start in chart.steps],
        "rankedGaps": long.filter(side="idle").height,  # none of the summed gaps is longer than these
        "lanes": lanes,
        "looks": [_look(row) for row in looks.rows(named=True)],
    }


def _with_lanes(spans: pl.DataFrame) -> pl.DataFrame:
    busiest = (
        spans.drop_nulls("stream")
        .group_by("device_id", "stream")
        .agg(_busy.sum())
        .sort(-_busy, "stream")
        .filter(pl.int_range(pl.len()).over("device_id") < _MOST_STREAMS)
        .select("device_id", "stream", lane_stream="stream")
    )
    return spans.join(busiest, on=["device_id", "stream"], how="left", nulls_equal=True, maintain_order="left")


def _long_and_short(spans: pl.DataFrame, most: int) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Each side keeps as many of its longest. Otherwise a slow host's gaps would crowd out every kernel."""
    if spans.height <= most:
        return spans, spans.clear()
    ordered = spans.sort(_busy.rank("ordinal", descending=True).over("side"), maintain_order=True)
    return ordered.head(most // 2), ordered.slice(most // 2)


def _summed(short: pl.DataFrame, of_all: int, most: int, window_ns: int) -> tuple[pl.DataFrame, str]:
    """By lane, kind and slice of time, so that no time is lost; and a note that says so."""
    if short.is_empty():
        return short, ""
    keys = (*_LANE, "path_side", "kind", "colour")
    slices = max(most // short.select(keys).n_unique(), 1)
    width = window_ns // slices + 1
    merged = (
        short.group_by(*keys, (_start // width).alias("slice"), maintain_order=True)
        .agg(
            _start.min(),
            _end.max(),
            pl.col("busy", "count").sum(),
            *(pl.col(name).first() for name in DETAILS),
        )
        .with_columns(pl.when(pl.col("count") == 1).then(name).alias(name) for name in DETAILS)
        .drop("slice")
    )
    note = (
        f"To keep the page small, {number(short.height)} of {number(of_all)} events, the shortest of their kind, are "
        f"summed in slices of {duration(width / 1000)}. Choose fewer steps with `--steps` to see each one."
    )
    return merged, note


def _label(rows: pl.DataFrame) -> str:
    side, device, stream = rows.select(_LANE).row(0)
    if side in _TOP_LANES:
        return _TOP_LANES[side]
    gpu = "GPU" if device is None else f"GPU {device}"
    if side == "idle":
        return f"{gpu} idle"
    return f"{gpu} other" if stream is None else f"{gpu} stream {stream}"


def _path_group(row: dict[str, Any]) -> str | None:
    """The path's own legend has only what those of the other lanes do not explain."""
    if row["path_side"] == "wait":
        return "waiting"
    return "host stalled" if row["colour"] == palette.STALL else None


def _look(row: dict[str, Any]) -> dict[str, Any]:
    side, kind = row["side"], row["kind"] or "unknown"
    if side == "path":
        name = activity_name(row["path_side"], kind)
        group = _path_group(row)
        meaning = activity_meaning(row["path_side"], kind)
        facts = [("On the path", f"{name} ({meaning})" if meaning else name)]
    else:
        name, group = row["kernel"] or kind, "GPU idle" if side == "idle" else kind
        facts = [(_KINDS[side], f"{kind}: {IDLE_CAUSES[kind]}" if side == "idle" and kind in IDLE_CAUSES else kind)]
        known = (detail for detail in DETAILS[1:] if row[detail] is not None)
        facts += [(_NEIGHBOURS.get(detail) or header(Column(detail)), row[detail]) for detail in known]
    return {
        "name": visible(name),
        **({"short": visible(kind)} if side == "path" else {}),  # for a narrow box
        "group": group and visible(group),
        "side": side,
        "colour": row["colour"],
        "facts": [(key, visible(text)) for key, text in facts],
    }
