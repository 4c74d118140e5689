"""Memory in the text, the charts, the page and the workbook."""

from io import BytesIO

import openpyxl
import pytest
from playwright.sync_api import expect

from analyze.render import palette
from analyze.render.advice import advice_of
from analyze.render.charts import charts, featured_charts
from analyze.render.formats import Style, show
from analyze.render.html import page
from analyze.render.html.payload import Limits, payload
from analyze.render.screen import Screen
from analyze.render.xlsx import workbook
from tests.builders import EPOCH
from tests.compare.holding import MIB, failure, holding, only_failure
from tests.render.made import MARKUP, as_text, on_terminal, plan_row, report_of, with_rows, with_summary

FORMS = ("text", "md", "html", "xlsx")
TITLES = ("Memory by kind", "Largest holders of memory", "The GPU's memory")


def finding(code, alone_us=None, saved=None, cost_us=None):
    texts = {"code": code, "title": f"Title {code}", "evidence": f"Seen {code}.", "fix": f"Repair {code}."}
    return texts | {"saving_unprofiled_us": alone_us, "saving_bytes": saved and saved * MIB, "cost_us": cost_us}


def stage(code, peak, step_us=None, saved_us=None, speedup=None, cost_us=None):
    return plan_row(code, step_us, saved_us, speedup, cost_us=cost_us, peak_bytes=peak * MIB, action=code)


@pytest.fixture
def died(held):
    """It needed 900 MiB. Two fixes make it fit, and a third speeds it up."""
    plan = [
        stage("kept_gradients", 800, 800.0, 0.0, 1.0, 0.0),
        stage("checkpointing", 500, 1000.0, -200.0, 0.8, 200.0),
        stage("sync", 500, 400.0, 600.0, 2.0),
    ]
    findings = [
        finding("out_of_memory"),
        finding("checkpointing", -200.0, 300, 200.0),
        finding("kept_gradients", 0.0, 100, 0.0),
        finding("smaller_batch", None, 450),
        finding("sync", 400.0, 1),
        finding("launch_bound", 80.0, -200),
    ]
    report = with_rows(report_of(held), plan=plan, findings=findings)
    return with_summary(report, ran_out_of_memory=True, needed_bytes=900 * MIB, estimated_step_us=800.0)


@pytest.fixture
def untimed(tmp_path):
    plan, findings = [stage("smaller_batch", 1024)], [finding("out_of_memory"), finding("smaller_batch", None, 2048)]
    report = with_rows(report_of(only_failure().load(tmp_path)), plan=plan, findings=findings)
    return with_summary(report, needed_bytes=3072 * MIB)


def brief(report):
    return show(Screen(120), report, None, Style(is_brief=True)).splitlines()


def test_the_plan_has_each_rows_peak_and_a_cost_as_a_cost(died):
    assert (
        "| Change | Action | Step | Likely | Saving | Cost | Speed-up | Peak |\n"
        "| --- | --- | ---: | ---: | ---: | ---: | ---: | ---: |\n"
        "| Now: it does not fit |  | 800 µs |  |  |  |  | 900 MiB |\n"
        "| 1. Repair kept_gradients. | kept_gradients | 800 µs | 720 to 880 µs |  | none |  | 800 MiB |\n"
        "| 2. Repair checkpointing. | checkpointing | 1.00 ms | 900 µs to 1.10 ms |  | 200 µs |  | 500 MiB |\n"
        "| 3. Repair sync. | sync | 400 µs | 360 to 440 µs | 600 µs |  | 2.00× | 500 MiB |\n"
    ) in as_text(died, "md")
    assert "Repair checkpointing. Likely: 900 µs to 1.10 ms. Cost: 200 µs. Peak: 500 MiB." in as_text(died, "xlsx")
    assert charts(died)["plan"].texts[2:] == ["1.00 ms · peak 500 MiB", "400 µs · 2.00×"]
    assert charts(died)["plan"].texts[0] == "800 µs · peak 900 MiB"


def test_a_plan_that_fits_starts_from_the_traced_peak(held):
    report = with_rows(report_of(held), plan=[stage("sync", 600, 400.0, 400.0, 2.0)], findings=[])
    lines = on_terminal(with_summary(report, estimated_step_us=800.0))
    assert {"Now 800 µs 510 MiB", "1. sync 400 µs 360 to 440 µs 400 µs 2.00× 600 MiB"} <= set(lines)


def test_the_failure_and_the_ways_to_fit_come_before_time(died):
    assert [(advice.place, advice.code, advice.saving) for advice in advice_of(died)] == [
        (None, "out_of_memory", ""),
        (1, "kept_gradients", "about 100 MiB less at the peak; costs no time"),
        (2, "checkpointing", "about 300 MiB less at the peak; costs about 200 µs a step (25%)"),
        (None, "smaller_batch", "about 450 MiB less at the peak; its cost in time is unknown"),
        (3, "sync", "about 400 µs a step alone (50%)"),
        (
            None,
            "launch_bound",
            "about 80.0 µs a step alone (10%); an alternative to the plan's fixes; about 200 MiB more at the peak",
        ),
    ]
    assert [line.strip() for line in brief(died) if "Repair" in line] == [
        "1. Repair kept_gradients.",
        "2. Repair checkpointing.",
        "3. Repair sync.",
        "Repair out_of_memory.",
    ]


def test_growth_leads_the_planned_fixes_and_other_savings_of_memory_follow_them(held):
    findings = [finding("memory_growth", 0.0, None, 0.0), finding("full_logits", 0.0, 9, 1.0), finding("sync", 400.0)]
    report = with_rows(report_of(held), plan=[stage("sync", 510, 400.0, 400.0, 2.0)], findings=findings)
    assert [advice.code for advice in advice_of(report)] == ["memory_growth", "sync", "full_logits"]
    assert " - Title memory_growth" in brief(report) and set(TITLES[:2]) <= set(brief(report))


def test_the_brief_report_has_memory_only_near_the_limit_and_the_full_one_always(held, small):
    report = with_rows(report_of(held), findings=[])
    roomy, tight = (brief(with_summary(report, memory_limit_bytes=limit * MIB)) for limit in (640, 630))
    assert not set(TITLES) & set(roomy) and set(TITLES) & set(tight) == set(TITLES[:2])
    assert any(line.startswith("Critical path") for line in tight)
    full = on_terminal(report)
    assert {*TITLES, "activations 400 MiB 78.4% 400 MiB", "Use Size Share Meaning"} <= set(full)
    assert not set(TITLES) & set(on_terminal(report_of(small)))


@pytest.mark.parametrize("facts", [{"failing": 1500}, {"out_of_memory": failure(40)}])
def test_for_a_job_that_died_memory_comes_before_time(tmp_path, facts):
    report = report_of(holding(**facts).load(tmp_path))
    text = as_text(report, "text")
    assert text.index(TITLES[0]) < text.index(TITLES[2]) < text.index("Critical path")
    assert next(iter(featured_charts(report))) == "memory_step"


@pytest.mark.parametrize("form", FORMS)
def test_with_no_step_the_plan_and_findings_are_shown_without_times(untimed, form):
    text = as_text(untimed, form)
    marks = ["Out of memory", "estimates for the peak", "3 GiB", "1 GiB", "Repair out_of_memory.", "2 GiB less"]
    assert all(mark in text for mark in marks) and text.index(marks[4]) < text.index(marks[5])
    assert not any(word in text for word in ("Speed-up", "Try any combination", "none yet"))


def test_a_file_with_only_the_failure_has_nothing_over_time(untimed, tmp_path):
    assert "Other ranges" not in on_terminal(untimed) and not payload(untimed, Limits())["flames"]
    plan = charts(untimed)["plan"]
    assert (plan.axis.unit, plan.series[0].values) == ("GiB", [3, 1])
    only_failure().load(tmp_path).save(f"{tmp_path}/out/")
    assert {path.stem for path in (tmp_path / "out").glob("*.png")} - {"plan"} == {"memory_peak"}


def test_a_change_of_whatif_shows_its_bytes(held):
    change = {"what": "--apply checkpointing", "saving_unprofiled_us": -9.0, "effect": "Again.", "saving_bytes": MIB}
    report = with_rows(report_of(held.whatif(host={"all": 0.5})), changes=[change])
    assert "| Memory saved | Effect |" in as_text(report, "md") and "| 1 MiB | Again. |" in as_text(report, "md")
    assert "Memory saved: 1 MiB. Again." in as_text(report, "xlsx")


def test_the_step_is_stacked_by_kind_and_keeps_a_short_peak(held):
    """Its events run from 100 to 900, so a slice is 4 µs. The peak is at 500."""
    chart = charts(report_of(held))["memory_step"]
    levels = {part.name: part.values for part in chart.series}
    assert {name: values[100] for name, values in levels.items()} == {
        "parameters": 100,
        "activations": 400,
        "temporaries": 10,
    }
    assert (levels["activations"][10], levels["activations"][50], levels["activations"][-1]) == (200, 400, 0)
    assert [part.colours[0] for part in chart.series] == [palette.MEMORY[name] for name in levels]
    assert (chart.pin.text, chart.pin.x, chart.pin.y, chart.pin.rise) == ("peak 510 MiB", 402, 510, 0)
    assert [(band.name, band.start) for band in chart.bands] == [("forward", 0), ("backward", 400), ("optimizer", 700)]
    assert [(curve.name, set(curve.y)) for curve in chart.curves] == [("reserved", {2000})]


def test_a_long_time_without_memory_events_gets_no_phase(tmp_path):
    """Each update starts 5 ms later."""
    trace = holding()
    for event in trace.events:
        event["ts"] += 5000 * ((event["ts"] - EPOCH + 250) // 1000)
        event["dur"] += 5000 * event["name"].startswith("ProfilerStep")
    bands = charts(report_of(trace.load(tmp_path)))["memory_step"].bands
    assert [band.name for band in bands] == ["forward", "backward", "", "optimizer"]
    assert bands[2].end - bands[2].start > 5


def test_the_step_that_failed_has_the_request_and_the_limit(tmp_path):
    result = holding(failing=1148, allowed=2020).load(tmp_path)
    chart = charts(report_of(result))["memory_step"]
    assert (chart.y.unit, chart.pin.y + chart.pin.rise) == ("GiB", 2)
    assert chart.pin.text == "900 MiB in use, 1.12 GiB more failed"
    assert (chart.curves[-1].name, chart.curves[-1].y[0]) == ("limit, about 1.97 GiB", 2020 / 1024)
    axes = result.plot("memory_step").axes[0]
    assert axes.get_ylim()[1] > 2 and chart.pin.text in [text.get_text() for text in axes.texts]


def test_a_failure_after_the_trace_is_not_drawn_into_a_traced_step(tmp_path):
    chart = charts(report_of(holding(out_of_memory=failure(40)).load(tmp_path)))["memory_step"]
    assert (chart.pin.text, chart.pin.rise) == ("at most 510 MiB", 0) and "The job's peak is 1.86 GiB." in chart.note


def test_holders_are_like_modules_stacked_by_kind(tmp_path):
    chart = charts(report_of(only_failure().load(tmp_path)))["memory_peak"]
    assert (chart.title, chart.labels) == ("Largest holders of GPU memory when it ran out", ["layers.N.mlp"])
    assert {part.name: part.values[0] * 1024 for part in chart.series} == {"parameters": 100, "activations": 1800}


def test_a_holder_outside_modules_has_its_shape_if_it_has_mostly_one(held):
    rows = [("aten::to", "fp32[4,8]", 950), ("aten::to", "fp32[4]", 50), ("aten::add", "a", 60), ("aten::add", "b", 40)]
    holders = [
        {"kind": "activations", "holder": holder, "shape": shape, "live_bytes": live, "is_inferred": False}
        for holder, shape, live in rows
    ]
    chart = charts(with_rows(report_of(held), memory_holders=holders))["memory_peak"]
    assert chart.labels == ["aten::to fp32[4,8]", "aten::add"]


def test_a_diff_goes_from_peak_to_peak(grown):
    drawn = charts(report_of(grown))
    assert drawn["peak_waterfall"].labels == ["base peak", "activations", "new peak"]
    assert drawn["peak_waterfall"].series[0].values == [510, 200, 710]
    assert (drawn["peak_changes"].labels, drawn["peak_changes"].texts) == (["layers.N.mlp: activations"], ["+200 MiB"])


def test_the_workbook_has_a_sheet_with_the_tables_and_a_stacked_chart(held, small):
    book = openpyxl.load_workbook(BytesIO(workbook(report_of(held))))
    rows = [row[:2] for row in book["Memory"].values]
    assert {*((title, None) for title in TITLES), ("Kind", "At peak (MiB)"), ("cached", 1490)} <= set(rows)
    area = book["Memory"]._charts[0]
    sheet, _, cells = area.series[1].val.numRef.f.partition("!")
    assert (area.tagname, area.grouping) == ("areaChart", "stacked")
    assert max(cell.value for (cell,) in book[sheet.strip("'")][cells.replace("$", "")]) == 400
    assert "Memory" not in openpyxl.load_workbook(BytesIO(workbook(report_of(small)))).sheetnames


def test_a_modules_name_stays_text(tmp_path, visit):
    report = report_of(only_failure(module=f"={MARKUP}\x1b.{{}}").load(tmp_path))
    assert "\x1b" not in as_text(report, "text") and "<img" not in as_text(report, "md")
    cells = [cell for row in openpyxl.load_workbook(BytesIO(workbook(report)))["Memory"].iter_rows() for cell in row]
    assert {cell.data_type for cell in cells if "onerror" in str(cell.value)} == {"s"}
    expect(visit(page(report)).locator("main img")).to_have_count(0)


def test_the_page_draws_the_step_and_reads_it_out(visit, held):
    tab = visit(page(report_of(held)))
    plot = tab.locator("#plot-memory_step")
    expect(plot.locator("polygon")).to_have_count(3)
    assert {"forward", "backward", "optimizer", "peak 510 MiB"} <= set(plot.locator("text").all_text_contents())
    readout = plot.locator(".readout")
    readout.hover(position={"x": readout.bounding_box()["width"] / 4, "y": 20})
    assert readout.text_content().endswith("forward\ntemporaries: 0 MiB\nactivations: 400 MiB\nparameters: 100 MiB")


def test_the_tree_has_each_modules_memory(visit, held, small):
    tree = visit(page(report_of(held))).locator(".tree")
    expect(tree.locator("thead th").last).to_have_text("At peak")
    expect(tree.locator("tr", has_text="layers.0.mlp").locator("td").last).to_have_text("250 MiB")
    assert not payload(report_of(small), Limits())["trees"][0]["hasMemory"]
