"""The user's lines: their table, and what counts as the user's code."""

import pytest
from pytest import approx

from tests.builders import by
from tests.findings.loop import Loop


def three_lines():
    trace = Loop(cpu_cores=8)
    for sequence in range(2):
        with trace.one_step():
            with trace.line(10, "load"):
                trace.pause(3000)
            with trace.line(20):
                trace.launch("aten::mm", "gemm_bf16", 1000, seq=sequence)
            with trace.line(30):
                trace.pause(1)
                with trace.in_node("MmBackward0", sequence):
                    trace.launch("aten::mm", "gemm_bf16", 2000)
            with trace.line(40):
                trace.item()
    return trace


def test_each_line_has_its_host_time_its_gpu_time_and_its_waiting(tmp_path):
    table = three_lines().load(tmp_path).table("lines").sort("line")
    assert table.select("file", "line", "function").rows() == [
        ("train.py", 10, "load"),
        *(("train.py", line, "main") for line in (20, 30, 40)),
    ]
    near = {"abs": 10}
    assert table["host_per_step_us"].to_list() == approx([3000, 2, 3, 2996], **near)
    assert table["blocked_per_step_us"].to_list() == approx([0, 0, 0, 2996], **near)
    assert table["idle_per_step_us"].to_list() == approx([3000, 0, 0, 0], **near)
    assert table["gpu_per_step_us"].to_list() == [0, 1000 + 2000, 0, 1]  # backward counts toward its forward line


def test_a_thread_that_runs_no_op_has_no_lines(tmp_path):
    trace = three_lines()
    trace.event("user_line", "logger.py:5 in run", 0, 9000, tid=77)
    assert set(trace.load(tmp_path).table("lines")["file"]) == {"train.py"}


def with_frames(*frames):
    trace = Loop()
    trace.launch("aten::mm", "gemm_bf16")
    for depth, frame in enumerate(reversed(frames), 1):
        trace.event("python_function", frame, -depth, 2 + 2 * depth)
    return trace


@pytest.mark.parametrize(
    "library",
    [
        "transformers/trainer.py",
        "lightning/pytorch/loops/fit_loop.py",
        "logging/__init__.py",
        "copy.py",
        "/opt/env/lib/python3.12/site-packages/unheard_of/layers.py",
        "/workspace/vllm/vllm/worker.py",
    ],
)
def test_a_librarys_frame_is_not_the_users(tmp_path, library):
    result = with_frames("train.py(80): main", f"{library}(12): run").load(tmp_path)
    assert by(result, "launches", "op", "line") == {"aten::mm": "train.py in main (defined at line 80)"}
    assert result.table("lines").is_empty()  # stacks do not say which line ran
