"""`ranks` and `whatif` draw nothing from a trace that cannot be judged."""

import pytest

import analyze
from tests.builders import by, codes
from tests.compare.jobs import MadeJob


def job(folder, without_kernels=()):
    """Rank 2 takes 500 longer than the others in each step."""
    made = MadeJob(4).data_parallel(*3 * [[1000, 1000, 1500, 1000]])
    for rank in without_kernels:
        made.traces[rank].events = [event for event in made.traces[rank].events if event["cat"] != "kernel"]
    return made.write(folder)


def cut(path):
    text = path.read_text(encoding="utf-8")
    path.write_text(text[: len(text) // 2], encoding="utf-8")


@pytest.mark.parametrize("is_cut", [True, False])
def test_a_damaged_rank_is_named_first_and_counts_nowhere(tmp_path, is_cut):
    job(tmp_path, without_kernels=() if is_cut else [0])
    if is_cut:
        cut(tmp_path / "rank0.json")
    result = analyze.ranks(tmp_path)
    assert result.summary["verdict"].startswith(f"rank0.json: The {'file is cut' if is_cut else 'job'}")
    assert (result.summary["straggler"], result.summary["straggler_cost_us"]) == (2, 500)
    assert by(result, "ranks", "rank", "is_straggler") == {0: None, 1: False, 2: True, 3: False}
    assert [by(result, "ranks", "rank", column)[0] for column in ("step_us", "idle_per_step_us", "mfu")] == 3 * [None]
    assert 0 not in result.table("rank_steps")["rank"]
    assert not {"not_a_worker", "missing_rank"} & set(codes(result))


def test_a_damaged_straggler_does_not_clear_the_job(tmp_path):
    verdict = analyze.ranks(job(tmp_path, without_kernels=[2])).summary["verdict"]
    assert "waiting for a rank that they do not show" in verdict


def test_a_job_with_no_sound_rank_has_no_figures(tmp_path):
    result = analyze.ranks(job(tmp_path, without_kernels=range(4)))
    assert "GPU work was not recorded" in result.summary["verdict"]
    assert [result.summary[key] for key in ("step_us", "stragglers", "wait_per_step_us")] == 3 * [None]
    assert result.table("ranks")["rank"].to_list() == [0, 1, 2, 3]
    for suffix in ("html", "md"):
        result.save(report := tmp_path / f"report.{suffix}")
        assert report.stat().st_size


def test_whatif_predicts_nothing(tmp_path):
    after = analyze.load(job(tmp_path, without_kernels=[0]) / "rank0.json").whatif(host={"all": 0.5})
    assert after.summary["predicted_step_us"] is None
    assert "GPU work was not recorded" in after.summary["verdict"]
