"""Where the time of one trace goes."""

import polars as pl

from analyze.model.vocabulary import (
    INEFFICIENCY_OF,
    KERNELS_OF,
    MATRIX_INEFFICIENCY,
    MFU_SIGNS,
    MODEL_PHASES,
    UNKNOWN_MATRIX_WORK,
    MfuKind,
)
from analyze.model.words import duration, percent, sentences
from analyze.render import palette
from analyze.render.charts.model import Bars, Columns, Places, largest, share_axis, time_axis
from analyze.render.charts.shapes import columns, first_rows, shares, stacked_bars, waterfall
from analyze.report.model import Report

# The activities of the budget that are not coloured by their group.
_OWN_COLOURS = {
    **{activity: palette.CLASS[name] for name, activity in (*KERNELS_OF.items(), *INEFFICIENCY_OF.items())},
    MATRIX_INEFFICIENCY: palette.CLASS["gemm"],
    UNKNOWN_MATRIX_WORK: palette.CLASS["gemm"],
}
_GROUP_COLOURS = {
    "recompute": palette.ACTIVITY["recompute"],
    "communication": palette.CLASS["communication"],
    "copies": palette.CLASS["memory"],
    "idle": palette.IDLE,
}
_MFU_TITLES: dict[MfuKind, str] = {
    "exact": "MFU per step",
    "lower_bound": "MFU per step (lower bound)",
    "estimate": "MFU per step (estimate)",
}


def classes(report: Report) -> Bars | None:
    side, column = ("GPU", "gpu_us") if report.summary["devices"] else ("CPU", "self_cpu_us")
    frame = report.in_steps("classes").select(label="class", time=pl.col(column) / report.steps)
    colours = {name: palette.of_class(name) for name in frame["label"]}
    note = "Summed over streams and devices." if side == "GPU" else "Self time of ops; the trace has no GPU work."
    return shares(f"{side} time by class", note, "classes", f"{side} time per step", frame, colours)


def idle(report: Report) -> Bars | None:
    device_steps = report.steps * max(report.details.steady_totals["devices"], 1)
    causes, idle_share = report.in_steps("idle"), percent(report.summary["step_idle_share"])
    frame = causes.select(label="cause", time=pl.col("idle_us") / device_steps)
    note = sentences(
        f"The GPU is idle for {idle_share} of the traced step; shares are of that time.",
        *(f"“{cause}”: {meaning}." for cause, meaning in causes.head(1).select("cause", "meaning").rows()),
    )
    colours = dict.fromkeys(frame["label"], palette.IDLE)
    return shares("Why the GPU was idle", note, "idle", "Idle time per step and device", frame, colours)


def mfu_caveat(report: Report) -> tuple[str, str]:
    """The sign to put before an MFU that is partial or estimated, and why."""
    kind, unknown = report.details.mfu_kind, percent(report.summary["unknown_flops_share"])
    is_from_shapes = report.summary["model_flops_low"] is not None
    estimated = "shapes only bound attention's FLOPs" if is_from_shapes else "FLOPs come from the parameter count"
    caveats = {
        "exact": "",
        "lower_bound": f"MFU is a lower bound: FLOPs are unknown for {unknown} of matrix time.",
        "estimate": f"MFU is an estimate: {estimated}.",
    }
    return MFU_SIGNS[kind], caveats[kind]


def budget(report: Report) -> Bars | None:
    frame = report.frame("budget").drop_nulls("step_share")
    ideal = frame.filter(pl.col("group") == "ideal")
    colours = {
        name: _OWN_COLOURS.get(name) or _GROUP_COLOURS.get(group, palette.REST)
        for name, group in frame.select("activity", "group").rows()
    }
    if ideal.is_empty():
        rows = frame.select(label="activity", time="per_step_us")
        note = "MFU is unknown, so the ideal time is not split off."
        return shares("Activities of the step", note, "budget", "Time per step and device", rows, colours)
    sign, caveat = mfu_caveat(report)
    losses = frame.filter(pl.col("group") != "ideal").reverse().select("activity", "step_share", "per_step_us").rows()
    has_gains = any(share < 0 for _, share, _ in losses)
    gains = "A plus is work that MFU counts and the kernels skip or beat." if has_gains else None
    mfu, ideal_us = ideal.select("step_share", "per_step_us").row(0)
    return waterfall(
        f"From 100% to an MFU of {sign}{percent(mfu)}",
        sentences("As traced. What is left is the time that the model's FLOPs would take at the peak.", gains, caveat),
        "budget",
        share_axis("Share of the traced step"),
        [
            ("whole step", 1, f"100% · {duration(report.summary['step_us'])}"),
            ("ideal model time", mfu, f"{sign}{percent(mfu)} · {duration(ideal_us)}"),
        ],
        [
            (name, -share, f"{percent(-share, signed=True)} · {duration(abs(time))}", colours[name])
            for name, share, time in losses
        ],
        palette.BUSY,
    )


def category_phases(report: Report) -> Bars | None:
    has_modules = not report.details.model_goes_by_class
    side = "GPU" if report.summary["devices"] else "CPU"
    table, title, key = ("categories", "Module categories by phase", "category")
    if side == "GPU" and has_modules:
        total, pattern, note = "self_gpu_us", "self_{}_gpu_us", "Self time; (none) is the work outside modules."
    elif has_modules:
        total, pattern, note = "total_cpu_us", "{}_cpu_us", "Total time: a category includes those inside it."
    elif side == "GPU":
        table, title, key = "classes", "Classes by phase", "class"
        total, pattern, note = "gpu_us", "{}_gpu_us", "Most time has no module, so classes stand in for categories."
    else:
        phases = report.in_steps("phases").select(label="phase", time=pl.col("cpu_us") / report.steps)
        colours = {phase: palette.ACTIVITY.get(phase, palette.REST) for phase in phases["label"]}
        return shares("CPU time by phase", "The trace has no modules.", "phases", "CPU time per step", phases, colours)
    steps = report.steps
    split = {phase: pl.col(pattern.format(phase)) / steps for phase in MODEL_PHASES}
    frame = report.in_steps(table).select(label=key, total=pl.col(total) / steps, **split).filter(pl.col("total") > 0)
    if not frame.select(pl.sum_horizontal(MODEL_PHASES).sum()).item():
        return None
    rest = (pl.col("total") - pl.sum_horizontal(MODEL_PHASES)).round(2).clip(0).alias("other phases")
    frame = first_rows(frame.sort("total", descending=True, maintain_order=True), "categories").with_columns(rest)
    axis = time_axis(f"{side} time per step", largest(frame["total"]))
    colours = {phase: palette.ACTIVITY[phase] for phase in MODEL_PHASES} | {"other phases": palette.REST}
    return stacked_bars(title, note, table, axis, frame, colours, [duration(time) for time in frame["total"]])


def step_time(report: Report) -> Columns | None:
    frame, places = _steps(report)
    axis = time_axis("Wall time", largest(frame["wall_us"]))
    note = f"Median {duration(report.summary['step_median_us'])}, as traced."
    if not (devices := report.details.steady_totals["devices"]) or report.summary["missing"]:
        frame, colours = frame.select(wall="wall_us"), {"wall": palette.BUSY}
    else:
        colours = {"GPU busy": palette.BUSY, "GPU idle": palette.IDLE}
        frame = frame.select(pl.col(f"gpu_{state}_us").alias(f"GPU {state}") / devices for state in ("busy", "idle"))
        if devices > 1:
            note += f" Busy and idle are means over {devices} devices."
    return columns("Step time", note, "steps", axis, places, frame, colours)


def step_mfu(report: Report) -> Columns | None:
    frame, places = _steps(report)
    sign, caveat = mfu_caveat(report)
    reruns = "recompute"
    frame = frame.select(pl.col("mfu").alias("MFU"), (pl.col("hfu") - pl.col("mfu")).round(9).alias(reruns))
    whole_is_hfu = "A whole column is the HFU." if frame[reruns].sum() else None
    return columns(
        _MFU_TITLES[report.details.mfu_kind],
        sentences(f"{sign}{percent(report.summary['mfu'])} over all steps, as traced.", whole_is_hfu, caveat),
        "steps",
        share_axis("Share of the dense peak"),
        places,
        frame,
        {"MFU": palette.BUSY, reruns: palette.ACTIVITY["recompute"]},
    )


def _steps(report: Report) -> tuple[pl.DataFrame, Places]:
    frame = report.in_steps("steps").drop_nulls("step")
    return frame, Places("Step", [str(step) for step in frame["step"]])
