"""Charts of what holds the memory: in one trace, and in a diff."""

import polars as pl

from analyze.model.header import OUT_OF_MEMORY
from analyze.model.words import percent, sentences, signed_size, size
from analyze.render import palette
from analyze.render.charts.model import (
    Areas,
    Axis,
    Band,
    Bars,
    Curve,
    Curves,
    Pin,
    Series,
    largest,
    size_axis,
    time_axis,
)
from analyze.render.charts.shapes import MOST_ROWS, first_rows, row_labels, stacked, stacked_bars, waterfall
from analyze.render.views import is_near_limit
from analyze.report.model import Report

_PALE = "66"  # an opacity, to append to a colour
_SLICES = 200  # of a step; each is then a few pixels wide
_LAST_SLICES = 4  # room for the bar of a failed request
_LONGEST_HOLDER = 32  # characters; beside a legend, more would leave the bars no room
_ONE_SHAPE = 0.9  # of a holder's bytes; with that much in one shape, the shape describes it
_INFERRED = "Kinds are partly inferred."
_KINDS = {kind.replace("_", " "): kind for kind in palette.MEMORY}
_COLOURS = {name: palette.MEMORY[kind] for name, kind in _KINDS.items()}
_LASTING_FIRST = ("parameters", "optimizer state", "other", "gradients", "activations", "temporaries")
_LONG_SILENCE = 0.5  # of the step; if two phases' memory events are further apart, neither is known to fill that time


def memory_step(report: Report) -> Areas | None:
    frame = report.frame("memory_step").with_columns(time=pl.col("start_us") - pl.col("start_us").first())
    if not (span_us := largest(frame["time"])):
        return None
    request, peak = _failed_request(report), report.summary["peak_allocated_bytes"]
    slices = _highest_of_slices(frame, span_us)
    allocated = slices["allocated_bytes"]
    most, last = int(largest(allocated)), allocated[-1]
    x, y = time_axis("Time on the host, as traced", span_us), size_axis("Memory", max(most, last + (request or 0)))
    width = span_us / _SLICES / x.scale
    edges = [width * index for index in range(slices.height + 1)]

    if request:
        text = f"{size(last)} in use, {size(request)} more failed"
        pin = Pin(text, edges[-1] - width * _LAST_SLICES / 2, last / y.scale, request / y.scale)
    else:
        text = f"{'peak' if most >= peak else 'at most'} {size(most)}"
        pin = Pin(text, edges[(allocated == most).arg_true()[0]] + width / 2, most / y.scale)
    step = frame["step"][0]
    which = "the step that failed" if request else "the fullest step" if step is None else f"step {step}"
    note = sentences(
        "Allocated bytes by kind, at the fullest moment of each slice of time.",
        "Backward includes recomputation." if "recompute" in frame["phase"] else None,
        f"The job's peak is {size(peak)}." if peak > (last if request else most) else None,
        _INFERRED if report.frame("memory_kinds")["inferred_bytes"].sum() else None,
    )
    levels = slices.select(**{name: f"{kind}_bytes" for name, kind in _KINDS.items()})
    parts = stacked(levels, {name: _COLOURS[name] for name in _LASTING_FIRST}, y)
    curves = _ceilings(report, slices["reserved_bytes"], edges, y, shows_limit=bool(request) or is_near_limit(report))
    bands = _phases(frame.select("phase", start=pl.col("time") / x.scale), edges[-1])
    return Areas(f"GPU memory over {which}", note, "memory_step", x, y, edges, parts, curves, bands, pin)


def _highest_of_slices(frame: pl.DataFrame, span_us: float) -> pl.DataFrame:
    """A row for each, since a peak can last for less than a pixel. The level at the end gets slices of its own."""
    place = (pl.col("time") * _SLICES / span_us).cast(pl.Int64).clip(None, _SLICES - 1)
    rows = frame.select(place, row=pl.int_range(pl.len()), level="allocated_bytes").group_by("time")
    ends = rows.agg(highest=pl.col("row").get(pl.col("level").arg_max()), last=pl.col("row").max())
    every = pl.DataFrame({"time": range(_SLICES + _LAST_SLICES)}).join(
        ends, on="time", how="left", maintain_order="left"
    )
    return frame[every.select(pl.coalesce("highest", pl.col("last").forward_fill())).to_series()]


def _ceilings(report: Report, reserved: pl.Series, edges: list[float], y: Axis, shows_limit: bool) -> list[Curve]:
    curves, limit = [], report.summary["memory_limit_bytes"]
    if not reserved.null_count():
        curves.append(
            Curve("reserved", palette.INK, "level", edges, [held / y.scale for held in (*reserved, reserved[-1])])
        )
    # A limit that is not above what was reserved is only the least that the job is known to get.
    if shows_limit and (limit or 0) > (report.summary["peak_reserved_bytes"] or 0):
        curves.append(
            Curve(f"limit, about {size(limit)}", palette.WORSE, "guide", edges, [limit / y.scale] * len(edges))
        )
    return curves


def _failed_request(report: Report) -> int | None:
    """Its size, if the step that is drawn ends with it."""
    held, last = (
        report.frame("memory_kinds")["at_failure_bytes"].sum(),
        report.frame("memory_step")["allocated_bytes"][-1],
    )
    request: int | None = report.summary["out_of_memory_bytes"]
    return request if report.summary["stopped_by"] == OUT_OF_MEMORY and held == last else None


def _phases(moments: pl.DataFrame, end: float) -> list[Band]:
    """Reruns take turns with backward in every layer, which no chart has room to name."""
    phase = pl.col("phase")
    named = moments.with_columns(phase.replace({"recompute": "backward", "other": ""}).fill_null(""))
    is_before_silence = pl.col("start").diff().shift(-1) > _LONG_SILENCE * end
    silences = named.filter(is_before_silence, phase != phase.shift(-1)).with_columns(phase=pl.lit(""))
    named = pl.concat([named, silences]).sort("start", maintain_order=True)
    firsts = named.filter(phase.ne_missing(phase.shift()))
    return [Band(*row) for row in firsts.with_columns(end=pl.col("start").shift(-1).fill_null(end)).rows()]


def memory_timeline(report: Report) -> Curves | None:
    frame = report.frame("memory_timeline").drop_nulls("start_us")
    on_gpu = frame["device_id"].count() > 0
    frame = frame.drop_nulls("device_id") if on_gpu else frame
    if frame.is_empty():
        return None
    x = time_axis("Time", largest(frame["start_us"]))
    y = size_axis("Memory", largest([*frame["allocated_bytes"], *frame["reserved_bytes"]]))
    devices, curves = frame.partition_by("device_id", maintain_order=True), []
    for index, rows in enumerate(devices):
        prefix = f"GPU {rows['device_id'][0]} " if len(devices) > 1 else ""
        own = palette.CATEGORIES[index % len(palette.CATEGORIES)]
        for level, colour in (("allocated", own), ("reserved", f"{own}{_PALE}" if prefix else palette.TOTAL)):
            known = rows.drop_nulls(f"{level}_bytes")
            times, sizes = (known["start_us"] / x.scale).to_list(), (known[f"{level}_bytes"] / y.scale).to_list()
            if times:
                curves.append(Curve(prefix + level, colour, "level", times, sizes))
    peak = (on_gpu and report.summary["peak_allocated_bytes"]) or largest(frame["allocated_bytes"])
    note = f"Peak {size(peak)} allocated. The lows and highs of each slice of time."
    return Curves(f"{'GPU' if on_gpu else 'Host'} memory over time", note, "memory_timeline", x, y, curves)


def memory_peak(report: Report) -> Bars | None:
    live, holders = pl.col("live_bytes"), report.frame("memory_holders")
    # An op's name alone, such as aten::to, does not say which tensor it is.
    alike = [pl.col("module").is_null(), "holder"]
    main_shape = pl.col("shape").get(live.arg_max()).over(alike)
    is_mostly_one = (live.max() >= _ONE_SHAPE * live.sum()).over(alike)
    maker = pl.concat_str("holder", pl.when(is_mostly_one).then(main_shape), separator=" ")
    fitting = pl.when(maker.str.len_chars() <= _LONGEST_HOLDER).then(maker)
    name = pl.coalesce("module", fitting, "holder", pl.format("unnamed {}", pl.col("kind").str.replace("_", " ")))
    frame = (
        holders.group_by(label=name, maintain_order=True)
        .agg(total=live.sum(), **{name: live.filter(pl.col("kind") == kind).sum() for name, kind in _KINDS.items()})
        .sort("total", descending=True, maintain_order=True)
    )
    if not (everything := float(frame["total"].sum())):
        return None
    frame = first_rows(frame, "holders", _LONGEST_HOLDER)
    when = "when it ran out" if report.frame("memory_kinds")["at_failure_bytes"].count() else "at the peak"
    title = f"Largest holders of {'GPU' if report.frame('memory_kinds').height else 'host'} memory {when}"
    note = sentences(
        f"{size(everything)}, by module, or outside modules by what made it.",
        "N stands for any index." if holders["module"].str.contains(r"(\.|_|^)N(\.|$)").any() else None,
        _INFERRED if holders["is_inferred"].any() else None,
    )
    texts = [f"{size(total)} · {percent(total / everything)}" for total in frame["total"]]
    axis = size_axis("Live memory", largest(frame["total"]))
    return stacked_bars(title, note, "memory_holders", axis, frame, _COLOURS, texts)


def peak_waterfall(report: Report) -> Bars | None:
    kinds = report.frame("memory_kinds")
    moves = kinds.filter(pl.col("delta_bytes") != 0).select("kind", "delta_bytes").rows()
    if not moves:
        return None
    base, new = (float(kinds[f"{side}_bytes"].sum()) for side in ("base", "new"))
    return waterfall(
        "From the old peak to the new",
        "Allocated GPU memory by kind, largest change first.",
        "memory_kinds",
        size_axis("Peak memory", max(base, new)),
        [("base peak", base, size(base)), ("new peak", new, size(new))],
        [(kind.replace("_", " "), delta, signed_size(delta), palette.MEMORY[kind]) for kind, delta in moves],
    )


def peak_changes(report: Report) -> Bars | None:
    changed = report.frame("memory_modules").filter(pl.col("delta_bytes") != 0)
    if not changed["module"].count():
        return None
    frame = changed.head(MOST_ROWS)
    deltas, axis = frame["delta_bytes"], size_axis("Change at the peak", largest(frame["delta_bytes"]))
    rows = frame["module", "kind"].rows()
    labels = row_labels(f"{module or '(none)'}: {kind.replace('_', ' ')}" for module, kind in rows)
    bars = Series("", axis.scaled(deltas), [palette.MEMORY[kind] for kind in frame["kind"]])
    note = sentences(
        f"The {frame.height} largest of {changed.height:,} changes." if frame.height < changed.height else None,
        "Like modules of all layers count together.",
    )
    title = "Largest changes of the peak by module"
    return Bars(title, note, "memory_modules", axis, labels, [bars], list(map(signed_size, deltas)))
