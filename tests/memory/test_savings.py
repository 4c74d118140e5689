"""Findings that save memory. tests/memory/job.py has the arithmetic."""

import pytest

from tests.memory.job import FP32, LENGTH, MIB, Job, findings


def test_growth_names_its_maker_and_the_steps_left(tmp_path):
    """The last peak is 678, and 308 lasts. So there is room for (2437 - 308 - 64) / 1.03 + 308 - 678 = 1635."""
    result = Job(limit=2437, leak=10).train_on(8, 8, 8).load(tmp_path)
    assert result.summary["memory_growth_bytes"] == 10 * MIB
    code, found = next(iter(findings(result).items()))
    assert (code, found["op"], found["line"]) == ("memory_growth", "aten::mean", "train.py:12 in main")
    assert "163 steps" in found["evidence"]
    assert (found["saving_bytes"], found["cost_us"]) == (20 * MIB, 0)  # what the steps before the last have left
    assert ".detach()" in found["fix"]


@pytest.mark.parametrize("batches", [(8, 8), (8, 16, 32)])
def test_larger_batches_are_no_growth(tmp_path, batches):
    result = Job().train_on(*batches).load(tmp_path)
    assert result.summary["memory_growth_bytes"] == 0
    assert "memory_growth" not in findings(result)


def test_one_step_shows_no_growth(tmp_path):
    assert Job(leak=10).train_on(8).load(tmp_path).summary["memory_growth_bytes"] is None


def test_full_logits_have_their_bytes_and_their_cost(tmp_path):
    """Running the head and the loss again takes (4 + 8) × 32 MiB × 10 µs."""
    found = findings(Job().train_on(32, 32).load(tmp_path))["full_logits"]
    assert found["saving_bytes"] / MIB == pytest.approx(24 * 32 * 7 / 8, abs=32)
    assert found["cost_us"] == pytest.approx(3840, rel=0.02)
    assert "768 MiB" in found["evidence"]


def test_a_job_with_room_gets_no_advice_that_costs_much_or_saves_little(tmp_path):
    of_memory = [
        code for code, row in findings(Job().train_on(8, 8).load(tmp_path)).items() if row["cost_us"] is not None
    ]
    assert of_memory == []


def test_a_job_near_its_limit_is_offered_checkpointing(tmp_path):
    found = findings(Job(limit=1900).train_on(32, 32).load(tmp_path))["checkpointing"]
    assert found["saving_bytes"] == 16 * 32 * MIB
    assert found["cost_us"] == pytest.approx(4 * 5 * 32 * 10, rel=0.02)


def test_gradients_that_are_zeroed_in_place(tmp_path):
    found = findings(Job(limit=800, zeroing="in_place").train_on(8, 8).load(tmp_path))["kept_gradients"]
    assert (found["saving_bytes"], found["cost_us"]) == (96 * MIB, 0)
    assert "set_to_none=True" in found["fix"]


def test_gradients_that_are_cleared_after_forward(tmp_path):
    """Forward ends with 288 + 96 + 33 × 4; without them the peak is backward's, 288 + 45 × 4."""
    found = findings(Job(limit=560, zeroing="late").train_on(4, 4).load(tmp_path))["kept_gradients"]
    assert found["saving_bytes"] == (516 - 468) * MIB
    assert "not after forward" in found["fix"]


def test_gradients_that_accumulate_must_stay(tmp_path):
    assert "kept_gradients" not in findings(Job(limit=800).train_on(8, 8, accumulate=2).load(tmp_path))


def test_an_optimizers_temporaries(tmp_path):
    changed = Job().train_on(1, 1)
    found = findings(Job(limit=520, foreach=True).train_on(1, 1).load(tmp_path))["unfused_optimizer"]
    assert found["saving_bytes"] == (288 + 96 + 96) * MIB - changed.peak
    assert "fused=True" in found["fix"]


class WithScores(Job):
    """Each layer also saves a softmax of 2 MiB a sample."""

    def layer(self, index, batch):
        scores = [batch, 8, LENGTH, LENGTH]
        with self.in_module(f"layers.{index}"):
            softmax = self.make("aten::softmax", [scores], scores, FP32, FP32)
        seq, saved, result = super().layer(index, batch)
        return seq, [softmax, *saved], result


def test_attention_scores(tmp_path):
    found = findings(WithScores().train_on(64, 64).load(tmp_path))["unfused_attention"]
    assert found["saving_bytes"] == 4 * 2 * 64 * MIB
    assert "scaled_dot_product_attention" in found["fix"]


@pytest.mark.parametrize(
    ("limit", "is_expandable", "is_listed"), [(800, False, True), (800, True, False), (8000, False, False)]
)
def test_unused_cache_matters_only_when_memory_is_short(tmp_path, limit, is_expandable, is_listed):
    job = Job(limit=limit)
    job.unused = 100 * MIB
    found = findings(job.train_on(8, 8).with_census(expandable_segments=is_expandable).load(tmp_path))
    assert found.get("fragmentation", {}).get("saving_bytes") == (100 * MIB if is_listed else None)
