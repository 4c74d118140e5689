"""The bytes of matrix work follow what it really writes. Arguments are in the order of torch's schemas."""

import pytest

from tests.costs.calls import FP8, INT8, floats, ints, one_call, only, tensor

G, M, K, N = 4, 64, 32, 128
A, B, A8, B8 = [M, K], [K, N], tensor(FP8, M, K), tensor(FP8, K, N)
OPERANDS, OUTPUTS = M * K + K * N, M * N  # elements
SCALE, OFFSETS = floats(), ints(G)
FP16, FP32, BF16 = 5, 6, 15  # as c10::ScalarType numbers them
FP4 = "c10::Float4_e2m1fn_x2"


@pytest.mark.parametrize(
    ("op", "arguments", "moved"),
    [
        ("mm", [A, B, [M, N]], 2 * OPERANDS + 2 * OUTPUTS),
        ("mm", [A, B, FP32], 2 * OPERANDS + 4 * OUTPUTS),
        ("bmm", [[G, M, K], [G, K, N], FP32], G * (2 * OPERANDS + 4 * OUTPUTS)),
        ("_int_mm", [tensor(INT8, M, K), tensor(INT8, K, N)], OPERANDS + 4 * OUTPUTS),
        ("addmm", [[N], A, B, 1, 1], 2 * (N + OPERANDS + OUTPUTS)),
        ("addmm", [[M, N], A, B, 6, 1, [M, N]], 2 * OPERANDS + 4 * OUTPUTS),  # this 6 is beta
        ("addmm", [floats(M, N), A, B, FP32, 1, 1], 2 * OPERANDS + 8 * OUTPUTS),
        ("addmm", [floats(M, N), A, B, FP32, 0, 1], 2 * OPERANDS + 4 * OUTPUTS),
        ("addmm_", [[M, N], A, B, 0.5, 1], 2 * OPERANDS + 4 * OUTPUTS),
        ("_addmm_activation", [[N], A, B, 1, 1, True], 2 * (N + OPERANDS + OUTPUTS)),
        ("baddbmm", [[G, M, N], [G, M, K], [G, K, N], "0.", 1], 2 * G * (OPERANDS + OUTPUTS)),
        ("addbmm", [[M, N], [G, M, K], [G, K, N], 0, 1], 2 * G * OPERANDS + 2 * OUTPUTS),
        ("_scaled_mm", [A8, B8, SCALE, SCALE, None, None, BF16, False], OPERANDS + 2 * OUTPUTS),
        ("_scaled_mm", [A8, B8, SCALE, SCALE, None, None, None, False], OPERANDS + OUTPUTS),
        ("_scaled_mm", [A8, B8, floats(M, 1), floats(1, N), None, None, FP32], OPERANDS + 4 * (M + N + OUTPUTS)),
        ("_scaled_mm", [A8, B8, [N], FP16, SCALE, SCALE, None, False], OPERANDS + 2 * (N + OUTPUTS)),  # torch 2.4
        ("_scaled_mm_v2", {0: tensor(FP4, M, K // 2), 1: tensor(FP4, K // 2, N), 9: FP32}, OPERANDS // 2 + 4 * OUTPUTS),
        ("_scaled_addmm_", [floats(M, N), A8, B8], OPERANDS + 8 * OUTPUTS),
        ("_grouped_mm", [A, B, OFFSETS, None, None], 2 * OPERANDS + 2 * G * OUTPUTS),
        ("_grouped_mm", [A, [G, K, N], OFFSETS, None, None], 2 * (M * K + G * K * N + OUTPUTS)),
        ("_grouped_mm", [[G, M, K], B, OFFSETS, None, FP32], 2 * (G * M * K + K * N) + 4 * OUTPUTS),
        ("_scaled_grouped_mm", [A8, B8, SCALE, SCALE, OFFSETS], OPERANDS + 2 * G * OUTPUTS),
        ("_scaled_grouped_mm_v2", {0: A8, 1: B8, 8: OFFSETS, 10: FP32}, OPERANDS + 4 * G * OUTPUTS),
    ],
)
def test_products(tmp_path, op, arguments, moved):
    groups = G if op.endswith("bmm") else 1
    result = one_call(tmp_path, f"aten::{op}", arguments, "some_kernel")
    assert only(result, "roofline", "executed_flops", "moved_bytes") == (2 * groups * M * K * N, moved)


def test_a_transposed_convolution_writes_every_group(tmp_path):
    arguments = [[1, 8, 5, 5], [8, 3, 3, 3], None, "[2, 2]", "[0, 0]", "[1, 1]", True, "[1, 1]", 4]
    result = one_call(tmp_path, "aten::convolution", arguments, "some_kernel")
    assert only(result, "roofline", "moved_bytes") == 2 * (8 * 5 * 5 + 8 * 3 * 3 * 3 + 12 * 12 * 12)


def test_attention_writes_a_value_for_each_query(tmp_path):
    arguments = [[1, 1, M, 192], [1, 1, N, 192], [1, 1, N, 128], 0, False]
    result = one_call(tmp_path, "aten::_scaled_dot_product_flash_attention", arguments, "some_kernel")
    assert only(result, "roofline", "moved_bytes") == 2 * (M + N) * (192 + 128)


def test_attention_in_fp8_writes_half_precision(tmp_path):
    arguments = [*[tensor(FP8, 1, 1, M, K)] * 3, None, None, None, 0, False, False, None]
    result = one_call(tmp_path, "aten::_scaled_dot_product_flash_attention", arguments, "some_kernel")
    assert only(result, "roofline", "moved_bytes") == (3 + 2) * M * K
