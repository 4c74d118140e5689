"""The report of `whatif` in every format."""

import csv
import io
import json

import openpyxl
import pytest
from playwright.sync_api import expect

from analyze.render import palette
from analyze.render.charts import charts
from analyze.render.html import page
from analyze.render.html.payload import Limits, payload
from analyze.render.listing import listing
from analyze.render.xlsx import workbook
from tests.render.made import MARKUP, as_text, cpu_trace, on_terminal, plan_row, report_of, with_rows, with_summary

GLOB = f"module:[red]{MARKUP}|*\x1b"


@pytest.fixture
def changed(small):
    """From 1,000 µs on the host to 600 µs, mostly on the GPU."""
    totals = [
        ("gpu", "optimizer", 0.0, 490.0, 490 / 600, 0.0, None),
        ("host", "optimizer", 200.0, 100.0, 100 / 600, 0.0, None),
        ("wait", "between_kernels", 0.0, 10.0, 10 / 600, 0.0, None),
        ("host", "dataloader", 800.0, 0.0, 0.0, 30.0, 400.0),
    ]
    changes = [("--gpu class:attention=0.5", 4.0, 120.0, 0.0, 60.0, "Its GPU time is multiplied by one half.")]
    plan = [plan_row("sync", 400.0, 200.0, 1.5)]
    path = [(side, what, None, *after, before) for side, what, before, *after in totals]
    report = with_rows(report_of(small.whatif(host={"all": 0.5})), critical_path=path, changes=changes, plan=plan)
    return with_summary(report, baseline_step_us=1000.0, predicted_step_us=600.0)


def test_the_path_reads_as_before_and_after_in_every_format(changed):
    headings = ["Side", "Activity", "Before", "After", "Share after", "Off path after", "Slack after"]
    assert f"| {' | '.join(headings)} |" in as_text(changed, "md")
    assert "| host | dataloader | 800 µs |  |  | 30.0 µs | 400 µs |" in as_text(changed, "md")
    (table,) = (table for table in payload(changed, Limits())["tables"] if table["name"] == "critical_path")
    assert [column["header"] for column in table["forms"][0]["columns"]][-5:] == [*headings[3:], "Before"]
    sheet = openpyxl.load_workbook(io.BytesIO(workbook(changed)))["critical_path"]
    assert next(sheet.values)[3::4] == ("After (µs)", "Before (µs)")


def test_an_effect_wraps_beside_its_change(changed):
    lines = on_terminal(changed, width=72)
    row = lines.index("--gpu class:attention=0.5 120 µs 60.0 µs Its GPU time is multiplied")
    assert lines[row + 1] == "by one half."


@pytest.mark.parametrize("form", ["text", "md", "html", "xlsx"])
def test_the_changes_come_first_and_the_plan_goes_on_from_them(changed, form):
    text = as_text(changed, form)
    marks = ["Predicted step", "class:attention=0.5", "What to do next", "After the changes", "1.50×"]
    places = [text.index(mark) for mark in marks]
    assert places == sorted(places) and "600 µs" in text[places[3] : places[4]]


@pytest.mark.parametrize(("estimate", "word"), [("rough", "roughly"), ("upper bound", "at best")])
def test_the_plan_is_no_surer_than_the_changes(changed, estimate, word):
    lines = on_terminal(with_summary(changed, estimate=estimate))
    assert {f"After the changes {word} 600 µs", f"1. sync {word} 400 µs 360 to 440 µs 200 µs 1.50×"} <= set(lines)


def test_the_chart_stacks_both_steps_in_colours_that_differ(changed):
    chart = charts(changed)["critical_path"]
    assert (chart.labels, chart.texts, chart.axis.unit) == (["before", "after"], ["1.00 ms", "600 µs"], "ms")
    assert {part.name: part.values for part in chart.series} == {
        "GPU: optimizer": [0, 0.49],
        "host: optimizer": [0.2, 0.1],
        "host: dataloader": [0.8, 0],
        "smaller activities": [0, 0.01],
    }
    colours = [part.colours[0] for part in chart.series]
    assert colours[0] == palette.CLASS["optimizer"] and len(set(colours)) == 4


def test_with_no_changes_there_is_no_before_and_after(small):
    report = report_of(small.whatif())
    text = as_text(report, "md")
    assert "| Per step |" in text and "After" not in text and "Changes" not in text
    assert charts(report)["critical_path"].labels == ["now"]


@pytest.mark.parametrize(
    ("has_gpu", "wishes"),
    [(True, {}), (True, {"fix": "dataloader"}), (True, {"device": "B200"}), (False, {"host": {"all": 0.5}})],
)
def test_every_format_is_written(small, tmp_path, has_gpu, wishes):
    result = (small if has_gpu else cpu_trace().load(tmp_path)).whatif(**wishes)
    for suffix in ("txt", "md", "json", "csv", "html", "xlsx"):
        result.save(tmp_path / f"whatif.{suffix}")
    result.save(f"{tmp_path}/folder/")
    tables = {f"{name}.csv" for name in ("summary", "changes", "critical_path", "plan")}
    assert {path.name for path in (tmp_path / "folder").iterdir()} - {"plan.png"} == {*tables, "critical_path.png"}


def test_the_listing_explains_its_tables():
    assert "analyze whatif --table changes" in listing("changes") and "unprofiled_us" in listing("critical_path")


def test_a_glob_stays_text(small, visit):
    report = report_of(small.whatif(gpu={GLOB: 0.5}))
    asked = f"--gpu {GLOB}=0.5"
    shown = asked.replace("\x1b", r"\x1b")
    assert any(line.startswith(shown) for line in on_terminal(report, width=200))
    markdown = as_text(report, "md")
    assert r"module:\[red\]&lt;/script&gt;" in markdown and "<img" not in markdown and "\x1b" not in markdown
    assert json.loads(as_text(report, "json"))["tables"]["changes"][0]["what"] == asked
    assert next(csv.DictReader(io.StringIO(as_text(report, "csv", "changes"))))["what"] == f"'{asked}"
    cell = openpyxl.load_workbook(io.BytesIO(workbook(report)))["changes"]["A2"]
    assert (cell.value, cell.data_type) == (shown, "s") and f"\n{shown} | " in as_text(report, "xlsx")
    tab = visit(page(report))
    expect(tab.locator(".changes td").first).to_have_text(shown)
    assert tab.locator("img").count() == 0


def test_module_names_on_the_path_stay_text(hostile):
    report = report_of(hostile.whatif(host={"all": 0.5}))
    assert r"bell\x07" in as_text(report, "text", "critical_path")
    markdown = as_text(report, "md", "critical_path")
    assert "&lt;img" in markdown and "<img" not in markdown and b"<img" not in page(report)
