"""The estimate's range, and what the verdict and the headline make of it. Times are microseconds.

The fitted constants are replaced by round ones. A step launches 100 kernels in 10,000 as traced, so its host takes
5,000 without the profiler: 4,000 at the fast end of the range and 6,250 at the slow one, before 2% for drift.
"""

import pytest
from pytest import approx

from analyze.model import fitted
from tests.replay.test_overhead import launching, steps

RANGE = ("estimated_step_low_us", "estimated_step_us", "estimated_step_high_us")
FLOPS_OF_1000_US = 312e9  # at an A100's peak


@pytest.fixture(autouse=True)
def round_constants(monkeypatch):
    constants = {"PROFILER_WITH_OPS": 0.5, "HOST_RANGE": 1.25, "HOST_RANGE_WITH_STACKS": 1.6}
    for name, value in (constants | {"OWN_HOST_RANGE": 1.1, "DRIFT": 0.02}).items():
        monkeypatch.setattr(fitted, name, value)


@pytest.fixture
def job(tmp_path):
    def load(gpu, measured=None):
        trace = steps(lambda trace, _: launching(trace, gpu=gpu), measured=measured)
        return trace.load(tmp_path, flops_per_step=FLOPS_OF_1000_US, peak_tflops=312, tokens_per_step=100)

    return load


def range_of(result):
    return [result.summary[key] for key in RANGE]


def headline(result):
    return {figure.label: (figure.value, figure.detail) for figure in result._report.headline}


def test_the_range_of_a_host_bound_step_is_that_of_the_host(job):
    assert range_of(job(gpu=20)) == approx([4000 * 0.98, 5000, 6250 * 1.02])


def test_that_of_a_gpu_bound_step_is_drift_alone(job):
    step = 100 * (80 + fitted.KERNEL_GAP_NS / 1000)
    assert range_of(job(gpu=80)) == approx([step * 0.98, step, step * 1.02])


def test_the_hosts_own_work_is_better_known_and_no_end_is_above_the_traced_step(tmp_path):
    def body(trace, _):
        launching(trace)
        trace.range("get_batch", trace.now, 110_000)
        trace.now += 110_000

    assert range_of(steps(body).load(tmp_path)) == approx([(4000 + 100_000) * 0.98, 115_000, 120_000], rel=0.001)


def test_stacks_widen_it(tmp_path):
    def body(trace, _):
        trace.event("python_function", "train.py(1): step", trace.now, 10_000)
        launching(trace)

    assert range_of(steps(body).load(tmp_path)) == approx([3125 * 0.98, 5000, 8000 * 1.02])


def test_a_measured_step_has_no_range_and_no_doubt(job):
    result = job(gpu=48, measured=5000)
    assert range_of(result) == [None, 5000, None]
    assert result.summary["verdict"].startswith("Compute-bound: ")
    assert "estimate" not in result.summary["verdict"]


def test_a_step_that_may_be_host_bound_is_not_called_so(job):
    summary = job(gpu=48).summary  # the GPU waits 4% of 5,000, and 25% of 6,375
    assert summary["bound"] == "compute" and summary["verdict"].startswith("Probably compute-bound: ")
    assert "host-bound if the unprofiled step is near 6.38 ms, rather than the estimated 5.00 ms" in summary["verdict"]
    assert "no profiler" in summary["verdict"] and "`capture`" in summary["verdict"]


def test_nor_is_one_that_may_be_gpu_bound_called_host_bound_outright(job):
    summary = job(gpu=38).summary  # the GPU waits 24% of 5,000, and 3% of 3,920
    assert summary["bound"] == "host" and summary["verdict"].startswith("Probably host-bound: ")
    assert "compute-bound if the unprofiled step is near 3.92 ms" in summary["verdict"]


@pytest.mark.parametrize(("gpu", "opening"), [(20, "Host-bound: "), (80, "Compute-bound: ")])
def test_a_verdict_that_holds_over_the_whole_range_has_no_doubt(job, gpu, opening):
    verdict = job(gpu).summary["verdict"]
    assert verdict.startswith(opening) and "settle" not in verdict


@pytest.mark.parametrize(("measured", "mfu", "idle"), [(None, 0.2, 0.6), (4000, 0.25, 0.5), (1900, 1 / 1.9, 0)])
def test_the_summary_has_the_unprofiled_figures_beside_the_traced_ones(job, measured, mfu, idle):
    summary = job(gpu=20, measured=measured).summary
    assert (summary["mfu"], summary["step_idle_share"]) == approx((0.1, 0.8))
    assert (summary["estimated_mfu"], summary["estimated_idle_share"]) == approx((mfu, idle))
    assert summary["mfu_unprofiled"] == (measured and approx(mfu))


def test_the_headline_leads_with_the_estimated_step_where_the_profiler_slowed_it(job):
    figures = headline(job(gpu=20))
    assert list(figures)[:4] == ["Unprofiled step", "MFU", "GPU idle", "Traced step"]
    assert figures["Unprofiled step"] == ("≈ 5.00 ms", "an estimate, likely 3.92 ms to 6.38 ms")
    assert figures["MFU"][0] == "≈ 20.0%"
    assert figures["MFU"][1].startswith("unprofiled, likely 15.7% to 25.5%; 10.0% as traced")
    assert figures["GPU idle"] == ("≈ 60.0%", "unprofiled, likely 49.0% to 68.6%; 80.0% as traced")
    assert figures["Traced step"][0] == "10.0 ms"
    assert figures["Tokens/s"] == ("≈ 20,000", "for the unprofiled step; 10,000 as traced")


def test_measured_figures_are_not_marked_as_estimates(job):
    figures = headline(job(gpu=20, measured=4000))
    assert [value for value, _ in figures.values()][:4] == ["4.00 ms", "25.0%", "50.0%", "10.0 ms"]
    assert figures["GPU idle"][1] == "unprofiled; 80.0% as traced"


def test_the_traced_step_leads_where_the_profiler_changed_little(job):
    figures = headline(job(gpu=20, measured=9500))
    assert list(figures)[:3] == ["Step", "Unprofiled step", "GPU idle"]
    assert (figures["GPU idle"], figures["MFU"][0]) == (("80.0%", "of the step: 8.00 ms"), "10.0%")
