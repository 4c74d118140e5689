"""Every chart, described once. Matplotlib, the page and the workbook each draw these descriptions."""

from collections.abc import Callable

from analyze.render.charts import breakdown, comparisons, layers, limits, ranks, replay, serving, stages, timeline
from analyze.render.charts.model import Chart
from analyze.render.extent import is_whole
from analyze.report.model import Report
from analyze.report.schema import Kind

# The names are public: they name files, and `Result.plot` takes them. A chart with no data is None.
CHARTS: dict[Kind, dict[str, Callable[[Report], Chart | None]]] = {
    "trace": {
        "iteration_time": serving.iteration_time,
        "decode_batches": serving.decode_batches,
        "decode_parts": serving.decode_parts,
        "plan": replay.plan,
        "critical_path": replay.critical_path,
        "classes": breakdown.classes,
        "parts": serving.parts,
        "budget": breakdown.budget,
        "category_phases": breakdown.category_phases,
        "idle": breakdown.idle,
        "step_time": breakdown.step_time,
        "step_mfu": breakdown.step_mfu,
        "layer_launches": layers.layer_launches,
        "layer_profile": layers.layer_profile,
        "layer_time": layers.layer_time,
        "roofline": limits.roofline,
        "roofline_loss": limits.roofline_loss,
        "memory_timeline": limits.memory_timeline,
        "memory_peak": limits.memory_peak,
        "timeline": timeline.timeline,
    },
    "whatif": {
        "critical_path": replay.path_before_and_after,
        "plan": replay.plan,
    },
    "diff": {
        "waterfall": comparisons.waterfall,
        "part_changes": comparisons.part_changes,
        "module_changes": comparisons.module_changes,
        "op_changes": comparisons.op_changes,
        "kernel_changes": comparisons.kernel_changes,
    },
    "scaling": {
        "class_growth": comparisons.class_growth,
        "category_growth": comparisons.category_growth,
        "memory_growth": comparisons.memory_growth,
    },
    "ranks": {
        "rank_waits": ranks.rank_waits,
        "straggler": ranks.straggler,
        "stage_timeline": stages.stage_timeline,
        "stage_time": stages.stage_time,
        "rank_time": ranks.rank_time,
        "rank_step_wait": ranks.rank_step_wait,
        "rank_step_time": ranks.rank_step_time,
    },
}
# A decode is not judged by its FLOPs, the work of a capture did not run, and two servers' steps hold different work.
_BESIDE_THE_POINT = {
    "serving": ("budget", "category_phases", "step_time", "step_mfu"),
    "graph_capture": tuple(CHARTS["trace"].keys() - {"timeline"}),
    "iterations": ("waterfall", "module_changes", "op_changes", "kernel_changes"),
}


def charts(report: Report) -> dict[str, Chart]:
    """The charts that this report has data for."""
    builders = CHARTS[report.kind] if is_whole(report) else {}
    return {name: chart for name, build in builders.items() if (chart := build(report)) is not None}


def featured_charts(report: Report) -> dict[str, Chart]:
    """Those for the page and the workbook."""
    left_out = _BESIDE_THE_POINT.get(report.summary.get("workload") or report.summary.get("basis", ""), ())
    return {name: chart for name, chart in charts(report).items() if name not in left_out}
