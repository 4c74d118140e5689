"""What goes into the page, and how it is kept small."""

import base64
import gzip
import json
import re

import numpy as np
import polars as pl
import pytest

from analyze.render import html
from analyze.render.html.payload import Limits, payload
from analyze.report.model import Table
from analyze.report.query import sorted_by, stacked
from tests.builders import TraceBuilder
from tests.render.made import alone, report_of, small_trace, table_of, with_frames, with_rows


def unpacked(page):
    packed = re.search(rb'<script id="data"[^>]*>(.*?)</script>', page)[1]
    return json.loads(gzip.decompress(base64.b64decode(packed)))


def test_merging_short_events_keeps_their_time_and_number(tmp_path):
    trace = TraceBuilder()
    for index in range(200):
        trace.run("aten::add", kernel="long" if index == 70 else "short", gpu=40 if index == 70 else 2, host=50)
    timeline = payload(report_of(trace.load(tmp_path)), Limits(spans=300))["timeline"]
    (kernels,) = (lane for lane in timeline["lanes"] if lane["side"] == "gpu")
    assert (sum(kernels["count"]), sum(kernels["busy"])) == (200, 438_000)
    assert len(kernels["count"]) < 200 and sum(len(lane["count"]) for lane in timeline["lanes"]) <= 300
    assert "are summed in slices" in timeline["note"]
    merged = [
        timeline["looks"][look] for look, count in zip(kernels["look"], kernels["count"], strict=True) if count > 1
    ]
    assert merged and all(look["facts"] == [("Class", "elementwise")] for look in merged)


def test_quiet_streams_share_a_lane(tmp_path):
    trace = TraceBuilder()
    for stream in range(9):
        trace.kernel("k", 100 * stream + 5, 10 + stream, launch=100 * stream, stream=stream)
    lanes = payload(report_of(trace.load(tmp_path)), Limits())["timeline"]["lanes"]
    busy = {lane["label"]: sum(lane["busy"]) for lane in lanes if lane["side"] == "gpu"}
    assert len(busy) == 7 and busy["GPU 0 other"] == 33_000 and busy["GPU 0 stream 8"] == 18_000


def test_a_trimmed_tree_keeps_the_parents_of_what_it_shows(small):
    tree = payload(report_of(small), Limits(modules=3))["trees"][0]
    nodes = [(node["path"], node["parent"], node["total"]) for node in tree["nodes"]]
    assert nodes == [("layers.0", None, 120), ("layers.1", None, 220), ("layers.1.mlp", 1, 200)]
    assert "The quickest are left out (1 row)" in tree["note"]


def sheet_of(report, name, limits=None):
    (table,) = (table for table in payload(report, limits or Limits())["tables"] if table["name"] == name)
    return table["forms"][0]


def names_of(sheet):
    return [column["name"] for column in sheet["columns"][: sheet["nameColumns"]]]


def test_trimmed_stacks_are_the_costliest_on_either_side(small):
    stacks = [("a", 1.0, 1.0), ("b", 30.0, 0.0), ("c", 0.0, 8.0), ("d", 60.0, 0.0), ("e", 9.0, 1.0)]
    sheet = sheet_of(with_rows(report_of(small), flame=stacks), "flame", Limits(event_rows=3))
    assert sheet["columns"][0]["texts"] == ["d", "b", "c"]
    assert "costliest 3 of 5 rows, with 90.0% of the GPU time and 80.0% of the CPU time" in sheet["note"]


def test_trimmed_events_are_the_longest_and_not_the_latest(small):
    sheet = sheet_of(report_of(small), "launches", Limits(event_rows=2))
    starts = next(column["texts"] for column in sheet["columns"] if column["name"] == "start_us")
    assert starts == ["0.450 ms", "1.450 ms"]  # the GEMMs of 200 µs


def test_an_order_that_was_asked_for_decides_what_is_trimmed(small):
    columns = {"op": ["a", "b", "c"], "calls": [2, 3, 1], "gpu_us": [5.0, 1.0, 9.0]}
    for table, kept in (
        (table_of("ops", **columns), ["c", "a"]),
        (sorted_by(table_of("ops", **columns), "calls"), ["b", "a"]),
        (table_of("query", **columns), ["a", "b"]),
    ):
        sheet = sheet_of(alone(report_of(small), table), table.schema.name, Limits(rows=2))
        assert sheet["columns"][0]["texts"] == kept


@pytest.mark.parametrize(
    ("columns", "names"),
    [
        ({"group": ["class"] * 3 + ["step"], "name": list("aabc"), "size": [1, 2, 1, 1]}, ["name", "size"]),
        ({"group": ["class", "category"], "name": ["attention"] * 2}, ["group"]),
        ({"op": list("aab"), "shapes": list("xyz"), "class": list("pqr")}, ["op", "shapes"]),
        ({"kernel": list("aab"), "step": [1, 2, 2], "start_us": [1.0, 2.0, 3.0]}, ["kernel", "step"]),
        ({"kernel": list("aaab"), "step": [1, 2, 2, 2], "start_us": [1.0, 2.0, 3.0, 4.0]}, ["kernel", "start_us"]),
        ({"calls": [1, 2], "trace": ["monday", "tuesday"], "change": [None, "slower"]}, ["trace"]),
        ({"stage": [0, 1], "ranks": ["0, 1", "2, 3"]}, ["stage"]),
        ({"calls": [1, 2], "gpu_us": [1.0, 2.0]}, ["calls"]),
    ],
)
def test_a_row_is_named_by_the_columns_that_tell_it_from_the_others(small, columns, names):
    assert names_of(sheet_of(alone(report_of(small), table_of("novel", **columns)), "novel")) == names


def test_the_samples_rows_have_names_of_their_own(samples, small, hostile):
    several, _ = stacked([report_of(small), report_of(hostile)], "ops")
    assert names_of(sheet_of(several, "ops")) == ["trace", "op"]
    for result in samples.values():
        for table in payload(report_of(result), Limits())["tables"]:
            sheet = table["forms"][0]
            names = set(zip(*(column["texts"] for column in sheet["columns"][: sheet["nameColumns"]]), strict=True))
            assert len(names) >= 0.8 * sheet["held"], table["name"]  # some rows need more than three columns


def test_a_step_ends_before_what_follows_the_last(tmp_path):
    trace = small_trace()
    trace.kernel("late", 2500, 100, launch=2400)
    timeline = payload(report_of(trace.load(tmp_path)), Limits())["timeline"]
    assert (timeline["steps"], timeline["window"]) == ([(1, 0, 1_000_000), (2, 1_000_000, 2_000_000)], 2_600_000)


def test_the_tree_says_when_its_peak_is_not_the_traces(small):
    report = report_of(small)
    whole = report.table("modules")
    held = [whole.frame.with_columns(self_at_peak_bytes=size) for size in (1024, 256)]  # in each of four modules
    table = Table(whole.schema, lambda: held[0], Table(whole.schema, lambda: held[1]))
    in_steps, in_all = payload(report.changed(tables=report.tables | {"modules": table}), Limits())["trees"]
    assert "1 KiB at the peak of GPU memory in whole steps; the trace's peak is higher." in in_steps["note"]
    assert in_all["note"].endswith("4 KiB at the peak of GPU memory.")


def test_a_million_launches_fit(small):
    report, random, count = report_of(small), np.random.default_rng(0), 1_000_000
    launches = report.frame("launches").head(1).select(pl.exclude("start_us", "dur_us"))
    times = pl.DataFrame({"start_us": np.sort(random.uniform(0, 1e8, count)), "dur_us": random.uniform(1, 90, count)})
    large = with_frames(report, launches=times.join(launches, how="cross").select(report.frame("launches").columns))
    page = html.page(large.changed(summary=report.summary | {"window_us": 1e8}))
    data = unpacked(page)
    assert len(page) < 5e6
    assert sum(sum(lane["count"]) for lane in data["timeline"]["lanes"] if lane["side"] == "gpu") == count
    (table,) = (table for table in data["tables"] if table["name"] == "launches")
    assert (
        table["forms"][0]["note"]
        == "The page holds the costliest 1,000 of 1,000,000 rows; `--table launches --format csv` has all."
    )


def test_limits_shrink_until_the_page_fits(small):
    random = np.random.default_rng(0)
    page = html.page(alone(report_of(small), table_of("noise", text=[random.bytes(500).hex() for _ in range(5000)])))
    assert len(page) < 5e6 and "first 2,500 of 5,000 rows" in unpacked(page)["tables"][0]["forms"][0]["note"]


def test_the_page_names_no_host_user_or_folder_and_is_the_same_each_time(hostile, tmp_path_factory):
    page = html.page(report_of(hostile))
    everything = page.decode() + json.dumps(unpacked(page))
    assert "secret-" not in everything and str(tmp_path_factory.getbasetemp()) not in everything
    assert page == html.page(report_of(hostile))
