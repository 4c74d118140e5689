"""The critical path, on programs whose path can be seen by eye. Times are microseconds."""

import pytest

import analyze
from analyze.render.path_words import by_activity
from tests.builders import SAMPLES, TraceBuilder
from tests.replay.machine import traced

MAIN, SIDE = 7, 13


def column(result, name):
    rows = by_activity(result.table("critical_path")).select("side", "activity", name).rows()
    return {(side, what): value for side, what, value in rows}


def test_host_and_gpu_that_take_turns_are_both_on_it(tmp_path):
    result = traced([("host", "prepare", 6000), ("launch", "encode", MAIN, 5000), ("sync_device",)]).load(tmp_path)
    path = column(result, "per_step_us")
    assert (path["host", "pause"], path["gpu", "other"], path["wait", "launch_latency"]) == (6004, 5000, 3)
    assert sum(path.values()) == pytest.approx(result.summary["step_us"])
    first_step = result.table("path_timeline").select("side", "start_us", "dur_us").head(3).rows()
    assert first_step == [("host", 0, 6004), ("wait", 6004, 3), ("gpu", 6007, 5000)]


def test_work_on_a_side_stream_has_the_slack_that_its_join_leaves(tmp_path):
    trace = traced(
        [
            ("launch", "encode", MAIN, 5000),
            ("launch", "reduce", SIDE, 3000),
            ("wait_stream", MAIN, SIDE),
            ("launch", "encode", MAIN, 4000),
            ("sync_device",),
        ],
        "source",
    )
    for event in trace.events:
        if event["cat"] == "kernel" and event["tid"] == SIDE:
            event["name"] = "ncclDevKernel_AllReduce"
    result = trace.load(tmp_path)
    figures = [column(result, name)["gpu", "communication"] for name in ("per_step_us", "off_path_us", "slack_us")]
    assert figures == [0, 3000, pytest.approx(2000, abs=5)]


def test_a_host_that_runs_ahead_has_the_rest_of_the_step_as_slack(tmp_path):
    result = traced([("host", "prepare", 6000), ("launch", "encode", MAIN, 8000)], steps=5).load(tmp_path, steps="1-")
    assert column(result, "per_step_us")["host", "pause"] == 0
    assert column(result, "slack_us")["host", "pause"] == pytest.approx(2000, abs=5)


def test_host_work_before_a_sync_has_that_wait_as_slack(tmp_path):
    result = traced([("launch", "encode", MAIN, 8000), ("host", "log", 6000), ("sync_device",)]).load(tmp_path)
    assert column(result, "slack_us")["host", "pause"] == pytest.approx(2000, abs=5)


def test_like_layers_share_a_row_on_both_sides(tmp_path):
    trace = TraceBuilder()
    for layer in range(2):
        with trace.inside(f"module/mlp/layers.{layer}.mlp"):
            trace.run("aten::mm", gpu=1000)
    rows = trace.load(tmp_path).table("critical_path").filter(module="layers.N.mlp")
    assert rows.select("side", "activity", "per_step_us").rows() == [("gpu", "gemm", 2000), ("host", "forward", 4)]


def test_a_lone_step_that_began_on_an_idle_gpu_shows_what_a_loop_would_hide(tmp_path):
    result = traced([("host", "prepare", 3000), ("launch", "encode", MAIN, 5000)], steps=1).load(tmp_path)
    path = column(result, "per_step_us")
    assert (path["gpu", "other"], path["wait", "not_steady"]) == (5000, pytest.approx(3000, abs=10))


def test_without_the_profiler_the_path_can_be_on_the_other_side(tmp_path):
    trace = TraceBuilder(kinetoscope={"format": 1, "unprofiled_step_us": 8000})
    for step in range(2):
        with trace.inside(f"ProfilerStep#{step}"):
            for _ in range(100):
                trace.run("aten::mm", host=100, gpu=80)
    result = trace.load(tmp_path)
    assert column(result, "step_share")["host", "forward"] > 0.98
    assert column(result, "unprofiled_us")["gpu", "gemm"] == pytest.approx(8000, rel=0.02)


def test_with_no_gpu_the_ops_are_the_path(tmp_path):
    trace = TraceBuilder(device=None)
    trace.range("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 0, 6000)
    trace.op("aten::mm", 6000, 4000)
    assert column(trace.load(tmp_path), "per_step_us") == {("host", "dataloader"): 6000, ("host", "forward"): 4000}


@pytest.mark.parametrize("name", ["train", "decoder_reduce_overhead", "moe_loop", "ranks/ddp_rank0"])
def test_real_steps_replay_as_traced_and_their_paths_add_up(name):
    path = SAMPLES / f"{name}.pt.trace.json.gz"
    result = analyze.load(path)
    summary = result.summary
    assert result.whatif().summary["replayed_step_us"] == pytest.approx(summary["step_us"], rel=0.01)
    assert result.table("critical_path")["per_step_us"].sum() == pytest.approx(summary["step_us"], rel=1e-4)
    assert result.table("critical_path")["unprofiled_us"].sum() == pytest.approx(summary["estimated_step_us"], rel=1e-4)


def test_all_kernels_of_a_graph_are_on_it_with_a_long_wait_between_two(tmp_path):
    trace = TraceBuilder()
    for step in range(3):
        began = 1000 + step * 6100
        trace.range(f"ProfilerStep#{step}", began, 6100)
        graph = trace.call("cudaGraphLaunch", began, 10)
        for start in (20, 1020, 5020):
            trace.kernel("encode", began + start, 1000, correlation=graph)
        trace.call("cudaDeviceSynchronize", began + 15, 6010)
    path = column(trace.load(tmp_path), "per_step_us")
    assert (path["gpu", "other"], path["wait", "unknown"]) == pytest.approx((3000, 3000), abs=1)
