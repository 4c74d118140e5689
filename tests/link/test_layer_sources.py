"""One source of layers does not switch off the others, and classes stand in where modules are missing."""

from itertools import product

import polars as pl
import pytest

from analyze.render.charts import charts
from tests.builders import TraceBuilder
from tests.link.test_compiled import FORWARD, FORWARD_LAYER, GEMM, NORM, launch_each, replay


def frame(trace, instance):
    return trace.inside(f"nn.Module: {instance}", cat="python_function")


def eager_stack(trace, depth, layer=FORWARD_LAYER, number=0):
    with frame(trace, f"Encoder_{number}"):
        for index in range(depth):
            with frame(trace, f"EncoderLayer_{10 * number + index}"), frame(trace, f"MLP_{10 * number + index}"):
                launch_each(trace, layer)


def depths(result):
    return dict(result.table("layers").drop_nulls("layer").group_by("stack").len().rows())


def test_a_compiled_model_beside_an_eager_one_gets_layers_of_its_own(tmp_path):
    trace = TraceBuilder()
    eager_stack(trace, 2)
    with frame(trace, "Denoiser_0"), trace.inside("Torch-Compiled Region: 0/0", cat="cpu_op"):
        launch_each(trace, FORWARD)
    result = trace.load(tmp_path)
    assert depths(result) == {"Encoder_0": 2, "layers": 3}
    assert (result.summary["layers"], result.summary["layer_source"]) == (5, "stack frames, partly inferred")
    outside = result.table("layers").filter(pl.col("layer").is_null())
    assert outside["gpu_share"].item() == 3 / 53  # the embedding, the last norm and the head, of 53 equal kernels


def test_a_graph_that_decodes_goes_through_the_layers_that_prefilled(tmp_path):
    trace = TraceBuilder()
    eager_stack(trace, 3)
    for _ in range(2):
        replay(trace, FORWARD)
    result = trace.load(tmp_path)
    assert depths(result) == {"Encoder_0": 3}
    assert result.table("layers")["gemm_launches"].to_list() == [12, 12, 12, 2]


def test_stacks_of_one_depth_stay_apart_if_they_are_built_differently(tmp_path):
    trace = TraceBuilder()
    eager_stack(trace, 3, layer=[NORM, GEMM, "softmax_warp_forward", GEMM])
    replay(trace, FORWARD)
    assert depths(trace.load(tmp_path)) == {"Encoder_0": 3, "layers": 3}


def test_inferred_layers_are_the_same_for_an_eager_pass_with_shapes_and_replays_without(tmp_path):
    trace = TraceBuilder()
    for kernel in FORWARD:
        trace.run("aten::mm" if kernel == GEMM else kernel, kernel, dims=[[8, 64], [64, 64]])
    for _ in range(3):
        replay(trace, FORWARD)
    assert trace.load(tmp_path).table("layers")["gemm_launches"].to_list() == [16, 16, 16, 4]


def test_a_lookup_that_inductor_repeats_opens_no_new_pass(tmp_path):
    first, again = "triton_red_fused_embedding_rsqrt_0", "triton_red_fused_add_embedding_rsqrt_1"
    attention, mlp = [GEMM, "flash_fwd_kernel", GEMM], [GEMM, "triton_poi_fused_silu_2", GEMM]
    plain = "triton_red_fused_add_rsqrt_3"
    kernels = [first, *attention, again, *mlp, again, *attention, plain, *mlp, *[plain, *attention, plain, *mlp] * 3]
    trace = TraceBuilder()
    for _ in range(2):
        replay(trace, [*kernels, plain, GEMM])
    assert trace.load(tmp_path).table("layers")["gemm_launches"].to_list() == [8] * 5 + [2]


def test_two_encoders_of_one_class_are_two_stacks_however_deep_their_layers_lie(tmp_path):
    trace = TraceBuilder()
    for number, depth in enumerate((2, 3)):
        with frame(trace, f"TextModel_{number}"), frame(trace, f"TextTransformer_{number}"):
            eager_stack(trace, depth, number=number)
    assert depths(trace.load(tmp_path)) == {"Encoder_0": 2, "Encoder_1": 3}


def test_one_small_module_does_not_keep_classes_from_standing_in(tmp_path):
    trace = TraceBuilder()
    replay(trace, FORWARD)
    with frame(trace, "Sampler_0"):
        trace.run("aten::argmax", "reduce_kernel")
    result = trace.load(tmp_path)
    classes = {"gemm", "attention", "normalisation", "elementwise"}
    assert set(result.table("layer_profile")["category"]) == classes
    drawn = charts(result._report)
    assert drawn["category_phases"].title == "Classes by phase"
    assert drawn["layer_time"].title == "GPU time by layer and class"


def test_categories_stay_where_the_layers_have_modules_however_long_the_rest_takes(tmp_path):
    trace = TraceBuilder()
    eager_stack(trace, 2)
    trace.run("aten::_log_softmax", "softmax", gpu=1000)
    assert set(trace.load(tmp_path).table("layer_profile")["category"]) == {"mlp"}


@pytest.mark.parametrize("inner", ["blocks", "layers"])
def test_paths_in_stages_have_their_blocks_for_layers(tmp_path, inner):
    trace = TraceBuilder()
    for stage, depth in enumerate((1, 2, 3)):
        for block in range(depth):
            with trace.inside(f"[pl][module]model.Attention: stages.{stage}.{inner}.{block}.attn"):
                trace.run("aten::mm")
        with trace.inside(f"[pl][module]torch.nn.Linear: stages.{stage}.downsample"):
            trace.run("aten::add")
    assert depths(trace.load(tmp_path)) == {f"stages.0.{inner}": 1, f"stages.1.{inner}": 2, f"stages.2.{inner}": 3}


@pytest.mark.parametrize("part", ["layers.{}", "experts.{}.up", "layer.{}.attn", "mlp.layers.{}.linear"])
def test_a_list_inside_a_layer_makes_it_no_stage(tmp_path, part):
    trace = TraceBuilder()
    for layer, index in product(range(2), range(3)):
        with trace.inside(f"[pl][module]torch.nn.Linear: blocks.{layer}.{part.format(index)}"):
            trace.run("aten::mm")
    assert depths(trace.load(tmp_path)) == {"blocks": 2}
