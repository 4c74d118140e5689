"""What stays in view, on a laptop and on a phone."""

import pytest
from playwright.sync_api import expect

from analyze.render.html import page
from tests.render.made import alone, opened, report_of, table_of, with_rows


@pytest.mark.parametrize("width", [320, 390, 620, 820])
def test_every_link_and_the_switch_are_in_view(visit, small, width):
    tab = visit(page(report_of(small)), width=width)
    for control in tab.locator("nav a:visible, nav button").all():
        expect(control).to_be_in_viewport(ratio=1)
    tab.locator("nav").get_by_text("Modules").click()
    expect(tab.locator("#modules h2")).to_be_in_viewport()
    assert tab.locator("#modules h2").bounding_box()["y"] >= tab.locator("nav").bounding_box()["height"]


@pytest.mark.parametrize("width", [390, 1280])
def test_all_of_a_rows_name_stays_in_view(visit, small, width):
    numbers = {f"column_{column}": [100_000, 200_000, 300_000] for column in range(30)}
    table = table_of("wide", group=["class"] * 3, name=["gemm", "gemm", "norm"], size=[512, 768, 512], **numbers)
    view = opened(visit(page(alone(report_of(small), table)), width=width), "wide")
    row = view.locator("tbody tr").nth(1)
    view.locator(".scroll").evaluate("(box) => box.scrollTo(box.scrollWidth, 0)")
    is_on_top = """(node) => {
      const { x, y, width, height } = node.getBoundingClientRect();
      return node.contains(document.elementFromPoint(x + width / 2, y + height / 2));
    }"""
    for part in (row.locator("td").first, row.get_by_text("768", exact=True).locator("visible=true")):
        expect(part).to_be_in_viewport(ratio=0.99)
        assert part.evaluate(is_on_top)
    expect(row.locator("td").first).to_contain_text("gemm")
    assert row.locator("td").last.evaluate(is_on_top)


def test_a_long_path_shows_its_end(visit, small):
    modules = [f"base_model.model.model.decoder.layers.{layer}.self_attn.q_proj" for layer in range(20)]
    table = table_of("paths", module=modules, calls=range(20), launches=range(20), gpu_us=range(20))
    cut = opened(visit(page(alone(report_of(small), table)), width=390), "paths").locator("td .long").first
    box, text = cut.bounding_box(), cut.locator("span").bounding_box()
    assert text["x"] < box["x"] and text["x"] + text["width"] == pytest.approx(box["x"] + box["width"], abs=1)


def test_on_a_phone_each_figure_of_the_plan_has_its_heading(visit, samples):
    plan = visit(page(report_of(samples["trace"])), width=390).locator(".plan")
    cells = plan.locator("tbody tr").last.locator("td.number:visible")
    headings = cells.evaluate_all("(cells) => cells.map((cell) => getComputedStyle(cell, '::before').content)")
    assert headings[:2] == ['"Step "', '"Likely "']
    assert cells.evaluate_all("(cells) => cells.every((cell) => cell.textContent && cell.offsetHeight < 26)")  # a line


def test_a_deep_match_is_brought_into_view(visit, small):
    callers = ";".join(f"net.layers{'.inner' * depth}" for depth in range(60))
    tab = visit(page(with_rows(report_of(small), flame=[(f"{callers};gemm_kernel", 5.0, 0.0)])))
    expect(tab.locator(".flame").get_by_title("net.layers.inner", exact=True)).to_have_text("inner")
    tab.get_by_label("Search frames").fill("gemm")
    tab.keyboard.press("Enter")
    expect(tab.locator(".flame .match")).to_be_in_viewport(ratio=0.9)


def test_a_modules_shares_say_which_time_they_are_of(visit, small):
    tab = visit(page(report_of(small)))

    def figures(table):
        cells = table.locator("tbody tr", has_text="layers.1").first.locator("> *").all_inner_texts()
        return dict(zip(table.locator("thead th").all_inner_texts(), cells, strict=True))

    tree, table = figures(tab.locator(".tree")), figures(opened(tab, "modules"))
    assert (tree["Total share"], tree["Self share"]) == ("64.7%", "5.9%")  # 220 and 20 µs of 340
    assert table["Self GPU share"] == "5.9%"
