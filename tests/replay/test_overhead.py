"""The step without the profiler. Times are microseconds, and kernels are short unless a test says otherwise."""

import gzip
import json
import re

import pytest

import analyze
from tests.builders import SAMPLES, TraceBuilder

LEFT = 0.65  # of host time that drives the GPU, as docs/replay.md gives it


def steps(body, count=2, measured=None):
    trace = TraceBuilder(**({"kinetoscope": {"format": 1, "unprofiled_step_us": measured}} if measured else {}))
    for step in range(count):
        began = trace.now
        body(trace, step)
        trace.step(step, began, trace.now - began)
    return trace


def launching(trace, _=None, gpu=5):
    for _ in range(100):
        trace.run("aten::mm", host=100, gpu=gpu)


@pytest.fixture
def estimate(tmp_path):
    return lambda trace: trace.load(tmp_path).summary["estimated_step_us"]


def test_launching_is_slower_under_the_profiler(estimate):
    assert estimate(steps(launching)) == pytest.approx(LEFT * 10_000, rel=0.001)


def test_kernels_are_not(tmp_path):
    summary = steps(lambda trace, _: launching(trace, gpu=90)).load(tmp_path).summary
    assert summary["estimated_step_us"] == pytest.approx(9000, rel=0.02)
    assert summary["bound"] != "host"


@pytest.mark.parametrize("what", ["a sleep", "an op on the CPU", "loading"])
def test_nor_is_the_hosts_own_work(estimate, what):
    def body(trace, _):
        launching(trace)
        if what == "loading":
            trace.range("get_batch", trace.now, 4000)
        for start in range(0, 4000, 200) if what != "a sleep" else ():
            trace.op("aten::sort", trace.now + start, 200 if what == "an op on the CPU" else 1)
        trace.now += 4000

    assert estimate(steps(body)) == pytest.approx(LEFT * 10_000 + 4000, rel=0.005)


@pytest.mark.parametrize(
    ("category", "name", "times"), [("cpu_op", "aten::as_strided", 2), ("python_function", "f", 5)]
)
def test_each_event_costs_a_multiple_of_the_traces_own_trivial_ones(estimate, category, name, times):
    def body(trace, _):
        for _ in range(100):
            trace.event(category, name, trace.now + 50, 0.5)
            trace.run("aten::mm", host=100)

    events = 2 if category == "cpu_op" else 1  # the mm is an op too
    assert estimate(steps(body)) == pytest.approx(LEFT * 100 * (100 - events * times * 0.5), rel=0.001)


def test_the_profilers_own_stalls_go_entirely(estimate):
    def body(trace, _):
        launching(trace)
        trace.event("overhead", "Activity Buffer Request", trace.now, 3000, pid=-1)
        trace.now += 3000

    assert estimate(steps(body)) == pytest.approx(LEFT * 10_000, rel=0.01)


def test_a_pause_that_only_the_first_step_has_is_the_profiler_starting(estimate):
    def body(trace, step):
        trace.now += 0 if step else 2000
        launching(trace)

    assert estimate(steps(body)) == pytest.approx(LEFT * 10_000, rel=0.02)


def test_a_measurement_is_the_step_and_sets_the_hosts_speed(tmp_path):
    def body(trace, _):
        launching(trace)
        trace.range("get_batch", trace.now, 4000)
        trace.now += 4000

    result = steps(body, measured=4000 + 5000).load(tmp_path)
    assert result.summary["estimated_step_us"] == 9000
    assert result.whatif(host={"range:get_batch": 0}).summary["predicted_step_us"] == pytest.approx(5000, rel=0.02)


def test_where_loading_is_nearly_all_a_shorter_measurement_is_the_loaders(tmp_path):
    def body(trace, _):
        trace.range("get_batch", trace.now, 500_000)
        trace.now += 500_000
        launching(trace, gpu=200)

    result = steps(body, measured=450_000).load(tmp_path)
    assert result.whatif(host={"range:get_batch": 0}).summary["predicted_step_us"] == pytest.approx(20_000, rel=0.01)


def test_a_measurement_of_warm_steps_does_not_shrink_the_kernels_to_make_up_for_a_slow_first_one(tmp_path):
    def body(trace, step):
        trace.now += 0 if step else 80_000
        launching(trace, gpu=200)
        trace.call("cudaDeviceSynchronize", trace.now, 10_010)
        trace.now += 10_010

    result = steps(body, count=4, measured=20_010).load(tmp_path)
    after = result.whatif(fix="warmup").summary
    assert (result.summary["estimated_step_us"], after["baseline_step_us"]) == (20_010, pytest.approx(40_000, rel=0.01))
    assert after["predicted_step_us"] == pytest.approx(20_010, rel=0.04)
    assert "| Now |" in result._repr_markdown_() and "40.0 ms" in result._repr_markdown_().split("| Now |")[1][:30]
    percent = re.search(r"a step alone \((\d+)%\)", result._repr_markdown_())[1]
    assert int(percent) == pytest.approx(50, rel=0.04)  # 80 ms over 4 steps, of 40 ms


def test_a_measurement_that_the_trace_cannot_explain_is_named(tmp_path):
    def remarks(measured):
        return steps(lambda trace, _: launching(trace, gpu=200), measured=measured).load(tmp_path)._repr_markdown_()

    assert "predictions are rough" in remarks(12_000) and "predictions are rough" not in remarks(20_100)


def test_a_gpu_bound_step_that_was_measured_a_little_slower_does_not_blame_the_host(tmp_path):
    result = steps(lambda trace, _: launching(trace, gpu=200), measured=20_600).load(tmp_path)
    assert result.whatif(gpu={"all": 0.5}).summary["predicted_step_us"] == pytest.approx(10_300, rel=0.01)


@pytest.mark.parametrize("name", ["decoder_eager", "padded", "attention_cuda_graphs", "train"])
def test_real_steps_are_estimated_close_to_what_capture_measured(tmp_path, name):
    document = json.loads(gzip.decompress((SAMPLES / f"{name}.pt.trace.json.gz").read_bytes()))
    measured = document.pop("kinetoscope")["unprofiled_step_us"]
    (path := tmp_path / "bare.json").write_text(json.dumps(document))
    result = analyze.load(path)
    assert result.summary["estimated_step_us"] == pytest.approx(measured, rel=0.15)
    assert result.summary["unprofiled_step_us"] is None and "is an estimate" in result._repr_markdown_()
