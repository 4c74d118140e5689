"""A trace with more events than the timeline holds, from the file to the browser."""

import pytest
from playwright.sync_api import expect

from analyze.render import html
from analyze.render.html import page
from analyze.render.html.payload import Limits
from tests.builders import TraceBuilder
from tests.render.made import report_of
from tests.render.test_render_page_data import unpacked
from tests.render.test_render_page_use import pixels

ROUNDS, ROUND_US = 26_000, 400
KERNELS = ROUNDS * 4
WINDOW_US = ROUNDS * ROUND_US
GPU_LANE, IDLE_LANE = 103, 149  # their tops, in pixels, where the trace has no host


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """In each round a GEMM of 20 µs and three adds of 10 µs, with gaps of 30 µs between them and 260 µs after."""
    trace = TraceBuilder()
    trace.step(1, 0, WINDOW_US)
    for start in range(0, WINDOW_US, ROUND_US):
        trace.kernel("gemm_kernel", start, 20)
        for offset in (50, 90, 130):
            trace.kernel("add_kernel", start + offset, 10)
    return page(report_of(trace.load(tmp_path_factory.mktemp("large"))))


def test_no_event_and_no_time_is_lost(large):
    lanes = {lane["side"]: lane for lane in unpacked(large)["timeline"]["lanes"]}
    assert len(large) < 5e6 and sum(len(lane["count"]) for lane in lanes.values()) <= Limits().spans < 2 * KERNELS
    assert (sum(lanes["gpu"]["count"]), sum(lanes["gpu"]["busy"])) == (KERNELS, ROUNDS * 50_000)
    assert (sum(lanes["idle"]["count"]), sum(lanes["idle"]["busy"])) == (KERNELS, ROUNDS * 350_000)


def test_every_gap_is_counted_and_the_longest_kernels_keep_their_names(visit, large):
    tab = visit(large)
    canvas, facts = tab.locator("canvas"), tab.locator("#timeline .facts")
    expect(tab.locator("#timeline .note")).to_contain_text("are summed in slices")
    tab.get_by_role("button", name="Next longest gap").click()
    expect(tab.locator(".position")).to_have_text("Gap 1 of 104,000")
    expect(facts).to_contain_text("Duration 260 µs")

    # To the last round, where every add and short gap is summed. Its GEMM is shorter than any gap, and still stays.
    canvas.press("Escape")
    canvas.press("0")
    width = canvas.bounding_box()["width"]
    for _ in range(14):
        canvas.press("+")
    length = WINDOW_US / 2**14
    canvas.dispatch_event("wheel", {"deltaX": width * 2**14})
    expect(tab.locator("#timeline output")).to_have_text("635 µs of 10.40 s")

    def x_of(offset):
        return width * (1 - (ROUND_US - offset) / length)

    canvas.hover(position={"x": x_of(10), "y": GPU_LANE + 5})
    expect(facts).to_contain_text("gemm_kernelDuration 20.0 µs")
    canvas.hover(position={"x": x_of(75), "y": IDLE_LANE + 5})
    expect(facts).to_contain_text("short gaps, summedTogether")


def test_summed_time_is_not_hidden_under_long_events(visit, tmp_path, monkeypatch):
    """The GPU never rests, so its lane is full between the GEMMs too."""
    trace = TraceBuilder()
    for start in range(0, 1000, 100):
        trace.kernel("gemm_kernel", start, 60)
        for offset in range(60, 100, 10):
            trace.kernel("add_kernel", start + offset, 10)
    monkeypatch.setattr(html, "Limits", lambda: Limits(spans=44))  # the GEMMs stay, and sums of adds reach across them
    tab = visit(page(report_of(trace.load(tmp_path))))
    width = tab.locator("canvas").bounding_box()["width"]
    for middle in range(65, 1000, 10):
        if middle % 100 > 60:
            column = pixels(tab, width * middle / 1000, GPU_LANE + 1, 25)
            assert set(column) == {(0xBB, 0xBB, 0xBB)}, middle  # the colour of the class "other"
