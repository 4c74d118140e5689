"""Attention over packed sequences, and the attention ops of other libraries."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import analyze
from analyze.costs.pairs import Packing, packed_pairs
from tests.builders import SAMPLES, codes
from tests.costs.calls import ints, one_call, only

PER_PAIR = 4 * 8 * 64  # 8 heads of 64
LENGTHS = st.lists(st.integers(1, 300), min_size=1, max_size=12)


def packing(lengths, slack=0):
    return Packing(len(lengths), sum(lengths), max(lengths) + slack)


@given(LENGTHS, st.none() | st.integers(1, 200), st.sampled_from([0, 0, 50, 5000]), st.booleans())
def test_the_range_holds_the_true_count(lengths, reach, slack, is_causal):
    packed = packing(lengths, slack)
    pairs = packed_pairs(packed, packed, is_causal, reach and (reach - 1, 0))
    low, high = pairs.bounds or (pairs.counted, pairs.counted)
    assert low <= sum(length * min(length, reach or length) for length in lengths) <= high
    assert low <= pairs.counted <= high


@given(st.lists(st.tuples(st.integers(1, 300), st.integers(1, 300)), min_size=1, max_size=8))
def test_the_range_holds_for_keys_of_other_lengths(lengths):
    queries, keys = (packing(side) for side in zip(*lengths, strict=True))
    if queries != keys:
        pairs = packed_pairs(queries, keys, False, None)
        low, high = pairs.bounds or (pairs.counted, pairs.counted)
        assert low <= sum(asking * asked for asking, asked in lengths) <= high


def varlen(tokens, sequences, longest):
    return [*[[tokens, 8, 64]] * 3, ints(sequences + 1), ints(sequences + 1), longest, longest, True]


def test_unequal_lengths_give_a_range_and_an_estimate(tmp_path):
    result = one_call(tmp_path, "torch_attn::_varlen_attn", varlen(4096, 4, 2048))
    low, central, high = (result.summary[f"model_flops{end}"] for end in ("_low", "", "_high"))
    assert (low, high) == (4 * 1024**2 * PER_PAIR, 2 * 2048**2 * PER_PAIR)
    assert (2048**2 + 2048**2 / 3) * PER_PAIR < central < high  # one of 2,048, and three that share the rest
    assert codes(result) == []
    assert all(words in result._repr_markdown_() for words in ("≈", "attention estimated", "only bounds"))


def test_two_sequences_are_known_from_the_longest(tmp_path):
    result = one_call(tmp_path, "torch_attn::_varlen_attn", varlen(4096, 2, 3072))
    assert result.summary["model_flops"] == (3072**2 + 1024**2) * PER_PAIR


def test_tokens_outside_every_sequence_leave_it_unknown(tmp_path):
    assert one_call(tmp_path, "torch_attn::_varlen_attn", varlen(4096, 2, 1024)).summary["model_flops"] is None


def test_an_estimate_above_the_peak_raises_no_warning(tmp_path):
    # If the longest is only a limit, 64 sequences of 256 take 4 us at the peak.
    assert codes(one_call(tmp_path, "torch_attn::_varlen_attn", varlen(16384, 64, 8192), gpu=20)) == []


def test_the_samples_range_holds_its_models_arithmetic():
    summary = analyze.load(SAMPLES / "attention_eager.pt.trace.json.gz").summary
    pairs = sum(length * min(length, 257) for length in (1536, 1024, 896, 512, 128))
    flops = 2 * 4 * 3 * (2 * 4096 * 4 * 1024**2 + 4 * 1024 * pairs)  # steps, layers, and forward with backward
    assert summary["model_flops_low"] <= flops <= summary["model_flops_high"]
    assert summary["model_flops"] == pytest.approx(flops, rel=0.005)


DENSE, PACKED, STARTS = [4, 100, 8, 64], [400, 8, 64], ints(5)


def laid_out(shape, query, causal, offsets=None, longest=None):
    """Four causal sequences of 100 with a window of 10."""
    arguments = {query + offset: shape for offset in range(3)} | {causal: True, causal + 1: 9, causal + 2: 0}
    return arguments | ({offsets: STARTS, longest: 100, longest + 1: 100} if offsets else {})


@pytest.mark.parametrize(
    ("op", "arguments", "times"),
    [
        ("flash_attn::_flash_attn_varlen_forward", laid_out(PACKED, 0, 9, 3, 5), 1),
        ("flash_attn::_flash_attn_varlen_backward", laid_out(PACKED, 1, 15, 9, 11), 2),
        ("flash_attn_3::_flash_attn_forward", laid_out(DENSE, 0, 24), 1),
        ("flash_attn_3::fwd", laid_out(PACKED, 0, 24, 7, 12), 1),
        ("flash_attn_3::_flash_attn_backward", laid_out(PACKED, 1, 16, 6, 10), 2),
        ("flash_attn_3::bwd", laid_out(DENSE, 1, 16), 2),
        ("_vllm_fa2_C::varlen_fwd", laid_out(PACKED, 0, 15, 4, 10), 1),
        ("_vllm_fa3_C::fwd", laid_out(PACKED, 0, 24, 7, 12) | {27: "30."}, 1),
        ("aiter::fmha_v3_fwd", laid_out(DENSE, 0, 5), 1),
        ("aiter::mha_bwd", laid_out(DENSE, 1, 8), 2),
        ("aiter::mha_varlen_fwd", laid_out(PACKED, 0, 12, 3, 5), 1),
        ("torch_attn::_varlen_attn", [*varlen(400, 4, 100), None, "[9, 0]"], 1),
        ("torch_attn::_varlen_attn_backward", [*[PACKED] * 6, STARTS, STARTS, 100, 100, True, None, None, "[9, 0]"], 2),
    ],
)
def test_equal_lengths_are_exact(tmp_path, op, arguments, times):
    result = one_call(tmp_path, op, arguments)
    assert result.summary["model_flops"] == result.summary["model_flops_low"] == times * 400 * 10 * PER_PAIR
    visited = 4 * (45 + 91 * 10)  # the first nine queries have 1 to 9 keys
    assert only(result, "efficiency", "executed_flops") == visited * PER_PAIR * (1 if times == 1 else 2.5)
    assert "≈" not in result._repr_markdown_()


@pytest.mark.parametrize(
    ("queries", "keys", "flops"),
    [(100, 100, 4 * 100**2 * PER_PAIR), (100, 4096, None), (1, 1, None)],
    ids=["fresh prompts", "prompts with a cached start", "decoding"],
)
def test_a_paged_cache(tmp_path, queries, keys, flops):
    cache = [50_000, 16, 2, 64]
    arguments = {0: [4 * queries, 8, 64], 1: cache, 2: cache, 7: STARTS, 12: queries, 13: keys, 14: ints(4, 256)}
    assert one_call(tmp_path, "sgl_kernel::fwd", arguments | {24: True}).summary["attention_flops"] == flops


@pytest.mark.parametrize("more", [{11: ints(4)}, {5: DENSE}, {27: 32}], ids=["cache", "second query", "chunks"])
def test_what_changes_flash_attention_3s_work_leaves_it_unknown(tmp_path, more):
    assert one_call(tmp_path, "flash_attn_3::fwd", laid_out(DENSE, 0, 24) | more).summary["attention_flops"] is None
