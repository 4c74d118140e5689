"""Parts of a model, whatever its kernels are called, and diffs that compare them."""

import pytest
from pytest import approx

import analyze
from analyze.analysis.compare.comparison import TracePair
from analyze.analysis.compare.gate import diff_gate
from analyze.names.purposes import part_of
from analyze.names.rules import classify
from tests.builders import SAMPLES, TraceBuilder, by, codes
from tests.serving.server import GPU_US, Server, rows

KERNELS = {
    "void flashinfer::PersistentVariableLengthMergeStatesKernel<8u, 16u>(half*)": ("attention", "attention"),
    "void deep_gemm::sm90_fp8_paged_mqa_logits<1u, 64u>(int)": ("attention", "attention"),
    "_fwd_grouped_kernel_stage1": ("attention", "attention"),
    "reduce_segments": ("attention", "attention"),
    "fused_recurrent_gated_delta_rule_fwd_kernel": ("indexing", "attention"),
    "nvjet_tst_64x8_64x16_4x1_v_bz_TNT": ("gemm", "dense"),
    "void ck::kernel_moe_gemm<ck::GridwiseMoeGemm<int>>()": ("gemm", "experts"),
    "_matmul_ogs_NNT_bf16xbf16xmxfp4_16x128x256x1_swiglu": ("gemm", "experts"),
    "bmm_Bfloat16_MxE2m1MxE4m3_Fp32_t128x16x256u2_s3": ("gemm", "experts"),
    "void moe::dev::finalize::finalizeKernelVecLoad<int>(int)": ("reduction", "experts"),
    "void vllm::moe::moe_align_block_size_kernel<int>(int)": ("indexing", "routing"),
    "void ck_tile::kentry<2, ck_tile::MoeSortingKernel<int>>(int)": ("indexing", "routing"),
    "_sum_bitmatrix_rows": ("indexing", "routing"),
    "void fusedQKNormRopeKernel<128, false>(void*)": ("normalisation", "rotary_cache"),
    "void flashinfer::BatchQKApplyRotaryPosIdsCosSinCacheKernel<false>(half*)": ("elementwise", "rotary_cache"),
    "void fused_rope_store_kernel<true>(int)": ("elementwise", "rotary_cache"),
    "void vllm::concat_and_cache_mla_kernel<half>(half*)": ("memory", "rotary_cache"),
    "void vllm::scaled_fp8_quant_kernel_strided<half>(half*)": ("elementwise", "quantisation"),
    "add_rmsnorm_quant_kernel": ("normalisation", "normalisation"),
    "void flashinfer::sampling::TopKTopPSamplingFromProbKernel<1024u>(float*)": ("indexing", "sampling"),
    "upsample_nearest2d_out_frame": ("elementwise", "elementwise"),
    "multimem_all_reduce_kernel": ("communication", "communication"),
    # Liger
    "_swiglu_forward_kernel": ("elementwise", "activation"),
    "_triton_rope": ("elementwise", "rotary_cache"),
    "liger_cross_entropy_kernel": ("reduction", "elementwise"),
    # Transformer Engine
    "void transformer_engine::cast_transpose_general_kernel<4ul>(float*)": ("elementwise", "quantisation"),
    "void transformer_engine::gated_act_kernel<8, true>(half*)": ("elementwise", "elementwise"),
    "void transformer_engine::normalization::ln_fwd_tuned_kernel<int>(int)": ("normalisation", "normalisation"),
    "my_own_kernel": ("other", "other"),
}


@pytest.mark.parametrize("kernel", KERNELS)
def test_class_and_part_by_name(kernel):
    work_class = classify(None, kernel, False, [])
    assert (work_class, part_of(work_class, None, None, kernel)) == KERNELS[kernel]


def parts_of(result):
    return result.table("launches")["part"].to_list()


def test_order_tells_a_router_its_experts_and_the_sampling(tmp_path):
    layer = {
        "rms_norm_kernel": "normalisation",
        "qkv_gemm": "dense",
        "flash_fwd_kernel": "attention",
        "out_gemm": "dense",
        "fused_add_rms_norm_kernel": "normalisation",
        "gate_gemm": "routing",
        "gatherTopK": "routing",
        "radixSortKVInPlace": "routing",
        "up_gemm": "experts",
        "act_and_mul_kernel": "experts",
        "down_gemm": "experts",
        "indexFuncLargeIndex": "experts",
    }
    head = {"rms_norm_kernel": "normalisation", "head_gemm": "dense", "softmax": "sampling", "gatherTopK": "sampling"}
    work = [
        ("embedding_kernel", "elementwise"),
        *3 * list(layer.items()),
        *head.items(),
        ("elementwise", "elementwise"),
    ]
    trace = TraceBuilder()
    correlation = trace.call("cudaGraphLaunch", 0)
    for place, (kernel, _) in enumerate(work):
        trace.kernel(kernel, 5 + place, 1, correlation=correlation)
    assert parts_of(trace.load(tmp_path)) == [part for _, part in work]


def test_unfused_attention_is_attention(tmp_path):
    trace = TraceBuilder()
    for op in ("mm", "bmm", "div", "_softmax", "bmm", "add", "mm", "bmm"):
        trace.run(f"aten::{op}")
    assert parts_of(trace.load(tmp_path)) == ["dense", *4 * ["attention"], "elementwise", "dense", "dense"]


def test_in_training_the_experts_part_holds_their_modules_backward_too():
    launches = analyze.load(SAMPLES / "moe_loop.pt.trace.json.gz").table("launches")
    inside = launches.filter(category="experts", **{"class": "gemm"})
    assert set(inside["part"]) == {"experts"} and {"forward", "backward"} <= set(inside["phase"])
    assert "sampling" not in launches["part"]


def served(folder, name, expert, expert_us, decodes, prefills):
    server = Server()
    for requests in decodes:
        server.decode(requests, extra=[("", expert, expert_us * requests / 8, None)])
    for _ in range(prefills):
        server.prefill(4096, gemm_us=1000)
    return server.load(folder, name)


def test_a_diff_compares_like_iterations_and_parts_across_vendors(tmp_path):
    base = served(tmp_path, "base.json", "kernel_moe_gemm", 200, [8] * 6 + [16] * 2, prefills=0)
    new = served(tmp_path, "new.json", "bmm_Bf16_t128x16x256", 100, [8] * 2 + [16] * 12, prefills=1)
    diff = analyze.diff(base, new)
    assert new.summary["step_us"] > base.summary["step_us"]  # only because it holds more work
    # Two layers of experts, and each size as often as the base has it.
    before, after = (6 * 400 + 2 * 800) / 8, (6 * 200 + 2 * 400) / 8
    summary = diff.summary
    assert (summary["basis"], summary["verdict"]) == ("iterations", "faster")
    assert summary["change"] == approx((GPU_US + after) / (GPU_US + before) - 1)
    assert rows(diff, "iteration_parts", "kind", "part", "base_us", "new_us")[0] == ("decode", "experts", before, after)
    assert "experts: 250 µs a decode against 500 µs" in diff._report.verdict
    assert rows(diff, "iterations", "kind", "requests", "base_iterations", "new_iterations") == [
        ("prefill", 1, 0, 1),
        ("decode", 8, 6, 2),
        ("decode", 16, 2, 12),
    ]
    assert diff_gate(TracePair(base._report, new._report), 0.03).status == "passed"
    assert "like_iteration_us got worse" in diff_gate(TracePair(new._report, base._report), 0.03).message
    assert by(diff, "parts", "part", "base_us")["experts"] == 8 * before


def test_a_diff_with_nothing_alike_says_so(tmp_path):
    base, new = (served(tmp_path, f"{size}.json", "fused_moe_kernel", 100, [size], 0) for size in (8, 16))
    diff = analyze.diff(base, new)
    assert (diff.summary["basis"], "unlike_iterations" in codes(diff)) == ("iterations", True)
