"""Inductor's kernels. The lists of buffers are laid out as torch 2.11 records them."""

import pytest

from tests.builders import TraceBuilder, by, codes
from tests.costs.calls import BYTE, FP8, H100, INT8, floats, ints, one_call, only, run, tensor

M, K, N = 1536, 640, 896
PRODUCT = 2 * M * K * N
GRID = [84, 1, 1]
MM = "triton_tem_fused_mm_0"


@pytest.mark.parametrize(
    ("name", "arguments", "flops"),
    [
        pytest.param("mm", [[M, K], [K, N], [M, N], *GRID], PRODUCT, id="plain"),
        pytest.param("mm", [[M, K], [K, N], [M, N]], PRODUCT, id="no grid"),
        pytest.param("mm_t_view", [[N, K], [3, 10, 512, 64], [M, N], *GRID], PRODUCT, id="views, weight first"),
        pytest.param("addmm", [[N], [3, 512, K], [N, K], [M, N], *GRID], PRODUCT, id="bias"),
        pytest.param("addmm", [[M, N], [M, K], [K, N], [M, N], *GRID], PRODUCT, id="matrix bias"),
        pytest.param("add_mm", [[M, K], [N, K], [3, 512, N], [M, N], [3, 512, N], *GRID], PRODUCT, id="epilogue"),
        pytest.param("mm_mul", [[K, N], [M, K], [M, K], [M, N], *GRID], PRODUCT, id="prologue"),
        pytest.param("addmm", [[N], [M, K], [N, K], [M, N], tensor(BYTE, 33792), *GRID], PRODUCT, id="persistent"),
        pytest.param("mm", [[3, 512, K], [N, K], [M, N], 512, 3, N, K, *GRID], PRODUCT, id="dynamic sizes"),
        pytest.param("mm", [[1, K], [N, K], [1, N], *GRID], 2 * K * N, id="one row"),
        pytest.param("bmm", [[6, M, K], [6, K, N], [6, M, N], 84, 6, 1], 6 * PRODUCT, id="batch"),
        pytest.param("bmm", [[2, 3, M, K], [6, K, N], [6, M, N]], 6 * PRODUCT, id="batch, no grid"),
        pytest.param("bmm", [[4, M, K], [K, N], [4, M, N], 84, 4, 1], 4 * PRODUCT, id="shared operand"),
        pytest.param("bmm", [[4, 64, 64], [4, 64, 64], [4, 64, 64], 1, 4, 1], 8 * 64**3, id="square batch"),
        pytest.param("add", [[M, K], [K, N], [M, K], [K, N], [M, N], *GRID], 2 * PRODUCT, id="two products"),
        pytest.param("_grouped_mm", [[M, K], [4, N, K], ints(4), [M, N], 132, 1, 1], PRODUCT, id="groups"),
        pytest.param("mm_slice", [[M, 4 * K], [K, N], [M, N], *GRID], PRODUCT, id="slice of the input"),
        pytest.param("mm_slice", [[M, K], [4 * N, K], [M, N], *GRID], PRODUCT, id="slice of the weight"),
        pytest.param("flex_attention_mm", [[N, K], [3, 10, 512, 64], [M, N], *GRID], PRODUCT, id="after flex"),
        pytest.param("mm", [[M, K], [M, M], *GRID], None, id="one buffer for both operands"),
        pytest.param("addmm", [[K, K], [K, M], [K, K], *GRID], None, id="the same, with a bias"),
        pytest.param("add", [[K, K]] * 5 + GRID, None, id="two products, or two residuals"),
        pytest.param("mm", [[0, K], [K, N], [0, N], *GRID], None, id="empty"),
    ],
)
def test_gemm_templates(tmp_path, name, arguments, flops):
    assert one_call(tmp_path, f"triton_tem_fused_{name}_0", arguments).summary["gemm_flops"] == flops


@pytest.mark.parametrize(
    ("arguments", "precision"),
    [
        ([tensor(FP8, M, K), tensor(FP8, N, K), floats(M, 1), floats(1, N), [N], [M, N]], "fp8"),
        ([tensor(FP8, M, K), tensor(FP8, N, K), floats(M, K // 32), floats(N, K // 32), [M, N]], "fp8"),
        ([tensor(INT8, M, K), tensor(INT8, N, K), [N], [M, N]], "int8"),
        ([[M, K], tensor(INT8, N, K), [N], [M, N]], "bf16"),
        ([floats(N), [M, K], floats(N, K), [M, N]], "bf16"),
    ],
)
def test_the_operands_set_a_templates_precision(tmp_path, arguments, precision):
    assert only(one_call(tmp_path, MM, arguments + GRID), "efficiency", "precision", "flops") == (precision, PRODUCT)


@pytest.mark.parametrize(("gpu", "precision"), [(40, "fp32"), (10, "tf32")])
def test_a_template_faster_than_fp32_allows_ran_in_tf32(tmp_path, gpu, precision):
    result = one_call(tmp_path, MM, [floats(M, K), floats(K, N), floats(M, N), *GRID], gpu=gpu)  # 26 us at 67 TFLOP/s
    assert (only(result, "efficiency", "precision"), codes(result)) == (precision, [])


@pytest.mark.parametrize(
    ("arguments", "flops"),
    [
        ([[4, 64, 56, 56], [96, 64, 3, 3], [96], [4, 96, 28, 28], 49, 1, 1], 2 * 4 * 28 * 28 * 96 * 64 * 9),
        ([[4, 64, 56, 56], [96, 64, 1, 1], [4 * 56 * 56, 96], *GRID], 2 * 4 * 56 * 56 * 96 * 64),
    ],
)
def test_convolution_templates(tmp_path, arguments, flops):
    summary = one_call(tmp_path, "triton_tem_fused_convolution_relu_0", arguments).summary
    assert (summary["conv_flops"], summary["gemm_flops"]) == (flops, 0)


@pytest.mark.parametrize(
    ("arguments", "stated", "flops"),
    [
        pytest.param([[M, K], [M, M]], 2 * M * M * K, 2 * M * M * K, id="shapes do not show it"),
        pytest.param([[M, 2 * K], [2 * K, N], [M, N]], PRODUCT, PRODUCT, id="both operands are slices"),
        pytest.param([[M, K], [K, N], [M, N]], 4 * PRODUCT, PRODUCT, id="more than the buffers can give"),
    ],
)
def test_inductors_own_count(tmp_path, arguments, stated, flops):
    result = one_call(tmp_path, MM, arguments + GRID, kernel_backend="triton", kernel_flop=stated, kernel_num_gb=0.005)
    assert only(result, "roofline", "executed_flops", "moved_bytes") == (flops, 5_000_000)


def test_a_pointwise_kernels_count_is_no_matrix_work(tmp_path):
    stated = {"kernel_backend": "triton", "kernel_flop": PRODUCT, "kernel_num_gb": 0.002}
    result = one_call(tmp_path, "triton_poi_fused_addmm_0", [[M, N], M * N], **stated)
    assert (result.summary["model_flops"], only(result, "roofline", "moved_bytes")) == (0, 2_000_000)


@pytest.mark.parametrize(
    ("name", "arguments", "gpu", "moved"),
    [
        ("poi_fused_add", [[1000], floats(1000), [1000], 1000], 5, 8000),
        ("red_fused_sum", [[100, 50], floats(100), 100, 50], 5, 10_400),
        ("poi_fused_embedding", [ints(10), [50_000, 100], [10, 100], 1000], 5, 40 + 2000 + 2000),
        ("poi_fused_select", [[50_000, 100], [100], 100], 1, None),  # 10 MB in 1 us is 3 times the bandwidth
    ],
)
def test_bytes_of_generated_kernels(tmp_path, name, arguments, gpu, moved):
    result = one_call(tmp_path, f"triton_{name}_0", arguments, gpu=gpu)
    assert only(result, "roofline", "moved_bytes", "limit") == (moved, moved and "bandwidth")


FLEX = "triton_tem_fused_flex_attention_0"
Q, KV, STATISTICS = [2, 8, 640, 64], [2, 2, 1500, 64], [floats(2, 8, 640)] * 2
NO_MASK = [ints(1, 1, 1), ints(1, 1, 1, 1), floats(0), floats(0)]


def mask(rows, columns):
    return [ints(1, 1, rows), ints(1, 1, rows, columns)] * 2


def dense(keys, dims=128):
    return 2 * 2 * 8 * 640 * keys * dims


@pytest.mark.parametrize(
    ("arguments", "flops"),
    [
        pytest.param([Q, KV, KV, *STATISTICS, *mask(5, 12), Q], dense(1500), id="grouped queries"),
        pytest.param([Q, KV, KV, STATISTICS[0], *mask(5, 12), Q], dense(1500), id="one statistic"),
        pytest.param([[1280, 768], *STATISTICS, *mask(5, 5), Q], dense(640), id="one buffer"),
        pytest.param([Q, Q, [1280, 1536], *STATISTICS, *mask(5, 5), Q], dense(640), id="values in a shared buffer"),
        pytest.param([Q, [3000, 256], *STATISTICS, *mask(5, 12), Q], dense(1500), id="keys with values"),
        pytest.param([Q, [2, 1500, 2, 64], KV, *STATISTICS, *NO_MASK, [8], Q], dense(1500), id="tokens first"),
        pytest.param([[1280, 512], *[[1536, 256]] * 2, *STATISTICS, *NO_MASK, Q], dense(768), id="flat buffers"),
        pytest.param([*[[2, 8, 640, 128]] * 2, Q, *STATISTICS, *mask(5, 5), Q], dense(640, 192), id="wider keys"),
        pytest.param([Q, KV, KV, *STATISTICS, [1280, 512], Q, KV, *mask(5, 12) * 2, KV], 2 * dense(1500), id="back"),
        pytest.param([Q, KV, KV, *STATISTICS, *mask(5, 7), Q], None, id="keys that the mask does not fit"),
    ],
)
def test_flex_attention(tmp_path, arguments, flops):
    assert one_call(tmp_path, FLEX, [*arguments, 5, 2, 8]).summary["attention_flops"] == flops


def test_flex_decoding(tmp_path):
    keys, partial = [3, 2, 3000, 64], floats(3, 44, 8, 1)
    arguments = [[3, 8, 1, 64], keys, keys, partial, partial, *mask(1, 24), floats(3, 44, 8, 1, 64), 1, 6, 44]
    assert one_call(tmp_path, FLEX, arguments).summary["attention_flops"] == 4 * 3 * 8 * 3000 * 64


def long_flex(gpu, block_mask):
    """549.8 GFLOP if dense, which is 556 us at the peak."""
    qkv = [1, 8, 16384, 64]
    arguments = [qkv, qkv, qkv, floats(1, 8, 16384), *block_mask, qkv]
    return run(TraceBuilder(device=H100), FLEX, arguments, gpu=gpu, kernel_backend="triton", kernel_flop=2**37)


def test_a_block_mask_makes_the_dense_count_an_upper_bound(tmp_path):
    result = long_flex(400, mask(128, 128)).load(tmp_path)
    summary = result.summary
    assert (summary["model_flops_low"], summary["model_flops"], summary["model_flops_high"]) == (0, 2**39, 2**39)
    assert (summary["kernel_efficiency"], codes(result), result.table("roofline").height) == (None, [], 0)
    assert "≈" in result._repr_markdown_()
    assert "does not show the mask" in result._repr_markdown_()


def test_without_a_block_mask_flex_is_exact(tmp_path):
    result = long_flex(1000, NO_MASK).load(tmp_path)
    assert (result.summary["model_flops_low"], result.summary["kernel_efficiency"]) == (
        2**39,
        pytest.approx(0.556, abs=0.001),
    )


def test_flex_too_fast_for_a_causal_mask_is_unknown(tmp_path):
    result = run(long_flex(250, mask(128, 128)), MM, [[M, K], [K, N], [M, N]], gpu=250).load(tmp_path)
    assert by(result, "efficiency", "class", "flops") == {"attention": None, "gemm": PRODUCT}
    assert (result.summary["model_flops_high"], codes(result)) == (None, ["partial_flops"])


@pytest.mark.parametrize(("gpu_us", "flops"), [(20, 8 * PRODUCT), (4, None)])
def test_a_template_too_fast_for_its_buffers_got_slices_of_them(tmp_path, gpu_us, flops):
    result = one_call(tmp_path, MM, [[M, 8 * K], [8 * K, N], [M, N], *GRID], gpu=gpu_us)  # 14 µs at the peak
    assert result.summary["gemm_flops"] == flops
