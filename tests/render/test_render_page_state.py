"""What the page keeps and what it lets go as the reader moves about: zoom, folds, filters, counters and the focus."""

from playwright.sync_api import expect

from analyze.render.html import page
from tests.builders import TraceBuilder
from tests.render.made import alone, opened, report_of, table_of
from tests.render.test_render_page_use import GPU_LANE_Y


def press(tab, name):
    tab.get_by_role("button", name=name, exact=True).press("Enter")


def test_the_switch_keeps_the_zoom_and_the_folds(visit, small):
    tab = visit(page(report_of(small)))
    graph, rows = tab.locator(".flame"), tab.locator(".tree tbody tr")
    expect(rows).to_have_count(4)
    press(tab, "Fold all")
    graph.get_by_title("layers.0", exact=True).click()
    press(tab, "Whole trace")
    expect(rows).to_contain_text(["240 µs", "440 µs"])
    expect(rows).to_have_count(2)
    expect(tab.locator("#flame .facts")).to_contain_text("layers.0Time over the whole trace 240 µs")
    expect(graph.get_by_title("layers.1", exact=True)).to_have_count(0)


def test_the_switch_keeps_a_tables_place(visit, samples):
    tab = visit(page(report_of(samples["trace"])), width=700)
    table = opened(tab, "op_shapes")
    for name in ("Show more", "Wrap long text"):
        press(table, name)
    shown = table.locator("tbody tr").count()
    table.locator(".scroll").evaluate("(box) => box.scrollTo(200, 3000)")
    press(tab, "Whole trace")
    expect(table.locator("> summary")).to_contain_text("whole trace")
    assert table.locator("tbody tr").count() == shown > 100
    assert table.locator(".scroll").evaluate("(box) => [box.scrollLeft, box.scrollTop]") == [200, 3000]
    expect(table.locator("table")).to_have_class("wrapped")


def test_a_link_to_a_table_drops_the_filter_from_before(visit, samples):
    tab = visit(page(report_of(samples["trace"])))
    for link in (tab.locator(".findings a").first, tab.locator("#plot-classes a")):
        table = tab.locator(link.get_attribute("href"))
        link.click()
        table.get_by_role("searchbox").fill("in no row")
        expect(table.locator("tbody tr")).to_have_count(0)
        link.click()
        expect(table.get_by_role("searchbox")).to_have_value("")
        expect(table.locator("tbody tr").first).to_be_visible()


def test_the_gap_counter_is_of_the_gap_that_is_kept(visit, small):
    tab = visit(page(report_of(small)))
    canvas, position = tab.locator("canvas"), tab.locator(".position")
    width = canvas.bounding_box()["width"]
    press(tab, "Next longest gap")
    expect(position).to_have_text("Gap 1 of 9")
    canvas.press("0")
    canvas.click(position={"x": width * 550 / 2000, "y": GPU_LANE_Y})  # a kernel
    expect(position).to_have_text("")
    press(tab, "Next longest gap")
    expect(position).to_have_text("Gap 2 of 9")
    canvas.press("0")
    # The gaps take 350, 300, twice 150, twice 130, 50 and twice 30 µs. The one of 50 is at the start.
    canvas.click(position={"x": width * 25 / 2000, "y": GPU_LANE_Y + 46})
    expect(position).to_have_text("Gap 7 of 9")
    canvas.press("Escape")
    expect(position).to_have_text("")


def test_a_button_that_has_no_more_to_do_keeps_the_focus(visit, small):
    tab = visit(page(report_of(small)))
    for name, last in (("Next longest gap", 9), ("Previous gap", 1)):
        control = tab.get_by_role("button", name=name)
        control.focus()
        for _ in range(11):
            tab.keyboard.press("Enter")
        expect(tab.locator(".position")).to_have_text(f"Gap {last} of 9")
        expect(control).to_be_disabled()
        expect(control).to_be_focused()


def test_a_button_that_goes_hands_on_the_focus(visit, small, samples):
    tab = visit(page(alone(report_of(small), table_of("query", calls=range(150)))))
    press(tab, "Show more")
    expect(tab.locator(".scroll")).to_be_focused()
    tab = visit(page(report_of(samples["trace"])))
    link = tab.locator(".findings a").first
    link.click()
    press(tab, "Show the whole table")
    expect(tab.locator(f"{link.get_attribute('href')} > summary")).to_be_focused()


def test_a_kernel_is_found_by_its_full_name_and_a_shared_frame_is_a_bound(visit, tmp_path):
    trace = TraceBuilder()
    trace.run("aten::mm", kernel="void lib::product<float, 128>(float*)", gpu=60, host=100)
    trace.run("aten::mul", kernel="void lib::scale<float>(float*)", gpu=30, host=100)
    trace.run("aten::mul", kernel="void lib::scale<double>(double*)", gpu=10, host=100)
    tab = visit(page(report_of(trace.load(tmp_path))))
    search, found = tab.get_by_label("Search frames"), tab.locator("#flame output")
    search.fill("void lib::product<float, 128>(float*)")
    expect(found).to_have_text("1 frame found: 60.0 µs, 60.0% of all")
    search.press("Enter")
    expect(tab.locator("#flame .facts")).to_contain_text("Short for void lib::product<float, 128>(float*)")
    search.fill("lib::scale<")
    expect(found).to_have_text("1 frame found: 40.0 µs, 40.0% of all")
    for name in ("void lib::scale<double>(double*)", "scale [fp64]"):
        search.fill(name)
        expect(found).to_contain_text("at most 40.0 µs, 40.0% of all (other kernels have the same short name)")


def test_a_search_dims_neither_the_frame_zoomed_to_nor_what_a_match_calls(visit, small):
    tab = visit(page(report_of(small)))
    graph = tab.locator(".flame")
    tab.get_by_label("Search frames").fill("aten::mm")
    layer = graph.get_by_title("layers.1", exact=True)
    expect(layer).to_have_css("opacity", "0.35")
    layer.click()
    expect(layer).to_have_css("opacity", "1")
    expect(graph.get_by_title("gemm_kernel")).to_have_css("opacity", "1")
    expect(graph.get_by_title("add_kernel")).to_have_css("opacity", "0.35")
