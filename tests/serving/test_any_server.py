"""Whatever ranges and kernels a trace has, and whenever, its iterations stay sound."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import analyze
from analyze.analysis.findings.finding import all_codes
from analyze.render.charts import charts
from tests.builders import TraceBuilder
from tests.serving.server import vllm

pytestmark = pytest.mark.slow

times, lengths = st.integers(0, 20).map(lambda tick: tick * 300), st.sampled_from([0, 1, 60, 300, 2500, 90_000])
RANGES = [vllm(1, 100), vllm(decoding=4, context=90), vllm(1, 9, 2), vllm(), "step[MIXED bs=2]", "scheduler.run_batch"]
RANGES += ["decode[bs=5/8 tok=5 d=5]", "scheduler.recv_requests", "execute_diffusion", "ProfilerStep#1"]
KERNELS = ["gemv", "paged_attention", "reduce_kernel<ArgMaxOps>", "gatherTopK", "sin_kernel", "silu", "nccl_AllReduce"]
LAUNCHES = ["cudaLaunchKernel", "cudaLaunchKernel", "cudaGraphLaunch", None]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    ranges=st.lists(st.tuples(st.sampled_from(RANGES), times, lengths, st.sampled_from([1, 1, 2])), max_size=5),
    work=st.lists(
        st.tuples(st.sampled_from(KERNELS), st.sampled_from(LAUNCHES), times, times, lengths, st.integers(0, 1)),
        max_size=12,
    ),
    syncs=st.lists(st.tuples(times, lengths), max_size=2),
)
def test_any_times(tmp_path_factory, ranges, work, syncs):
    trace = TraceBuilder() if work else TraceBuilder(device=None)
    trace.op("aten::mm", 0, 10, dims=[[4, 8], [8, 8]])
    for span in ranges:
        trace.range(*span)
    for name, call, launched, delay, dur, device in work:
        trace.kernel(name, launched + delay, dur, device=device, correlation=call and trace.call(call, launched))
    for span in syncs:
        trace.call("cudaEventSynchronize", *span)
    folder = tmp_path_factory.mktemp("trace")
    result = trace.load(folder)
    iterations = result.table("iterations")
    starts, walls = iterations["start_us"], iterations["wall_us"]
    assert (walls >= 0).all() and (starts >= (starts + walls).shift() - 0.01).all()
    assert (iterations["host_gap_us"] <= walls + 0.01).all()
    assert result.table("parts")["gpu_us"].sum() == result.summary["gpu_time_us"]
    if result.summary["devices"]:
        assert result.table("idle")["idle_us"].sum() == pytest.approx(result.summary["gpu_idle_us"], abs=0.1)
    assert result._repr_markdown_() and charts(result._report) is not None
    assert result.whatif(fix=all_codes()).summary["predicted_step_us"] >= 0
    assert not analyze.diff(result, result).summary["change"]
    if iterations.height:
        last = trace.load(folder, iterations=iterations.height - 1)
        assert last.summary["step_us"] == walls[-1] and last._repr_markdown_()
