"""A trace's JSON report, read back as far as comparing it needs. It has sums, but none of the trace's events."""

import math
from collections.abc import Callable
from typing import Any

import msgspec
import polars as pl

from analyze.model.errors import UnreadableError
from analyze.model.notices import Notice
from analyze.model.vocabulary import IDLE_PREFIX, STATED
from analyze.model.workloads import WORKLOADS
from analyze.report.model import Report, Table, TraceDetails
from analyze.report.schema import REPORT_SCHEMA, schemas

_MOST_OUTSIDE = 0.005  # of the time; more work outside the steps would show in a change per step
_REMEDY = "Write it again with `analyze TRACE -o report.json`."
_OF_A_BAD_REPORT = (
    msgspec.DecodeError,
    pl.exceptions.PolarsError,
    ValueError,
    TypeError,
    OverflowError,
    RecursionError,
)
# The columns that comparisons read: text, whole numbers and other numbers. One that a report lacks is null.
_COLUMNS = {
    "steps": ("", "step launches", "wall_us gpu_us gpu_busy_us gpu_idle_us exposed_comm_us host_blocked_us"),
    "iterations": ("kind", "iteration requests tokens", "context_length wall_us host_gap_us"),
    "iteration_parts": ("kind part", "", "per_iteration_us"),
    "findings": ("code title evidence fix module line", "saving_bytes", "saving_us saving_unprofiled_us"),
    "budget": ("activity part group", "", "per_step_us"),
    "classes": ("class", "launches", "gpu_us wall_us self_cpu_us"),
    "parts": ("part", "launches", "gpu_us"),
    "kernels": ("name kernel", "launches", "gpu_us"),
    "phases": ("phase", "launches", "gpu_us cpu_us"),
    "layers": ("stack", "layer launches", "gpu_us cpu_us"),
    "ops": ("op", "launches", "self_gpu_us self_cpu_us"),
    "categories": ("category", "launches", "self_gpu_us self_cpu_us"),
    "modules": ("module", "launches", "self_gpu_us total_gpu_us self_cpu_us total_cpu_us"),
    "memory_kinds": ("kind", "inferred_bytes", ""),
    "memory_peak": ("module kind", "live_bytes", ""),
    "facts": ("fact text", "", ""),
}
_TEXT_KEYS = (
    *("trace", "verdict", "bound", "device", "workload", "engine", "missing", "stopped_by", "profiler_options"),
    *("no_layers_reason", "peak_phase", "peak_op", "peak_module", "recorded_at", "commit"),
)
_SUMS_OF_STEPS = {"gpu_time_us": "gpu_us", "gpu_events": "launches"}
_SUMS_OF_STEPS |= {name: name for name in ("gpu_busy_us", "gpu_idle_us", "exposed_comm_us", "host_blocked_us")}


class _Document(msgspec.Struct):
    schema: int
    summary: dict[str, Any]
    warnings: list[Notice]
    tables: dict[str, list[dict[str, Any]]]


def stored_report(text: bytes, title: str, with_short_paths: Callable[[str], str]) -> Report:
    """An earlier release kept whole paths, which must not get into a new report. Raises `UnreadableError`."""
    try:
        document = msgspec.json.decode(text, type=_Document)
        _check_kind(document)
        frames = {name: _frame(name, document.tables.get(name, [])) for name in _COLUMNS}
        facts = dict(frames["facts"].rows())
        summary: dict[str, Any] = _summary(document.summary, facts) | {"trace": title}
        details = _details(summary, frames["steps"].drop_nulls("step"), facts, document)
    except _OF_A_BAD_REPORT as error:
        cause = str(error).partition("\n")[0]
        raise UnreadableError(f"it is a JSON report, but cut short or edited ({cause}). {_REMEDY}") from None
    frames["findings"] = frames["findings"].with_columns(
        pl.Series(name, [text and with_short_paths(text) for text in frames["findings"][name]], pl.String)
        for name in ("title", "evidence", "fix", "line")
    )
    warnings = [Notice(warning.code, with_short_paths(warning.message)) for warning in document.warnings]
    frames["idle"] = _idle_in_steps(frames["budget"], summary["steps"] * summary["devices"])
    tables = {name: Table(schemas("trace")[name], frame.clone) for name, frame in frames.items()}
    return Report("trace", title, summary["verdict"], [], [], summary, warnings, tables, details=details)


def _check_kind(document: _Document) -> None:
    if document.schema > REPORT_SCHEMA:
        raise UnreadableError(f"it is a JSON report of schema {document.schema}. Upgrade kinetoscope to read it.")
    if "window_us" not in document.summary:
        raise UnreadableError("it is the JSON report of another command. Pass those of `analyze TRACE`.")


def _frame(name: str, rows: list[dict[str, Any]]) -> pl.DataFrame:
    by_type = zip(_COLUMNS[name], (pl.String, pl.Int64, pl.Float64), strict=True)
    return pl.DataFrame(
        pl.Series(column, [row.get(column) for row in rows], dtype)
        for columns, dtype in by_type
        for column in columns.split()
    )


def _summary(stored: dict[str, Any], facts: dict[str, str]) -> dict[str, Any]:
    """With every key of today's. An earlier release knew tokens and samples only where they were stated."""
    samples = float(facts.get("samples_per_step") or 0) or None
    implied = {
        "workload": "training",
        "iterations": 0,
        "step_source": "an earlier release" if stored.get("steps") != 1 else None,
        "estimated_step_us": stored.get("unprofiled_step_us") or stored.get("step_us"),
        "tokens_source": STATED if stored.get("tokens_per_step") else None,
        "samples_per_step": samples,
        "samples_source": STATED if samples else None,
    }
    summary: dict[str, Any] = {}
    for column in schemas("trace")["summary"].columns:
        value = stored.get(column.name, implied.get(column.name))
        is_text = column.name in _TEXT_KEYS or column.name.endswith("_source")
        if not isinstance(value, (str if is_text else int | float) | None):
            raise TypeError(f"{column.name} is not {'text' if is_text else 'a number'}")
        summary[column.name] = value
    needed = ("steps", "devices", "profiler_options", *(() if summary["missing"] else ("step_us", "window_us")))
    if lacking := [name for name in needed if summary[name] is None]:
        raise ValueError(f"its summary has no {lacking[0]}")
    if summary["workload"] not in WORKLOADS or not (
        summary["missing"] or min(summary["steps"], summary["step_us"]) > 0
    ):
        raise ValueError("its workload or its step is not one that a trace gives")
    return summary


def _details(summary: dict[str, Any], steps: pl.DataFrame, facts: dict[str, str], document: _Document) -> TraceDetails:
    totals: dict[str, Any] = {name: steps[column].sum() for name, column in _SUMS_OF_STEPS.items()}
    wall_us = float(steps["wall_us"].sum())
    if not (wall_us or summary["missing"]):
        raise ValueError("it has no table of steps")
    inside, whole = (totals["gpu_time_us"], "gpu_time_us") if summary["devices"] else (wall_us, "window_us")
    has_stray_gpu = any(warning.code == "stray_device" for warning in document.warnings)  # `steps` counts that too
    has_other_work = has_stray_gpu or inside < (1 - _MOST_OUTSIDE) * (summary[whole] or 0)
    unknown = [*(totals if has_stray_gpu else ()), *(("kernels", "kernel_time_us") if has_other_work else ())]
    timed = [float(word) for word in (facts.get("unprofiled_steps_us") or "").split()]
    if not all(0 < time < math.inf for time in timed):
        raise ValueError("an unprofiled step is no time")
    return TraceDetails(
        unprofiled_steps_us=timed,
        unprofiled_after_profiler="unprofiled_after_profiler" in facts,
        steady_totals=totals | dict.fromkeys(unknown) | {"devices": summary["devices"]},
        is_stored=True,
        sums_hold_other_work=has_other_work,
        keys_lacking=len(summary.keys() - document.summary.keys()),
    )


def _idle_in_steps(budget: pl.DataFrame, device_steps: int) -> pl.DataFrame:
    """The table `idle` is of the whole trace, and `budget` of the steps. Its first column was once `part`."""
    cause = pl.coalesce("activity", "part").str.strip_prefix(IDLE_PREFIX)
    return budget.filter(group="idle").select(cause=cause, idle_us=pl.col("per_step_us") * device_steps)
