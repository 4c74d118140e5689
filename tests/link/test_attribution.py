"""Op, module, phase and step of each launch."""

import pytest

from tests.builders import AUTOGRAD, MAIN, TraceBuilder, by, codes


def placed(result):
    return {name: tuple(rest) for name, *rest in result.table("launches").select("name", "module", "phase").rows()}


def launch(trace, name, at, dur=1, tid=MAIN, **op):
    trace.op(op.pop("op", "aten::mm"), at, 4, tid, **op)
    trace.kernel(name, at + 3, dur, launch=at + 1, tid=tid)


@pytest.fixture
def trace():
    """Two layers in forward. Number 40 is on an op of the first that makes no node, and on the second's GEMM."""
    trace = TraceBuilder()
    trace.range("module/layer/layers.0", 0, 10)
    launch(trace, "f0", 1, seq=40, op="aten::add_")
    trace.range("module/layer/layers.1", 10, 20)
    trace.range("module/mlp/layers.1.mlp", 12, 10)
    launch(trace, "f1", 13, dur=2, seq=40)
    return trace


def test_backward_goes_to_the_last_forward_op_with_its_number(trace, tmp_path):
    trace.node("MmBackward0", 100, 10, seq=40)
    launch(trace, "b1", 102, dur=4, tid=AUTOGRAD)
    trace.op("autograd::engine::evaluate_function: torch::autograd::AccumulateGrad", 111, 8, AUTOGRAD)
    launch(trace, "stored", 112, tid=AUTOGRAD, op="aten::add_")
    result = trace.load(tmp_path)
    assert placed(result)["b1"] == placed(result)["stored"] == ("layers.1.mlp", "backward")
    layer = result.table("modules").filter(module="layers.1").row(0, named=True)
    assert [layer[key] for key in ("self_gpu_us", "total_gpu_us", "forward_gpu_us", "backward_gpu_us")] == [0, 7, 2, 5]
    assert [layer[key] for key in ("calls", "self_cpu_us", "forward_cpu_us", "backward_cpu_us")] == [1, 10, 20, 18]
    assert by(result, "categories", "category", "total_gpu_us") == {"layer": 8, "mlp": 7}
    assert by(result, "layers", "layer", "launches") == {0: 1, 1: 3}


def test_a_rerun_has_its_own_counter(trace, tmp_path):
    trace.node("MmBackward0", 100, 30, seq=40)
    trace.range("module/layer/layers.0", 101, 10, AUTOGRAD)
    launch(trace, "rerun", 102, tid=AUTOGRAD, seq=40)
    launch(trace, "b1", 120, tid=AUTOGRAD)
    trace.node("MmBackward0", 140, 10, seq=40)
    launch(trace, "later", 142, tid=AUTOGRAD)
    found = placed(trace.load(tmp_path))
    assert found["rerun"] == ("layers.0", "recompute")
    assert found["b1"] == found["later"] == ("layers.1.mlp", "backward")


def test_reentrant_checkpointing(trace, tmp_path):
    trace.node("CheckpointFunctionBackward", 100, 50, seq=40)
    trace.range("module/layer/layers.0", 101, 10, AUTOGRAD)
    launch(trace, "rerun", 102, tid=AUTOGRAD, seq=40)
    trace.node("MmBackward0", 120, 10, seq=40, forward_thread=2)
    launch(trace, "inner", 122, tid=AUTOGRAD)
    found = placed(trace.load(tmp_path))
    assert (found["rerun"], found["inner"]) == (("layers.0", "recompute"), ("layers.0", "backward"))


def test_double_backward_is_not_a_rerun(trace, tmp_path):
    trace.node("MmBackward0", 100, 10, seq=40)
    launch(trace, "first order", 102, tid=AUTOGRAD, seq=7)
    trace.node("MmBackward0", 120, 10, seq=7, forward_thread=2)
    assert placed(trace.load(tmp_path))["first order"] == ("layers.1.mlp", "backward")


def test_user_ranges_get_their_backward_and_the_backward_that_they_wait_for(trace, tmp_path):
    trace.range("loss", 11, 15)
    trace.range("around backward", 90, 30)
    trace.node("MmBackward0", 100, 10, seq=40)
    launch(trace, "b1", 102, dur=4, tid=AUTOGRAD)
    result = trace.load(tmp_path)
    assert by(result, "ranges", "range", "total_gpu_us") == {"loss": 6, "around backward": 4, None: 1}
    assert by(result, "ranges", "range", "self_gpu_us") == {"loss": 6, "around backward": 0, None: 1}
    assert by(result, "ranges", "range", "gpu_step_share")["loss"] == 6 / 120


def test_phases_after_backward(trace, tmp_path):
    trace.node("MmBackward0", 100, 10, seq=40)
    launch(trace, "clip", 112, op="aten::mul_")
    trace.range("Optimizer.step#SGD.step", 120, 10)
    launch(trace, "update", 121, op="aten::add_")
    result = trace.load(tmp_path)
    assert (placed(result)["clip"], placed(result)["update"]) == ((None, "other"), (None, "optimizer"))
    assert by(result, "launches", "name", "class")["update"] == "optimizer"


def test_the_op_is_on_the_launching_thread(tmp_path):
    trace = TraceBuilder()
    trace.op("outer", 0, 20)
    trace.op("inner", 1, 2)
    trace.op("elsewhere", 4, 5, tid=9)
    trace.kernel("k", 30, 3, launch=5)
    ops = trace.load(tmp_path).table("ops").filter(op="outer")
    assert ops.select("self_gpu_us", "self_cpu_us", "total_cpu_us").row(0) == (3, 18, 20)


def test_layer_pattern(tmp_path):
    trace = TraceBuilder()
    for name in ("enc_0", "enc_1", "dec_0"):
        with trace.inside(name):
            trace.run("aten::mm")
    result = trace.load(tmp_path, layer_pattern=r"_(\d+)")
    assert result.table("launches").select("stack", "layer").rows() == [("enc", 0), ("enc", 1), ("dec", 0)]
    assert "no_layer_match" in codes(trace.load(tmp_path, layer_pattern=r"block(\d)"))


def test_layers_from_paths_without_a_layer_category(tmp_path):
    trace = TraceBuilder()
    for path in ("m.0.blocks.0.attn", "m.0.blocks.1.attn", "m.0.head"):
        with trace.inside(f"module/other/{path}"):
            trace.run("aten::mm")
    assert trace.load(tmp_path).table("launches")["layer"].to_list() == [0, 1, None]


def test_layers_from_stack_frames_look_into_stacks_but_not_into_experts(tmp_path):
    trace = TraceBuilder()

    def frame(name):
        return trace.inside(f"nn.Module: {name}", cat="python_function")

    with frame("Model_0"):
        for stack in range(2):
            with frame(f"Tower_{stack}"):
                for block in range(2 * stack, 2 * stack + 2):
                    with frame(f"Block_{block}"):
                        for expert in range(3 * block, 3 * block + 3):
                            with frame(f"Expert_{expert}"), frame(f"Linear_{expert}"):
                                trace.run("aten::mm")
    layers = trace.load(tmp_path).table("layers").select("stack", "layer", "gemm_launches")
    assert layers.drop_nulls().rows() == [(f"Tower_{stack}", layer, 3) for stack in (0, 1) for layer in (0, 1)]


def test_a_models_name_in_its_classes_is_no_category_and_its_stem_no_layer(tmp_path):
    trace = TraceBuilder()

    def call(outer, *inner):
        with trace.inside(f"nn.Module: {outer}", cat="python_function"):
            call(*inner) if inner else trace.run("aten::mm")

    with trace.inside("nn.Module: TinyMoeEmbeddingModel_0", cat="python_function"):
        call("TinyMoeConvLayer_0", "Conv2d_0")
        call("TinyMoeLayer_0", "TinyMoeMLP_0")
        call("TinyMoeLayer_1", "TinyMoeSparseMoeBlock_0")
    result = trace.load(tmp_path)
    totals = by(result, "categories", "category", "total_gpu_us")
    assert (totals["mlp"], totals["experts"], totals["layer"], totals.get("embedding")) == (5, 5, 10, None)
    assert result.summary["layers"] == 2


def test_lists_that_take_turns_are_one_stack_and_lists_that_follow_each_other_two(tmp_path):
    trace = TraceBuilder()
    for path in ("attentions.0", "mlps.0", "attentions.1", "mlps.1", "heads.0", "heads.1"):
        with trace.inside(f"module/part/{path}"):
            trace.run("aten::mm")
    layers = trace.load(tmp_path).table("layers").drop_nulls("layer").select("stack", "layer", "launches")
    assert layers.rows() == [("attentions", 0, 2), ("attentions", 1, 2), ("heads", 0, 1), ("heads", 1, 1)]
