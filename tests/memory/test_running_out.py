"""Out of memory is the verdict. tests/memory/job.py has the arithmetic."""

import pytest

from tests.builders import A100, TraceBuilder, codes
from tests.memory.job import CLASSES, HIDDEN, LENGTH, MIB, WIDTH, Job, findings, in_mib


def plan(result):
    return in_mib(result, "plan", "code", "peak_bytes")


def test_a_longer_batch_fails_in_the_loss(tmp_path):
    """It has 288 + 25 × 64 and asks for 8 × 64. The step would have needed 288 + 45 × 64."""
    result = Job(limit=2300).train_on(16, 16, 64).load(tmp_path)
    summary, (first, *ways) = result.summary, findings(result).values()
    assert summary["verdict"].startswith(
        "Out of memory in step 12: a request for 512 MiB failed in forward, in aten::cross"
    )
    assert "Fragmentation is not the cause" in summary["verdict"]
    assert (summary["out_of_memory_bytes"], summary["needed_bytes"]) == (512 * MIB, 3168 * MIB)
    assert in_mib(result, "memory_kinds", "kind", "at_failure_bytes")["activations"] == 25 * 64
    assert (first["code"], first["op"]) == ("out_of_memory", "aten::cross_entropy_loss")
    assert "4.00 times the memory, with an input bf16[64,256,2048] in place of bf16[16,256,2048]" in first["evidence"]
    assert first["fix"] == ways[0]["fix"]
    assert {"full_logits", "smaller_batch", "checkpointing"} <= {way["code"] for way in ways}


def test_the_plan_begins_with_what_makes_it_fit(tmp_path):
    result = Job(limit=2300).train_on(16, 16, 64).load(tmp_path)
    first, *_ = result.table("plan").rows(named=True)
    assert first["cost_us"] == -first["saving_unprofiled_us"] >= 0
    assert max(plan(result).values()) <= 288 + (2300 - 288) / 1.03
    assert result.whatif(fix=first["code"]).summary["fits"] is True
    assert result.whatif().summary["fits"] is False


def test_only_as_many_layers_as_needed_are_checkpointed(tmp_path):
    """Of 288 + (3100 - 288 - 512) / 1.03 = 2521, it is 647 short, and a layer saves 256."""
    found = findings(Job(limit=3100).train_on(16, 16, 64).load(tmp_path))["checkpointing"]
    assert "the first 3 of the 4 layers" in found["fix"]
    assert found["saving_bytes"] == 768 * MIB


def test_a_job_that_ran_out_keeps_its_checkpointing(tmp_path):
    assert "recompute" not in findings(Job(limit=1500, checkpointed=range(4)).train_on(16, 16, 64).load(tmp_path))


def test_fragmentation_is_to_blame_only_if_the_step_would_fit(tmp_path):
    job = Job(limit=2000).train_on(16, 16)
    job.unused = 1300 * MIB
    result = job.train_on(16).load(tmp_path)
    assert "Fragmentation is to blame" in result.summary["verdict"]
    assert next(iter(plan(result))) == "fragmentation"
    assert "expandable_segments:True" in findings(result)["out_of_memory"]["fix"]

    job = Job(limit=2000).train_on(16, 16)
    job.unused = 600 * MIB
    assert "Fragmentation is not the cause" in job.train_on(64).load(tmp_path).summary["verdict"]


def test_the_limit_under_an_unknown_cap_is_what_the_job_got(tmp_path):
    job = Job(limit=2300).train_on(16, 16, 64)
    job.header["deviceProperties"] = [A100 | {"totalGlobalMem": 40 << 30}]
    assert job.load(tmp_path).summary["memory_limit_bytes"] == (288 + 25 * 64) * MIB


def test_a_request_that_the_job_gets_over_is_no_verdict(tmp_path):
    job = Job().train_on(8)
    job.event("cpu_instant_event", "[OutOfMemory]", job.now, 0, Bytes=1 << 40)["ph"] = "i"
    result = job.train_on(8).load(tmp_path)
    assert (result.summary["out_of_memory_bytes"], result.summary["needed_bytes"]) == (1 << 40, None)
    assert "memory" not in result.summary["verdict"].lower().replace("memory-bound", "").replace("memory bandwidth", "")
    assert "out_of_memory" not in findings(result)


def test_the_hosts_memory_is_not_the_gpus(tmp_path):
    job = Job(limit=2300).train_on(16, 16, 64)
    next(event for event in job.events if event["name"] == "[OutOfMemory]")["args"]["Device Type"] = 0
    result = job.load(tmp_path)
    assert "512 MiB on the host failed" in result.summary["verdict"]
    assert "host's memory" in findings(result)["out_of_memory"]["fix"]
    assert "full_logits" not in findings(result)


def test_the_first_traced_step_fails(tmp_path):
    """With no whole step, the loss's three tensors of 8 a sample are added to what forward had saved."""
    result = Job(limit=2300).train_on(64).with_census(trainable_bytes=96 * MIB, fused_optimizer=True)
    result.header["kinetoscope"]["stopped_by"] = "OutOfMemoryError"
    next(event for event in result.events if event["name"].startswith("ProfilerStep"))["name"] = "unfinished step"
    result = result.load(tmp_path)
    assert result.summary["steps"] == 0
    assert result.summary["needed_bytes"] == 3168 * MIB
    assert result.table("plan")["step_us"].to_list() == [None]


def test_without_capture_a_first_step_gets_savings_and_no_promise(tmp_path):
    result = Job(limit=2300).train_on(64).load(tmp_path)
    assert [result.summary[key] for key in ("needed_bytes", "largest_batch_factor")] == [None, None]
    assert "needs at least" in findings(result)["out_of_memory"]["evidence"]
    assert list(findings(result)) == ["out_of_memory", "full_logits", "smaller_batch", "checkpointing"]
    assert plan(result) == {}


def census_of_failure(batch=64, layers_done=2, limit=2300, state=False, **request):
    """What `capture` writes for the same job if it fails before its window, half-way through a layer."""
    blocks = [block for block in Job().census if state or block[2] == "parameters"]
    shapes = [[batch, LENGTH, WIDTH], [batch, LENGTH, HIDDEN], [batch, LENGTH, HIDDEN]]
    saved = [(f"layers.{index}", dims) for index in range(layers_done) for dims in shapes]
    for number, (module, dims) in enumerate([*saved, (f"layers.{layers_done}", shapes[0])]):
        blocks.append([number, dims[-1] * batch * 512, "activations", module, "AddmmBackward0", dims, "bfloat16"])
    allocated = sum(block[1] for block in blocks)
    trace = TraceBuilder()
    trace.range("unfinished step", 0, 10)
    trace.header["kinetoscope"] = {
        "format": 1,
        "stopped_by": "OutOfMemoryError",
        "memory": {
            "gpu": 0,
            "total_bytes": 40 << 30,
            "allowed_bytes": limit * MIB,
            "outside_bytes": 1 << 30,
            "trainable_bytes": 96 * MIB,
            "optimizers": ["AdamW"],
            "fused_optimizer": True,
            "output_features": CLASSES,
        },
        "out_of_memory": {
            "step": 0,
            "requested_bytes": 2 * batch * MIB,
            "allocated_bytes": allocated,
            "reserved_bytes": allocated,
            "phase": "forward",
            "op": "Linear.forward",
            "module": f"layers.{layers_done}.fc",
            "line": "train.py:9 in main",
            "inputs": [[[batch, LENGTH], "int64"]],
            "batch_size": batch,
            "blocks": blocks,
        }
        | request,
    }
    return trace


def test_a_failure_in_step_0_is_explained_and_completed(tmp_path):
    """To 96 and two layers of 5 × 64, it adds two layers, the logits and the optimizer's state: 288 + 44 × 64."""
    result = census_of_failure(limit=850).load(tmp_path)
    summary = result.summary
    assert summary["verdict"].startswith(
        "Out of memory in step 0: a request for 128 MiB failed in forward, in Linear.forward of layers.2.fc "
        "at train.py:9"
    )
    assert codes(result) == []
    assert summary["peak_allocated_bytes"] == (96 + 11 * 64) * MIB
    assert in_mib(result, "memory_kinds", "kind", "at_peak_bytes")["activations"] == 11 * 64
    assert summary["needed_bytes"] == (288 + 44 * 64) * MIB
    assert summary["largest_batch"] == (850 - 288) // (1.06 * 44 + 8) == 10
    accumulated = (850 - 288 - 96) // (1.06 * 44 + 8)  # it then holds the gradients too
    assert f"from 64 to {accumulated:.0f}." in findings(result)["smaller_batch"]["fix"]


def test_a_gradient_in_flight_in_the_loss_shrinks_with_the_logits(tmp_path):
    """The census has it as a block with no kind or shape. Chunks leave an eighth of three such tensors."""
    logits = 64 * LENGTH * CLASSES * 4
    trace = census_of_failure(layers_done=3, phase="backward", op="LogSoftmaxBackward0", requested_bytes=logits)
    request = trace.header["kinetoscope"]["out_of_memory"]
    request["blocks"] += [
        [1 << 50, logits, "activations", None, "LogSoftmaxBackward0", [64 * LENGTH, CLASSES], "float32"],
        [1 << 51, logits],
    ]
    request["allocated_bytes"] += 2 * logits
    assert findings(trace.load(tmp_path))["full_logits"]["saving_bytes"] == 3 * logits * 7 / 8


def test_layers_that_differ_are_not_foreseen(tmp_path):
    """As the stages of a vision model do."""
    trace = census_of_failure(limit=1200)
    blocks = trace.header["kinetoscope"]["out_of_memory"]["blocks"]
    blocks.append([1 << 50, 304 * MIB, "parameters", "layers.3.wide"])
    result = trace.load(tmp_path)
    assert [result.summary[key] for key in ("needed_bytes", "largest_batch")] == [None, None]
    assert "a guess" in findings(result)["out_of_memory"]["fix"]


def test_a_failure_in_the_update_is_not_blamed_on_the_batch(tmp_path):
    trace = census_of_failure(batch=1, limit=400, state=True, phase="optimizer", requested_bytes=32 * MIB)
    trace.header["kinetoscope"]["memory"]["fused_optimizer"] = False
    found = findings(trace.load(tmp_path))
    assert found["out_of_memory"]["fix"] == "Pass fused=True to the optimizer."
    assert "smaller_batch" not in found


def test_advice_fits_the_framework_that_the_error_passed_through(tmp_path):
    result = census_of_failure(limit=850, frameworks=["trainer"]).load(tmp_path)
    assert "per_device_train_batch_size" in findings(result)["out_of_memory"]["fix"]


def test_whatif_gives_a_peak_where_it_has_no_step(tmp_path):
    result = census_of_failure(limit=850).load(tmp_path)
    summary = result.whatif(apply="checkpointing", device="H100").summary
    assert [summary[key] for key in ("predicted_peak_bytes", "fits")] == [(288 + 28 * 64) * MIB, True]
    assert summary["predicted_step_us"] is None


def test_step_1_is_the_first_with_the_optimizers_state(tmp_path):
    trace = census_of_failure(
        limit=1000, state=True, step=1, allocated_after_steps=[384 * MIB], earlier_peak_bytes=900 * MIB
    )
    evidence = findings(trace.load(tmp_path))["out_of_memory"]["evidence"]
    assert "Earlier steps peaked at 900 MiB. This is the first to hold the optimizer's 192 MiB of state" in evidence


def test_a_state_that_cannot_fit_gets_no_plan(tmp_path):
    result = census_of_failure(batch=1, limit=108).load(tmp_path)
    assert plan(result) == {}
    assert "Shard the model's state" in findings(result)["out_of_memory"]["fix"]


def test_a_job_can_need_a_fix_for_each_of_two_peaks(tmp_path):
    """The update needs 288 + 96 + 96 whatever the batch, and the loss 288 + 44 × 4. Its cache is in pieces too."""
    trace = census_of_failure(batch=4, limit=440, reserved_bytes=440 * MIB)
    trace.header["kinetoscope"]["memory"]["fused_optimizer"] = False
    stages = plan(trace.load(tmp_path))
    assert list(stages) == ["fragmentation", "unfused_optimizer", "full_logits"]
    assert (stages["fragmentation"], stages["unfused_optimizer"]) == (480, 464)
    assert stages["full_logits"] < 440


def test_an_optimizer_that_we_do_not_know_is_given_room_for_adams_state(tmp_path):
    trace = census_of_failure(limit=850)
    trace.header["kinetoscope"]["memory"]["optimizers"] = ["Homemade"]
    assert trace.load(tmp_path).summary["needed_bytes"] == (288 + 44 * 64) * MIB


def test_a_model_that_does_not_load(tmp_path):
    result = census_of_failure(limit=850, step=None, phase=None).load(tmp_path)
    assert result.summary["needed_bytes"] is None
    assert findings(result)["out_of_memory"]["fix"].startswith("The model itself does not fit")


def test_a_leak_that_ends_the_job_after_its_trace(tmp_path):
    job = Job(limit=2000, leak=10).train_on(8, 8, 8).with_census()
    kept = [[number, 10 * MIB, "temporaries", None, None, [10, MIB // 2], "bfloat16"] for number in range(136)]
    job.header["kinetoscope"]["out_of_memory"] = {
        "step": 145,
        "phase": "backward",
        "requested_bytes": 64 * MIB,
        "allocated_bytes": 1944 * MIB,
        "reserved_bytes": 1944 * MIB,
        "allocated_after_steps": [(288 + 10 * steps) * MIB for steps in (133, 134, 135)],
        "blocks": [*job.census, *kept, [999, 296 * MIB, "activations"]],
    }
    result = job.load(tmp_path)
    assert result.summary["verdict"].startswith("Out of memory in step 145, after the traced steps")
    assert (result.summary["steps"], result.summary["stopped_by"]) == (3, None)
    assert in_mib(result, "memory_kinds", "kind", "at_peak_bytes")["other"] == 1360
    assert list(findings(result))[:2] == ["out_of_memory", "memory_growth"]
    assert "smaller_batch" not in findings(result)
    assert plan(result)["memory_growth"] == 648


@pytest.mark.parametrize(
    "stored", [{"step": "x", "blocks": 5, "inputs": [[1], None], "phase": []}, {"requested_bytes": 512}]
)
def test_a_failure_with_little_recorded_is_still_the_verdict(tmp_path, stored):
    trace = census_of_failure()
    trace.header["kinetoscope"] |= {"memory": None, "out_of_memory": stored}
    result = trace.load(tmp_path)
    assert result.summary["verdict"].startswith("Out of memory")
    assert all(result.table(name) is not None for name in result.tables)
    assert list(findings(result)) == ["out_of_memory"]
