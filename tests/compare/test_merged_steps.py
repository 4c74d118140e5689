"""Steps that `merge` cuts out take as long as they did in the whole trace."""

import pytest

import analyze
from tests.builders import TraceBuilder


def lagging(rank=0):
    """Steps of 10 ms, whose kernel starts 6 ms in and outlasts the host's step by 3 ms."""
    trace = TraceBuilder(distributedInfo={"rank": rank, "world_size": 2})
    for step in range(4):
        trace.step(step, step * 10_000, 10_000)
        trace.op("aten::mm", step * 10_000 + 5990, 20)
        trace.kernel("gemm", step * 10_000 + 6000, 7000, launch=step * 10_000 + 5995)
    return trace


@pytest.mark.parametrize(("steps", "count"), [("2", 1), ("1,3", 2), ("1-2", 2)])
def test_of_one_trace(tmp_path, run_analyze, steps, count):
    run_analyze("merge", lagging().write(tmp_path / "whole.json"), "--steps", steps, "-o", tmp_path / "part.json")
    result = analyze.load(tmp_path / "part.json")
    assert (result.summary["steps"], result.summary["step_us"]) == (count, 10_000)
    assert result.table("steps").drop_nulls("step")["gpu_idle_us"].to_list() == [3000] * count


def test_of_several_ranks(tmp_path, run_analyze):
    (job := tmp_path / "job").mkdir()
    for rank in range(2):
        lagging(rank).write(job / f"rank{rank}.json")
    run_analyze("merge", job, "--steps", "2", "--jobs", "1", "-o", tmp_path / "part.json")
    assert analyze.load(tmp_path / "part.json").summary["step_us"] == 10_000
