"""Every byte has a kind and an owner. tests/memory/job.py has the arithmetic."""

import pytest

import analyze
from tests.builders import SAMPLES, by
from tests.memory.job import MIB, WEIGHTS, Job, in_mib

AT_PEAK = {"parameters": 96, "optimizer_state": 192, "gradients": 0, "activations": 232, "temporaries": 128, "other": 0}


def kinds(result, column="at_peak_bytes"):
    return in_mib(result, "memory_kinds", "kind", column)


@pytest.mark.parametrize("has_census", [False, True])
def test_the_kinds_add_up_to_the_peak(tmp_path, has_census):
    job = Job().train_on(8, 8)
    result = (job.with_census() if has_census else job).load(tmp_path)
    assert kinds(result) == AT_PEAK
    assert result.summary["peak_allocated_bytes"] == (288 + 45 * 8) * MIB
    assert kinds(result, "most_bytes") == AT_PEAK | {"gradients": 96}
    inferred = {} if has_census else {"parameters": 96, "optimizer_state": 192}
    assert {kind: size for kind, size in kinds(result, "inferred_bytes").items() if size} == inferred
    assert any("kinds are inferred" in note for note in result._report.notes) != has_census


def test_the_peak_has_a_step_a_phase_and_an_op(tmp_path):
    summary = Job().train_on(8, 16, 8).load(tmp_path).summary
    assert [summary[f"peak_{key}"] for key in ("step", "phase", "op")] == [
        11,
        "backward",
        "aten::_log_softmax_backward_data",
    ]


def test_chosen_steps_have_their_own_peak(tmp_path):
    assert kinds(Job().train_on(8, 16, 8).load(tmp_path, steps=12)) == AT_PEAK


def test_holders_have_a_module_an_op_and_a_shape(tmp_path):
    holders = Job().train_on(8, 8).load(tmp_path).table("memory_holders").filter(kind="activations")
    rows = holders.select("module", "holder", "shape", "blocks", "live_bytes").rows()
    assert ("layers.N.fc", "aten::linear", "bf16[8,256,4096]", 4, 64 * MIB) in rows
    assert (None, "aten::cross_entropy_loss", "fp32[8,256,8192]", 1, 64 * MIB) in rows


def test_modules_and_layers_hold_their_state_and_their_activations(tmp_path):
    result = Job().train_on(8, 8).load(tmp_path)
    state = 16 + 32
    assert in_mib(result, "modules", "module", "at_peak_bytes")["layers.2"] == state + 5 * 8
    assert in_mib(result, "modules", "module", "self_at_peak_bytes")["layers.2.fc"] == state + 2 * 8
    assert in_mib(result, "layers", "layer", "at_peak_bytes") == dict.fromkeys(range(4), 88) | {None: 648 - 4 * 88}


def test_frozen_weights_are_parameters_with_no_state(tmp_path):
    found = kinds(Job(frozen=["layers.0.fc", "head"], older=20).train_on(8, 8).load(tmp_path))
    assert (found["parameters"], found["optimizer_state"], found["other"]) == (96, 2 * 48, 20)


def test_what_nothing_explains_stays_other(tmp_path):
    result = Job(older=1000).train_on(8, 8).load(tmp_path)
    assert kinds(result) == AT_PEAK | {"other": 1000}
    assert in_mib(result, "memory_peak", "module", "live_bytes")["(allocated before recording)"] == 1000


def test_a_head_that_shares_the_embedding_counts_once(tmp_path):
    job = Job(older=64).train_on(8, 8)
    for step in [event for event in job.events if event["name"].startswith("ProfilerStep")]:
        job.op("aten::embedding", step["ts"] - 1_000_000, 0.1, dims=[WEIGHTS["head"], [8, 256]])
    assert kinds(job.load(tmp_path)) == AT_PEAK | {"other": 64}


@pytest.mark.parametrize("zeroing", ["late", "in_place"])
@pytest.mark.parametrize("has_census", [False, True])
def test_gradients_from_before_the_recording(tmp_path, zeroing, has_census):
    job = Job(zeroing=zeroing).train_on(8, 8)
    first_step = (job.with_census() if has_census else job).load(tmp_path, steps=10)
    assert first_step.table("memory_step")["gradients_bytes"][0] == 96 * MIB
    assert kinds(first_step)["other"] == 0


def test_accumulated_gradients_are_at_the_peak_and_are_no_growth(tmp_path):
    result = Job().train_on(8, 8, accumulate=2).load(tmp_path)
    assert kinds(result) == AT_PEAK | {"gradients": 96}
    assert result.summary["memory_growth_bytes"] == 0


def test_the_census_counts_a_tensor_without_its_blocks_slack(tmp_path):
    job = Job(older=1).train_on(8, 8).with_census(host_bytes={"optimizer_state": 5 * MIB, "gradients": 64})
    job.census[0][1] += MIB
    result = job.load(tmp_path)
    assert kinds(result) == AT_PEAK | {"other": 1}
    assert {kind: size for kind, size in kinds(result, "offloaded_bytes").items() if size} == {"optimizer_state": 5}


def test_what_fsdp_gathers_is_parameters_and_does_not_grow(tmp_path):
    job = Job()
    with job.inside("FSDP::all_gather (layers.0)"):
        job.allocate([50, MIB // 2])
    result = job.train_on(8, 8).with_census().load(tmp_path)
    assert kinds(result) == AT_PEAK | {"parameters": 96 + 50}
    assert result.whatif(apply="batch_factor=2").summary["predicted_peak_bytes"] == (288 + 50 + 45 * 16) * MIB


def test_a_release_that_went_unrecorded_does_not_break_the_sum(tmp_path):
    job = Job().train_on(8, 8).with_census()
    job.events.remove(next(event for event in job.events if event["args"].get("Bytes") == -32 * MIB))
    result = job.load(tmp_path)
    assert sum(kinds(result).values()) == 648
    assert any("32 MiB too much" in note for note in result._report.notes)


def test_an_allocation_that_went_unrecorded_is_in_the_peak(tmp_path):
    job = Job().train_on(8)
    job.events.remove(
        max((e for e in job.events if e["name"] == "[memory]"), key=lambda e: e["args"]["Total Allocated"])
    )
    assert sum(kinds(job.load(tmp_path)).values()) == 648


def test_the_step_is_stacked_by_kind_and_has_its_peak(tmp_path):
    moments = Job().train_on(8, 8).load(tmp_path).table("memory_step")
    stacked = sum(moments[f"{kind}_bytes"] for kind in AT_PEAK)
    assert stacked.equals(moments["allocated_bytes"], check_names=False)
    assert stacked.max() == 648 * MIB
    assert moments["phase"].unique(maintain_order=True).to_list() == ["forward", "backward", "optimizer"]


def test_the_gpus_memory_adds_up(tmp_path):
    job = Job(limit=4096)
    job.unused = 300 * MIB
    job.train_on(8, 8).with_census(graph_pool_bytes=100 * MIB, allowed_bytes=2048 * MIB)
    assert in_mib(job.load(tmp_path), "memory_device", "use", "bytes") == {
        "allocated": 648,
        "graph_pools": 100,
        "cached": 200,
        "outside_torch": 1024,
        "free": 2048 - 948,
        "beyond_cap": 2048,
    }


def test_what_is_outside_torch_is_unknown_without_capture(tmp_path):
    uses = by(Job().train_on(8, 8).load(tmp_path), "memory_device", "use", "bytes")
    assert uses == {"allocated": 648 * MIB, "cached": 0, "outside_torch": None}


def test_a_replayed_step_has_only_the_census(tmp_path):
    job = Job().train_on(8, 8).with_census()
    job.events = [event for event in job.events if event["name"] != "[memory]"]
    job.header["kinetoscope"] |= {"peak_allocated_bytes": 300 * MIB, "peak_reserved_bytes": 900 * MIB}
    result = job.load(tmp_path)
    assert kinds(result) == dict.fromkeys(AT_PEAK, 0) | {"parameters": 96, "optimizer_state": 192, "other": 12}
    assert set(kinds(result, "most_bytes").values()) == {None}
    assert result.summary["largest_batch_factor"] is None


def test_without_memory_events_all_is_unknown(tmp_path):
    job = Job().train_on(8, 8)
    job.events = [event for event in job.events if event["name"] != "[memory]"]
    result = job.load(tmp_path)
    assert [result.table(name).height for name in result.tables if name.startswith("memory_")] == [0] * 9
    assert result.table("modules")["at_peak_bytes"].count() == 0
    assert result.summary["memory_growth_bytes"] is None
    assert result.whatif(apply="batch_factor=2").summary["predicted_peak_bytes"] is None


@pytest.mark.parametrize(
    "block",
    [[], [1], "text", [None, -5], [1, 2**70], [7, 512, 3, [], {}, "x", 9], [7, 512, "new", "m", "n", [2**40] * 9]],
)
def test_a_damaged_census_changes_no_sum(tmp_path, block):
    job = Job(older=1).train_on(8, 8).with_census()
    job.census.append(block)
    assert kinds(job.load(tmp_path)) == AT_PEAK | {"other": 1}


def test_the_sample_agrees_with_its_models_size():
    """326M parameters in fp32, trained by AdamW."""
    result = analyze.load(SAMPLES / "train.pt.trace.json.gz")
    most, weights = by(result, "memory_kinds", "kind", "most_bytes"), 4 * result.summary["parameters"]
    assert [most["parameters"], most["gradients"], most["optimizer_state"] / 2] == pytest.approx(
        [weights] * 3, rel=0.01
    )
    assert by(result, "memory_kinds", "kind", "peak_share")["other"] < 0.01
