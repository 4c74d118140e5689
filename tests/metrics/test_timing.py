import pytest

import analyze
from tests.builders import TraceBuilder, by


def test_busy_time_is_a_union_and_exposed_time_ignores_copies(tmp_path):
    trace = TraceBuilder()
    trace.step(1, 0, 100)
    trace.kernel("sgemm", 10, 30, launch=1)
    trace.kernel("ncclAllReduce", 30, 30, launch=2, stream=8)
    trace.kernel("Memcpy", 50, 20, launch=3, stream=9, cat="gpu_memcpy")
    trace.kernel("sgemm", 10, 10, launch=4, device=1)
    trace.event("gpu_user_annotation", "ProfilerStep#1", 10, 90, pid=0, tid=7)
    result = trace.load(tmp_path)
    expected = {"gpu_time_us": 90, "kernel_time_us": 70, "gpu_busy_us": 70, "gpu_idle_us": 130, "exposed_comm_us": 20}
    assert {key: result.summary[key] for key in expected} == expected
    assert (result.summary["steps"], result.summary["gemm_share"]) == (1, 4 / 7)
    assert by(result, "devices", "device_id", "stream_overlap_us") == {0: 20, 1: 0}
    assert result.table("steps").select("stream_overlap_us", "comm_us", "gpu_idle_us").rows() == [(20, 30, 130)]
    assert by(result, "classes", "class", "wall_us") == {"gemm": 40, "communication": 20, "memory": 10}


@pytest.fixture
def lagging():
    """The host is done at 30; the GPU takes until 305."""
    trace = TraceBuilder()
    for step, (start, dur) in enumerate([(5, 100), (105, 80), (185, 120)]):
        trace.step(step + 4, 10 * step, 10)
        trace.kernel("k", start, dur, launch=10 * step + 1)
    return trace


def test_steps_take_their_work_by_launch_time(lagging, tmp_path):
    result = lagging.load(tmp_path)
    assert result.table("steps").select("step", "gpu_us", "wall_us").rows() == [
        (4, 100, 100),
        (5, 80, 80),
        (6, 120, 120),
        (None, 0, 5),  # in a running loop, the step before would have filled this
    ]
    assert result.summary["step_median_us"] == 100


@pytest.mark.parametrize(("steps", "expected"), [("5", (1, 80, 0)), ("5-", (2, 200, 0)), ("4,6", (2, 220, 0))])
def test_choosing_steps_invents_no_idle_time(lagging, tmp_path, steps, expected):
    summary = lagging.load(tmp_path, steps=steps).summary
    assert (summary["steps"], summary["window_us"], summary["gpu_idle_us"]) == expected


def test_a_step_that_is_not_there(lagging, tmp_path):
    with pytest.raises(analyze.AnalyzeError, match="has steps 4 to 6"):
        lagging.load(tmp_path, steps="1")


def test_every_idle_microsecond_has_a_cause(tmp_path):
    trace = TraceBuilder()
    trace.step(1, 0, 2000)
    trace.range("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 0, 100)
    trace.call("cudaMalloc", 100, 40)
    trace.kernel("a", 155, 345, launch=150)  # 10 of the host, 5 of latency
    trace.event("python_function", "train.py(7): log", 190, 400)
    trace.op("aten::item", 195, 320)
    trace.op("aten::_local_scalar_dense", 196, 318)
    trace.call("cudaStreamSynchronize", 200, 310)
    trace.kernel("b", 605, 95, launch=600)  # 100 after the sync, 5 of latency
    trace.op("entire_frame_compile (dynamo_timed)", 700, 200)
    trace.range("Optimizer.step#SGD.step", 900, 100)
    trace.kernel("c", 1500, 500, launch=960, stream=8)
    result = trace.load(tmp_path)
    assert by(result, "idle", "cause", "idle_us") == {
        "dataloader": 100,
        "allocator": 40,
        "host": 10,
        "launch_latency": 10,
        "sync": 100,
        "compile": 200,
        "optimizer": 60,
        "stream_wait": 540,
    }
    assert result.table("idle_sources").filter(cause="sync").select("op", "line").row(0) == (
        "aten::item",
        "train.py in log (defined at line 7)",
    )
    assert result.table("longest_gaps").select("dur_us", "cause", "before", "after").row(0) == (
        800,
        "stream_wait",
        "b",
        "c",
    )
    assert result.summary["host_blocked_us"] == 310


def test_memory(tmp_path):
    trace = TraceBuilder()
    with trace.inside("module/mlp/mlp"):
        trace.run("aten::mm")
    trace.memory(3, 300, 1300, address=1)
    trace.memory(4, 50, 1350, address=2)
    trace.memory(5, -50, 1300, address=2)
    trace.memory(20, 200, 1500, address=2, reserved=8192)
    trace.memory(21, -300, 1200, address=1)
    trace.memory(22, 9000, 9000, address=3, device_type=0)
    result = trace.load(tmp_path)
    assert (result.summary["peak_allocated_bytes"], result.summary["peak_reserved_bytes"]) == (1500, 8192)
    assert by(result, "memory_peak", "module", "live_bytes") == {
        "(allocated before recording)": 1000,
        "mlp": 300,
        None: 200,
    }
    assert result.table("memory_ops").rows() == [("aten::mm", 2, 350, 0), (None, 2, 200, 9000)]


def test_the_peak_can_be_the_level_before_the_first_release(tmp_path):
    trace = TraceBuilder()
    trace.run("aten::mm")
    trace.memory(3, -400, 1000, address=1)
    trace.memory(4, 100, 1100, address=2)
    assert trace.load(tmp_path).summary["peak_allocated_bytes"] == 1400


def test_a_long_pause_after_a_short_sync_is_mostly_the_hosts(tmp_path):
    trace = TraceBuilder()
    trace.step(1, 0, 10_000)
    trace.kernel("a", 5, 295, launch=0)
    trace.call("cudaStreamSynchronize", 100, 200)  # without it, the host would have been 200 further
    trace.kernel("b", 9005, 995, launch=9000)
    idle = by(trace.load(tmp_path), "idle", "cause", "idle_us")
    assert (idle["sync"], idle["host"]) == (200, 8500)


def test_a_kernel_that_finds_its_data_in_the_cache_loses_no_time(tmp_path):
    trace = TraceBuilder()
    trace.run("aten::add", dims=[[1555, 10_000], [1]], gpu=30)  # 2 × 31.1 MB take 40 at 1555 GB/s
    assert trace.load(tmp_path).table("roofline").select("limit_us", "lost_us").rows() == [(40, 0)]


def test_roofline(tmp_path):
    trace = TraceBuilder()
    trace.run("aten::mm", dims=[[3900, 2000], [2000, 2000]], gpu=250)  # 31.2 GFLOP at 312 TFLOP/s
    trace.run("aten::add", dims=[[1555, 10_000], [1]], gpu=50)  # 2 × 31.1 MB at 1555 GB/s
    rows = trace.load(tmp_path).table("roofline").select("op", "limit", "limit_us", "lost_us").rows()
    assert rows == [("aten::mm", "compute", 100, 150), ("aten::add", "bandwidth", 40, 10)]


def test_call_stacks_put_backward_under_its_forward(tmp_path):
    trace = TraceBuilder()
    with trace.inside("train.py(1): step", cat="python_function"):
        trace.run("aten::mm", "a;b", seq=1)
    trace.node("MmBackward0", trace.now, 20, seq=1)
    trace.now += 1
    trace.run("aten::mm", "k", gpu=7, tid=2)
    stacks = {stack: time for stack, time in by(trace.load(tmp_path), "flame", "call_stack", "gpu_us").items() if time}
    assert stacks == {"train.py(1): step;aten::mm;a b": 5, "train.py(1): step;[backward];aten::mm;k": 7}


def test_the_headlines_idle_share_is_that_of_the_steps_alone(tmp_path):
    """Two steps of 100 µs are half idle. Work that is launched after them keeps the GPU busy for 180 µs of 200."""
    trace = TraceBuilder()
    for step in range(2):
        trace.step(step, 100 * step, 100)
        trace.kernel("k", 10 + 100 * step, 50, launch=1 + 100 * step)
    trace.kernel("later", 220, 180, launch=210)
    result = trace.load(tmp_path)
    assert (result.summary["step_idle_share"], result.summary["gpu_idle_share"]) == (0.5, 120 / 400)
    idle = next(figure for figure in result._report.headline if figure.label == "GPU idle")
    assert idle.detail.endswith("; 50.0% as traced")
