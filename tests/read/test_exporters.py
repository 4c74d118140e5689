"""What other exporters and rewriting tools spell differently."""

import json

import pytest

import analyze
from analyze.read.reader import read_trace
from tests.builders import TraceBuilder, codes, linked


@pytest.mark.parametrize(
    ("kinds", "name", "direction", "is_pageable"),
    [
        (("HtoD", "pageable", "device"), "Memcpy HtoD (Pageable -> Device)", "host_to_device", True),
        (("HtoD", "pinned", "device"), "Memcpy HtoD (Pinned -> Device)", "host_to_device", False),
        (("DtoH", "device", "pageable"), "Memcpy DtoH (Device -> Pageable)", "device_to_host", True),
        (("PtoP", "device", "device_static"), "Memcpy PtoP (Device -> Device Static)", "peer", False),
        ((9, "pinned", 11), "Memcpy 9 (Pinned -> 11)", None, False),  # numbers that torch has no name for
    ],
)
def test_cuspy_keeps_a_copys_direction_in_its_arguments(tmp_path, kinds, name, direction, is_pageable):
    trace = TraceBuilder()
    args = dict(zip(("copy kind", "src kind", "dst kind"), kinds, strict=True))
    trace.kernel("Memcpy", 5, 10, launch=0, cat="gpu_memcpy", **args)
    launches = linked(trace.write(tmp_path / "trace.json")).launches
    assert launches.select("name", "direction", "is_pageable").rows() == [(name, direction, is_pageable)]


def test_merge_labels_a_copy_from_cuspy(tmp_path, run_analyze):
    trace = TraceBuilder()
    trace.step(4, 0, 20)
    trace.kernel("Memcpy", 5, 10, launch=1, cat="gpu_memcpy", **{"copy kind": "HtoD", "src kind": "pinned"})
    run_analyze("merge", trace.write(tmp_path / "trace.json"), "-o", tmp_path / "merged.json")
    assert json.loads((tmp_path / "merged.json").read_text())["traceEvents"][-1]["args"]["step"] == 4


def test_a_replayed_kernel_is_on_the_stream_that_it_ran_on(tmp_path):
    trace = TraceBuilder()
    replay = {"correlation": trace.call("cudaGraphLaunch", 0), "graph id": 1, "graph node id": 1}
    trace.kernel("moved", 5, 10, stream=7, original_stream=20, **replay)
    trace.kernel("moved_from_the_default", 6, 10, stream=7, original_stream=0, **replay)
    trace.kernel("annotated", 7, 10, stream=21, **replay)["args"]["stream"] = 61
    assert read_trace(trace.write(tmp_path / "trace.json")).gpu["stream"].to_list() == [20, 0, 21]


def test_whole_numbers_written_as_floats(tmp_path):
    trace = TraceBuilder(distributedInfo={"rank": 1, "world_size": 2})
    trace.op("aten::mm", 0, 10, dims=[[512, 256], [256, 128]], values={0: 3}, seq=4)
    trace.kernel("gemm", 5, 10, launch=2, grid=[8, 2, 1], **{"graph id": 3, "graph node id": 9})
    trace.kernel("nccl", 20, 10, launch=12, **{"Collective name": "send", "Dst Rank": 0, "Seq": 5, "Group size": 2})
    trace.event("cuda_sync", "Stream Wait Event", 30, 1, correlation=9, wait_on_stream=7, wait_on_cuda_event_id=2)
    plain = trace.write(tmp_path / "plain.json")
    (floats := tmp_path / "floats.json").write_text(json.dumps(json.loads(plain.read_text(), parse_int=float)))
    ours, theirs = read_trace(floats), read_trace(plain)
    for table in ("ops", "calls", "gpu", "syncs", "collectives", "inputs"):
        assert getattr(ours, table).equals(getattr(theirs, table)), table
    assert (ours.header, ours.notices) == (theirs.header, [])
    assert analyze.load(floats).summary["gemm_flops"] == 2 * 512 * 256 * 128


def test_sizes_written_as_text(tmp_path):
    trace = TraceBuilder()
    trace.run("aten::mm", "gemm", dims=[["8", "4"], ["4", "2"]])
    assert trace.load(tmp_path).summary["gemm_flops"] == 2 * 8 * 4 * 2


@pytest.mark.parametrize("dims", [[[8.5, 8], [8, 8]], [["s0", 8], [8, 8]], [[-8, 8], [8, 8]], "8x8", [8, 8]])
def test_shapes_that_cannot_be_read_are_unknown_and_warned_of(tmp_path, dims):
    trace = TraceBuilder()
    trace.run("aten::mm", "gemm", dims=dims)
    result = trace.load(tmp_path)
    assert result.summary["gemm_flops"] is None
    assert "bad_shapes" in codes(result)


@pytest.mark.parametrize(
    ("durations", "is_impossible"), [((0, 0), False), ((0, 1), False), ((0, 40), True), ((0, 0.8), True)]
)
def test_rounding_to_microseconds_can_make_a_fill_last_no_time(tmp_path, durations, is_impossible):
    trace = TraceBuilder()
    for duration in durations:
        trace.run("aten::fill_", "fill", gpu=duration)
    trace.kernel("fill", 100, 500, launch=90, grid=[100_000, 1, 1])
    assert ("bad_time" in codes(trace.load(tmp_path))) == is_impossible
