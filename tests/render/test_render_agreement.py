"""The figures of one card, tooltip or finding cover the same time, and agree with the table behind them."""

import pytest
from pytest import approx

from analyze.render.charts import charts
from analyze.render.formats import Style, render
from analyze.report.model import Figure
from tests.findings.loop import FETCH, Loop
from tests.render.made import report_of, small_trace
from tests.serving.server import GPU_US, Server


def test_the_roofline_is_per_step_and_of_the_steps_alone(tmp_path):
    trace = small_trace()
    trace.op("aten::mm", 2100, 20, dims=[[500, 500], [500, 500]])  # after the last step
    trace.kernel("gemm_kernel", 2120, 400, launch=2110)
    chart = charts(report_of(trace.load(tmp_path)))["roofline"]
    (text,) = chart.curves[0].labels
    assert text.endswith(": 300 µs a step") and "1 dot, 88.2% of GPU time" in chart.note
    # Two GEMMs of 3.12 GFLOP take 20 µs at the A100's peak.
    assert "loses most: 280 µs a step, at 20.8 TFLOP/s" in chart.note


def test_the_time_lost_says_how_much_of_the_work_it_knows(tmp_path):
    trace = small_trace()
    for start in (800, 1800):
        trace.kernel("unknown_kernel", start + 20, 160, launch=start)
    assert "68.0% of GPU time" in charts(report_of(trace.load(tmp_path)))["roofline_loss"].note  # 340 of 500 µs


def test_a_tiny_op_does_not_set_the_rooflines_scale(tmp_path):
    trace = small_trace()
    for start in (900, 1900):
        trace.op("aten::mm", start, 20, dims=[[2, 2], [2, 2]])
        trace.kernel("gemm_kernel", start + 20, 0.5, launch=start + 10)
    chart = charts(report_of(trace.load(tmp_path)))["roofline"]
    assert len(chart.curves[0].x) == 1 and "Not drawn: 1 with the least time." in chart.note


def test_tooltips_say_that_they_are_per_step_wherever_the_switch_is(small, visit):
    tab = visit(render(report_of(small), None, "html", Style()))
    for extent in ("Whole trace", "Per step"):
        tab.get_by_role("button", name=extent).click()
        assert "300 µs a step" in tab.locator("#plot-roofline circle title").first.text_content()
        assert tab.locator("#plot-classes rect title").first.text_content() == "gemm: 300 µs\nGPU time per step"


def test_a_rate_and_a_wait_share_a_card_only_if_both_count_the_prefill(tmp_path):
    server = Server()
    server.decode(8)
    server.prefill(64)
    server.decode(9)

    def cards(**options):
        return {figure.label: figure for figure in report_of(server.load(tmp_path, **options)).headline}

    # Every iteration takes as long. Each of 17 tokens waits for its own, and 8 for the prefill as well.
    each = f"{25 / 17 * GPU_US:.0f} µs"
    whole, decodes = cards(), cards(iterations="decode")
    assert f"every {each}, with its waits" in whole["Output tokens/s"].detail and "Time per token" not in whole
    assert decodes["Output tokens/s"].value == f"{17e6 / (2 * GPU_US):,.0f}"
    assert (each in decodes["Output tokens/s"].detail, decodes["Time per token"].value) == (False, each)


@pytest.mark.parametrize(("chosen", "words"), [("decode", "decode iterations"), ("0-", "iterations 0-")])
def test_a_note_says_which_iterations_are_chosen(tmp_path, chosen, words):
    server = Server()
    server.decode(8)
    notes = report_of(server.load(tmp_path, iterations=chosen)).notes
    assert f"Only {words} are covered, and each counts as a step." in notes


def test_the_parts_of_a_decode_add_up_to_it(tmp_path):
    server = Server()
    server.decode(8)
    kernels = sorted((event for event in server.events if event["cat"] == "kernel"), key=lambda event: event["ts"])
    kernels[-2]["dur"] -= 1  # the next was launched long before, so the gap is not the host's
    result = server.load(tmp_path)
    chart = charts(report_of(result))["decode_parts"]
    times = dict(zip(chart.labels, chart.series[0].values, strict=True))
    assert (times["other idle time"], sum(times.values())) == approx((1, GPU_US))


def test_the_evidence_on_a_loader_has_the_waiting(tmp_path):
    result = Loop().steps(before=lambda trace: trace.during(FETCH, 20_000)).load(tmp_path)
    report = report_of(result)
    pointer = report.pointers["dataloader"]
    rows = report.table(pointer.table).for_people.frame[pointer.rows_in_steps]
    assert "the GPU waits for 20.0 ms" in result.table("findings").filter(code="dataloader")["evidence"].item()
    assert "idle_us" in pointer.columns and rows["idle_us"].sum() == approx(20_000, abs=50)


def test_a_cards_value_stays_on_one_line_with_its_sign_and_unit(small, visit):
    cards = [Figure(f"Card {place}", value) for place, value in enumerate(["≈ 888.8 ms", "1 ms"] * 5)]
    tab = visit(render(report_of(small).changed(headline=cards), None, "html", Style()))
    assert len({value.bounding_box()["height"] for value in tab.locator(".figures .value").all()}) == 1
