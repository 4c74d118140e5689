"""Any way of writing the same events gives the same result."""

import bz2
import gzip
import json
import lzma
import random
import sys
from unittest import mock

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

import analyze
from analyze.link.linker import link
from analyze.model.options import Options
from analyze.names.interpret import interpret
from analyze.read.reader import read_trace
from analyze.render.data import report_json
from analyze.run.pipeline import TraceSource
from analyze.run.trace_report import trace_report
from tests.builders import SAMPLES, TraceBuilder, by, codes


def two_kernels():
    trace = TraceBuilder(distributedInfo={"rank": 3})
    trace.run("aten::mm", 'gemm "é" },{"ph": "X"}, {', gpu=7, dims=[[2, 3], [3, 4]])
    trace.run("aten::add", "add", gpu=2.125)
    return trace


def text(**options):
    return json.dumps(two_kernels().document(), **options)


def keys_last():
    document = two_kernels().document()
    return json.dumps({"traceEvents": document.pop("traceEvents"), **document})


LAYOUTS = {
    "one line": lambda: text(separators=(",", ":")).encode(),
    "sorted keys": lambda: text(indent=4, sort_keys=True).encode(),
    "header last": lambda: keys_last().encode(),
    "crlf": lambda: text(indent="\t").replace("\n", "\r\n").encode(),
    "utf-8 mark": lambda: text(ensure_ascii=False).encode("utf-8-sig"),
    "utf-16": lambda: text(ensure_ascii=False).encode("utf-16"),
    "utf-16 without mark": lambda: text(ensure_ascii=False).encode("utf-16-be"),
    "utf-32": lambda: text(ensure_ascii=False).encode("utf-32"),
    "utf-32 without mark": lambda: text(ensure_ascii=False).encode("utf-32-le"),
    "gzip": lambda: gzip.compress(text().encode()),
    "gzip in two members": lambda: gzip.compress(text().encode()[:300]) + gzip.compress(text().encode()[300:]),
    "xz": lambda: lzma.compress(text().encode()),
    "bzip2": lambda: bz2.compress(text().encode()),
    "zstd": lambda: zstandard.compress(text().encode()),
    "decoy key": lambda: ('{"mine": {"traceEvents": [1]}, ' + text()[1:]).encode(),
    "string ids": lambda: (
        text().replace('"correlation": 1', '"correlation": "1"').replace(": 100,", ': "100",').encode()
    ),
    "string times": lambda: text().replace('"ts": 1000004', '"ts": "1000004"').encode(),
    "exponents": lambda: text().replace('"ts": 1000004', '"ts": 1.000004e6').encode(),
    "old categories": lambda: (
        text()
        .replace('"cpu_op"', '"Operator"')
        .replace('"kernel"', '"Kernel"')
        .replace('"cuda_runtime"', '"Runtime"')
        .replace("Input Dims", "Input dims")
        .encode()
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout(tmp_path, layout):
    (tmp_path / "trace.json").write_bytes(LAYOUTS[layout]())
    result = analyze.load(tmp_path / "trace.json")
    assert by(result, "ops", "op", "self_gpu_us") == {"aten::mm": 7, "aten::add": 2.125}
    assert (result.summary["rank"], result.summary["gemm_flops"], result.summary["window_us"]) == (3, 48, 20)
    assert result.warnings == []


def test_bare_array(tmp_path):
    (tmp_path / "trace.json").write_text(json.dumps(two_kernels().events))
    assert analyze.load(tmp_path / "trace.json").summary["kernel_time_us"] == 9.125


def test_the_legacy_profiler_on_a_cpu(tmp_path):
    (tmp_path / "trace.json").write_text('[{"name":"mm","ph":"X","ts":0,"dur":4,"tid":1,"pid":"CPU functions"}]')
    assert by(analyze.load(tmp_path / "trace.json"), "ops", "op", "self_cpu_us") == {"mm": 4}


def test_begin_and_end_pairs(tmp_path):
    trace = two_kernels()
    trace.event("gpu_user_annotation", "not work", 3, 15, tid=7, pid=0)
    trace.events = [
        half
        for event in trace.events
        for half in (
            event | {"ph": "B", "dur": None},
            {"ph": "E", "pid": event["pid"], "tid": event["tid"], "ts": event["ts"] + event["dur"]},
        )
    ]
    assert by(trace.load(tmp_path), "ops", "op", "self_gpu_us") == {"aten::mm": 7, "aten::add": 2.125}


def test_epoch_times_keep_their_nanoseconds(tmp_path):
    kernel = '{"ph":"X","cat":"kernel","name":"k","pid":0,"tid":7,"ts":1712000000000000.%s,"dur":0.101}'
    (tmp_path / "trace.json").write_text(f"[{kernel % '001'},{kernel % '103'}]")
    summary = analyze.load(tmp_path / "trace.json").summary
    assert (summary["gpu_busy_us"], summary["gpu_idle_us"]) == (0.202, 0.001)


def test_devices_and_streams_come_from_labels_without_arguments(tmp_path):
    trace = TraceBuilder()
    trace.event("Kernel", "k", 0, 10, tid="stream 7", pid="1")
    trace.event("Kernel", "k", 5, 10, tid="stream 7", pid="2")
    assert by(trace.load(tmp_path), "devices", "device_id", "gpu_busy_us") == {1: 10, 2: 10}


def test_unknown_categories_are_counted(tmp_path):
    trace = two_kernels()
    trace.event("novel", "x", 0, 1)
    result = trace.load(tmp_path)
    assert codes(result) == ["unknown_events"]
    assert "1 novel" in result.warnings[0]["message"]


def reported(path, **reading):
    linked = link(interpret(read_trace(path, **reading)), [], None)
    with mock.patch.object(TraceSource, "_read", return_value=linked):
        return report_json(trace_report(TraceSource(path, Options(), use_cache=False), "trace"))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(chunk_bytes=st.integers(1, 1500), layout=st.sampled_from(sorted(LAYOUTS)))
def test_chunk_size_and_layout_change_nothing(tmp_path_factory, chunk_bytes, layout):
    folder = tmp_path_factory.mktemp("layout")
    (folder / "other.json").write_bytes(LAYOUTS[layout]())
    assert reported(folder / "other.json", chunk_bytes=chunk_bytes, jobs=1) == reported(
        two_kernels().write(folder / "a")
    )


@settings(max_examples=3, deadline=None, derandomize=True)
@given(seed=st.integers())
def test_event_order_changes_nothing(tmp_path_factory, seed):
    sample = SAMPLES / "moe_grouped.pt.trace.json.gz"
    document = json.loads(gzip.decompress(sample.read_bytes()))
    random.Random(seed).shuffle(document["traceEvents"])
    path = tmp_path_factory.mktemp("order") / "trace.json"
    path.write_text(json.dumps(document))
    assert reported(path) == reported(sample)


@pytest.mark.parametrize("python", [sys.executable, "no such program"])
def test_workers_read_what_one_process_reads(monkeypatch, python):
    monkeypatch.setattr(sys, "executable", python)
    sample = SAMPLES / "generate_stacks.pt.trace.json.gz"
    assert reported(sample, chunk_bytes=50_000, jobs=2) == reported(sample, jobs=1)
