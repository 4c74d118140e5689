import pytest

from tests.builders import EPOCH, TraceBuilder, by, codes

DAY = 86_400e6


@pytest.fixture
def trace():
    """Ops at 0-10 and 10-20, with kernels at 4-9 and 14-19; ten days after the clock's zero."""
    trace = TraceBuilder()
    trace.now = 10 * DAY
    trace.run("first")
    trace.run("second")
    return trace


@pytest.mark.parametrize("ts", [0, -5, None, 12 * DAY])
def test_a_kernel_with_an_impossible_start_counts_but_does_not_stretch_the_window(trace, tmp_path, ts):
    trace.events[-1]["ts"] = ts
    result = trace.load(tmp_path)
    assert [result.summary[key] for key in ("kernels", "kernel_time_us", "gpu_busy_us", "window_us")] == [2, 10, 5, 20]
    assert codes(result) == ["bad_time"]


@pytest.mark.parametrize("dur", [0, -3, None, DAY, 9e18])
def test_an_impossible_kernel_duration_counts_as_nothing(trace, tmp_path, dur):
    trace.events[-1]["dur"] = dur
    result = trace.load(tmp_path)
    assert (result.summary["kernel_time_us"], result.summary["window_us"], codes(result)) == (5, 20, ["bad_time"])


@pytest.mark.parametrize("dur", [DAY, 7523372036854775.808])
def test_an_unfinished_op_ends_with_the_trace_and_keeps_its_kernel(trace, tmp_path, dur):
    trace.events[3]["dur"] = dur
    result = trace.load(tmp_path)
    assert by(result, "ops", "op", "self_gpu_us") == {"first": 5, "second": 5}
    assert (result.summary["window_us"], codes(result)) == (19, ["bad_time"])


def test_a_trace_may_count_from_zero(tmp_path):
    trace = TraceBuilder()
    trace.now = -EPOCH
    trace.run("first")
    result = trace.load(tmp_path)
    assert (result.summary["window_us"], codes(result)) == (10, [])


def test_a_kernel_that_outlasts_its_stream(trace, tmp_path):
    trace.events[2]["dur"] = 2e6
    assert codes(trace.load(tmp_path)) == ["bad_time"]


def test_a_kernel_before_its_launch_keeps_its_op(trace, tmp_path):
    trace.events[-1]["ts"] -= 5
    result = trace.load(tmp_path)
    assert (by(result, "ops", "op", "self_gpu_us")["second"], codes(result)) == (5, ["kernel_before_launch"])


def test_a_repeated_correlation_goes_to_the_last_launch_before(trace, tmp_path):
    trace.events[-1]["args"]["correlation"] = trace.events[-2]["args"]["correlation"] = 1
    result = trace.load(tmp_path)
    assert by(result, "ops", "op", "self_gpu_us") == {"first": 5, "second": 5}
    assert codes(result) == ["duplicate_correlation"]


def test_a_zero_correlation_links_nothing(trace, tmp_path):
    trace.events[-1]["args"]["correlation"] = trace.events[-2]["args"]["correlation"] = 0
    result = trace.load(tmp_path)
    assert by(result, "ops", "op", "self_gpu_us") == {"first": 5, "second": 0, "(no launch record)": 5}
    assert codes(result) == ["duplicate_correlation", "missing_launch"]


def test_a_lost_kernel(trace, tmp_path):
    del trace.events[-1]
    assert codes(trace.load(tmp_path)) == ["missing_kernel"]


def test_launches_during_graph_capture_are_not_lost(trace, tmp_path):
    del trace.events[-1]
    trace.call("cudaStreamBeginCapture", 10 * DAY + 10)
    trace.call("cudaStreamEndCapture", 10 * DAY + 18)
    assert codes(trace.load(tmp_path)) == []


def test_a_graph_launch_owns_many_kernels(trace, tmp_path):
    graph = trace.call("cudaGraphLaunch", 10 * DAY + 20)
    for start in (25, 30):
        trace.kernel("k", 10 * DAY + start, 1, correlation=graph)
    assert codes(trace.load(tmp_path)) == ["graph_replay"]
