"""Every chart, described once. Matplotlib, the page and the workbook each draw these descriptions."""

from collections.abc import Callable
from functools import partial

from analyze.render.charts import (
    breakdown,
    comparisons,
    history,
    layers,
    limits,
    memory,
    ranks,
    replay,
    serving,
    stages,
    timeline,
)
from analyze.render.charts.model import Chart
from analyze.render.views import contents_of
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
        "memory_step": memory.memory_step,
        "memory_peak": memory.memory_peak,
        "memory_timeline": memory.memory_timeline,
        "timeline": timeline.timeline,
    },
    "whatif": {
        "critical_path": replay.path_before_and_after,
        "plan": replay.plan,
    },
    "diff": {
        "waterfall": comparisons.waterfall,
        "part_changes": comparisons.part_changes,
        "module_changes": partial(comparisons.largest_changes, key="module"),
        "op_changes": partial(comparisons.largest_changes, key="op"),
        "kernel_changes": partial(comparisons.largest_changes, key="kernel"),
        "peak_waterfall": memory.peak_waterfall,
        "peak_changes": memory.peak_changes,
    },
    "history": {
        "step_history": history.step_history,
        "mfu_history": history.mfu_history,
        "throughput_history": history.throughput_history,
        "peak_history": history.peak_history,
    },
    "scaling": {
        "class_growth": partial(comparisons.time_growth, group="class"),
        "category_growth": partial(comparisons.time_growth, group="category"),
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


def charts(report: Report) -> dict[str, Chart]:
    """The charts that this report has data for."""
    builders = CHARTS[report.kind] if report.is_whole else {}
    return {name: chart for name, build in builders.items() if (chart := build(report)) is not None}


def featured_charts(report: Report) -> dict[str, Chart]:
    """Those for the page and the workbook."""
    if not report.is_whole:
        return {}
    contents = contents_of(report)
    names = CHARTS[report.kind].keys() - contents.without_charts if contents.has_times else {"timeline"}
    featured = {name: chart for name, chart in charts(report).items() if name in names}
    if report.kind == "trace" and report.summary["ran_out_of_memory"]:
        return dict(sorted(featured.items(), key=lambda named: not named[0].startswith("memory")))
    return featured
