"""The critical path as a table, a chart and a lane of the timeline."""

import pytest
from playwright.sync_api import expect

from analyze.render import palette
from analyze.render.charts import charts
from analyze.render.html import page
from analyze.render.html.payload import Limits, payload
from analyze.render.plots import figure
from tests.render.made import as_text, cpu_trace, on_terminal, report_of, with_rows


@pytest.fixture
def report(small):
    """The path is drawn in the first 800 µs of two steps of 1,000 µs."""
    totals = [
        ("gpu", "gemm", 600.0, 0.6, 610.0, 10.0, 0.0),
        ("host", "pause", 300.0, 0.3, 100.0, 0.0, None),
        ("wait", "launch_latency", 96.0, 0.096, 0.0, 0.0, None),
        ("host", "sync", 4.0, 0.004, 0.0, 0.0, None),
        ("host", "backward", 0.0, 0.0, 0.0, 200.0, 50.0),
        ("gpu", "memory", 0.0, 0.0, 20.0, 20.0, 70.0),
    ]
    stretches = [("host", "pause", 0.0, 300.0), ("wait", "launch_latency", 300.0, 100.0), ("gpu", "gemm", 400.0, 400.0)]
    path = [(side, what, None, on, share, *off, unprofiled) for side, what, on, share, unprofiled, *off in totals]
    return with_rows(report_of(small), critical_path=path, path_timeline=stretches)


def test_the_view_has_the_largest_parts_on_and_off_the_path_and_says_what_it_lacks(report):
    lines = on_terminal(report, width=200, top=2)
    start = lines.index("gpu gemm 600 µs 60.0% 610 µs 10.0 µs 0.0 µs")
    assert lines[start + 1 : start + 3] == ["host pause 300 µs 30.0% 100 µs", "host backward 200 µs 50.0 µs"]
    assert lines[start + 3].startswith("3 of 6 rows, 90.0% of per_step_us; all with --table critical_path. Slack is")


def test_what_is_on_the_path_only_without_the_profiler_is_shown_as_on_it(report):
    lines = on_terminal(report, top=4)
    assert lines[lines.index("gpu memory 20.0 µs 20.0 µs 70.0 µs") + 1] == "host backward 200 µs 50.0 µs"


def test_no_time_is_a_blank_for_people_and_zero_for_programs(report):
    assert "| host | backward |  |  |  | 200 µs | 50.0 µs |" in as_text(report, "md")
    assert "| host | pause | 300 µs | 30.0% |  |  | 100 µs |" in as_text(report, "md", "critical_path")
    assert "host,backward,,0,0,200,50,0" in as_text(report, "csv", "critical_path")


def test_with_nothing_off_the_path_slack_is_not_mentioned(tmp_path):
    text = as_text(report_of(cpu_trace().load(tmp_path)), "md")
    assert "| Side | Activity | Per step | Step share | Unprofiled |\n" in text and "Slack" not in text


def test_the_chart_has_what_is_on_the_path_in_its_own_colour(report):
    chart = charts(report)["critical_path"]
    assert chart.labels == ["GPU: gemm", "host: pause", "waiting: launch_latency", "1 smaller activity"]
    assert (chart.series[0].values, chart.texts[0]) == ([600, 300, 96, 4], "600 µs · 60.0%")
    assert chart.series[0].colours == [palette.CLASS["gemm"], palette.STALL, palette.IDLE, palette.REST]


def test_the_timeline_says_when_the_path_lacks_some_steps(report, small):
    note = "The critical path covers only the steps that were replayed, from 0.0 µs to 800 µs."
    assert (charts(report)["timeline"].note, charts(report_of(small))["timeline"].note) == (note, "")


def test_the_picture_has_a_row_for_each_side_on_top(report):
    axes = figure(report, "timeline").axes[0]
    names, shares = ([text.get_text() for text in one.get_yticklabels()[:3]] for one in (axes, axes.child_axes[0]))
    assert names == ["Critical path: host", "Critical path: GPU", "Critical path: waiting"]
    assert shares == ["15.0%", "20.0%", "5.0%"]


def test_a_long_path_is_summed_within_the_limit_and_keeps_its_sides_apart(report):
    stretches = [(("host", "gpu")[index % 2], "optimizer", float(index), 1.0) for index in range(2000)]
    timeline = payload(with_rows(report, path_timeline=stretches), Limits(spans=200))["timeline"]
    path = timeline["lanes"][0]
    names = [timeline["looks"][look]["name"] for look in path["look"]]
    assert path["label"] == "Critical path" and sum(len(lane["count"]) for lane in timeline["lanes"]) <= 200
    assert sum(busy for busy, name in zip(path["busy"], names, strict=True) if name == "GPU: optimizer") == 1_000_000


def test_the_pages_top_lane_is_the_path(visit, report):
    tab = visit(page(report))
    canvas, facts, shown = (tab.locator(f"#timeline {part}") for part in ("canvas", ".facts", "output"))
    width = canvas.bounding_box()["width"]
    gemm = f"(canvas) => [...canvas.getContext('2d').getImageData({width * 700 / 2000}, 59, 1, 1).data]"
    assert canvas.evaluate(gemm) == [0x33, 0x22, 0x88, 255]
    canvas.hover(position={"x": width * 150 / 2000, "y": 70})
    expect(facts).to_contain_text("Critical pathDuration 300 µsOn the path host: pause (a long stretch")
    expect(tab.locator("#timeline .legend").last.locator("li")).to_contain_text(["host stalled", "waiting"])
    tab.get_by_role("button", name="Zoom to the critical path").click()
    expect(shown).to_have_text("800 µs of 2.00 ms")
