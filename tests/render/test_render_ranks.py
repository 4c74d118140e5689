"""What the charts and cards of a job's ranks say."""

from pytest import approx

import analyze
from analyze.render import palette, plots
from analyze.render.charts import charts
from analyze.render.formats import Style, render
from tests.builders import TraceBuilder
from tests.compare.jobs import MadeJob, pipeline
from tests.render.made import report_of, with_frames


def cards(report):
    return {figure.label: (figure.value, figure.detail) for figure in report.headline}


def test_a_frontend_is_in_no_chart_and_is_no_rank(tmp_path):
    MadeJob(2).data_parallel([1000, 1400], [1000, 1400]).write(tmp_path)
    frontend = TraceBuilder(device=None)
    frontend.op("aten::empty", 0, 9_000_000)
    frontend.write(tmp_path / "a_frontend_with_a_long_name.json")
    report = report_of(analyze.ranks(tmp_path))
    found = charts(report)
    for name in ("rank_waits", "rank_time", "rank_step_wait", "rank_step_time"):
        assert (found[name].places.labels, found[name].places.marked) == (["0", "1"], [1])
        assert "Not drawn: 1 trace" in found[name].note
    assert (found["rank_step_time"].axis.unit, found["rank_step_time"].values) == ("ms", [[1.5, 1.5], [1.5, 1.5]])
    assert cards(report)["Ranks"] == ("2", "of 2; not compared: 1 other trace")
    assert cards(report)["Step"] == ("1.50 ms", "median")


def test_a_rank_with_two_cycles_counts_once(tmp_path):
    for cycle in range(2):
        job = MadeJob(2, clocks=dict.fromkeys(range(2), cycle * 1_000_000))
        job.data_parallel([1000, 1000]).write(tmp_path, f"cycle{cycle}_rank{{}}.json")
    assert cards(report_of(analyze.ranks(tmp_path)))["Ranks"] == ("2", "of 2; in 4 traces")


def test_traces_with_no_rank_go_by_what_differs_in_their_names(tmp_path):
    job = MadeJob(2).data_parallel([1000, 1400])
    for trace in job.traces:
        del trace.header["distributedInfo"]
    report = report_of(analyze.ranks(job.write(tmp_path, "cluster_node{}.1760000000.pt.trace.json")))
    assert charts(report)["rank_time"].places.labels == ["node0", "node1"]
    assert cards(report)["Ranks"] == ("2", "")


def test_noise_between_steps_takes_little_of_the_colour_scale(tmp_path):
    report = report_of(analyze.ranks(MadeJob(2).data_parallel([1880, 1880], [1900, 1900]).write(tmp_path)))
    chart = charts(report)["rank_step_time"]
    assert (chart.values, chart.ends) == ([[1.98, 1.98], [2, 2]], approx((1.98, 1.98 * 1.25)))


def test_what_the_straggler_loses_comes_before_what_the_others_wait(tmp_path):
    job = MadeJob(2)
    for _ in range(2):
        job.all_compute([1000, 1300])
        job.all_compute([100, 300], kernel="add_kernel", op="aten::add")
        job.all_reduce()
        job.end_step()
    chart = charts(report_of(analyze.ranks(job.write(tmp_path))))["straggler"]
    assert (chart.labels, chart.series[0].values) == (["gemm", "elementwise", "communication"], [300, 200, -500])
    assert "where they wait for it" in chart.note


def test_the_slow_stage_is_marked(staged):
    report = report_of(staged)
    found = charts(report)
    assert found["stage_time"].places.marked == found["stage_timeline"].marked == [1]
    assert found["stage_time"].note.startswith("Stage 1 has a straggler (▼).")
    names = plots.figure(report, "stage_timeline").axes[0].get_yticklabels()
    assert [(name.get_text(), name.get_color() == palette.WORSE) for name in names] == [
        ("Stage 0 (rank 0)", False),
        ("▼ Stage 1 (rank 1)", True),
    ]


def test_with_no_straggler_the_stage_with_most_work_is_marked(staged):
    report = report_of(staged)
    chart = charts(with_frames(report, stragglers=report.frame("stragglers").clear()))["stage_time"]
    assert chart.places.marked == [1] and chart.note.startswith("Stage 1 works longest (▼).")


def test_even_stages_are_not_marked(tmp_path):
    found = charts(report_of(analyze.ranks(pipeline([1000, 1000]).write(tmp_path))))
    assert found["stage_time"].places.marked == found["stage_timeline"].marked == []


def test_the_page_marks_the_slow_stage(staged, visit):
    tab = visit(render(report_of(staged), None, "html", Style()))
    assert tab.locator("#plot-stage_timeline .mark").all_text_contents() == ["▼ Stage 1 (rank 1)"]
    assert "1" in tab.locator("#plot-stage_time .mark").all_text_contents()
