"""Waiting for GPU work that is not in the file."""

import pytest

from tests.builders import TraceBuilder, by
from tests.serving.server import GPU_US, Server, rows, vllm


def behind_queued_work(server):
    server.pause(300)


def blocked_in_a_sync(server):
    server.sync()


def blocked_in_a_copy(server):
    server.kernel("Memcpy DtoH", 7999, 1, cat="gpu_memcpy", correlation=server.call("cudaMemcpy", 0, 8000), bytes=64)
    server.now = 8000


def after_work_on_another_stream(server):
    server.kernel("arange", 10, 5, launch=5, stream=9)
    server.pause(300)


@pytest.mark.parametrize(
    ("begin", "own_us"),
    [(behind_queued_work, 0), (blocked_in_a_sync, 0), (blocked_in_a_copy, 1), (after_work_on_another_stream, 0)],
)
def test_a_trace_that_begins_behind_the_iteration_before(tmp_path, begin, own_us):
    server = Server()
    server.gpu_free = 8000
    with server.marked(vllm(decoding=4)):
        begin(server)
        server.iteration(None, graph=True)
    result = server.load(tmp_path)
    assert rows(result, "iterations", "wall_us", "host_gap_us") == [(GPU_US + own_us, 0)]
    assert (result.summary["step_us"], result.summary["bound"]) == (GPU_US + own_us, "memory")
    idle = by(result, "idle", "cause", "idle_us")
    assert idle == {"unrecorded": result.summary["gpu_idle_us"]} and idle["unrecorded"] >= 7995


def test_earlier_kernels_that_are_in_the_file_are_not_the_iterations_either(tmp_path):
    server = Server()
    server.kernel("gemm", 0, 500, correlation=0)
    server.gpu_free = 500
    server.decode(4)
    assert rows(server.load(tmp_path), "iterations", "wall_us", "gpu_us") == [(GPU_US, GPU_US)]


def test_a_wait_before_a_later_iteration_is_not_part_of_it(tmp_path):
    server = Server()
    server.decode(4)
    server.gpu_free += 5000
    server.decode(4)
    assert rows(server.load(tmp_path), "iterations", "wall_us") == 2 * [(GPU_US,)]


@pytest.mark.parametrize(("wait_us", "cause"), [(500, "stream_wait"), (5000, "unrecorded")])
def test_inside_a_step_only_a_long_wait_counts(tmp_path, wait_us, cause):
    trace = TraceBuilder()
    trace.kernel("gemm", 2, 100, launch=0)
    trace.kernel("gemm", 102, 100, launch=2)
    trace.kernel("gemm", 202 + wait_us, 100, launch=4, stream=9)
    assert by(trace.load(tmp_path), "idle", "cause", "idle_us") == {cause: wait_us}


def test_removing_a_sync_does_not_remove_the_work_that_it_waited_for(tmp_path):
    trace = TraceBuilder()
    trace.step(0, 0, 6000)
    trace.kernel("gemm", 2, 100, launch=0)
    trace.op("aten::item", 10, 5800)
    trace.call("cudaStreamSynchronize", 11, 5790)
    trace.kernel("gemm", 5815, 100, launch=5812)
    result = trace.load(tmp_path)
    assert by(result, "idle", "cause", "idle_us")["unrecorded"] == 5801 - 102
    assert result.whatif(fix="sync").summary["predicted_step_us"] > 5000
