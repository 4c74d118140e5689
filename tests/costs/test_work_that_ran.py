"""FLOPs and bytes where an op's first shapes do not say what ran."""

import pytest

from tests.builders import TraceBuilder, by, codes

H100 = {"id": 0, "name": "NVIDIA H100 80GB HBM3", "numSms": 132}


def nested(outer, inner, **outer_options):
    trace = TraceBuilder()
    trace.op(outer[0], -1, 12, dims=outer[1], **outer_options)
    trace.run(inner[0], "gemm", dims=inner[1])
    return trace


@pytest.mark.parametrize(
    ("outer", "inner", "flops"),
    [
        pytest.param(("aten::mm", [[4, 8], [8, 16]]), ("aten::mm", [[4, 8], [8, 2]]), 128, id="sharded over 8"),
        pytest.param(("aten::mm", [[4, 8], [8, 2]]), ("aten::mm", [[20, 8], [8, 2]]), 640, id="vmap over 5"),
        pytest.param(("aten::mm", [[4, 8], [8, 2]]), ("aten::bmm", [[5, 4, 8], [5, 8, 2]]), 640, id="vmap over both"),
        pytest.param(("aten::addmm", [[2], [4, 8], [8, 2]]), ("aten::mm", [[4, 8], [8, 2]]), 128, id="the same work"),
    ],
)
def test_of_two_nested_products_the_inner_one_ran(tmp_path, outer, inner, flops):
    assert nested(outer, inner).load(tmp_path).summary["gemm_flops"] == flops


def test_under_autocast_the_inner_ops_type_sets_the_peak(tmp_path):
    product = ("aten::addmm", [[78], [1000, 1000], [1000, 78]])  # 156 MFLOP: 0.5 us in bf16, 8 us in fp32
    result = nested(product, product, dtype="float").load(tmp_path)
    assert (result.summary["kernel_efficiency"], codes(result)) == (pytest.approx(0.5 / 5), [])


def test_a_float8_wrapper_is_held_against_the_fp8_peak(tmp_path):
    square = [[1000, 1000], [1000, 1979]]  # 3.958 GFLOP: 2 us at 1,979 TFLOP/s
    trace = TraceBuilder(device=H100)
    trace.op("aten::mm", -1, 12, dims=square)
    trace.run("aten::_scaled_mm", "gemm", dims=square, dtype="c10::Float8_e4m3fn")
    assert trace.load(tmp_path).summary["kernel_efficiency"] == pytest.approx(2 / 5, rel=0.001)


def test_the_gemms_inside_a_convolution_do_not_replace_it(tmp_path):
    convolution = ("aten::convolution", [[1, 2, 4, 4], [3, 2, 1, 1]])
    steps = {3: "[1, 1]", 4: "[0, 0]", 5: "[1, 1]", 6: "False"}
    summary = nested(convolution, ("aten::mm", [[3, 2], [2, 16]]), values=steps).load(tmp_path).summary
    assert (summary["conv_flops"], summary["model_flops"]) == (192, 192)


@pytest.mark.parametrize(
    ("left", "right", "causal", "counted_pairs", "visited_pairs"),
    [
        ("2", "0", "True", 8 * 3, 1 + 2 + 6 * 3),
        ("1", "1", "False", 8 * 3, 2 + 6 * 3 + 2),
        ("-1", "-1", "True", 64, 32),
        ("100", "0", "True", 64, 32),
    ],
)
def test_with_a_sliding_window_a_query_counts_the_windows_keys(
    tmp_path, left, right, causal, counted_pairs, visited_pairs
):
    trace = TraceBuilder()
    trace.run("aten::_flash_attention_forward", dims=[[1, 8, 2, 4]] * 3, values={8: causal, 11: left, 12: right})
    result = trace.load(tmp_path)
    for_a_pair = 2 * (2 * 4 + 2 * 4)  # two heads, each with a score and a weighted value
    assert result.summary["model_flops"] == counted_pairs * for_a_pair
    assert by(result, "efficiency", "class", "executed_flops") == {"attention": visited_pairs * for_a_pair}


def test_an_fp4_element_holds_two_values(tmp_path):
    trace = TraceBuilder()
    trace.run("aten::_scaled_mm", dims=[[2, 3], [3, 5]], dtype="c10::Float4_e2m1fn_x2")
    assert trace.load(tmp_path).summary["gemm_flops"] == 2 * 2 * 6 * 5


def test_int8_has_a_peak_of_its_own(tmp_path):
    trace = TraceBuilder()
    trace.run("aten::_int_mm", dims=[[1000, 1000], [1000, 312]], dtype="signed char")  # 1 us at 624 TOP/s
    assert trace.load(tmp_path).summary["kernel_efficiency"] == pytest.approx(1 / 5)


@pytest.mark.parametrize(("op", "kernel"), [("aten::mm", "cusparse::csrmm_alg2_kernel"), ("aten::_cudnn_rnn", "rnn")])
def test_sparse_and_recurrent_work_is_unknown_and_makes_mfu_a_lower_bound(tmp_path, op, kernel):
    trace = TraceBuilder()
    trace.run("aten::mm", "gemm_bf16", dims=[[2, 3], [3, 5]], gpu=1000)
    trace.run(op, kernel, dims=[[9000, 9000], [9000, 64]], dtype="float", gpu=3000)
    result = trace.load(tmp_path)
    assert (result.summary["model_flops"], result.summary["unknown_flops_share"]) == (60, 0.75)
    assert codes(result) == ["partial_flops"]


def test_a_sparse_product_is_not_advised_to_use_tensor_cores(tmp_path):
    trace = TraceBuilder()
    trace.run("aten::mm", "cusparse::csrmm_alg2_kernel", dims=[[9000, 9000], [9000, 64]], dtype="float", gpu=3000)
    assert "no_tensor_cores" not in trace.load(tmp_path).table("findings")["code"]


@pytest.mark.parametrize(("op", "dims", "moved"), [("aten::gt", [[100], [100]], 900), ("aten::normal_", [[100]], 400)])
def test_comparisons_write_bytes_and_random_fills_read_nothing(tmp_path, op, dims, moved):
    trace = TraceBuilder()
    trace.run(op, "elementwise_kernel", dims=dims, dtype="float")
    assert by(trace.load(tmp_path), "roofline", "op", "moved_bytes") == {op: moved}
