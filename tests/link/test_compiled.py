"""Work that a CUDA graph replays, or that torch.compile generated."""

import pytest

from tests.builders import AUTOGRAD, TraceBuilder, by, codes, linked

NORM, GEMM, ADD, GELU = "layer_norm_kernel", "sgemm", "triton_poi_fused_add_1", "triton_poi_fused_gelu_2"
FORWARD_LAYER = [NORM, GEMM, "flash_fwd_kernel", GEMM, ADD, NORM, GEMM, GELU, GEMM, ADD]
# In reverse, with two GEMMs for each of forward's.
BACKWARD_LAYER = [GEMM, GEMM, GELU, GEMM, GEMM, "layer_norm_backward", GEMM, GEMM, "flash_bwd_kernel", GEMM, GEMM]
FORWARD = ["embedding_kernel", *FORWARD_LAYER * 3, NORM, GEMM]
BACKWARD = ["nll_loss_backward", GEMM, GEMM, *BACKWARD_LAYER * 3, "embedding_backward"]
FORWARD_GEMM_LAYERS = [0] * 4 + [1] * 4 + [2] * 4 + [None]
BACKWARD_GEMM_LAYERS = [None] * 2 + [2] * 8 + [1] * 8 + [0] * 8


def replay(trace, kernels, tid=1):
    graph = trace.call("cudaGraphLaunch", trace.now, tid=tid)
    for index, kernel in enumerate(kernels):
        trace.kernel(kernel, trace.now + 5 + index, 1, correlation=graph)
    trace.now += len(kernels) + 10


def launch_each(trace, kernels, tid=1):
    """Inductor calls aten for GEMMs, and wraps each kernel of its own in an op of that name."""
    for kernel in kernels:
        trace.run("aten::mm" if kernel == GEMM else kernel, kernel, tid=tid)


def compiled_step(run):
    trace = TraceBuilder()
    trace.now = 1
    run(trace, FORWARD)
    trace.op("CompiledFunction", 0, trace.now, seq=5)
    start = trace.now + 1
    trace.now += 2
    run(trace, BACKWARD, tid=AUTOGRAD)
    trace.node("CompiledFunctionBackward", start, trace.now - start + 1, seq=5)
    return trace


@pytest.mark.parametrize("run", [launch_each, replay])
def test_one_autograd_node_is_split_into_layers(tmp_path, run):
    result = compiled_step(run).load(tmp_path)
    gemms = result.table("launches").filter(name=GEMM)
    assert gemms.filter(phase="forward")["layer"].to_list() == FORWARD_GEMM_LAYERS
    assert gemms.filter(phase="backward")["layer"].to_list() == BACKWARD_GEMM_LAYERS
    assert ("graph_replay" in codes(result)) == (run is replay)


def test_a_whole_step_in_one_graph_with_no_ops(tmp_path):
    trace = TraceBuilder()
    replay(trace, FORWARD + BACKWARD)
    layers = trace.load(tmp_path).table("launches").filter(name=GEMM)["layer"]
    assert layers.to_list() == FORWARD_GEMM_LAYERS + BACKWARD_GEMM_LAYERS


def test_the_op_around_a_replay_does_not_class_its_kernels_or_give_them_bytes(tmp_path):
    trace = TraceBuilder()
    trace.op("aten::copy_", -1, 10, dims=[[64], [64]])
    replay(trace, [GEMM, "flash_fwd_kernel"])
    result = trace.load(tmp_path)
    assert by(result, "launches", "name", "class") == {GEMM: "gemm", "flash_fwd_kernel": "attention"}
    assert (result.table("roofline").height, result.summary["gemm_flops"]) == (0, None)
    assert linked(tmp_path / "trace.json").launches["call_id"].to_list() == [0, 0]


def test_a_compiled_region_and_its_backward_belong_to_the_module_around_it(tmp_path):
    trace = compiled_step(launch_each)
    trace.range("module/model/net", -1, 10 * len(FORWARD) + 2.5)
    launches = trace.load(tmp_path).table("launches")
    assert launches["module"].to_list() == ["net"] * (len(FORWARD) + len(BACKWARD))
