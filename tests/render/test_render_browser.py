"""The page in Chromium, with the network off."""

import csv
import io
from datetime import date

import pytest
from playwright.sync_api import expect

from analyze.model.notices import Notice
from analyze.render.advice import advice_of
from analyze.render.charts import CHARTS
from analyze.render.html import page
from analyze.report.query import stacked
from tests.builders import TraceBuilder
from tests.render.made import (
    HOSTILE,
    MARKUP,
    alone,
    cpu_trace,
    downloaded,
    filled_tables,
    first_column,
    opened,
    report_of,
    table_of,
)


@pytest.mark.parametrize("kind", CHARTS)
def test_every_report_fits_a_laptop_and_a_phone(visit, samples, kind):
    result = samples[kind]
    tab = visit(page(report_of(result)))
    expect(tab.locator(".verdict")).to_have_text(report_of(result).verdict)
    tab.evaluate("document.querySelectorAll('.table').forEach((table) => (table.open = true))")
    expect(tab.locator(".table > div")).to_have_count(len(filled_tables(result)))
    for width in (1280, 375):
        tab.set_viewport_size({"width": width, "height": 800})
        tab.evaluate(
            "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(() => setTimeout(done))))"
        )
        expect(tab.locator(".drawing > svg")).to_have_count(len(set(result.plots) - {"timeline"}))
        assert tab.evaluate("document.documentElement.scrollWidth") <= width
        assert "NaN" not in tab.locator("#plots").inner_html()


def test_bars_are_in_proportion(visit, small):
    bars = visit(page(report_of(small))).locator("#plot-classes rect")
    gemm, add = (bar.bounding_box()["width"] for bar in bars.all())
    assert gemm / add == pytest.approx(300 / 40, rel=0.01)


def test_names_full_of_markup_show_as_text(visit, hostile):
    report = report_of(hostile).changed(title=MARKUP, verdict=MARKUP, notes=[MARKUP], warnings=[Notice("x", MARKUP)])
    tab = visit(page(report))
    assert tab.title().startswith(MARKUP)
    for selector in ("h1", ".verdict", ".warning", ".notes"):
        expect(tab.locator(f"#overview {selector}")).to_contain_text(MARKUP)
    assert set(first_column(opened(tab, "ops")).all_text_contents()) == {*HOSTILE[:-1], r"bell\x07"}
    tab.get_by_role("button", name="Unfold all").click()
    expect(tab.locator(".tree")).to_contain_text(MARKUP)
    expect(tab.locator(".flame")).to_contain_text(MARKUP)
    for key in ("ArrowRight", "ArrowDown", "ArrowDown", *["ArrowLeft"] * len(HOSTILE)):  # to the first kernel
        tab.locator("canvas").press(key)
    expect(tab.locator("#timeline .facts")).to_contain_text(f"Op {MARKUP}")
    assert tab.locator("img").count() == 0 and tab.locator("script").count() == 2


def test_the_policy_stops_a_script_that_is_not_ours(browser, small, tmp_path):
    path = tmp_path / "page.html"
    path.write_bytes(page(report_of(small)).replace(b"<main>", b"<main><script>document.title = 'ran'</script>"))
    tab = browser.new_page(offline=True)
    tab.goto(path.as_uri())
    tab.locator("#tables").wait_for()
    assert tab.title() == "trace.json · Kinetoscope"
    tab.close()


def test_the_answer_shows_without_scripts(browser, samples, tmp_path):
    samples["trace"].save(tmp_path / "page.html")
    tab = browser.new_page(offline=True, java_script_enabled=False)
    tab.goto((tmp_path / "page.html").as_uri())
    plan, findings = (samples["trace"].table(name) for name in ("plan", "findings"))
    titles = list(dict.fromkeys([*plan["title"], *findings["title"]]))
    assert tab.locator(".findings h3").all_inner_texts() == titles
    assert tab.locator(".plan td.code").all_inner_texts() == ["", *plan["action"].fill_null(plan["code"])]
    assert "need JavaScript" in tab.locator("#status").inner_text()
    tab.close()


def test_a_new_table_sorts_by_value_filters_and_explains_itself(visit, small):
    report = report_of(small)
    table = table_of("novel", op=["a10", "a9", "b", None], gpu_us=[900.0, None, 2000.0, 10.0])
    view = opened(visit(page(report.changed(tables=report.tables | {"novel": table}))), "novel")
    expect(view.locator("td.number")).to_have_text(["900 µs", "–", "2.00 ms", "10.0 µs"])
    view.get_by_role("button", name="GPU").press("Enter")
    expect(first_column(view)).to_have_text(["b", "a10", "(none)", "a9"])
    view.get_by_role("button", name="GPU").press("Enter")
    expect(first_column(view)).to_have_text(["(none)", "a10", "b", "a9"])
    expect(view.locator("th[aria-sort=ascending]")).to_have_text("GPU")
    view.get_by_role("button", name="Op").click()
    view.get_by_role("searchbox").fill("A")
    expect(first_column(view)).to_have_text(["a9", "a10"])
    expect(view.locator("output")).to_have_text("2 rows that match, of 4")
    view.get_by_text("What the columns mean").click()
    expect(view.get_by_text("About gpu_us.")).to_be_visible()


def test_a_long_table_grows_on_request_and_says_what_it_lacks(visit, small):
    tab = visit(page(alone(report_of(small), table_of("query", calls=range(6000)))))
    view = opened(tab, "query")
    expect(view.locator(".warning")).to_contain_text("first 5,000 of 6,000 rows")
    view.get_by_role("button", name="Show more").click()
    expect(view.locator("tbody tr")).to_have_count(200)
    name, content = downloaded(tab, view)
    assert (name, len(content.splitlines())) == ("query_first_5000.csv", 5001)


def test_a_download_holds_no_formula(visit, hostile):
    tab = visit(page(report_of(hostile)))
    name, content = downloaded(tab, opened(tab, "ops"))
    rows = {row["op"]: float(row["self_gpu_us"]) for row in csv.DictReader(io.StringIO(content.decode("utf-8-sig")))}
    assert name == "ops.csv" and content.startswith(b"\xef\xbb\xbf")
    assert (rows["'=1+2"], rows["'@op"], rows["'+层 µ"]) == (29, 28, 27)


def test_a_finding_links_to_its_evidence(visit, samples):
    tab = visit(page(report_of(samples["trace"])))
    table = tab.locator(f"#table-{advice_of(report_of(samples['trace']))[0].evidence_table}")
    for _ in range(2):  # the second time, the address does not change
        tab.locator(".findings a").first.click()
        expect(table.locator("tbody tr").first).to_be_in_viewport()
        tab.keyboard.press("Enter")
        expect(table.locator("table")).to_be_hidden()


def test_the_module_tree_folds(visit, small):
    tab = visit(page(report_of(small)))
    tab.get_by_role("button", name="Fold all", exact=True).click()
    leaves = tab.locator(".tree tbody tr", has_text="mlp")
    expect(leaves).to_have_count(0)
    tab.get_by_role("button", name="layers.1").press("Enter")
    expect(leaves.locator("td.number")).to_have_text(["200 µs", "58.8%", "200 µs", "200 µs", "58.8%"])
    tab.keyboard.press("Enter")
    expect(leaves).to_have_count(0)


def test_the_timeline_zooms_pans_and_names_what_is_under_the_pointer(visit, small):
    tab = visit(page(report_of(small)))
    canvas, facts, shown = (tab.locator(f"#timeline {part}") for part in ("canvas", ".facts", "output"))
    width = canvas.bounding_box()["width"]

    def point(share):  # in the third lane, the GPU's
        canvas.hover(position={"x": width * share, "y": 162})

    point(550 / 2000)
    expect(facts).to_contain_text("gemm_kernelDuration 200 µsClass gemmOp aten::mmModule layers.1.mlp")
    pixel = f"(canvas) => [...canvas.getContext('2d').getImageData({width * 460 / 2000}, 151, 1, 1).data]"
    assert canvas.evaluate(pixel) == [0x33, 0x22, 0x88, 255]
    canvas.dblclick(position={"x": 0.1, "y": 5})
    expect(shown).to_have_text("500 µs of 2.00 ms")
    point(290 / 500)
    expect(facts).to_contain_text("add_kernel")
    point(0.9)
    tab.mouse.down()
    point(0.1)  # 400 µs later
    tab.mouse.up()
    point(290 / 500)
    expect(facts).to_contain_text("Start 0.68 ms")
    for key, text in (("+", "250 µs"), ("-", "500 µs"), ("0", "2.00 ms")):
        canvas.press(key)
        expect(shown).to_have_text(f"{text} of 2.00 ms")
    tab.get_by_role("button", name="Next longest gap").click()
    expect(facts).to_contain_text("Duration 350 µsCause host: the host was too slow to launch")
    expect(shown).to_have_text("1.40 ms of 2.00 ms")


def test_the_flame_graph_zooms_by_pointer_and_by_keys(visit, small):
    tab = visit(page(report_of(small)))
    graph, facts = tab.locator(".flame"), tab.locator("#flame .facts")
    first, second = (graph.get_by_title(f"layers.{layer}", exact=True) for layer in range(2))
    assert second.bounding_box()["width"] / first.bounding_box()["width"] == pytest.approx(440 / 240, rel=0.01)
    first.click()
    expect(second).to_have_count(0)
    assert first.bounding_box()["width"] == pytest.approx(graph.bounding_box()["width"])
    tab.mouse.move(0, 0)
    for key in ("Escape", "ArrowDown", "Enter"):
        graph.press(key)
    expect(facts).to_contain_text("layers.1Time per step 220 µsOf all 64.7%")
    expect(first).to_have_count(0)
    tab.get_by_role("button", name="CPU time").click()
    expect(graph.get_by_title("gemm_kernel")).to_have_count(0)
    expect(first).to_have_count(1)


def test_reports_of_one_table(visit, small, hostile):
    report = report_of(small)
    log = visit(page(stacked([report, report_of(hostile)], "summary")[0]))
    expect(first_column(log)).to_have_text(["trace.json", "$x^$ & 'y'.json"])
    huge = report.changed(summary=report.summary | {"model_flops": 10**21})
    summary = visit(page(huge.changed(tables={"summary": huge.table("summary")})))
    row = summary.locator("tr", has=summary.get_by_text("model_flops", exact=True))
    expect(row).to_contain_text("1,000,000 PFLOP")
    odd = table_of("query", day=[date(2020, 1, 2)], ratio=[float("nan")], nothing=[None], flag=[True])
    expect(visit(page(alone(report, odd))).locator("td")).to_have_text(["2020-01-02", "–", "–", "yes"])
    expect(visit(page(alone(report, report.tables["collectives"]))).locator("#tables")).to_contain_text("no such rows")


def test_traces_with_one_side_only(visit, tmp_path):
    cpu, gpu = cpu_trace(), TraceBuilder()
    gpu.kernel("lonely", 0, 5)
    for trace, code, measure in ((cpu, "no_gpu_events", "CPU time"), (gpu, "no_host_ops", "GPU time")):
        tab = visit(page(report_of(trace.load(tmp_path, f"{code}.json"))))
        expect(tab.locator("#overview")).to_contain_text(f"Warning ({code})")
        expect(tab.locator("#flame [aria-pressed]")).to_have_text([measure])
