"""What goes into the page, and how it is kept small."""

import base64
import gzip
import json
import re

import numpy as np
import polars as pl

from analyze.render import html
from analyze.render.html.payload import Limits, payload
from tests.builders import TraceBuilder
from tests.render.made import alone, report_of, table_of, with_frames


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
        == "The page holds the first 1,000 of 1,000,000 rows; --table launches --format csv has all."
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
