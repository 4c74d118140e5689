"""The unprofiled step. Times are microseconds, and kernels are short unless a test says otherwise.

The profiler's shares of the host's time are fitted, so no test here states them. Each compares one trace with another,
or with a simulated job whose real step is known.
"""

import gzip
import json
import re

import pytest

import analyze
from tests.builders import A100, SAMPLES, TraceBuilder


def steps(body, count=2, measured=None, device=A100):
    trace = TraceBuilder(device, **({"kinetoscope": {"format": 1, "unprofiled_step_us": measured}} if measured else {}))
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


@pytest.fixture(scope="module")
def launching_us(tmp_path_factory):
    """What is left of the 10,000 that `launching` takes in the trace."""
    return steps(launching).load(tmp_path_factory.mktemp("launching")).summary["estimated_step_us"]


def test_launching_is_slower_under_the_profiler_and_more_so_the_more_it_records(estimate, launching_us):
    calls_alone = steps(launching)
    calls_alone.events = [event for event in calls_alone.events if event["cat"] != "cpu_op"]
    assert 0 < launching_us < estimate(calls_alone) < 10_000


def test_a_slow_launch_call_leaves_the_job_less_of_the_time_but_only_so_much_less(estimate, launching_us):
    def with_calls_of(dur):
        trace = steps(launching)
        for event in trace.events:
            if event["name"] == "cudaLaunchKernel":
                event["dur"] = dur
        return estimate(trace)

    usual, slow, blocking, longer = map(with_calls_of, (5, 11, 40, 80))
    assert usual == pytest.approx(launching_us, rel=0.002)
    assert 0.95 * usual > slow > 1.02 * blocking
    assert longer == pytest.approx(blocking, rel=0.002)


def test_memory_events_cost_in_proportion_to_their_number_and_to_the_gaps_between_close_ones(estimate, launching_us):
    def removed(events, gap):
        def body(trace, _):
            for _ in range(100):
                for event in range(events):
                    trace.memory(trace.now + 10 + event * gap, 8, 8, address=event)
                trace.run("aten::mm", host=100)

        return launching_us - estimate(steps(body))

    least = removed(events=2, gap=1)
    assert least > 100 * 2 * 1
    assert (removed(6, 1), removed(2, 2)) == pytest.approx((3 * least, 2 * least), rel=0.02)
    assert removed(2, 40) == pytest.approx(removed(2, 20), rel=0.02)  # such gaps hold the job's own work


def test_the_few_slow_views_of_compiled_code_do_not_make_its_ops_costly(estimate):
    def with_views_of(dur):
        def body(trace, _):
            trace.op("Torch-Compiled Region: 0/0", trace.now, 10_000)
            for start in range(50, 10_000, 100):
                trace.op("aten::as_strided", trace.now + start, dur)
            launching(trace)

        return estimate(steps(body))

    assert with_views_of(5) == pytest.approx(with_views_of(0.3), rel=0.002)


def test_compiled_code_is_slowed_more_than_eager_code(estimate, launching_us):
    def body(trace, _):
        trace.op("Torch-Compiled Region: 0/0", trace.now, 10_000)
        launching(trace)

    assert 0 < estimate(steps(body)) < launching_us


@pytest.mark.parametrize(("device", "call", "expected"), [(A100, "cuda", 1000), (A100 | {"warpSize": 64}, "hip", 3000)])
def test_a_slow_graph_launch_is_the_profilers_doing_except_on_rocm(estimate, device, call, expected):
    def body(trace, _):
        launch = trace.call(f"{call}GraphLaunch", trace.now, 3000)
        for node in range(10):
            trace.kernel("some_kernel", trace.now + 2000 + 100 * node, 100, correlation=launch)
        trace.now += 3000

    assert estimate(steps(body, device=device)) == pytest.approx(expected, rel=0.02)


def test_kernels_are_not(tmp_path):
    summary = steps(lambda trace, _: launching(trace, gpu=90)).load(tmp_path).summary
    assert summary["estimated_step_us"] == pytest.approx(9000, rel=0.02)
    assert summary["bound"] != "host"


@pytest.mark.parametrize("what", ["a sleep", "an op on the CPU", "loading"])
def test_nor_is_the_hosts_own_work(estimate, launching_us, what):
    def body(trace, _):
        launching(trace)
        if what == "loading":
            trace.range("get_batch", trace.now, 4000)
        for start in range(0, 4000, 200) if what != "a sleep" else ():
            trace.op("aten::sort", trace.now + start, 200 if what == "an op on the CPU" else 1)
        trace.now += 4000

    assert estimate(steps(body)) == pytest.approx(launching_us + 4000, rel=0.005)


def recorded_at(cost, on_gpu):
    """A job of 100 ops of 20 and 100 views that take no time, under a profiler that spends `cost` on each.

    It reads the clock halfway through, so half of that lies before an op's start and half inside it.
    """

    def body(trace, _):
        for _ in range(100):
            for op, work in (("aten::as_strided", 0), ("aten::mm", 20)):
                trace.now += cost / 2
                if work and on_gpu:
                    trace.kernel("some_kernel", trace.now + 4, 1, launch=trace.now + 2)
                trace.op(op, trace.now, work + cost / 2)
                trace.now += work + cost / 2

    return steps(body, device=A100 if on_gpu else None)


@pytest.mark.parametrize("cost", [1, 8])
def test_a_simulated_profilers_cost_is_taken_out_of_a_job_on_the_cpu(estimate, cost):
    assert estimate(recorded_at(cost, on_gpu=False)) == pytest.approx(100 * 20, rel=0.01)


def test_a_job_on_a_gpu_gets_the_same_estimate_under_a_cheap_profiler_and_a_costly_one(estimate):
    cheap, costly = (estimate(recorded_at(cost, on_gpu=True)) for cost in (1, 8))  # traced at 2,200 and 3,600
    assert costly == pytest.approx(cheap, rel=0.01)


def test_python_calls_cost_in_proportion_to_their_number_and_to_the_traces_trivial_ones(estimate, launching_us):
    def removed(calls, trivial):
        def body(trace, _):
            for _ in range(100):
                for call in range(calls):
                    trace.event("python_function", "f", trace.now + 50 + call, trivial)
                trace.run("aten::mm", host=100)

        return launching_us - estimate(steps(body))

    least = removed(calls=1, trivial=0.25)
    assert least > 100 * 0.25
    assert (removed(3, 0.25), removed(1, 0.5)) == pytest.approx((3 * least, 2 * least), rel=0.01)


def test_the_profilers_own_stalls_go_entirely(estimate, launching_us):
    def body(trace, _):
        launching(trace)
        trace.event("overhead", "Activity Buffer Request", trace.now, 3000, pid=-1)
        trace.now += 3000

    assert estimate(steps(body)) == pytest.approx(launching_us, rel=0.01)


def test_a_pause_that_only_the_first_step_has_is_the_profiler_starting(estimate, launching_us):
    def body(trace, step):
        trace.now += 0 if step else 2000
        launching(trace)

    assert estimate(steps(body)) == pytest.approx(launching_us, rel=0.02)


def test_but_a_long_one_is_the_jobs_own(estimate, launching_us):
    def body(trace, step):
        trace.now += 0 if step else 1_000_000
        launching(trace)

    assert estimate(steps(body)) == pytest.approx(launching_us + 1_000_000 / 2, rel=0.02)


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
    assert "40.0 ms" in result._repr_markdown_().split("| Now, with the slow steps |")[1][:30]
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
def test_the_traces_of_the_fit_still_fit(tmp_path, name):
    """Only a regression guard: the shares were fitted to these samples, so it shows nothing about other jobs."""
    document = json.loads(gzip.decompress((SAMPLES / f"{name}.pt.trace.json.gz").read_bytes()))
    measured = document.pop("kinetoscope")["unprofiled_step_us"]
    (path := tmp_path / "bare.json").write_text(json.dumps(document))
    result = analyze.load(path)
    assert result.summary["estimated_step_us"] == pytest.approx(measured, rel=0.15)
    assert result.summary["unprofiled_step_us"] is None and "is an estimate" in result._repr_markdown_()
