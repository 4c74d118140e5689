"""What people see of a report unasked: the tables and columns of text and Markdown, and the page's charts."""

from collections.abc import Callable, Mapping
from functools import partial
from math import ceil
from typing import Literal, NamedTuple

import polars as pl

from analyze.model.fitted import NEAR_THE_LIMIT
from analyze.model.vocabulary import MODEL_PHASES
from analyze.render.path_words import by_activity
from analyze.report.model import Report

Arrange = Callable[[pl.DataFrame], pl.DataFrame]
_VISIBLE_PART = 0.01  # of an iteration's GPU time
_ROWS_ON_PATH_FOR_ONE_OFF = 3  # what is off the path matters less
# A table of the critical path has two side by side.
_ON_EITHER_PATH = pl.max_horizontal("per_step_us", "unprofiled_us")


class View(NamedTuple):
    table: str
    columns: tuple[str, ...]  # the view is left out if its first column is empty
    weight: str | None = None  # a trimmed table says what share of this column it shows
    # `--top` rows; twice that where an entry takes several; or all, for a short table that is meant to add up.
    # A critical path has `--top` rows that are on it, and a few that are not. Runs have twice `--top` from the end.
    length: Literal["top", "double", "whole", "path", "latest"] = "top"
    source: Arrange | None = None  # for a view of some rows, or of their sums: what stands in for the table
    arrange: Arrange | None = None
    title: str = ""  # in place of the table's own
    headers: Mapping[str, str] = {}  # in place of its columns' own
    is_main: bool = False  # the brief report has it too

    def briefly(self) -> "View":
        """A table that is meant to add up stays whole."""
        if self.length == "path":
            columns = tuple(column for column in self.columns if column not in _OFF_PATH)
            return self._replace(columns=columns, length="top", arrange=_on_the_path)
        return self._replace(length="top") if self.length == "double" else self

    def rows(self, frame: pl.DataFrame, top: int) -> pl.DataFrame:
        if self.arrange:
            frame = self.arrange(frame)
        if self.length == "path":
            return _on_and_off_the_path(frame, top)
        if self.length == "latest":
            return frame.tail(2 * top)
        return frame.head({"top": top, "double": 2 * top, "whole": frame.height}[self.length])


class Contents(NamedTuple):
    views: tuple[View, ...]
    without_charts: tuple[str, ...] = ()  # those that are beside the point; they are still drawn on request
    has_times: bool = True  # if not, there is no plan, module tree or flame graph, and no chart but the timeline
    has_events: bool = True  # if not, the file is only the record of a failure: a plan, and nothing over time
    main_tables: int = 2  # in the brief report; with more, the verdict leaves the screen


def contents_of(report: Report) -> Contents:
    """The one place where the kind of job shapes a report."""
    summary = report.summary
    if report.kind == "whatif":
        return Contents((CHANGES, _PATH_BEFORE_AND_AFTER) if summary["changes"] else (_PATH_UNCHANGED,))
    if report.kind == "diff" and summary["basis"] == "iterations":  # two servers' steps hold different work
        return Contents(_LIKE_ITERATIONS, ("waterfall", "module_changes", "op_changes", "kernel_changes"))
    if report.kind == "diff":
        contents = Contents(tuple(map(_unprofiled, _DIFF)) if summary["basis"] == "unprofiled" else _DIFF)
        has_changed = summary["peak_verdict"] != "same" and report.frame("memory_kinds").height
        return _with_early(contents, _PEAK_CHANGES) if has_changed else contents
    if report.kind == "history":
        return Contents(_of_history(report))
    if report.kind != "trace":
        return Contents({"scaling": _SCALING, "ranks": _RANKS}[report.kind])
    contents = _of_time(report)
    if report.summary["ran_out_of_memory"]:
        is_only_memory = "ops" not in summary["profiler_options"] and not summary["devices"]
        return (
            Contents(MEMORY, has_events=False)
            if is_only_memory
            else contents._replace(views=(*MEMORY, *contents.views))
        )
    if "memory" not in summary["profiler_options"]:  # asking for empty tables would load their analysis
        return contents
    if _memory_matters(report):
        return _with_early(contents, MEMORY)
    return contents._replace(views=(*contents.views, *(view._replace(is_main=False) for view in MEMORY)))


def is_near_limit(report: Report) -> bool:
    peak, limit = report.summary["peak_allocated_bytes"], report.summary["memory_limit_bytes"]
    return bool(peak and limit and peak >= NEAR_THE_LIMIT * limit)


def _memory_matters(report: Report) -> bool:
    """A server fills its GPU on purpose."""
    is_tight = report.workload.has_like_steps and is_near_limit(report)
    return is_tight or "memory_growth" in report.frame("findings")["code"]


def _with_early(contents: Contents, views: tuple[View, ...]) -> Contents:
    """These views follow the first, which the brief report keeps."""
    first, *rest = contents.views
    return contents._replace(views=(first, *views, *rest), main_tables=1 + sum(view.is_main for view in views))


def _of_time(report: Report) -> Contents:
    summary = report.summary
    workload, of_steps = report.workload, _of_steps("gpu" if summary["devices"] else "cpu")
    if not workload.runs:
        return Contents(_CAPTURE, has_times=False)
    if workload.has_like_steps:
        return Contents((_BATCHES._replace(is_main=False), _PARTS, *of_steps) if summary["iterations"] else of_steps)
    if summary["iterations"]:
        of_steps = (_BATCHES, _PARTS, *(view for view in of_steps if view.table in _FOR_SERVERS))
    return Contents(of_steps, ("budget", "category_phases", "step_time", "step_mfu"))  # no decode is judged by FLOPs


def _unprofiled(view: View) -> View:
    """A diff's tables are of the step that its verdict judges. Those of kernels' time hold for either."""
    if view.table not in ("waterfall", "findings"):
        return view
    names = {f"{side}_us": f"{side}_unprofiled_us" for side in ("base", "new", "delta")}
    return view._replace(
        columns=tuple(names.get(column, column) for column in view.columns),
        headers={new: old.removesuffix("_us").capitalize() for old, new in names.items()},
        title="From the old unprofiled step to the new" if view.table == "waterfall" else "",
    )


def _of_history(report: Report) -> tuple[View, ...]:
    summary, runs = report.summary, report.frame("runs")
    rate = "tokens_per_s" if runs["tokens_per_s"].count() else "samples_per_s"
    figures = {
        "unprofiled": ("unprofiled_step_us", "mfu_unprofiled", rate),
        "traced": ("step_us", "mfu", rate),
        "iterations": ("judged_us", "decode_us", "output_tokens_per_s"),
    }[summary["basis"]]
    columns = ("run", "commit", *figures, "peak_allocated_bytes", "change", "is_outlier", "peak_change")
    headers = {"mfu_unprofiled": "MFU", "judged_us": "Like iteration"}
    # The verdict explains the latest shift.
    shifts = View("shifts", ("run", "verdict"), arrange=pl.DataFrame.reverse, is_main=True)
    of_runs = View("runs", columns, length="latest", headers=headers, is_main=True)
    return (of_runs, shifts) if report.frame("shifts").height > 1 else (of_runs,)


def _stragglers_first(frame: pl.DataFrame) -> pl.DataFrame:
    """Among many ranks they would be cut off, as would those that ran out of memory."""
    return frame.sort(pl.col("ran_out_of_memory", "is_straggler").ne_missing(True), maintain_order=True)


def _failure_unless_peak(kinds: pl.DataFrame) -> pl.DataFrame:
    at_failure = pl.col("at_failure_bytes")
    return kinds.with_columns(pl.when((at_failure != pl.col("at_peak_bytes")).any()).then(at_failure))


def _bytes_where_no_time(findings: pl.DataFrame) -> pl.DataFrame:
    saves_time = pl.max_horizontal("base_us", "new_us").fill_null(0) > 0
    return findings.with_columns(pl.when(~saves_time).then(pl.col("base_saving_bytes", "new_saving_bytes")))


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


def _of_steps(side: str) -> tuple[View, ...]:
    """By GPU time, or else by CPU time."""
    on_gpu, own, total = side == "gpu", f"self_{side}_us", f"total_{side}_us"
    phases = tuple(f"{phase}_{side}_us" for phase in MODEL_PHASES)
    of_class = (*_OF_WORK, "kernel_share") if on_gpu else (own,)
    of_step = ("gpu_busy_us", "gpu_idle_us", "host_blocked_us", "mfu", "hfu") if on_gpu else ("model_flops",)
    of_op = ("self_cpu_us", own, total) if on_gpu else (own, total, "flops")
    group = ("calls", "process_group", "role", "group_size", "bytes", "bus_gbps")
    per_layer = ("launches_per_layer", "gemm_launches_per_layer", "gpu_per_layer_us")
    by_own = partial(pl.DataFrame.sort, by=own, descending=True, maintain_order=True)
    return (
        _PATH,
        View("occasions", ("occasion", "step", "added_us", "usual_steps")),
        View("lines", ("line", "file", "function", *_OF_LINE), is_main=True),
        View("classes", ("class", *of_class), weight="gpu_us" if on_gpu else own, length="whole"),
        View("budget", ("activity", "per_step_us", "step_share"), length="whole"),
        View("idle", ("cause", "idle_us", "idle_share", "meaning"), length="whole"),
        View("groups", (*group, *_WAITS, "module", "phase"), weight="exposed_us" if on_gpu else "host_wait_us"),
        View("steps", ("step", "wall_us", "launches", *of_step)),
        View("kernels", ("kernel", "class", *_OF_WORK, "tflops"), weight="gpu_us", is_main=True),
        View("ops", ("op", "calls", *of_op, "tflops"), weight=own, is_main=not on_gpu),
        View("categories", ("category", own, total, *phases), weight=own),
        View("modules", ("module", "calls", own, total, *phases[:2]), weight=own, arrange=by_own),
        View("ranges", ("range", "calls", *_OF_RANGE), weight="self_gpu_us"),
        View("layers", ("layer", "stack", "launches", "gemm_launches", f"{side}_us"), weight=f"{side}_us"),
        View("layer_profile", ("category", "phase", "stack", *per_layer), weight="gpu_per_layer_us", length="double"),
        View("longest_gaps", ("dur_us", "step", "cause", "op", "before", "after")),
    )


_OF_WORK = ("launches", "gpu_us", "gpu_share")
_OF_LINE = tuple(f"{time}_per_step_us" for time in ("host", "blocked", "gpu", "idle"))
_WAITS = ("exposed_us", "host_wait_us")
_OF_RANGE = ("total_gpu_us", "gpu_step_share", "total_cpu_us", "cpu_step_share")
_ON_PATH, _OFF_PATH = ("per_step_us", "step_share"), ("off_path_us", "slack_us")
_PATH = View(
    "critical_path",
    ("side", "activity", *_ON_PATH, "unprofiled_us", *_OFF_PATH),
    weight="per_step_us",
    length="path",
    source=by_activity,
    title="Critical path of the traced step, and (an estimate) of the unprofiled step",
    is_main=True,
)
_PATH_UNCHANGED = _PATH._replace(
    columns=("side", "activity", *_ON_PATH, *_OFF_PATH),
    title="Critical path of the unprofiled step",
    headers=dict.fromkeys((*_ON_PATH, *_OFF_PATH), ""),  # there is no before, so no after
)
_PATH_BEFORE_AND_AFTER = _PATH._replace(columns=("side", "activity", "unprofiled_us", *_ON_PATH, *_OFF_PATH), title="")
CHANGES = View(
    "changes",
    ("what", "touched_gpu_us", "touched_host_us", "saving_unprofiled_us", "saving_bytes", "effect"),
    length="whole",
    title="Changes, and what each saves alone",
    is_main=True,
)
_OF_KIND = ("at_peak_bytes", "peak_share", "at_failure_bytes", "most_bytes", "inferred_bytes", "offloaded_bytes")
MEMORY = (
    View("memory_kinds", ("kind", *_OF_KIND), length="whole", source=_failure_unless_peak, is_main=True),
    View(
        "memory_holders",
        ("kind", "live_bytes", "live_share", "module", "holder", "shape", "is_inferred", "line"),
        weight="live_bytes",
        is_main=True,
    ),
    View("memory_device", ("use", "bytes", "device_share", "meaning"), length="whole"),
)
_TIMES = ("time_share", "median_us", "p99_us", "host_gap_us", "tokens_per_s", "limit_share")
_BATCHES = View(
    "iteration_batches",
    ("iterations", "kind", "requests", "tokens", *_TIMES),
    length="double",
    arrange=_most_time_first,
    is_main=True,
)
_PARTS = View(
    "iteration_parts",
    ("part", "kind", "per_iteration_us", "gpu_share", "read_bytes", "gbps", "tflops", "limit_share"),
    length="whole",
    arrange=lambda frame: frame.filter(pl.col("gpu_share") >= _VISIBLE_PART),
    is_main=True,
)
_FOR_SERVERS = ("critical_path", "idle", "groups", "lines", "kernels", "ranges")
_CAPTURE = (View("ops", ("op", "calls", "self_cpu_us", "total_cpu_us"), weight="self_cpu_us", is_main=True),)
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
    View("waterfall", ("activity", "base_us", "new_us", "delta_us"), length="whole", is_main=True),
    View("actions", ("action", "status", "evidence"), length="whole"),
    *_LIKE_ITERATIONS,
    View("parts", ("part", *_COMPARED)),
    View("modules", ("module", *_COMPARED), is_main=True),
    View("categories", ("category", *_COMPARED)),
    View("phases", ("phase", *_COMPARED)),
    View("matches", ("module", "op", "class", "status", "base_us", "new_us", "delta_us")),
    View("kernels", ("kernel", "status", "base_us", "new_us", "delta_us"), is_main=True),
    View("shapes", ("module", "op", "base_shapes", "new_shapes")),
    View(
        "findings",
        ("title", "status", "base_us", "new_us", "base_saving_bytes", "new_saving_bytes"),
        source=_bytes_where_no_time,
    ),
)
_IN_BYTES = ("base_bytes", "new_bytes", "delta_bytes")
_PEAK_CHANGES = (
    View("memory_kinds", ("kind", *_IN_BYTES), length="whole", is_main=True),
    View("memory_modules", ("kind", "module", *_IN_BYTES), is_main=True),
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
        ("group", "name", "size", "per_step_us", "ratio", "exponent"),
        length="double",
        arrange=_at_largest_size,
        is_main=True,
    ),
)
_OF_RANK = tuple(f"{time}_per_step_us" for time in ("compute", "exposed_comm", "idle", "own", "wait"))
_OF_FULLNESS = ("peak_allocated_bytes", "ran_out_of_memory")
_AGAINST_OTHERS = ("rank", "per_step_us", "others_us", "delta_us")
_RANKS = (
    View("stragglers", ("cost_us", "rank", "late_steps", "cause", "activity", "excess_us", "place"), is_main=True),
    View(
        "stages",
        ("stage", "ranks", "forward_us", "backward_us", "other_us", "bubble_us", "bubble_share", "imbalance"),
        length="double",
        is_main=True,
    ),
    View(
        "ranks",
        ("rank", "is_straggler", "cycle", "steps", "step_us", *_OF_RANK, "waits_for", "mfu", *_OF_FULLNESS),
        length="double",
        arrange=_stragglers_first,
        title="Ranks, per step",
        is_main=True,
    ),
    View(
        "straggler_places",
        ("place", *_AGAINST_OTHERS),
        source=lambda frame: frame.filter(kind="activity"),
        headers={"place": "Activity"},
    ),
    View(
        "straggler_places",
        ("place", "kind", *_AGAINST_OTHERS),
        source=lambda frame: frame.filter(pl.col("kind") != "activity"),
        title="Where in the code",
    ),
    View("collectives", ("collective", "message_bytes", "calls", "min_us", "max_us", "bus_gbps")),
)
