"""Whatever the times say, even where no machine could have made them, the replay's figures stay sound."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from analyze.analysis.findings.finding import all_codes
from tests.builders import TraceBuilder

pytestmark = pytest.mark.slow

times, lengths = st.integers(0, 30).map(lambda tick: tick * 300), st.sampled_from([0, 1, 60, 300, 2500])
threads, streams = st.sampled_from([1, 1, 2]), st.sampled_from([(0, 7), (0, 7), (0, 13), (1, 7)])
WORK = [
    ("kernel", "gemm_bf16", "cudaLaunchKernel"),
    ("kernel", "elementwise_kernel", "cudaGraphLaunch"),
    ("kernel", "ncclDevKernel_AllReduce", "cudaLaunchKernel"),
    ("kernel", "reduce_kernel", None),
    ("gpu_memcpy", "Memcpy DtoH (Device -> Pageable)", "cudaMemcpyAsync"),
]
CALLS = ["cudaStreamSynchronize", "cudaEventSynchronize", "cudaDeviceSynchronize", "cudaStreamWaitEvent"]
CALLS += ["cudaEventRecord", "cudaFree", "cudaMalloc", "cudaMemcpy"]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    work=st.lists(st.tuples(st.sampled_from(WORK), times, lengths, times, lengths, threads, streams), max_size=8),
    calls=st.lists(st.tuples(st.sampled_from(CALLS), times, lengths, threads), max_size=8),
    steps=st.integers(0, 3),
    measured=st.sampled_from([None, 100, 3000]),
)
def test_any_times(tmp_path_factory, work, calls, steps, measured):
    trace = TraceBuilder(device=None, kinetoscope={"format": 1, "unprofiled_step_us": measured})
    trace.op("aten::mm", 0, 10)
    for step in range(steps):
        trace.step(step, step * 3000, 3000)
    for (category, name, call), launched, call_us, start, dur, thread, (device, stream) in work:
        correlation = call and trace.call(call, launched, call_us, thread)
        trace.kernel(name, start, dur, stream=stream, device=device, cat=category, correlation=correlation)
    for name, start, dur, thread in calls:
        trace.call(name, start, dur, thread)
    result = trace.load(tmp_path_factory.mktemp("trace"))
    if result.summary["missing"]:  # a copy's call, and nothing on the GPU
        assert not work and result.table("critical_path").is_empty()
        return
    assert result.table("critical_path")["per_step_us"].sum() == pytest.approx(result.summary["step_us"], abs=0.1)

    after = result.whatif(fix=all_codes(), gpu={"all": 0.5}, host={"all": 0.5})
    before_us, after_us = (after.summary[f"{when}_step_us"] for when in ("baseline", "predicted"))
    assert math.isfinite(before_us) and 0 <= after_us <= 2 * before_us * 1.001  # one fix doubles the batch
    assert 0 <= after.summary["predicted_low_us"] <= after_us <= after.summary["predicted_high_us"] < math.inf
    assert after.table("critical_path")["per_step_us"].sum() == pytest.approx(after_us, abs=0.1)
