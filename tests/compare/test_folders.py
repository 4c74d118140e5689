"""Folders as jobs leave them."""

import pytest

import analyze
from tests.builders import TraceBuilder, by, codes
from tests.compare.jobs import MadeJob

EVEN = [1000] * 3


def test_profilers_that_start_at_different_times(tmp_path):
    job = MadeJob(3)
    job.pause([0, 20_000, 50_000])
    result = analyze.ranks(job.data_parallel(EVEN, EVEN, EVEN).write(tmp_path))
    assert (result.summary["straggler"], result.summary["step_us"]) == (None, 1100)
    assert result.table("rank_steps").filter(step=0)["skew_us"].to_list() == [50_000, 30_000, 0]
    assert result.table("ranks")["mfu"].round(6).n_unique() == 1
    assert "start_skew" in codes(result)


def test_every_cycle_of_a_repeated_schedule_counts(tmp_path):
    MadeJob(3).data_parallel(EVEN, EVEN).write(tmp_path, "rank{}.first.json")
    later = MadeJob(3)
    later.pause([1_000_000] * 3)
    later.data_parallel(*[[1000, 1000, 1600]] * 2).write(tmp_path, "rank{}.again.json")
    result = analyze.ranks(tmp_path)
    assert (result.summary["straggler"], result.summary["straggler_cost_us"]) == (2, 300)
    assert result.table("ranks").filter(rank=2).select("cycle", "is_straggler").rows() == [(0, False), (1, True)]
    assert "duplicate_rank" not in codes(result)


def test_a_frontend_is_listed_and_counts_in_no_median(tmp_path):
    MadeJob(2).data_parallel([1000, 1400], [1000, 1400]).write(tmp_path)
    for number in range(3):
        frontend = TraceBuilder(device=None)
        frontend.op("aten::empty", 0, 900_000)
        frontend.write(tmp_path / f"frontend{number}.json")
    result = analyze.ranks(tmp_path)
    assert (result.summary["traces"], result.summary["step_us"], result.summary["straggler"]) == (5, 1500, 1)
    assert codes(result) == ["not_a_worker"]


def test_names_are_those_on_disk(tmp_path):
    name = "worker{}_4242.1760000000000000000.pt.trace.json"
    MadeJob(3).data_parallel(EVEN).write(tmp_path, name)
    (tmp_path / name.format(2)).write_text("garbage")
    result = analyze.ranks(tmp_path)
    assert by(result, "ranks", "rank", "trace") == {rank: name.format(rank) for rank in (0, 1)}
    assert result.warnings[0]["message"].startswith(name.format(2))
    compared = analyze.diff(*(tmp_path / name.format(rank) for rank in (0, 1))).summary
    assert (compared["base"], compared["new"]) == (name.format(0), name.format(1))


@pytest.mark.parametrize("clocks", [{}, {1: 7_000_000}], ids=["agree", "apart"])
def test_recordings_without_steps_that_begin_with_different_collectives(tmp_path, clocks):
    job = MadeJob(2, clocks)
    for work in (1000, 1700, 1200, 2900, 1100, 2300, 1500, 1900):
        job.all_compute([work, work + 300])
        job.all_reduce()
    late = job.traces[1]
    late.events = [event for event in late.events if event["ts"] >= 1_000_000 + 3500]  # without the first two
    matches = analyze.ranks(job.write(tmp_path)).table("matches").filter(rank=0)
    assert matches.sort("start_us")["wait_us"].to_list() == [None, None, *[300] * 6]
