"""Who keeps whom waiting, on made jobs. Times are microseconds, and a transfer takes 100."""

import random

import pytest

import analyze
from tests.builders import by, codes
from tests.compare.jobs import MadeJob, mesh, pipeline


def ranks(job, folder):
    return analyze.ranks(job.write(folder))


def stragglers(result):
    marked = [rank for rank, is_straggler in by(result, "ranks", "rank", "is_straggler").items() if is_straggler]
    assert sorted(result.table("stragglers")["rank"]) == marked
    return marked


@pytest.mark.parametrize("clocks", [{}, {1: 3_000, 2: -250, 3: 40_000_000}], ids=["agree", "apart"])
def test_a_rank_that_only_passes_a_delay_on_is_not_to_blame(tmp_path, clocks):
    result = ranks(mesh(slow_rank=2, delay=700, clocks=clocks), tmp_path)
    summary = result.summary
    assert stragglers(result) == [2]
    assert (summary["straggler_cost_us"], summary["straggler_place"]) == (700, "slow_check")
    assert (summary["step_us"], summary["step_without_stragglers_us"]) == (2400, 1700)
    assert by(result, "ranks", "rank", "waits_for") == {0: 2, 1: 3, 2: None, 3: 2}
    assert by(result, "ranks", "rank", "wait_per_step_us") == {0: 700, 1: 700, 2: 0, 3: 700}
    assert by(result, "ranks", "rank", "clock_offset_us") == {rank: clocks.get(rank, 0) for rank in range(4)}
    assert "Rank 3 is late too, but only because it waits itself" in summary["verdict"]
    assert "unmatched_collectives" not in codes(result)


def test_clocks_are_aligned_through_a_rank_that_comes_later_in_the_job(tmp_path):
    clocks = {1: 3_000, 2: -40_000}
    job = MadeJob(3, clocks)
    for _ in range(3):
        job.all_compute([1000] * 3)
        job.all_reduce((0, 2), "1")
        job.all_reduce((1, 2), "2")
        job.end_step()
    assert by(ranks(job, tmp_path), "ranks", "rank", "clock_offset_us") == {0: 0, **clocks}


def test_a_wait_that_the_ranks_own_kernels_hide_costs_nothing(tmp_path):
    job = MadeJob(2)
    for _ in range(3):
        began = job.now[0]
        job.all_compute([1000, 1500])
        job.all_reduce()
        job.traces[0].kernel("sgemm", began + 1000, 600, launch=began + 10, stream=8)
        job.data_parallel([1000, 1000])  # this transfer holds both, and is no wait
    result = ranks(job, tmp_path)
    assert by(result, "ranks", "rank", "wait_per_step_us") == {0: 0, 1: 0}


def test_each_collective_is_split_into_waiting_and_transfer(tmp_path):
    matches = ranks(mesh(slow_rank=2, delay=700, clocks={3: 5_000}), tmp_path).table("matches")
    assert matches.group_by("match").len()["len"].to_list() == [2] * 12
    first_step = matches.filter(step=0).select("role", "rank", "start_us", "wait_us", "transfer_us", "last_rank")
    assert first_step.filter(rank=3).rows() == [("tp", 3, 1000, 700, 100, 2), ("dp", 3, 2300, 0, 100, 3)]
    assert first_step.filter(rank=1, role="dp").rows() == [("dp", 1, 1600, 700, 100, 3)]


def test_a_step_is_own_time_waiting_and_transfer(tmp_path):
    steps = ranks(mesh(slow_rank=1, delay=300), tmp_path).table("rank_steps")
    assert set(steps.select("wall_us", "own_us", "wait_us", "transfer_us").rows()) == {
        (2000, 1500, 300, 200),
        (2000, 1800, 0, 200),
    }


@pytest.mark.parametrize(
    ("times", "late", "predicted"),
    [
        ([1000, 1500, 1000, 1500], [1, 3], 1100),
        ([1500, 1500, 1000, 1500], [0, 1, 3], 1100),
        ([1000, 1000, 1400, 1900], [2, 3], 1100),
        ([1000, 1005, 995, 1010], [], None),
    ],
)
def test_every_straggler_is_named(tmp_path, times, late, predicted):
    result = ranks(MadeJob(4).data_parallel(times, times, times), tmp_path)
    assert (stragglers(result), result.summary["step_without_stragglers_us"]) == (late, predicted)
    assert result.summary["verdict"].startswith("No straggler") == (not late)


@pytest.mark.parametrize("slow", [None, 11])
def test_the_unluckiest_of_many_even_ranks_is_no_straggler(tmp_path, slow):
    """Steps vary by 4%, so that over three of them some rank of 32 is 5% behind."""
    noise = random.Random(6)
    steps = [[round(noise.gauss(1300 if rank == slow else 1000, 40)) for rank in range(32)] for _ in range(3)]
    assert stragglers(ranks(MadeJob(32).data_parallel(*steps), tmp_path)) == ([slow] if slow else [])


def test_a_straggler_that_changes_from_step_to_step(tmp_path):
    steps = [[1800 if rank == step else 1000 for rank in range(4)] for step in range(4)]
    result = ranks(MadeJob(4).data_parallel(*steps), tmp_path)
    assert result.table("stragglers").select("late_steps", "cost_us").rows() == [(1, 200)] * 4
    assert (result.summary["step_us"], result.summary["step_without_stragglers_us"]) == (1900, 1100)
    assert "late in different steps" in result.summary["verdict"]


def test_there_is_no_all_clear_while_time_is_lost_waiting(tmp_path):
    """Both do the same work in all, but take turns to be late within each step."""
    job = MadeJob(2)
    for _ in range(3):
        for times in ([1500, 1000], [1000, 1500]):
            job.all_compute(times)
            job.all_reduce()
        job.end_step()
    result = ranks(job, tmp_path)
    assert (stragglers(result), result.summary["wait_per_step_us"]) == ([], 500)
    assert "time is lost waiting" in result.summary["verdict"]


def test_a_rank_that_enters_each_step_late(tmp_path):
    job = MadeJob(4)
    for _ in range(4):
        job.data_parallel([1000] * 4)
        job.pause([0, 0, 0, 600])
    row = ranks(job, tmp_path).table("stragglers").row(0, named=True)
    assert (row["rank"], row["late_steps"], row["cost_us"]) == (3, 3, 3 * 600 / 4)


def test_a_late_start_of_the_only_step(tmp_path):
    job = MadeJob(3)
    job.pause([0, 400, 0])
    row = ranks(job.data_parallel([1000] * 3), tmp_path).table("stragglers").row(0, named=True)
    assert (row["rank"], row["cause"], row["activity"], row["excess_us"]) == (
        1,
        "late_start",
        "entering the step late",
        400,
    )


def test_the_same_kernels_on_the_same_shapes_point_to_a_weak_gpu(tmp_path):
    result = ranks(MadeJob(3).data_parallel(*[[1002, 1252, 1002]] * 2), tmp_path)
    assert result.table("stragglers").select("rank", "cause", "slowdown").rows() == [(1, "slower_kernels", 0.25)]


def test_more_work_is_not_taken_for_a_weak_gpu(tmp_path):
    job = MadeJob(3)
    for _ in range(2):
        job.all_compute([1000] * 3, inside="module/block/encoder")
        job.compute(2, 502, kernel="sort_kernel", op="aten::sort", inside="module/block/sampler")
        job.all_reduce()
        job.end_step()
    row = ranks(job, tmp_path).table("stragglers").row(0, named=True)
    assert (row["cause"], row["place"], row["excess_us"]) == ("gpu_work", "sampler > aten::sort", 500)


def test_a_lost_record_does_not_pair_collectives_of_different_sizes(tmp_path):
    job = MadeJob(2)
    for elements in (1000, 2000, 3000):
        for _ in range(10):  # so that one lost kernel leaves a trace that can be judged
            job.all_compute([100, 120])
        job.all_reduce(elements=elements)
    job.end_step()
    events = job.traces[0].events
    events.remove(next(event for event in events if event["args"].get("In msg nelems") == 1000))
    matches = ranks(job, tmp_path).table("matches").drop_nulls("match")
    assert matches.filter(rank=0).select("message_bytes", "wait_us").rows() == [(8000, 200), (12_000, 200)]


def test_ranks_whose_collectives_have_nothing_in_common(tmp_path):
    job = MadeJob(2)
    job.all_compute([1000, 2000])
    job.all_reduce([0], "1")
    job.all_reduce([1], "2")
    job.end_step()
    result = ranks(job, tmp_path)
    assert (result.summary["stragglers"], result.summary["wait_per_step_us"]) == (None, None)
    assert result.table("ranks")["is_straggler"].to_list() == [None, None]
    assert "unknown" in result.summary["verdict"]


@pytest.mark.parametrize("clocks", [{}, {1: 900_000}], ids=["agree", "apart"])
def test_the_stages_of_an_even_pipeline(tmp_path, clocks):
    """Each stage works 2 × 3,000 of a step of 3 × 3,000, four sends and an all-reduce."""
    result = ranks(pipeline([1000, 1000], clocks=clocks), tmp_path)
    assert (stragglers(result), result.summary["step_us"]) == ([], 9500)
    stages = result.table("stages")
    assert stages["forward_us"].to_list() == pytest.approx([2000, 2000], abs=5)
    assert stages["backward_us"].to_list() == pytest.approx([4000, 4000], abs=5)
    assert stages["bubble_us"].to_list() == [3500, 3500]
    assert stages.select("forward_us", "backward_us", "other_us", "bubble_us").sum_horizontal().to_list() == [9500] * 2
    assert "time is lost waiting" in result.summary["verdict"]


def test_a_slow_stage_whatever_its_rank(tmp_path):
    result = ranks(pipeline([1000, 2500, 1000], order=[2, 0, 1]), tmp_path)
    assert by(result, "ranks", "rank", "stage") == {2: 0, 0: 1, 1: 2}
    assert (stragglers(result), result.summary["straggler_cost_us"]) == ([0], 2 * 1500)
    even = ranks(pipeline([1000] * 3, order=[2, 0, 1]), tmp_path)
    assert result.summary["step_without_stragglers_us"] == even.summary["step_us"]


def test_the_stages_over_time(tmp_path):
    timeline = ranks(pipeline([1000, 1000]), tmp_path).table("stage_timeline")
    long = timeline.filter(timeline["dur_us"] > 500)
    assert long.filter(stage=1)["activity"].to_list()[:2] == ["bubble", "forward"]
    assert timeline.select("stage", "dur_us").group_by("stage").sum()["dur_us"].to_list() == [9500, 9500]
    assert long.filter(activity="backward").unique("stage", keep="first", maintain_order=True)[
        "start_us"
    ].to_list() == [5300, 3200]


def test_each_straggler_has_activities_that_add_up_to_its_step(tmp_path):
    result = analyze.ranks(MadeJob(4).data_parallel(*[[1000, 1000, 1800, 2000]] * 3).write(tmp_path))
    activities = result.table("straggler_places").filter(kind="activity")
    assert activities.filter(place="gemm").select("rank", "delta_us").rows() == [(3, 1000), (2, 800)]
    assert [activities.filter(rank=rank)["per_step_us"].sum() for rank in (2, 3)] == pytest.approx([2100, 2100])
    assert "waiting for the host" in activities["place"] and "idle: host" not in activities["place"]
