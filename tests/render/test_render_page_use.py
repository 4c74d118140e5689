"""The page at work: the switch, evidence, downloads, the timeline's panel, searching and themes."""

import csv
import io

import pytest
from playwright.sync_api import expect

from analyze.render.html import page
from tests.builders import TraceBuilder
from tests.render.made import alone, downloaded, filled_tables, first_column, opened, report_of, table_of

GPU_LANE_Y = 162  # pixels from the top of the timeline


def rows_of(content):
    return list(csv.reader(io.StringIO(content.decode("utf-8-sig"), newline="")))


def pixels(tab, x, y, height=1):
    """Down from a point of the timeline. It is read from a copy, since Chromium warns of reading one canvas often."""
    read = """([x, y, height]) => {
      const pen = new OffscreenCanvas(1, height).getContext("2d");
      pen.drawImage(document.querySelector("canvas"), -x, -y);
      return [...pen.getImageData(0, 0, 1, height).data];
    }"""
    channels = tab.evaluate(read, [round(x), y, height])
    return [tuple(channels[at : at + 3]) for at in range(0, len(channels), 4)]


def test_one_switch_moves_the_tree_the_flame_graph_and_the_tables(visit, small):
    tab = visit(page(report_of(small)))
    table = opened(tab, "modules")
    table.get_by_role("searchbox").fill("layers.1.mlp")
    for button, words, time, file in (
        ("Per step", "per step", "200 µs", "modules_per_step.csv"),
        ("Whole trace", "whole trace", "400 µs", "modules.csv"),
    ):
        tab.get_by_role("button", name=button).click()
        expect(table.locator("> summary b")).to_have_text(f"Modules, {words}")
        expect(table.locator("tbody tr")).to_contain_text([time])
        expect(table.locator("tbody tr")).to_have_count(1)
        expect(tab.locator(".tree tbody tr", has_text="mlp").last).to_contain_text(time)
        expect(tab.locator("#modules .note")).to_contain_text(words)
        tab.locator(".flame").get_by_title("gemm_kernel").first.hover()
        expect(tab.locator("#flame .facts")).to_contain_text(f"{words} {time}")
        assert downloaded(tab, table)[0] == file


def test_a_download_has_the_rows_on_screen_in_their_order(visit, small):
    table = table_of("query", op=["a,1", "b", 'a "2"\nmore', "a3"], gpu_us=[2.5, 9.0, 7.0, None])
    tab = visit(page(alone(report_of(small), table)))
    view = opened(tab, "query")
    view.get_by_role("searchbox").fill("a")
    view.get_by_role("button", name="GPU").click()
    assert rows_of(downloaded(tab, view)[1]) == [["op", "gpu_us"], ['a "2"\nmore', "7"], ["a,1", "2.5"], ["a3", ""]]


def test_columns_with_one_header_sort_apart(visit, small):
    table = table_of("query", op=["a", "b"], gpu_us=[2.0, 1.0], gpu_bytes=[1, 2])
    view = opened(visit(page(alone(report_of(small), table))), "query")
    view.get_by_role("button", name="GPU").last.click()
    expect(first_column(view)).to_have_text(["b", "a"])
    expect(view.locator("th[aria-sort]")).to_have_count(1)


def test_the_summary_is_downloaded_as_it_is_shown(visit, small):
    tab = visit(page(report_of(small)))
    view = opened(tab, "summary")
    view.get_by_role("searchbox").fill("gpu_time_us 680")
    assert rows_of(downloaded(tab, view)[1]) == [["key", "value"], ["gpu_time_us", "680"]]


def test_evidence_is_the_findings_rows_and_adds_up_to_its_figures(visit, tmp_path):
    trace = TraceBuilder()
    for step in range(3):
        trace.step(step + 1, 10_000 * step, 10_000)
        for place, (width, time) in enumerate(((1001, 3000), (1003, 2000), (1024, 200))):
            at = 10_000 * step + 100 * place
            trace.op("aten::mm", at + 10, 20, dims=[[4096, 4096], [4096, width]])
            kernel = "gemm_bf16" if width == 1024 else "cutlass_75_tensorop_bf16_s1688gemm_align1"
            trace.kernel(kernel, 10_000 * step + (50, 3050, 5050)[place], time, launch=at + 15)
    tab = visit(page(report_of(trace.load(tmp_path))), width=700)
    finding, table = tab.locator(".findings li", has_text="multiples of 8"), tab.locator("#table-op_shapes")
    expect(finding).to_contain_text("2 GEMMs a step and take 5.00 ms")
    finding.get_by_role("link").click()
    expect(table.locator(".evidence")).to_contain_text("Together: Launches 2, Self GPU 5.00 ms.")
    expect(table.locator("tbody tr")).to_contain_text(["1001", "1003"])
    expect(table.locator("td.deciding", has_text="3.00 ms")).to_be_in_viewport(ratio=1)
    tab.get_by_role("button", name="Whole trace").click()
    expect(table.locator(".evidence")).to_contain_text("Together: Launches 6, Self GPU 15.0 ms.")
    table.get_by_role("button", name="Show the whole table").click()
    expect(table.locator("tbody tr")).to_have_count(3)


def test_the_name_column_stays_in_view(visit, samples):
    tab = visit(page(report_of(samples["trace"])), width=700)
    table = opened(tab, "roofline")
    table.locator("tbody tr").first.locator("td").last.scroll_into_view_if_needed()
    assert table.locator(".scroll").evaluate("(box) => box.scrollLeft") > 300
    expect(first_column(table).first).to_be_in_viewport(ratio=0.99)
    headers = table.locator("th").all_inner_texts()
    assert len(set(headers)) == len(headers)


def test_a_charts_link_ends_with_its_table_at_the_top(visit, samples):
    tab = visit(page(report_of(samples["trace"])))
    tab.locator("#plot-memory_timeline a").click()  # it is near the end, which a closed table could not leave
    expect(tab.locator("#table-memory_timeline .scroll")).to_be_in_viewport(ratio=1)
    assert tab.locator("#table-memory_timeline").bounding_box()["y"] < 100
    expect(tab.locator("#table-launches > summary")).to_contain_text("costliest 1,000 of 2,985 rows")


def test_gaps_are_walked_both_ways_and_the_choice_outlasts_the_pointer(visit, small):
    tab = visit(page(report_of(small)))
    canvas, facts, position = (tab.locator(f"#timeline {part}") for part in ("canvas", ".facts", ".position"))
    forward, back = (tab.get_by_role("button", name=name) for name in ("Next longest gap", "Previous gap"))
    expect(back).to_be_disabled()
    forward.click()
    forward.click()
    expect(position).to_contain_text("Gap 2 of")
    back.click()
    expect(position).to_contain_text("Gap 1 of")
    canvas.press("0")
    on_a_kernel = {"x": canvas.bounding_box()["width"] * 550 / 2000, "y": GPU_LANE_Y}
    canvas.hover(position=on_a_kernel)
    expect(facts).to_contain_text("Duration 350 µs")
    expect(facts).to_contain_text("Kernel before add_kernelKernel after gemm_kernel")
    canvas.click(position=on_a_kernel)
    canvas.hover(position=on_a_kernel | {"y": GPU_LANE_Y + 46})
    expect(facts).to_contain_text("gemm_kernelDuration 200 µs")
    canvas.press("Escape")
    expect(facts).to_contain_text("Point at anything")


def test_capitals_pan_and_two_fingers_zoom(visit, small):
    tab = visit(page(report_of(small)))
    canvas, facts, shown = (tab.locator(f"#timeline {part}") for part in ("canvas", ".facts", "output"))
    canvas.scroll_into_view_if_needed()
    box, fingers = canvas.bounding_box(), tab.context.new_cdp_session(tab)

    def touch(kind, *shares):
        points = [{"x": box["x"] + box["width"] * share, "y": box["y"] + 60} for share in shares]
        fingers.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})

    touch("touchStart", 0.4, 0.6)
    touch("touchMove", 0.35, 0.65)
    touch("touchMove", 0.3, 0.7)
    touch("touchEnd")
    expect(shown).to_contain_text(" of 2.00 ms")
    expect(shown).not_to_have_text("2.00 ms of 2.00 ms")
    for key, start in (("D", "1.45"), ("A", "1.28")):  # 500 to 1,500 µs are in view, and a key moves that by 250
        canvas.press(key)
        canvas.hover(position={"x": box["width"] * 0.79, "y": GPU_LANE_Y})
        expect(facts).to_contain_text(f"Start {start} ms")


def test_the_flame_graph_is_searched_and_has_its_figures_above_it(visit, small):
    tab = visit(page(report_of(small)))
    search, found = tab.get_by_label("Search frames"), tab.locator("#flame output")
    assert tab.locator("#flame .facts").bounding_box()["y"] < tab.locator(".flame").bounding_box()["y"]
    search.fill("GEMM")
    expect(found).to_have_text("2 frames found: 300 µs, 88.2% of all")
    expect(tab.locator(".flame .match")).to_have_text(["gemm_kernel"] * 2)
    search.press("Enter")
    expect(tab.locator("#flame .facts")).to_contain_text("gemm_kernelTime per step 200 µs")
    search.fill("layers.1")  # its mlp matches too, and counts once
    expect(found).to_contain_text("220 µs")


def test_the_straggler_is_marked_among_64_ranks(visit, many_ranks):
    tab = visit(page(report_of(many_ranks)))
    for chart in ("rank_waits", "rank_time", "rank_step_wait", "rank_step_time"):
        expect(tab.locator(f"#plot-{chart} .mark")).to_contain_text(["37", "▼"])
    expect(opened(tab, "ranks").locator("tr.marked > :first-child")).to_have_text("37")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_page_follows_the_systems_theme(visit, small, scheme):
    tab = visit(page(report_of(small)))
    tab.emulate_media(color_scheme=scheme)
    brightness = """([selector, property]) => {
      const pen = document.createElement("canvas").getContext("2d");
      pen.fillStyle = getComputedStyle(document.querySelector(selector))[property];
      pen.fillRect(0, 0, 1, 1);
      const [red, green, blue] = pen.getImageData(0, 0, 1, 1).data;
      return 0.299 * red + 0.587 * green + 0.114 * blue;
    }"""
    paper = tab.evaluate(brightness, [".card", "backgroundColor"])
    assert (paper < 64) == (scheme == "dark")
    for part, least in ((["body", "color"], 150), (["svg text", "fill"], 150), (["#plot-classes rect", "fill"], 60)):
        assert abs(tab.evaluate(brightness, part) - paper) > least
    for _ in range(100):  # the canvas is drawn again once the browser reports the change
        if (is_dark := pixels(tab, 3, GPU_LANE_Y)[0][0] < 64) == (scheme == "dark"):
            break
        tab.wait_for_timeout(50)
    assert is_dark == (scheme == "dark")


def test_code_in_a_sentence_is_set_as_code(visit, samples):
    tab = visit(page(report_of(samples["trace"]).changed(notes=["Record with `capture`."])))
    expect(tab.locator(".notes code")).to_have_text("capture")
    tab.evaluate("document.querySelectorAll('.table').forEach((table) => (table.open = true))")
    expect(tab.locator(".table > div")).to_have_count(len(filled_tables(samples["trace"])))
    assert "`" not in tab.locator("main").text_content()
