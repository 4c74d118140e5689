"""Every table adds up to the summary."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import analyze
from tests.builders import SAMPLES, TraceBuilder

SUMS = {
    "gpu_time_us": "classes.gpu_us phases.gpu_us kernels.gpu_us ops.self_gpu_us op_shapes.self_gpu_us steps.gpu_us "
    "modules.self_gpu_us categories.self_gpu_us ranges.self_gpu_us layers.gpu_us layer_categories.gpu_us "
    "launches.dur_us flame.gpu_us",
    "gpu_events": "classes.launches kernels.launches ops.launches modules.launches layers.launches steps.launches",
    "gpu_busy_us": "devices.gpu_busy_us steps.gpu_busy_us",
    "gpu_idle_us": "devices.gpu_idle_us steps.gpu_idle_us idle.idle_us idle_sources.idle_us gaps.dur_us",
    "exposed_comm_us": "devices.exposed_comm_us steps.exposed_comm_us",
    "kernel_time_us": "classes.kernel_us",
    "window_us": "steps.wall_us",
}


def check(result):
    summary = result.summary
    for key, columns in SUMS.items():
        if summary[key] is None:
            assert summary["missing"]
            continue
        for table, column in (name.split(".") for name in columns.split()):
            assert result.table(table)[column].sum() == pytest.approx(summary[key], abs=0.01), f"{table}.{column}"
    if summary["devices"] and not summary["missing"]:
        assert result.table("budget")["per_step_us"].sum() == pytest.approx(summary["step_us"], abs=1)
    assert all(saving <= summary["step_us"] for saving in result.table("findings")["saving_us"].drop_nulls())


WITH_STEPS = sorted(set(SAMPLES.rglob("*.trace.json.gz")) - {SAMPLES / "out_of_memory.pt.trace.json.gz"})


@pytest.mark.parametrize("path", WITH_STEPS, ids=lambda path: path.name)
def test_samples(path):
    result = analyze.load(path)
    check(result)
    check(analyze.load(path, steps=result.table("steps")["step"].max()))


times = st.integers(0, 300)
kernels = st.fixed_dictionaries(
    {
        "name": st.sampled_from(["sgemm", "ncclKernel", "elementwise"]),
        "ts": times,
        "dur": st.integers(0, 60),
        "launch": st.none() | times,
        "stream": st.integers(0, 1),
        "device": st.integers(0, 1),
        "cat": st.sampled_from(["kernel", "gpu_memcpy"]),
    }
)
spans = st.tuples(
    st.sampled_from(
        ["ProfilerStep#1", "ProfilerStep#2", "module/layer/l.0", "module/mlp/l.0.m", "loss", "aten::mm", "sync"]
    ),
    times,
    st.integers(0, 150),
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(kernels, max_size=8), st.lists(spans, min_size=1, max_size=8))
def test_any_arrangement(tmp_path_factory, gpu_events, host_events):
    trace = TraceBuilder()
    for kernel in gpu_events:
        trace.kernel(**kernel)
    for name, start, dur in host_events:
        if name == "sync":
            trace.call("cudaStreamSynchronize", start, dur)
        elif name == "aten::mm":
            trace.op(name, start, dur, dims=[[8, 8], [8, 8]])
        else:
            trace.range(name, start, dur)
    check(trace.load(tmp_path_factory.mktemp("any")))
