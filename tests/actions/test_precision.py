"""Autocast, TF32 and padding, by hand arithmetic from the manual's method."""

import pytest
from pytest import approx

from analyze.analysis.forecast.dataflow import Call, outcomes
from analyze.model.inputs import Inputs
from tests.actions.net import FP32, Op, actions_in, cast_us, gemm_us, gpu_after, net, plan, product
from tests.builders import BF16

ROWS, WIDTH, HIDDEN = 8192, 1024, 4096
UP = product(ROWS, WIDTH, HIDDEN, 4000, FP32)
AFTER_UP = gemm_us(ROWS, WIDTH, HIDDEN) + cast_us(ROWS, WIDTH) + cast_us(WIDTH, HIDDEN)


def test_autocast_adds_the_casts_of_a_products_operands(tmp_path):
    assert gpu_after(net(UP), tmp_path, "autocast") == approx(AFTER_UP, rel=0.002)


@pytest.mark.parametrize(("products", "weight_casts"), [(2, 2), (1, 1)], ids=["trained", "frozen"])
def test_backward_casts_only_the_gradients_that_it_makes(tmp_path, products, weight_casts):
    casts = 2 * cast_us(ROWS, WIDTH) + weight_casts * cast_us(WIDTH, HIDDEN)
    after = gpu_after(net(UP._replace(backward=products)), tmp_path, "autocast")
    assert after == approx((1 + products) * gemm_us(ROWS, WIDTH, HIDDEN) + casts, rel=0.002)


@pytest.mark.parametrize(
    ("op", "left"),
    [
        pytest.param("aten::gelu", 2 + 0.55 * 398, id="it follows its input into 16 bits"),
        pytest.param("aten::pow", 400 + cast_us(ROWS, HIDDEN), id="autocast runs it in fp32, after a cast"),
    ],
)
def test_what_follows_a_product(tmp_path, op, left):
    trace = net(UP, Op(op, [[ROWS, HIDDEN]], 400, dtype=FP32))
    assert gpu_after(trace, tmp_path, "autocast") == approx(AFTER_UP + left, rel=0.002)


def test_batch_norm_gets_slower_in_bf16(tmp_path):
    trace = net(UP, Op("aten::cudnn_batch_norm", [[8, HIDDEN, 32, 32]], 1002, "bn_fw_tr_1C11_kernel_NCHW", FP32))
    assert gpu_after(trace, tmp_path, "autocast") == approx(AFTER_UP + 2 + 1330, rel=0.002)


def test_a_product_that_autocast_does_not_cover_stays(tmp_path):
    grouped = Op("aten::_grouped_mm", [[ROWS, HIDDEN], [8, HIDDEN, 512]], 900, "ampere_sgemm_grouped", FP32)
    assert gpu_after(net(UP, grouped), tmp_path, "autocast") == approx(AFTER_UP + 900, rel=0.002)


def test_the_flow_of_types_through_a_transformers_layer():
    def call(policy, *shapes, weights=range(0)):
        return Call(policy, Inputs(list(shapes), ["float"] * len(shapes), []), weights)

    stream, wide = [10, 4], [10, 16]
    layer = [
        call("raises", stream),  # a norm
        call("lowers", stream, [16, 4], weights=range(1, 2)),
        call("lowers", stream, [16, 4], weights=range(1, 2)),  # the gate reads the same tensor
        call("promotes", wide, wide),
        call("lowers", wide, [4, 16], weights=range(1, 2)),
        call("promotes", stream, stream),  # the residual is in fp32
        call("raises", stream),
    ]
    assert list(outcomes(layer)) == [
        (False, [], []),
        (True, [40], [64]),
        (True, [40], [64]),
        (True, [], []),
        (True, [], [64]),
        (False, [], []),
        (False, [], []),
    ]


def test_autocast_slows_a_job_that_the_host_limits_so_tf32_is_advised(tmp_path):
    """The host takes nearly as long for each GEMM as the GPU, and no graph is possible. Each has two casts."""
    lengths = iter(range(1024, 2048, 8))

    def layers(loop):
        rows = next(lengths)
        for _ in range(40):
            loop.launch("aten::mm", "ampere_sgemm", 200, 220, dims=[[rows, 1024], [1024, 1024]], dtype=FP32)

    result = net(layers).load(tmp_path)
    assert result.whatif(apply="autocast").summary["change"] > 0
    assert result.whatif(apply="tf32").summary["change"] < -0.1
    assert "autocast" not in actions_in(result.table("plan").rows(named=True))
    assert result.table("plan").row(0, named=True)["fix"] == 'Call torch.set_float32_matmul_precision("high").'


def test_where_autocast_does_better_tf32_is_not_listed(tmp_path):
    trace = net(product(8192, 8192, 8192, 60_000, FP32, backward=2))
    assert actions_in(plan(trace, tmp_path)) == ["autocast"] and "no_tf32" not in trace.findings(tmp_path)


def test_tf32_needs_no_casts(tmp_path):
    assert gpu_after(net(UP), tmp_path, "tf32") == approx(gemm_us(ROWS, WIDTH, HIDDEN, "tf32"), rel=0.002)


@pytest.mark.parametrize("action", ["autocast", "tf32", "sdpa", "channels_last", "pad_dimensions", "fused_optimizer"])
def test_an_action_with_nothing_to_do_says_so(tmp_path, action):
    after = net(product(ROWS, WIDTH, HIDDEN, 300)).load(tmp_path).whatif(apply=action)
    assert after.summary["change"] == approx(0, abs=1e-6)
    assert [warning["code"] for warning in after.warnings] == ["no_effect"]


@pytest.mark.parametrize(("classes", "slowdown"), [(50_257, 7), (30_522, 3.5)])
def test_autocast_brings_out_an_odd_width_and_padding_cures_it(tmp_path, classes, slowdown):
    trace, casts = net(product(ROWS, WIDTH, classes, 50_000, FP32)), cast_us(ROWS, WIDTH) + cast_us(WIDTH, classes)
    assert gpu_after(trace, tmp_path, "pad_dimensions") == approx(50_000)
    slow = gemm_us(ROWS, WIDTH, classes, slowdown=slowdown)
    assert gpu_after(trace, tmp_path, "autocast") == approx(slow + casts, rel=0.002)
    padded = gpu_after(trace, tmp_path, "pad_dimensions", "autocast")
    assert padded == approx(gemm_us(ROWS, WIDTH, classes) + casts, rel=0.002)
    assert actions_in(plan(trace, tmp_path)) == ["autocast", "pad_dimensions"]


def test_fused_attention_follows_the_precision_and_writes_no_scores(tmp_path):
    """64 heads of 2,048 × 64: two products of 34.4 GFLOP, each with two tensors of 16.8 MB beside the scores."""
    heads, scores = [64, 2048, 64], [64, 2048, 2048]
    ops = [
        Op("aten::bmm", [heads, [64, 64, 2048]], 600, "gemm_bf16", BF16),
        Op("aten::_softmax", [scores], 900, "softmax_warp_forward"),
        Op("aten::bmm", [scores, heads], 600, "gemm_bf16", BF16),
    ]
    each = (34.36e9 / 312e6) ** 2 + (2 * 16.78e6 / 1555e3) ** 2
    assert gpu_after(net(*ops), tmp_path, "sdpa") == approx(15 + 2 * 2.4 * each**0.5, rel=0.002)
