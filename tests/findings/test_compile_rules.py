"""Findings about compiled code. Kernels are short, so the GPU is idle whenever the host is not launching."""

import pytest

from tests.builders import TraceBuilder, by

GRAPH = "## Call CompiledFxGraph fabc ##"


def guards(trace, time=0):
    trace.op("TorchDynamo Cache Lookup", trace.now, time + 1)
    trace.now += time + 1


def frame(trace, number=0):
    return trace.inside(f"Torch-Compiled Region: {number}/0", cat="cpu_op")


def generated(trace, host=100, kernels=2):
    with trace.inside(GRAPH):
        for _ in range(kernels):
            trace.run("aten::mm", "gemm_bf16", host=host, dims=[[8, 8], [8, 8]])


def replayed(trace):
    with trace.inside(GRAPH):
        trace.kernel("gemm_bf16", trace.now + 4, 5, correlation=trace.call("cudaGraphLaunch", trace.now))
        trace.now += 10


def eager_chain(trace, host=100, gpu=5):
    for _ in range(4):
        trace.run("aten::mul", "elementwise_kernel", host=host, gpu=gpu)


def call(trace, body=generated):
    guards(trace)
    with frame(trace):
        body(trace)


def broken_call(trace):
    guards(trace)
    with frame(trace):
        generated(trace)
        eager_chain(trace)
        guards(trace)
        with frame(trace, 1):
            generated(trace)


def compilation(trace, name="entire_frame_compile"):
    trace.op(name, trace.now, 3000)
    trace.op(f"{name} (dynamo_timed)", trace.now + 1, 2998)
    trace.now += 3000


@pytest.fixture
def findings(tmp_path):
    def of(*steps, **compiler):
        trace = TraceBuilder(**({"kinetoscope": {"format": 1, "compiler": compiler}} if compiler else {}))
        for number, step in enumerate(steps):
            with trace.inside(f"ProfilerStep#{number}"):
                step(trace)
        return {row["code"]: row for row in trace.load(tmp_path).table("findings").rows(named=True)}

    return of


def test_a_graph_break_claims_the_eager_work_between_the_regions(findings):
    found = findings(broken_call, broken_call, graph_breaks=[["Unsupported: print", 3]])
    # Four ops of 100 µs, and a few marks of 1 µs.
    assert found["graph_break"]["saving_us"] == pytest.approx(4 * 100, abs=8)
    evidence = found["graph_break"]["evidence"]
    assert "1 time a step" in evidence and "4 kernels" in evidence and '"Unsupported: print"' in evidence
    assert "elementwise_chain" not in found


def test_regions_one_after_another_are_no_graph_break(findings):
    assert "graph_break" not in findings(lambda trace: (call(trace), eager_chain(trace), call(trace)))


def test_compiling_in_a_later_step_is_recompilation_and_in_the_first_warm_up(findings):
    def compiling(trace):
        compilation(trace)
        call(trace)

    later = findings(call, compiling, call, recompilations=["size mismatch at index 1"])
    assert later["recompilation"]["saving_us"] == 3000 / 3 and "warmup" not in later
    assert "size mismatch at index 1" in later["recompilation"]["evidence"]
    first = findings(compiling, call, call)
    assert "warmup" in first and "recompilation" not in first


def test_recording_a_graph_is_recompilation_only_once_one_has_been_replayed(findings):
    def recording(trace):
        compilation(trace, "CUDAGraphNode.record")
        replaying(trace)

    def replaying(trace):
        call(trace, replayed)

    assert "records 1 CUDA graph" in findings(replaying, recording)["recompilation"]["evidence"]
    assert not {"recompilation", "graphs_not_replayed"} & findings(call, recording, replaying).keys()


def test_guards_and_all_wrappers_but_one_can_be_saved(findings):
    def small_regions(trace):
        for _ in range(4):
            guards(trace, 99)
            with frame(trace):
                trace.now += 198
                generated(trace)

    found = findings(small_regions)["compile_overhead"]
    assert found["saving_us"] == 4 * 100 + 3 * 200
    assert "4 calls a step" in found["evidence"] and "400 µs" in found["evidence"] and "800 µs" in found["evidence"]
    assert "compile_overhead" not in findings(call)


def with_cudagraph_frame(trace):
    with trace.inside("torch/_inductor/cudagraph_trees.py(410): deferred_cudagraphify", cat="python_function"):
        call(trace)


@pytest.mark.parametrize(
    ("step", "compiler"),
    [
        (call, {"cudagraphs_asked": True, "cudagraph_skips": ["mutated inputs"]}),
        (with_cudagraph_frame, {}),
        (lambda trace: (call(trace, replayed), call(trace)), {}),
    ],
    ids=["capture says so", "stacks show it", "other code is replayed"],
)
def test_graphs_that_were_asked_for_and_not_replayed(findings, step, compiler):
    found = findings(step, step, **compiler)
    # Two launches of 100 µs become one call, which takes no more than 10.
    assert 202 - 10 <= found["graphs_not_replayed"]["saving_us"] < 202
    assert "1 compiled graph as 2 separate launches" in found["graphs_not_replayed"]["evidence"]
    assert ("mutated inputs" in found["graphs_not_replayed"]["evidence"]) == bool(compiler)
    assert "reduce-overhead" not in found["launch_bound"]["fix"]


def test_what_is_compiled_is_not_advised_to_be_compiled(findings):
    found = findings(call, call)
    assert "graphs_not_replayed" not in found
    assert "compiled already" in found["launch_bound"]["fix"]

    def fallbacks(trace):
        with trace.inside(GRAPH):
            eager_chain(trace, host=10, gpu=1000)

    assert "elementwise_chain" not in findings(lambda trace: call(trace, fallbacks))
    outside = findings(lambda trace: (call(trace), eager_chain(trace, host=10, gpu=1000), trace.run("aten::mm")))
    assert "outside the compiled code" in outside["elementwise_chain"]["fix"]


def test_an_engines_graph_with_generated_kernels_is_compiled_too(tmp_path):
    trace = TraceBuilder()
    graph = trace.call("cudaGraphLaunch", 0)
    for index, kernel in enumerate(["triton_poi_fused_add_0", *["elementwise_kernel"] * 8, "gemm_bf16"]):
        trace.kernel(kernel, 5 + 100 * index, 100, correlation=graph)
    trace.call("cudaDeviceSynchronize", 2, 1010)
    assert "elementwise_chain" not in by(trace.load(tmp_path), "findings", "code", "fix")
    trace.events[1]["name"] = "layer_norm_kernel"
    assert "elementwise_chain" in by(trace.load(tmp_path), "findings", "code", "fix")
