"""Arguments that releases put in different places, and caches in other layouts."""

import pytest

from tests.costs.calls import FP8, ints, one_call, only, tensor

HEADS, TOKENS, DIM = 4, 128, 64
Q, PACKED, PAGES = [1, HEADS, TOKENS, DIM], [TOKENS, HEADS, DIM], [100, 16, 2, DIM]
FULL = 4 * HEADS * TOKENS**2 * DIM
SDPA = "aten::_scaled_dot_product"
FORWARD, BACKWARD = dict.fromkeys(range(3), Q), dict.fromkeys(range(4), Q)


@pytest.mark.parametrize("is_causal", [True, False])
@pytest.mark.parametrize(
    ("op", "tensors", "causal", "count", "flops"),
    [
        ("cudnn_attention", FORWARD, 4, 7, FULL),  # torch 2.4
        ("cudnn_attention", FORWARD, 6, 9, FULL),
        ("cudnn_attention_backward", BACKWARD, 11, 15, 2.5 * FULL),  # torch 2.4
        ("cudnn_attention_backward", BACKWARD, 14, 16, 2.5 * FULL),
        ("fused_attention_overrideable_backward", BACKWARD, 13, 17, 2.5 * FULL),
    ],
)
def test_where_the_causal_flag_is(tmp_path, op, tensors, causal, count, flops, is_causal):
    result = one_call(tmp_path, f"{SDPA}_{op}", tensors | {causal: is_causal, count - 1: None}, "some_kernel")
    assert only(result, "roofline", "executed_flops") == (flops / 2 if is_causal else flops)


@pytest.mark.parametrize(
    ("op", "query", "offsets", "longest", "causal", "table"),
    [
        ("aten::_cudnn_attention_forward", 0, 4, 6, 10, 14),
        ("aten::_cudnn_attention_forward_no_dropout_inplace", 1, 4, 6, 8, 11),
        ("torch_attn::_varlen_attn_out", 1, 4, 6, 8, 13),
    ],
)
@pytest.mark.parametrize(("keys", "flops"), [(TOKENS, FULL), (4096, None)], ids=["a fresh prompt", "with a past"])
def test_a_paged_cache_is_not_all_read(tmp_path, op, query, offsets, longest, causal, table, keys, flops):
    arguments = {query: PACKED, query + 1: PAGES, query + 2: PAGES, offsets: ints(2), table: ints(1, 256)}
    arguments |= {longest: TOKENS, longest + 1: keys, causal: True}
    assert one_call(tmp_path, op, arguments, "some_kernel").summary["attention_flops"] == flops


@pytest.mark.parametrize(
    ("key", "value", "size"),
    [
        ([1600, 2, DIM], [1600, 2, DIM], 2),
        (PAGES, PAGES, 2),
        ([100, 2, DIM // 8, 16, 8], [100, 2, 16 // 8, DIM, 8], 2),
        (tensor(FP8, 100, 2, DIM // 16, 32, 16), tensor(FP8, 100, 2, 32 // 16, DIM, 16), 1),
    ],
)
def test_every_layout_of_aiters_cache_costs_the_same(tmp_path, key, value, size):
    arguments = {0: PACKED, 1: key, 2: value, 3: ints(2), 4: ints(2), 5: ints(100), 6: TOKENS, 7: TOKENS, 12: True}
    result = one_call(tmp_path, "aiter::mha_batch_prefill", arguments, "some_kernel")
    moved = 2 * TOKENS * DIM * (2 * HEADS + size * 2)
    assert only(result, "roofline", "executed_flops", "moved_bytes") == (FULL / 2, moved)


@pytest.mark.parametrize(("op", "stride"), [("cudnn_convolution_relu", 3), ("miopen_convolution_add_relu", 5)])
def test_fused_convolutions(tmp_path, op, stride):
    arguments = {0: [1, 8, 9, 9], 1: [16, 8, 3, 3], stride: "[2, 2]", stride + 1: "[0, 0]", stride + 2: "[1, 1]"}
    assert one_call(tmp_path, f"aten::{op}", arguments, "some_kernel").summary["conv_flops"] == 2 * 4 * 4 * 16 * 8 * 9
