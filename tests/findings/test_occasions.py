"""Warm-up, evaluation, saves and a loader's restart are set apart, and the rest is judged."""

import pytest
from pytest import approx

from tests.builders import by
from tests.findings.loop import FETCH, STEP_US, Loop
from tests.findings.test_known_causes import planning, searching

MIB = 1 << 20


def evaluate(trace):
    trace.gemms(24)
    trace.item()


def save(trace):
    """As a trace with no stacks shows it: each tensor is downloaded and written."""
    trace.sync("cudaDeviceSynchronize")
    for _ in range(20):
        trace.copy("DtoH", 8 * MIB, 1000, "aten::copy_")
        trace.pause(4000)


def marked_save(trace):
    trace.sync("cudaDeviceSynchronize")
    trace.during("call/torch.save", 100_000)


def restarting(trace, place):
    if place == 2:
        trace.during(FETCH, 10_000)  # it finds no batch, and stops the workers
        trace.pause(40_000)
    trace.during(FETCH, 50_000 if place == 2 else 10)


def loader_restart(**settings):
    places = iter(range(4))
    return Loop(**settings).steps(4, before=lambda trace: restarting(trace, next(places)))


OCCASIONS = {
    "evaluation": (lambda: Loop().steps(4, after=evaluate, only_in=[2]), "evaluation", 24_000),
    "inferred save": (lambda: Loop().steps(4, after=save, only_in=[2]), "checkpoint_save", 100_000),
    "marked save": (lambda: Loop().steps(4, after=marked_save, only_in=[2]), "checkpoint_save", 100_000),
    "restart": (loader_restart, "loader_restart", 100_000),
}


@pytest.mark.parametrize(("build", "kind", "cost_us"), OCCASIONS.values(), ids=OCCASIONS)
def test_an_occasion_has_its_cost_and_the_usual_step_its_verdict(tmp_path, build, kind, cost_us):
    result = build().load(tmp_path)
    assert result.table("occasions").select("occasion", "step", "added_us").rows() == [
        (kind, 12, approx(cost_us, rel=0.01))
    ]
    assert result.summary["usual_step_us"] == approx(STEP_US, rel=0.01)
    assert result.summary["step_us"] == approx(STEP_US + cost_us / 4, rel=0.01)
    assert result.summary["bound"] == "compute" and "That leaves out" in result.summary["verdict"]
    assert by(result, "findings", "code", "saving_us") == {kind: approx(cost_us / 4, rel=0.02)}
    assert "Usual step" in result._repr_markdown_()


def test_an_evaluation_is_not_blamed_on_the_profiler_nor_counted_in_the_measured_steps_mfu(tmp_path):
    def summary(**planted):
        trace = Loop().steps(4, **planted)
        trace.header["kinetoscope"] = {"format": 1, "unprofiled_step_us": STEP_US}
        return trace.load(tmp_path).summary

    found = summary(after=evaluate, only_in=[2])
    assert found["profiler_overhead"] == approx(0, abs=0.01)
    # Eight GEMMs of 2 × 4096 × 4096 × 6400 FLOPs, at 312 TFLOP/s.
    assert found["mfu_unprofiled"] == approx(8 * 2 * 4096 * 4096 * 6400 / 312e6 / STEP_US)
    assert found["estimated_idle_share"] == approx(0, abs=0.01)


def test_a_teacher_in_every_step_is_no_evaluation(tmp_path):
    assert Loop().steps(4, before=lambda trace: trace.gemms(8)).load(tmp_path).table("occasions").is_empty()


def test_an_evaluation_is_found_beside_a_teacher(tmp_path):
    places = iter(range(4))
    trace = Loop().steps(4, lambda t: t.gemms(4), lambda t: next(places) == 1 and evaluate(t))
    assert by(trace.load(tmp_path), "occasions", "occasion", "added_us") == {"evaluation": approx(24_000, rel=0.01)}


def test_downloads_in_every_step_are_no_save(tmp_path):
    assert "checkpoint_save" not in Loop().steps(after=save).findings(tmp_path)


def test_a_save_in_every_step_is_a_finding_and_part_of_the_usual_step(tmp_path):
    result = Loop().steps(after=marked_save).load(tmp_path)
    assert result.table("findings")["code"][0] == "checkpoint_save"
    assert (result.summary["bound"], result.summary["usual_step_us"]) == ("host", approx(STEP_US + 100_000, rel=0.01))


@pytest.mark.parametrize("slow", [[0], [2]])
def test_a_loader_that_stalls_now_and_then_neither_restarts_nor_warms_up(tmp_path, slow):
    places = iter(range(4))
    trace = Loop().steps(4, before=lambda t: t.during(FETCH, 50_000 if next(places) in slow else 10))
    assert list(trace.findings(tmp_path)) == ["dataloader"]
    assert trace.load(tmp_path).summary["bound"] == "input"


def test_workers_that_persist_are_not_told_to(tmp_path):
    fix = loader_restart(loaders=[{"persistent_workers": True}]).findings(tmp_path)["loader_restart"]["fix"]
    assert "persistent_workers" not in fix


def load_kernel(trace):
    correlation = trace.call("cudaLaunchKernel", trace.now, 100_000)
    trace.now += 100_000
    trace.kernel("lazily_loaded", trace.now, 5, correlation=correlation)


def start_library(trace):
    with trace.in_op("aten::linear"):
        trace.during("cudaFree", 70_000, "cuda_runtime")
        trace.during("cudaMalloc", 30_000, "cuda_runtime")


def script(trace):
    for host in (50, 100_000, 50, 50, 50):  # TorchScript compiles in a function's second run
        trace.launch("scripted", host=host)


FIRST_CALLS = {
    "loading": (load_kernel, 100_000),
    "set-up": (lambda trace: trace.during("cudaStreamCreateWithFlags", 100_000, "cuda_runtime"), 100_000),
    "allocating": (start_library, 100_000),
    "autotuning": (lambda trace: searching(trace, 56), 61_500),
    "planning": (lambda trace: planning(trace, 512), 60_000),
    "TorchScript": (script, 100_000),
}


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize(("first_call", "cost_us"), FIRST_CALLS.values(), ids=FIRST_CALLS)
def test_first_calls_are_warm_up_even_in_a_trace_of_one_step(tmp_path, first_call, cost_us, steps):
    result = Loop(first_step=0).steps(steps, before=first_call, only_in=[0]).load(tmp_path)
    assert by(result, "findings", "code", "saving_us") == {"warmup": approx(cost_us / steps, rel=0.03)}
    assert by(result, "occasions", "occasion", "added_us") == {"warmup": approx(cost_us, rel=0.01)}
    assert (result.summary["bound"], result.summary["usual_step_us"]) == ("compute", approx(STEP_US, rel=0.04))


def test_emptying_the_cache_in_the_first_step_is_no_warm_up(tmp_path):
    trace = Loop().steps(4, after=lambda trace: trace.during("cudaFree", 11_000, "cuda_runtime"), only_in=[0])
    assert "empty_cache" in trace.findings(tmp_path)["allocator"]["fix"]


def test_a_plan_in_the_one_step_of_a_warm_job_is_for_a_new_shape(tmp_path):
    assert list(Loop(first_step=10).steps(1, before=lambda t: planning(t, 512)).findings(tmp_path)) == ["shape_plans"]


def test_a_launch_that_waits_for_room_in_the_queue_loads_nothing(tmp_path):
    trace = Loop(first_step=0)
    with trace.one_step():
        trace.gemms(300, gpu=5000)
        correlation = trace.call("cudaLaunchKernel", trace.now, 5000)
        trace.kernel("another", trace.gpu_free, 5, correlation=correlation)
        trace.now += 5000
    assert trace.load(tmp_path).table("occasions").is_empty()


def test_a_slow_first_step_of_a_window_on_a_warm_job_is_no_warm_up(tmp_path):
    def findings(trace):
        return list(trace.steps(4, before=lambda t: t.pause(50_000), only_in=[0]).findings(tmp_path))

    assert findings(Loop()) == ["warmup"]
    assert findings(Loop(cpu_cores=8)) == ["host_pause"]  # from `capture`, at step 10
