import pytest

import analyze
from tests.builders import SAMPLES, TraceBuilder, by, codes

ALL_REDUCE = {"Collective name": "allreduce", "In msg nelems": 250_000, "dtype": "Float", "Group size": 4}


def write_rank(folder, rank, compute, name=None):
    """Every step ends together at 1000, so the all-reduce takes what compute leaves."""
    trace = TraceBuilder(distributedInfo={"rank": rank, "world_size": 4})
    for step in range(2):
        trace.step(step, 1000 * step, 1000)
        trace.kernel("sgemm", 1000 * step, compute, launch=1000 * step)
        trace.kernel("ncclDevKernel", 1000 * step + compute, 1000 - compute, launch=1000 * step + 2, **ALL_REDUCE)
    trace.write(folder / (name or f"rank{rank}.json"))


@pytest.fixture
def job(tmp_path):
    for rank, compute in enumerate([600, 610, 900, 590]):
        write_rank(tmp_path, rank, compute)
    return tmp_path


def test_a_planted_straggler(job):
    result = analyze.ranks(job)
    keys = ("straggler", "straggler_cost_us", "straggler_part", "straggler_excess_us")
    assert [result.summary[key] for key in keys] == [2, 300, "gemm", 300]
    assert by(result, "ranks", "rank", "exposed_comm_us") == {0: 800, 1: 780, 2: 200, 3: 820}
    # 1 MB in the straggler's 100 us is 10 GB/s, times 2 × 3/4.
    assert result.table("collectives").select("message_bytes", "calls", "bus_gbps").rows() == [(10**6, 2, 15)]
    assert result.table("rank_steps").filter(rank=0)["wait_us"].to_list() == [300, 300]


def test_a_balanced_job_has_no_straggler(job):
    write_rank(job, 2, 605)
    assert analyze.ranks(job).summary["straggler"] is None


def test_the_recorded_straggler():
    result = analyze.ranks(SAMPLES / "ranks")
    summary = result.summary
    assert (summary["straggler"], summary["straggler_part"]) == (1, "idle: dataloader")
    waited = by(result, "ranks", "rank", "wait_per_step_us")[0]
    figures = [summary["straggler_cost_us"], summary["straggler_excess_us"], waited]
    assert figures == pytest.approx([10_000] * 3, rel=0.15)  # its loader sleeps 10 ms


def test_odd_files_are_reported_and_the_rest_count(job):
    (job / "rank3.json").write_text("garbage")
    write_rank(job, 0, 990, "second_rank0.json")
    write_rank(job, None, 600, "anonymous.json")
    result = analyze.ranks(job)
    assert codes(result)[:4] == ["unreadable_trace", "no_rank", "duplicate_rank", "missing_rank"]
    assert (result.table("ranks")["rank"].to_list(), result.summary["straggler"]) == ([0, 0, 1, 2, None], 2)


def test_a_folder_of_several_traces_names_the_commands(job):
    with pytest.raises(analyze.AnalyzeError, match=r"4 traces.*analyze ranks"):
        analyze.load(job)
