"""Real jobs of four processes on gloo, with a delay planted in one rank.

Their work is sleep, and the delays are long beside the noise of a busy machine.
"""

import subprocess
import sys
from pathlib import Path

import pytest

import analyze
from tests.builders import by

pytestmark = pytest.mark.slow
SCRIPT = Path(__file__).parents[2] / "examples" / "parallel_jobs.py"
WORK_MS, DELAY_MS = 100, 400


def recorded(folder, job, *flags):
    timing = ["--work-ms", WORK_MS, "--delay-ms", DELAY_MS, "--steps", 3, "--timed-steps", 1]
    command = [sys.executable, SCRIPT, job, folder, *timing, *flags]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stderr
    return analyze.ranks(folder)


def assert_is_found(result, rank, cost_ms):
    summary = result.summary
    assert result.table("ranks").filter("is_straggler")["rank"].to_list() == [rank]
    assert "slow_check" in summary["straggler_place"]
    assert summary["straggler_cost_us"] == pytest.approx(1000 * cost_ms, rel=0.2)


def test_a_delay_in_a_mesh(tmp_path):
    result = recorded(tmp_path, "mesh", "--slow-rank", 2)
    assert_is_found(result, 2, cost_ms=2 * DELAY_MS)  # once in each block
    waits_for = by(result, "ranks", "rank", "waits_for")
    assert (waits_for[0], waits_for[3]) == (2, 2)
    assert waits_for[1] in (0, 3)  # it shares no group with the straggler
    groups = analyze.load(tmp_path / "rank1.json.gz").table("groups")
    assert sorted(groups.select("role", "members").rows()) == [("dp", "1,3"), ("tp", "0,1")]


def test_a_delay_in_a_pipeline_and_the_step_without_it(tmp_path):
    result = recorded(tmp_path / "slow", "pipeline", "--slow-rank", 1)
    assert_is_found(result, 1, cost_ms=4 * DELAY_MS)  # once for each micro-batch
    assert by(result, "ranks", "rank", "stage") == {rank: rank for rank in range(4)}
    forward_ms = [4 * (WORK_MS + DELAY_MS * (stage == 1)) for stage in range(4)]
    assert (result.table("stages")["forward_us"] / 1000).to_list() == pytest.approx(forward_ms, rel=0.25)

    slow, even = result.summary, recorded(tmp_path / "even", "pipeline").summary
    gain = slow["step_us"] - even["step_us"]
    assert slow["step_us"] - slow["step_without_stragglers_us"] == pytest.approx(gain, rel=0.2)
