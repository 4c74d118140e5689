"""Empty tables, and columns that are zero or unknown throughout, are for programs alone."""

from io import BytesIO

import openpyxl
import pytest

import analyze
from analyze.render.html.payload import Limits, payload
from analyze.render.xlsx import workbook
from analyze.report.sql import sql
from tests.builders import TraceBuilder
from tests.compare.jobs import MadeJob
from tests.render.made import alone, as_text, cpu_trace, report_of, table_of


@pytest.fixture
def on_cpu(tmp_path):
    return report_of(cpu_trace().load(tmp_path))


def test_the_page_and_the_workbook_have_no_empty_table(on_cpu):
    on_page = {table["name"] for table in payload(on_cpu, Limits())["tables"]}
    for names in (on_page, set(openpyxl.load_workbook(BytesIO(workbook(on_cpu))).sheetnames)):
        assert {"ops", "layers"} <= names and names.isdisjoint({"kernels", "launches", "ranges"})
    assert '"kernels":[]' in as_text(on_cpu, "json")


def test_people_see_only_the_columns_that_hold_something_and_programs_all(on_cpu):
    assert as_text(on_cpu, "md", "classes").count("| Class | Self CPU |\n") == 1
    (sheet,) = (table["forms"][0] for table in payload(on_cpu, Limits())["tables"] if table["name"] == "classes")
    assert [column["name"] for column in sheet["columns"]] == ["class", "self_cpu_us"]
    assert sheet["csv"][0].startswith("class,launches,gpu_us,")
    assert next(openpyxl.load_workbook(BytesIO(workbook(on_cpu)))["classes"].values)[:2] == ("Class", "Launches")


def test_rank_0_is_a_name_and_no_amount(tmp_path):
    job = MadeJob(2).data_parallel(*[[2000, 1000]] * 3)
    text = as_text(report_of(analyze.ranks(job.write(tmp_path))), "md")
    assert "| Cost | Rank |" in text and "| Waits for |" in text and "Cycle" not in text


def test_a_summary_keeps_its_zeros(on_cpu):
    text = as_text(on_cpu, "md", "summary")
    assert "| gpu_events | 0 |" in text and "| rank |" not in text


def test_the_first_column_stays_and_so_do_all_that_a_query_asks_for(on_cpu):
    report = alone(on_cpu, table_of("things", op=[None, None], calls=[0, 0], dur_us=[0, 5]))
    assert as_text(report, "md", "things").startswith("| Op | Duration |\n")
    report = alone(on_cpu, sql(on_cpu, "SELECT op, launches FROM ops"))
    assert as_text(report, "md", "query").startswith("| Op | Launches |\n")


def test_the_table_that_a_chart_links_to_is_on_the_page(tmp_path):
    trace = TraceBuilder()
    trace.run("aten::mm")
    trace.memory(3, 400, 400, address=1)
    page = payload(report_of(trace.load(tmp_path)), Limits())
    linked = {chart["chart"].table for chart in page["charts"]}
    assert "memory_holders" in linked and linked <= {table["name"] for table in page["tables"]}
