"""Traces and reports for the renderers' tests."""

from io import BytesIO

import openpyxl
import polars as pl

from analyze.render.formats import Style, render, show
from analyze.render.screen import Screen
from analyze.report.model import Table
from analyze.report.schema import Column, TableSchema
from tests.builders import TraceBuilder

MARKUP = "</script><img src=x onerror=alert(1)><b>x</b>"
HOSTILE = (
    MARKUP,
    "=1+2",
    "@op",
    "+层 µ",
    r"$\frac{$ and $x$",
    "_hidden",
    "https://example.invalid/a",
    "<r>&</r>",
    "{=A1}",
    "bell\a",
)


def small_trace():
    """Two steps of 1,000 µs. In each, layer N runs a GEMM of 100 × (N + 1) µs and an add of 20 µs."""
    trace = TraceBuilder()
    for step in range(2):
        trace.step(step + 1, 1000 * step, 1000)
        for layer in range(2):
            at = 1000 * step + 400 * layer
            trace.range(f"module/layer/layers.{layer}", at + 10, 300)
            trace.range(f"module/mlp/layers.{layer}.mlp", at + 20, 50)
            trace.op("aten::mm", at + 30, 20, dims=[[1000, 1000], [1000, 1560]])
            trace.kernel("gemm_kernel", at + 50, 100 * (layer + 1), launch=at + 40)
            trace.op("aten::add", at + 260, 20, dims=[[8, 8], [8, 8]])
            trace.kernel("add_kernel", at + 280, 20, launch=at + 270)
    return trace


def cpu_trace():
    trace = small_trace()
    trace.header["deviceProperties"] = []
    trace.events = [event for event in trace.events if event["cat"] in ("cpu_op", "user_annotation")]
    return trace


def hostile_trace():
    trace = TraceBuilder(host_name="secret-host", traceName="/home/secret-user/trace.json")
    for layer, name in enumerate(HOSTILE):
        category = name.replace("/", "")
        with trace.inside(f"module/layer/layers.{layer}"), trace.inside(f"module/{category}/layers.{layer}.{name}"):
            trace.run(name, kernel=name, gpu=30 - layer, host=50)
    return trace


def report_of(result):
    return result._report


def filled_tables(result):
    """The names of those that have rows, other than the one for work in no range."""
    return [name for name in result.tables if result.table(name).height > (name == "ranges")]


def with_frames(report, **frames):
    tables = {name: Table(report.tables[name].schema, lambda frame=frame: frame) for name, frame in frames.items()}
    return report.changed(tables=report.tables | tables)


def with_rows(report, **tables):
    """Each table from tuples in the order of its columns, or from dicts. What a row lacks is null."""

    def frame(name, rows):
        schema = report.frame(name).schema
        rows = [row if isinstance(row, dict) else dict(zip(schema, row, strict=False)) for row in rows]
        return pl.DataFrame(rows, schema=schema)

    return with_frames(report, **{name: frame(name, rows) for name, rows in tables.items()})


def plan_row(code, step_us=None, saved_us=None, speedup=None, **more):
    """Its range is a tenth either way."""
    times = {"step_us": step_us, "saving_unprofiled_us": saved_us, "speedup": speedup, "batch_factor": 1.0}
    ends = {"step_low_us": step_us and 0.9 * step_us, "step_high_us": step_us and 1.1 * step_us}
    return {"code": code, "title": f"Title {code}", "fix": f"Repair {code}.", **times, **ends, **more}


def with_summary(report, **figures):
    return report.changed(summary=report.summary | figures)


def on_terminal(report, width=120, top=None):
    """The lines, with one space between columns."""
    return [" ".join(line.split()) for line in show(Screen(width), report, None, Style(top)).splitlines()]


def as_text(report, form, table=None):
    """What a format holds. For a workbook, its front sheet."""
    content = render(report, table and report.table(table), form, Style())
    if form != "xlsx":
        return content.decode()
    rows = openpyxl.load_workbook(BytesIO(content)).active.values
    return "\n".join(" | ".join(str(cell) for cell in row if cell) for row in rows)


def table_of(name, /, **columns):
    frame = pl.DataFrame(columns)
    described = tuple(Column(column, f"About {column}.") for column in columns)
    return Table(TableSchema(name, name.capitalize(), f"One of the {name}.", described), lambda: frame)


def alone(report, table):
    """What a renderer gets for several traces: one table, and nothing else."""
    return report.changed(verdict="", headline=[], notes=[], summary={}, tables={table.schema.name: table})


def opened(tab, name):
    table = tab.locator(f"#table-{name}")
    if table.get_attribute("open") is None:
        table.locator("> summary").click()
    table.locator("> div").wait_for()
    return table


def first_column(table):
    return table.locator("tbody tr > :first-child")


def downloaded(tab, table):
    with tab.expect_download() as waiting:
        table.get_by_role("button", name="Download CSV").click()
    return waiting.value.suggested_filename, waiting.value.path().read_bytes()


PEAK_PLOTS = ("peak_waterfall", "peak_changes")
SERVING_PLOTS = ("iteration_time", "decode_batches", "decode_parts")
