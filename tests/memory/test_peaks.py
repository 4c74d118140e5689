"""The peak after a change, against the job really changed. tests/memory/job.py has the arithmetic."""

import pytest

import analyze
from tests.builders import codes
from tests.memory.job import MIB, Job, findings

ALL = range(4)


def peak_after(result, *actions, **more):
    return result.whatif(apply=actions, **more).summary["predicted_peak_bytes"] / MIB


@pytest.mark.parametrize(("factor", "peak"), [(1, 648), (0.5, 288 + 180), (4, 288 + 1440), (0.125, 288 + 96 + 3)])
def test_another_batch(tmp_path, factor, peak):
    """With one sample, the peak moves to the end of backward, where the gradients are."""
    really = Job().train_on(int(8 * factor)).peak / MIB
    assert peak_after(Job().train_on(8, 8).load(tmp_path), f"batch_factor={factor}") == really
    assert really == pytest.approx(peak, abs=3)


@pytest.mark.parametrize(("zeroing", "passes"), [("after", 1), ("after", 2), ("late", 1)])
def test_smaller_passes_keep_the_gradients_of_the_one_before(tmp_path, zeroing, passes):
    traced = Job(zeroing=zeroing).train_on(8, 8, accumulate=passes).load(tmp_path)
    assert peak_after(traced, "micro_batch_factor=0.5") == 288 + 96 + 45 * 4
    assert Job().train_on(4, accumulate=2).peak == (288 + 96 + 45 * 4) * MIB


def test_a_batch_with_as_many_rows_as_a_weight_still_grows(tmp_path):
    """16 samples are 4096 tokens, so that a flattened input has a weight's shape."""
    job = Job().train_on(16, 16)
    for event in job.events:
        if event["name"] in ("aten::add", "aten::to"):
            event["args"]["Input Dims"] = [[4096, 2048]]
    assert peak_after(job.load(tmp_path), "batch_factor=2") == 288 + 45 * 32


def test_an_optimizers_temporaries_do_not_grow(tmp_path):
    assert peak_after(Job(foreach=True).train_on(1, 1).load(tmp_path), "batch_factor=2") == 288 + 96 + 96


def test_throughput_counts_the_larger_batch(tmp_path):
    summary = Job().train_on(8, 8).load(tmp_path, tokens_per_step=2048).whatif(apply="batch_factor=4").summary
    assert summary["predicted_step_us"] == pytest.approx(4 * summary["baseline_step_us"], rel=0.06)
    assert summary["predicted_tokens_per_s"] == pytest.approx(4 * 2048 / summary["predicted_step_us"] * 1e6)


@pytest.mark.parametrize(("action", "layers"), [("checkpointing", ALL), ("checkpointing=3", range(3))])
def test_checkpointing(tmp_path, action, layers):
    plain, changed = Job().train_on(32, 32).load(tmp_path), Job(checkpointed=layers).train_on(32, 32)
    assert peak_after(plain, action) == changed.peak / MIB == 288 + (45 - 4 * len(layers)) * 32
    step_us = changed.load(tmp_path, "changed.json").summary["step_us"]
    assert plain.whatif(apply=action).summary["predicted_step_us"] == pytest.approx(step_us, rel=0.02)


@pytest.mark.parametrize(("action", "kept"), [("no_checkpointing", 0), ("no_checkpointing=1", 3)])
def test_no_checkpointing(tmp_path, action, kept):
    assert peak_after(Job(checkpointed=ALL).train_on(32, 32).load(tmp_path), action) == 288 + (45 - 4 * kept) * 32


def test_changes_combine(tmp_path):
    result = Job().train_on(32, 32).load(tmp_path)
    assert peak_after(result, "batch_factor=2", "checkpointing") == 288 + 29 * 64
    assert peak_after(result, "chunked_loss") == pytest.approx(288 + (21 + 24 / 8) * 32, abs=32)


@pytest.mark.parametrize(("checkpointed", "action"), [(ALL, "checkpointing"), ((), "no_checkpointing")])
def test_an_action_that_the_job_has_taken_changes_nothing(tmp_path, checkpointed, action):
    result = Job(checkpointed=checkpointed).train_on(8, 8).load(tmp_path).whatif(apply=action)
    assert codes(result) == ["no_effect"]
    assert result.summary["predicted_peak_bytes"] == result.summary["baseline_peak_bytes"]


@pytest.mark.parametrize(
    "action",
    ["compile_it", "batch_factor", "batch_factor=0", "batch_factor=nan", "checkpointing=1.5", "chunked_loss=2"],
)
def test_a_bad_action_is_refused(tmp_path, action):
    with pytest.raises(analyze.AnalyzeError, match=f"--apply {action}: .*(Use one of|write it as)"):
        Job().train_on(1).load(tmp_path).whatif(apply=action)


def test_the_batch_that_fits_leaves_room_for_the_allocator(tmp_path):
    """100 samples take 4500 and 3%, and their largest block 800 more: 5723 with the state."""
    job = Job(limit=5723).train_on(8, 8)
    job.header["kinetoscope"] = {"format": 1, "settings": {"loaders": [{"batch_size": 8}]}}
    result = job.load(tmp_path)
    assert [result.summary[key] for key in ("largest_batch_factor", "largest_batch")] == [12.5, 100]
    assert [result.whatif(apply=f"batch_factor={factor}").summary["fits"] for factor in (12.4, 12.6)] == [True, False]


def test_expandable_segments_need_no_room_for_the_largest_block(tmp_path):
    result = Job(limit=288 + 4635).train_on(8, 8).with_census(expandable_segments=True).load(tmp_path)
    assert result.summary["largest_batch_factor"] == 12.5


def test_a_batch_that_ran_fits_however_tight_it_was(tmp_path):
    assert Job(limit=650).train_on(8, 8).load(tmp_path).summary["largest_batch_factor"] == 1


def test_a_cap_lowers_the_limit_and_another_gpu_replaces_it(tmp_path):
    result = Job().train_on(8, 8).with_census(allowed_bytes=5723 * MIB, outside_bytes=20 << 30).load(tmp_path)
    assert result.summary["largest_batch_factor"] == 12.5
    on_t4 = result.whatif(device="T4", apply="batch_factor=64").summary
    assert (on_t4["memory_limit_bytes"], on_t4["fits"]) == (16 * 10**9 - 1024 * MIB, False)
    assert "does not fit" in on_t4["verdict"]


@pytest.mark.parametrize(
    ("limit", "advice", "peak"), [(4000, "turn checkpointing off", 1728), (1800, "first 2 layers", 1472)]
)
def test_the_plan_drops_only_the_checkpointing_that_memory_allows(tmp_path, limit, advice, peak):
    result = Job(limit=limit, checkpointed=ALL).train_on(32, 32).load(tmp_path)
    assert advice in findings(result)["recompute"]["fix"]
    assert result.whatif(fix="recompute").summary["predicted_peak_bytes"] == peak * MIB
    assert "recompute" in result.table("plan")["code"]
    assert findings(result)["recompute"]["saving_bytes"] == (1216 - peak) * MIB


def test_what_would_not_fit_is_not_advised(tmp_path):
    result = Job(limit=1300, checkpointed=ALL).train_on(32, 32).load(tmp_path)
    assert "recompute" not in findings(result)
    assert all(peak <= 1216 * MIB for peak in result.table("plan")["peak_bytes"])
