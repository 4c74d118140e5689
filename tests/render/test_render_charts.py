"""What the charts say, whoever draws them."""

import polars as pl
import pytest
from pytest import approx

import analyze
from analyze.render import palette
from analyze.render.charts import CHARTS, charts
from tests.builders import SAMPLES, TraceBuilder
from tests.render.made import cpu_trace, report_of, small_trace, with_frames


def stacks(chart):
    return {part.name: part.values for part in chart.series}


def test_classes_are_per_step_in_their_own_colours(small):
    chart = charts(report_of(small))["classes"]
    assert (chart.labels, chart.axis.unit, chart.series[0].values) == (["gemm", "elementwise"], "µs", [300, 40])
    assert chart.texts == ["300 µs · 88.2%", "40.0 µs · 11.8%"]
    assert chart.series[0].colours == [palette.CLASS["gemm"], palette.CLASS["elementwise"]]


def test_layers_and_steps(small):
    found = charts(report_of(small))
    assert stacks(found["layer_launches"]) == {"mlp": [1, 1], "layer": [1, 1]}
    assert found["layer_profile"].labels == ["mlp, forward", "layer, forward"]
    assert found["layer_profile"].texts == ["1", "1"]
    assert dict(zip(found["layer_time"].rows, found["layer_time"].values, strict=True)) == {
        "mlp": [100, 200],
        "layer": [20, 20],
    }
    assert stacks(found["step_time"]) == {"GPU busy": approx([0.34, 0.34]), "GPU idle": approx([0.66, 0.66])}
    # Two GEMMs of 3.12 GFLOP take 20 µs at the A100's 312 TFLOP/s.
    assert stacks(found["step_mfu"]) == {"MFU": approx([2, 2])}


def test_the_main_cause_of_idle_time_is_explained(small):
    assert charts(report_of(small))["idle"].note.endswith("“host”: the host was too slow to launch.")


def test_the_budget_falls_from_100_to_the_mfu_even_with_a_negative_row(small):
    rows = [("ideal model time", "ideal", 0.5), ("attention inefficiency", "inefficiency", -0.1)]
    rows.append(("idle: optimizer", "idle", 0.6))
    frame = pl.DataFrame(rows, schema=["activity", "group", "step_share"], orient="row")
    chart = charts(with_frames(report_of(small), budget=frame.with_columns(per_step_us=pl.col("step_share") * 1000)))
    budget = chart["budget"]
    assert budget.labels == ["whole step", "idle: optimizer", "attention inefficiency", "ideal model time"]
    assert (budget.starts, budget.series[0].values) == (approx([0, 100, 40, 0]), approx([100, -60, 10, 50]))
    assert budget.texts[2] == "+10.0% · 100 µs"
    assert budget.series[0].colours[1:3] == [palette.IDLE, palette.CLASS["attention"]]


def test_a_partial_or_estimated_mfu_is_marked(small, tmp_path):
    assert charts(report_of(small))["budget"].title == "From 100% to an MFU of 2.0%"
    trace = small_trace()
    trace.op("aten::mm", 1800, 20)  # no shapes, and a quarter of the 800 µs of GEMM time
    trace.kernel("gemm_kernel", 1800, 200, launch=1800)
    partial = charts(report_of(trace.load(tmp_path)))
    assert partial["budget"].title == "From 100% to an MFU of ≥ 2.0%"
    assert "lower bound" in partial["step_mfu"].title and "25.0%" in partial["step_mfu"].note
    estimated = charts(report_of(small_trace().load(tmp_path, params=1e6, tokens_per_step=1000)))
    assert "≈" in estimated["budget"].title and "estimate" in estimated["step_mfu"].title


def test_an_unknown_mfu_is_not_drawn_as_zero(tmp_path):
    trace = small_trace()
    trace.header["deviceProperties"] = [{"id": 0, "name": "Some Future GPU"}]
    found = charts(report_of(trace.load(tmp_path)))
    assert "step_mfu" not in found and found["budget"].title == "Activities of the step"
    assert [curve.style for curve in found["roofline"].curves] == ["dots"]


def test_the_roof_bends_where_the_two_limits_meet(small):
    roof = charts(report_of(small))["roofline"].curves[-1]
    assert (roof.x[1], roof.y[1:]) == (approx(312_000 / 1555), approx([312, 312]))
    assert roof.y[0] == approx(roof.x[0] * 1.555)


def test_with_no_modules_classes_stand_in(tmp_path):
    trace = small_trace()
    trace.events = [event for event in trace.events if not event["name"].startswith("module/")]
    chart = charts(report_of(trace.load(tmp_path)))["category_phases"]
    assert (chart.title, chart.labels) == ("Classes by phase", ["gemm", "elementwise"])
    assert stacks(chart) == {"forward": [300, 40]}


def test_with_no_gpu_cpu_time_is_drawn(tmp_path):
    found = charts(report_of(cpu_trace().load(tmp_path)))
    assert (found["classes"].title, found["classes"].series[0].values) == ("CPU time by class", [40, 40])
    assert stacks(found["layer_time"]) == {"CPU": [300, 300]}
    assert stacks(found["category_phases"]) == {"forward": [600, 100]}
    assert not {"idle", "budget", "layer_launches"} & set(found)


def test_rows_beyond_the_last_are_summed(tmp_path):
    trace = TraceBuilder()
    for index in range(20):
        with trace.inside(f"module/kind{index}/part{index}"):
            trace.run("aten::add", gpu=index + 1, host=50)
    chart = charts(report_of(trace.load(tmp_path)))["category_phases"]
    assert (chart.labels[0], chart.labels[-1]) == ("kind19", "7 other categories")
    assert chart.series[0].values[-1] == 28 and sum(chart.series[0].values) == 210


def test_kernels_stay_apart_when_their_labels_are_cut(tmp_path):
    names = [f"triton_poi_fused_convolution_{op}_native_batch_norm_backward_threshold_0" for op in ("add", "mul")]
    results = []
    for slowdown in (1, 2):
        trace = TraceBuilder()
        for kernel, time in zip([*names, "nvjet_tst_128x256"], (300, 200, 100), strict=True):
            trace.run("aten::mm", kernel, gpu=time * slowdown)
        results.append(trace.load(tmp_path, f"run{slowdown}.json"))
    first, second, third = charts(report_of(analyze.diff(*results)))["kernel_changes"].labels
    assert (first[-6:], second[-6:], third) == (" [add]", " [mul]", "GEMM nvjet_tst_128x256") and len(first) == 46


def test_the_waterfall_leads_from_one_step_to_the_other(small, tmp_path):
    slower = small_trace()
    for event in slower.events:
        event["dur"] += 25 * (event["name"] == "add_kernel")
    found = charts(report_of(analyze.diff(small, slower.load(tmp_path))))
    chart = found["waterfall"]
    values = dict(zip(chart.labels, chart.series[0].values, strict=True))
    assert (values["base step"], values["elementwise"], values["new step"]) == approx((1, 0.05, 1))
    assert chart.starts[-2] + chart.series[0].values[-2] == approx(1)
    assert (found["op_changes"].labels, found["op_changes"].texts) == (["aten::add"], ["+50.0 µs"])


@pytest.mark.parametrize(("count", "places", "place"), [(256, 256, 201), (1024, 512, 100)])
def test_the_straggler_stays_visible_among_many_ranks(samples, count, places, place):
    report = report_of(samples["ranks"])
    numbered = pl.DataFrame({"rank": range(count)})
    ranks = numbered.join(report.frame("ranks").head(1).drop("rank"), how="cross")
    steps = ranks.select("rank", "trace", step=1, wall_us=900.0, wait_us=(pl.col("rank") != 201) * 400.0)
    found = charts(with_frames(report, ranks=ranks, rank_steps=steps))
    (waits,) = found["rank_step_wait"].values
    assert len(waits) == len(found["rank_time"].places.labels) == places
    assert [index for index, wait in enumerate(waits) if wait != 400] == [place]
    assert (
        ("shortest of 2" in found["rank_step_wait"].note) == ("mean of 2" in found["rank_time"].note) == (count > 512)
    )


def test_a_single_table_has_no_charts(small):
    report = report_of(small)
    assert charts(report.changed(tables={"classes": report.tables["classes"]})) == {}


def test_the_manual_names_every_plot():
    manual = (SAMPLES.parent / "docs" / "outputs.md").read_text(encoding="utf-8")
    assert [name for names in CHARTS.values() for name in names if f"`{name}`" not in manual] == []
