"""The workbook, read back by openpyxl, and the workbook and CSV as LibreOffice opens them."""

import zipfile
from io import BytesIO

import openpyxl
import pytest

from analyze.model.errors import AnalyzeError
from analyze.model.notices import Notice
from analyze.render import xlsx
from analyze.render.charts import CHARTS
from analyze.render.xlsx import tables, workbook
from analyze.report.query import stacked
from tests.builders import TraceBuilder
from tests.render.made import (
    HOSTILE,
    PEAK_PLOTS,
    SERVING_PLOTS,
    alone,
    filled_tables,
    hostile_trace,
    report_of,
    table_of,
)

SHOWN = {*HOSTILE[:-1], r"bell\x07"}


def read(report):
    return openpyxl.load_workbook(BytesIO(workbook(report)))


def records(sheet):
    head, *rows = sheet.iter_rows()
    return [{title.value: cell for title, cell in zip(head, row, strict=True)} for row in rows]


def front(sheet):
    return {row[0]: row[1:] for row in sheet.values}


def live_cells(book):
    """LibreOffice saves a plain true or false as a formula."""
    cells = (cell for sheet in book for row in sheet.iter_rows() for cell in row)
    cells = (cell for cell in cells if cell.value not in ("=TRUE()", "=FALSE()"))
    return [cell.value for cell in cells if cell.data_type == "f" or (cell.hyperlink and cell.hyperlink.target)]


def test_a_table_has_real_numbers_units_a_frozen_header_and_a_filter(small):
    book = read(report_of(small))
    assert book.sheetnames == ["Summary", "Charts", *filled_tables(small)[1:], "Chart data", "Columns"]
    sheet = book["classes"]
    gemm = records(sheet)[0]
    assert (gemm["Class"].value, gemm["Launches"].value, gemm["GPU (µs)"].value) == ("gemm", 4, 600)
    assert (gemm["GPU share"].value, gemm["GPU share"].number_format) == (pytest.approx(600 / 680), "0.0%")
    assert (sheet.freeze_panes, sheet.auto_filter.ref) == ("A2", sheet.dimensions)
    assert {row["Kernel"].value: row["FLOPs"].value for row in records(book["kernels"])}["add_kernel"] is None
    assert ("classes", "GPU (µs)", "gpu_us", "Summed duration of its GPU events.") in set(book["Columns"].values)


def test_the_summary_has_the_warnings_notes_and_figures(small):
    report = report_of(small)
    changed = {"notes": ["A note."], "warnings": [Notice("odd", "Look out.")]}
    rows = front(read(report.changed(summary=report.summary | {"model_flops": 10**21}, **changed))["Summary"])
    assert {report.verdict, "A note.", "Warning (odd): Look out."} <= set(rows)
    assert (rows["Step (µs)"][0], rows["Model FLOPs"][0]) == (1000, 1e21) and "Rank" not in rows


def test_a_chart_draws_on_cells(small):
    book = read(report_of(small))
    sheet, _, cells = book["Charts"]._charts[small.plots.index("classes")].series[0].val.numRef.f.partition("!")
    assert [cell.value for (cell,) in book[sheet.strip("'")][cells.replace("$", "")]] == [300, 40]


@pytest.mark.parametrize(("kind", "as_cells"), [("trace", 2), ("whatif", 0), ("diff", 0), ("scaling", 0), ("ranks", 2)])
def test_every_kind_of_report_has_its_charts(samples, kind, as_cells):
    parts = zipfile.ZipFile(BytesIO(workbook(report_of(samples[kind])))).namelist()
    drawn = CHARTS[kind].keys() - {*SERVING_PLOTS, *PEAK_PLOTS, "stage_time", "stage_timeline"}
    assert sum(name.startswith("xl/charts/chart") for name in parts) == len(drawn) - as_cells


def test_a_roofline_dots_area_is_its_time(tmp_path):
    trace = TraceBuilder()
    for width, time in ((1024, 1600), (2048, 400), (4096, 100)):
        trace.run("aten::mm", "gemm_bf16", gpu=time, dims=[[1024, 1024], [1024, width]])
    (chart,) = (
        chart for chart in read(report_of(trace.load(tmp_path)))["Charts"]._charts if chart.tagname == "scatterChart"
    )
    assert [series.marker.size for series in chart.series if series.marker.symbol == "circle"] == [20, 10, 5]


def test_the_straggler_is_marked(many_ranks):
    book = read(report_of(many_ranks))
    labels = book["Charts"]._charts[0].series[-1].dLbls.dLbl
    assert [label.idx for label in labels if label.showVal] == [37]
    assert "37 ▼" in [cell.value for cell in book["Chart data"]["A"]]


def test_a_servers_workbook_charts_its_iterations_and_not_its_mfu(served):
    archive = zipfile.ZipFile(BytesIO(workbook(report_of(served))))
    drawn = "".join(archive.read(name).decode() for name in archive.namelist() if name.startswith("xl/charts/chart"))
    for title in ("Iteration time", "Decode time by batch size", "Parts of a decode"):
        assert title in drawn
    assert "MFU" not in drawn


def test_names_stay_text_and_private_names_stay_out(hostile):
    content = workbook(report_of(hostile).changed(title="=1+2", verdict="=A1"))
    book, archive = openpyxl.load_workbook(BytesIO(content)), zipfile.ZipFile(BytesIO(content))
    assert {row["Op"].value for row in records(book["ops"])} == SHOWN
    assert live_cells(book) == [] and book["Summary"]["A1"].value == "=1+2"
    assert not any(b"secret-" in archive.read(name) for name in archive.namelist())
    assert not book.properties.creator


def test_a_new_table_gets_a_valid_sheet_of_its_own(small):
    report = report_of(small)
    new = {name: table_of(name, calls=[7]) for name in ("charts", "a/b" + "c" * 40)}
    book = read(report.changed(tables=report.tables | new))
    assert book["charts (2)"]["A2"].value == book["a_b" + "c" * 28]["A2"].value == 7


def test_an_experiment_log_opens_on_its_rows(small, hostile):
    book = read(stacked([report_of(small), report_of(hostile)], "summary")[0])
    assert book.sheetnames == ["summary", "About", "Columns"]
    assert [row["Steps"].value for row in records(book.active)] == [2, 1]


@pytest.mark.parametrize("cells_in_memory", [0, 100])
def test_rows_past_the_limit_go_to_more_sheets(small, monkeypatch, cells_in_memory):
    monkeypatch.setattr(tables, "MOST_ROWS", 4)
    monkeypatch.setattr(xlsx, "_MOST_CELLS_IN_MEMORY", cells_in_memory)
    book = read(alone(report_of(small), table_of("query", op=list("abcdefghi"))))
    parts = ["".join(row["Op"].value for row in records(book[name])) for name in ("query", "query (2)", "query (3)")]
    assert parts == ["abcd", "efgh", "i"] and "Split over 3 sheets" in front(book["About"])["query"][1]


def test_text_past_the_limit_goes_to_more_columns(small):
    texts = ["x" * 40_000, "😀" * 17_000, "short", None]
    head, *rows = read(alone(report_of(small), table_of("query", name=texts, calls=range(4))))["query"].values
    assert head == ("Name", "Name (continued)", "Name (continued)", "Calls")
    assert ["".join(filter(None, row[:3])) or None for row in rows] == texts
    assert all(len(cell.encode("utf-16-le")) <= 2 * 32_767 for row in rows for cell in row[:3] if cell)


def test_too_many_columns_are_refused(small, monkeypatch):
    monkeypatch.setattr(tables, "MOST_COLUMNS", 1)
    with pytest.raises(AnalyzeError, match=r"needs 2 columns.*--format csv"):
        workbook(alone(report_of(small), table_of("query", a=[1], b=[2])))


def test_a_large_per_event_table_is_left_out_with_the_remedy(small, monkeypatch):
    monkeypatch.setattr(xlsx, "MOST_EVENT_ROWS", 7)
    report = report_of(small)
    book = read(report)
    assert "launches" not in book and "--table launches -o launches.xlsx" in front(book["Summary"])["launches"][1]
    assert len(records(read(report.changed(tables={"launches": report.tables["launches"]}))["launches"])) == 8


def test_libreoffice_keeps_the_workbooks_names_numbers_and_charts(hostile, libreoffice, tmp_path):
    hostile.save(tmp_path / "report.xlsx")
    book = openpyxl.load_workbook(libreoffice(tmp_path / "report.xlsx"))
    times = {row["Op"].value: row["Self GPU (µs)"].value for row in records(book["ops"])}
    assert set(times) == SHOWN and times["=1+2"] == 29 and live_cells(book) == []
    assert len(book["Charts"]._charts) == len(read(report_of(hostile))["Charts"]._charts) > 0


# The import options are the separator, the quote, UTF-8, the first line, column types and the language.
@pytest.mark.parametrize(("flags", "options"), [([], "44,34,76,1,,1033"), (["--decimal-comma"], "59,34,76,1,,1031")])
def test_libreoffice_reads_csv_as_numbers_and_text(run_analyze, libreoffice, tmp_path, flags, options):
    trace = hostile_trace()
    trace.run('a,b;"c"', gpu=1234.5)
    done = run_analyze(trace.write(tmp_path / "trace.json"), "--table", "ops", "-o", tmp_path / "ops.csv", *flags)
    assert done.returncode == 0, done.stderr
    book = openpyxl.load_workbook(libreoffice(tmp_path / "ops.csv", f"--infilter=CSV:{options}"))
    times = {row["op"].value: row["self_gpu_us"].value for row in records(book.active)}
    assert (times['a,b;"c"'], times["'=1+2"], times["'+层 µ"]) == (1234.5, 29, 27)
    assert len(times) == len(HOSTILE) + 1 and live_cells(book) == []
