"""Launches and time along the layers of one trace."""

from collections import Counter, defaultdict

import polars as pl

from analyze.model.vocabulary import FROM_ORDER, PARTLY_INFERRED
from analyze.model.words import duration, number, sentences
from analyze.render import palette
from analyze.render.cells import NONE
from analyze.render.charts.model import Axis, Bars, Columns, Heat, Places, heat_ends, label, largest, time_axis
from analyze.render.charts.shapes import MOST_ROWS, columns, first_rows, stacked_bars
from analyze.report.model import Report

_REST = "other categories"
_LONGEST_STACK = 24  # characters, so that two stacks' names fit above a chart


def layer_launches(report: Report) -> Columns | None:
    colours = _colours(report)
    by_category = _by_category(report, "launches", list(colours))
    if not by_category:
        return None
    outside = f"Outside the layers: {number(round(_outside(report, 'launches'), 1))} a step."
    return columns(
        "Launches per layer",
        sentences(f"By {_split_by(report)}, all phases together.", outside, _inferred(report)),
        "layer_categories",
        Axis("Launches per step"),
        _places(report),
        pl.DataFrame(by_category),
        {name: colours.get(name, palette.REST) for name in by_category},
    )


def layer_profile(report: Report) -> Bars | None:
    frame, total, gemm = report.frame("layer_profile"), pl.col("launches_per_layer"), pl.col("gemm_launches_per_layer")
    if frame.is_empty():
        return None
    stack = ["stack"] if frame["stack"].n_unique() > 1 else []
    name = pl.concat_str(*stack, pl.col("category").fill_null(NONE), "phase", separator=", ", ignore_nulls=True)
    frame = frame.select(label=name, total=total, GEMM=gemm, other=total - gemm)
    frame = first_rows(frame.sort("total", descending=True, maintain_order=True), "rows")
    axis = Axis("Launches per layer and step")
    note = sentences(f"By {_split_by(report)} and phase.", _inferred(report))
    colours = {"GEMM": palette.CLASS["gemm"], "other": palette.REST}
    texts = [
        f"{number(count)} ({number(gemms)} GEMM)" if 0 < gemms < count else number(count)
        for count, gemms in frame.select("total", "GEMM").rows()
    ]
    return stacked_bars("Launches in the average layer", note, "layer_profile", axis, frame, colours, texts)


def layer_time(report: Report) -> Heat | Columns | None:
    if not report.summary["devices"]:
        frame = _layers(report).select(CPU=pl.col("cpu_us") / report.steps)
        axis = time_axis("CPU time per step", largest(frame["CPU"]))
        colours = {"CPU": palette.BUSY}
        return columns("CPU time per layer", _inferred(report), "layers", axis, _places(report), frame, colours)
    by_category = _by_category(report, "gpu_us", _ranked(report)[:MOST_ROWS])
    if not by_category:
        return None
    axis = time_axis("GPU time per step", max(map(largest, by_category.values())))
    values = [axis.scaled(times) for times in by_category.values()]
    return Heat(
        f"GPU time by layer and {_split_by(report)}",
        sentences(f"Outside the layers: {duration(_outside(report, 'gpu_us'))} a step.", _inferred(report)),
        "layer_categories",
        axis,
        _places(report),
        "",
        list(by_category),
        values,
        heat_ends(values),
    )


def _colours(report: Report) -> dict[str, str]:
    if _split_by(report) == "class":
        return {name: palette.of_class(name) for name in _ranked(report)}
    return palette.of_categories(_ranked(report))


def _ranked(report: Report) -> list[str]:
    """The categories in layers, by the larger of their shares of time and of launches."""
    frame = report.in_steps("layer_categories").drop_nulls("layer")
    totals = frame.group_by("category", maintain_order=True).agg(pl.col("gpu_us", "launches").sum())
    weight = pl.max_horizontal(pl.col(name) / pl.col(name).sum() for name in ("gpu_us", "launches"))
    return list(dict.fromkeys(map(label, totals.sort(weight, descending=True, maintain_order=True)["category"])))


def _by_category(report: Report, column: str, kept: list[str]) -> dict[str, list[float]]:
    """Per step and layer. Categories that are not `kept` are summed."""
    sums: defaultdict[str, Counter[tuple[str, int]]] = defaultdict(Counter)
    frame = report.in_steps("layer_categories").drop_nulls("layer").filter(pl.col(column) > 0)
    for category, stack, layer, value in frame.select("category", "stack", "layer", column).rows():
        sums[label(category) if label(category) in kept else _REST][stack, layer] += value
    layers, steps = _layers(report).select("stack", "layer").rows(), report.steps
    return {name: [sums[name][layer] / steps for layer in layers] for name in (*kept, _REST) if name in sums}


def _layers(report: Report) -> pl.DataFrame:
    return report.in_steps("layers").drop_nulls("layer")


def _places(report: Report) -> Places:
    layers = _layers(report)
    firsts = layers.with_row_index().filter(pl.col("stack").is_first_distinct()).select("index", "stack").rows()
    sections = [(index, label(stack, _LONGEST_STACK)) for index, stack in firsts] if len(firsts) > 1 else []
    return Places("Layer", [str(layer) for layer in layers["layer"]], sections)


def _outside(report: Report, column: str) -> float:
    return float(report.in_steps("layers").filter(pl.col("layer").is_null())[column].sum() / report.steps)


def _split_by(report: Report) -> str:
    return "class" if report.details.layers_go_by_class else "category"


def _inferred(report: Report) -> str:
    source = report.summary["layer_source"] or ""
    if source.endswith(PARTLY_INFERRED):
        return "Some layers are inferred."
    return "Layers are inferred." if source == FROM_ORDER else ""
