"""Which tables and columns the terminal and Markdown show unasked. The rest is shown on request."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import ceil
from typing import Literal

import polars as pl

from analyze.render.path_words import by_activity
from analyze.report.model import Report

Arrange = Callable[[pl.DataFrame], pl.DataFrame]
_VISIBLE_PART = 0.01  # of an iteration's GPU time
_ROWS_ON_PATH_FOR_ONE_OFF = 3  # what is off the path matters less
# A table of the critical path has two side by side.
_ON_EITHER_PATH = pl.max_horizontal("per_step_us", "unprofiled_us")


@dataclass(frozen=True)
class View:
    table: str
    columns: tuple[str, ...]  # the view is left out if its first column is empty
    weight: str | None = None  # a trimmed table says what share of this column it shows
    # `--top` rows; twice that where an entry takes several; or all, for a short table that is meant to add up.
    # A critical path has `--top` rows that are on it, and a few that are not.
    length: Literal["top", "double", "whole", "path"] = "top"
    group: Arrange | None = None  # sums the table's rows into fewer
    arrange: Arrange | None = None
    title: str = ""  # in place of the table's own
    is_main: bool = False  # the brief report has it too

    def briefly(self) -> "View":
        """A table that is meant to add up stays whole."""
        if self.length == "path":
            columns = tuple(column for column in self.columns if column not in _OFF_PATH)
            return replace(self, columns=columns, length="top", arrange=_on_the_path)
        return replace(self, length="top") if self.length == "double" else self

    def rows(self, frame: pl.DataFrame, top: int) -> pl.DataFrame:
        if self.arrange:
            frame = self.arrange(frame)
        if self.length == "path":
            return _on_and_off_the_path(frame, top)
        return frame.head({"top": top, "double": 2 * top, "whole": frame.height}[self.length])


def views_of(report: Report) -> tuple[View, ...]:
    if report.kind == "trace":
        if not report.workload.runs:
            return _CAPTURE
        if not report.workload.has_like_steps and report.summary["iterations"]:
            return _SERVING
        if report.summary["iterations"]:
            return (_KINDS, _ITERATION_PARTS, *_WITH_GPU)
        return _WITH_GPU if report.summary["devices"] else _CPU_ONLY
    if report.kind == "whatif":
        return (CHANGES, _PATH_BEFORE_AND_AFTER) if report.summary["changes"] else (_PATH_UNCHANGED,)
    if report.kind == "diff" and report.summary["basis"] == "iterations":
        return _LIKE_ITERATIONS
    return {"diff": _DIFF, "scaling": _SCALING, "ranks": _RANKS}[report.kind]


def _stragglers_first(frame: pl.DataFrame) -> pl.DataFrame:
    """Among many ranks they would be cut off."""
    return frame.sort(pl.col("is_straggler").ne_missing(True), maintain_order=True)


def _heaviest_first(column: str) -> Arrange:
    return lambda frame: frame.sort(column, descending=True, maintain_order=True)


def _most_time_first(frame: pl.DataFrame) -> pl.DataFrame:
    """Every kind's main size comes before any kind's second."""
    place = pl.col("time_share").rank("ordinal", descending=True).over("kind")
    return frame.sort(place, -pl.col("time_share"), maintain_order=True)


def _at_largest_size(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.filter(pl.col("size") == pl.col("size").max()).drop_nulls("per_step_us")


def _on_the_path(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.filter(_ON_EITHER_PATH > 0).sort(_ON_EITHER_PATH, "off_path_us", descending=True, maintain_order=True)


def _on_and_off_the_path(frame: pl.DataFrame, top: int) -> pl.DataFrame:
    with_slack = frame.filter(_ON_EITHER_PATH <= 0).sort("off_path_us", descending=True, maintain_order=True)
    largest = _on_the_path(frame).head(top).sort("per_step_us", descending=True, maintain_order=True)
    return pl.concat([largest, with_slack.head(ceil(top / _ROWS_ON_PATH_FOR_ONE_OFF))])


_ON_PATH, _OFF_PATH = ("per_step_us", "step_share"), ("off_path_us", "slack_us")
_PATH = View(
    "critical_path",
    ("side", "activity", *_ON_PATH, "unprofiled_us", *_OFF_PATH),
    weight="per_step_us",
    length="path",
    group=by_activity,
    title="Critical path of a step, as traced and (an estimate) unprofiled",
    is_main=True,
)
_PATH_UNCHANGED = replace(
    _PATH, columns=("side", "activity", *_ON_PATH, *_OFF_PATH), title="Critical path of the unprofiled step"
)
_PATH_BEFORE_AND_AFTER = replace(_PATH, columns=("side", "activity", "unprofiled_us", *_ON_PATH, *_OFF_PATH), title="")
CHANGES = View(
    "changes",
    ("what", "touched_gpu_us", "touched_host_us", "saving_unprofiled_us", "effect"),
    length="whole",
    title="Changes, and what each saves alone",
    is_main=True,
)
_GROUPS = View(
    "groups",
    (
        "calls",
        "process_group",
        "role",
        "group_size",
        "bytes",
        "bus_gbps",
        "exposed_us",
        "host_wait_us",
        "module",
        "phase",
    ),
    weight="exposed_us",
)
_WITH_GPU = (
    _PATH,
    View("classes", ("class", "launches", "gpu_us", "gpu_share", "kernel_share"), weight="gpu_us", length="whole"),
    View("budget", ("part", "per_step_us", "step_share"), length="whole"),
    View("idle", ("cause", "per_step_us", "idle_share", "meaning"), weight="idle_us", length="whole"),
    _GROUPS,
    View("steps", ("step", "wall_us", "launches", "gpu_busy_us", "gpu_idle_us", "host_blocked_us", "mfu", "hfu")),
    View("kernels", ("kernel", "class", "launches", "gpu_us", "gpu_share", "tflops"), weight="gpu_us", is_main=True),
    View("ops", ("op", "calls", "self_cpu_us", "self_gpu_us", "total_gpu_us", "tflops"), weight="self_gpu_us"),
    View(
        "categories",
        ("category", "self_gpu_us", "total_gpu_us", "forward_gpu_us", "backward_gpu_us", "recompute_gpu_us"),
        weight="self_gpu_us",
    ),
    View(
        "modules",
        ("module", "calls", "self_gpu_us", "total_gpu_us", "forward_gpu_us", "backward_gpu_us"),
        weight="self_gpu_us",
        arrange=_heaviest_first("self_gpu_us"),
    ),
    View(
        "ranges",
        ("range", "calls", "total_gpu_us", "gpu_step_share", "total_cpu_us", "cpu_step_share"),
        weight="self_gpu_us",
    ),
    View("layers", ("layer", "stack", "launches", "gemm_launches", "gpu_us"), weight="gpu_us"),
    View(
        "layer_profile",
        ("category", "phase", "stack", "launches_per_layer", "gemm_launches_per_layer", "gpu_per_layer_us"),
        weight="gpu_per_layer_us",
        length="double",
    ),
    View("longest_gaps", ("dur_us", "step", "cause", "op", "before", "after")),
    View("memory_peak", ("module", "phase", "live_bytes", "live_share"), weight="live_bytes"),
)
_TIMES = ("iterations", "median_us", "p99_us", "host_gap_us", "tokens_per_s", "limit_share")
_KINDS = View("iteration_kinds", ("iterations", "kind", "time_share", "tokens", *_TIMES[1:]), length="whole")
_ITERATION_PARTS = View(
    "iteration_parts",
    ("part", "kind", "per_iteration_us", "gpu_share", "read_bytes", "gbps", "tflops", "limit_share"),
    length="whole",
    arrange=lambda frame: frame.filter(pl.col("gpu_share") >= _VISIBLE_PART),
    is_main=True,
)
_SERVING = (
    View(
        "iteration_batches",
        ("kind", "requests", "tokens", *_TIMES),
        length="double",
        arrange=_most_time_first,
        is_main=True,
    ),
    _ITERATION_PARTS,
    *(view for view in _WITH_GPU if view.table in ("critical_path", "idle", "groups", "kernels", "ranges")),
)
_CAPTURE = (View("ops", ("op", "calls", "self_cpu_us", "total_cpu_us"), weight="self_cpu_us", is_main=True),)
_CPU_ONLY = (
    _PATH,
    View("classes", ("class", "self_cpu_us"), weight="self_cpu_us", length="whole"),
    replace(_GROUPS, weight="host_wait_us"),
    View("steps", ("step", "wall_us", "model_flops")),
    View("ops", ("op", "calls", "self_cpu_us", "total_cpu_us", "flops", "tflops"), weight="self_cpu_us", is_main=True),
    View(
        "categories",
        ("category", "self_cpu_us", "total_cpu_us", "forward_cpu_us", "backward_cpu_us", "recompute_cpu_us"),
        weight="self_cpu_us",
    ),
    View(
        "modules",
        ("module", "calls", "self_cpu_us", "total_cpu_us"),
        weight="self_cpu_us",
        arrange=_heaviest_first("self_cpu_us"),
    ),
    View("layers", ("layer", "stack", "cpu_us")),
    View("ranges", ("range", "calls", "total_cpu_us", "cpu_step_share")),
    View("memory_peak", ("module", "phase", "live_bytes", "live_share"), weight="live_bytes"),
)
_COMPARED = ("base_us", "new_us", "delta_us", "change", "within_noise")
_LIKE_ITERATIONS = (
    View(
        "iterations",
        ("kind", "requests", "tokens", "base_iterations", "new_iterations", "base_us", "new_us", "change"),
        length="double",
        arrange=lambda frame: frame.sort(pl.col("change").is_null(), maintain_order=True),
        is_main=True,
    ),
    View("iteration_parts", ("part", "kind", "base_us", "new_us", "delta_us", "change"), length="double", is_main=True),
)
_DIFF = (
    View("waterfall", ("part", "base_us", "new_us", "delta_us"), length="whole", is_main=True),
    *_LIKE_ITERATIONS,
    View("parts", ("part", *_COMPARED)),
    View("modules", ("module", *_COMPARED), is_main=True),
    View("categories", ("category", *_COMPARED)),
    View("phases", ("phase", *_COMPARED)),
    View("matches", ("module", "op", "class", "status", "base_us", "new_us", "delta_us")),
    View("kernels", ("kernel", "status", "base_us", "new_us", "delta_us"), is_main=True),
    View("shapes", ("module", "op", "base_shapes", "new_shapes")),
    View("findings", ("title", "status", "base_us", "new_us")),
)
_SCALING = (
    View(
        "sizes",
        ("size", "step_us", "gpu_per_step_us", "mfu", "peak_allocated_bytes", "ratio", "exponent", "regime"),
        length="whole",
        is_main=True,
    ),
    View(
        "growth",
        ("group", "part", "size", "per_step_us", "ratio", "exponent"),
        length="double",
        arrange=_at_largest_size,
        is_main=True,
    ),
)
_RANKS = (
    View("stragglers", ("cost_us", "rank", "late_steps", "cause", "part", "excess_us", "place"), is_main=True),
    View(
        "stages",
        ("stage", "ranks", "forward_us", "backward_us", "other_us", "bubble_us", "bubble_share", "imbalance"),
        length="double",
        is_main=True,
    ),
    View(
        "ranks",
        (
            "rank",
            "is_straggler",
            "cycle",
            "steps",
            "step_us",
            "compute_per_step_us",
            "exposed_comm_per_step_us",
            "idle_per_step_us",
            "own_per_step_us",
            "wait_per_step_us",
            "waits_for",
            "mfu",
        ),
        length="double",
        arrange=_stragglers_first,
        is_main=True,
    ),
    View("straggler", ("part", "per_step_us", "others_us", "delta_us")),
    View("straggler_places", ("place", "kind", "rank", "per_step_us", "others_us", "delta_us")),
    View("collectives", ("collective", "message_bytes", "calls", "min_us", "max_us", "bus_gbps")),
)
