from pathlib import Path

import pytest

import analyze
from analyze.names import rules
from analyze.names.rules import classify, load_rules
from tests.builders import TraceBuilder, by


@pytest.mark.parametrize(
    ("op", "kernel", "label"),
    [
        (None, "nvjet_sm90_tst_128x256", "gemm"),
        (None, "Cijk_Alik_Bljk_BBS_BH", "gemm"),
        (None, "splitKreduce_kernel", "gemm"),
        (None, "matmul_k", "gemm"),
        ("MyFunction", "void (anonymous namespace)::tiledMatrixMul<16>(float*, float*)", "gemm"),
        (None, "_w8a8_block_fp8_matmul", "gemm"),
        (None, "dequant_matmul_relu_0", "gemm"),
        (None, "scaled_mm_kernel", "gemm"),
        (None, "_bmm_chunk_fwd_kernel", "gemm"),
        (None, "fused_linear_gelu", "gemm"),
        (None, "_matmul_ogs_NNT_bf16xbf16xmxfp4_16x128x256x1", "gemm"),
        ("mine::tiled_matmul", "mystery", "gemm"),
        ("aten::_foreach_mm", "mystery", "gemm"),
        ("aten::_scaled_addmm_", "mystery", "gemm"),
        (None, "_finalize_matmul_scatter_bf16", "indexing"),
        (None, "triton_poi_fused_matmul_relu_1", "elementwise"),
        (None, "void prepare<MatmulParams>(int)", "other"),
        (None, "merge_mm_embeddings", "indexing"),
        (None, "upsample_bilinear_kernel", "elementwise"),
        (None, "triton_tem_fused_addmm_convolution_0", "gemm"),
        (None, "triton_tem_fused_addmm_bmm_cos_flex_attention_view_3", "attention"),
        (None, "triton_tem_fused_flex_attention_backward_1", "attention"),
        (None, "triton_tem_fused_flex_attention_mm_t_view_6", "gemm"),
        (None, "triton_tem_fused_convolution_relu_2", "convolution"),
        (None, "triton_per_fused_flex_attention_backward_0", "reduction"),
        (None, "kuserbuffers_pushrecv", "communication"),
        ("aiter::gemm_a8w8_asm", "mystery", "gemm"),
        ("aiter::gemm_a8w8", "dynamic_per_token_scaled_quant_kernel", "elementwise"),
        ("sgl_kernel::gemma_rmsnorm", "RMSNormKernel", "normalisation"),
        ("_vllm_fa3_C::fwd", "device_kernel", "attention"),
        (None, "triton_poi_fused_addmm_gelu_1", "elementwise"),
        (None, "sm90_xmma_fprop_implicit_gemm_bf16", "convolution"),
        (None, "cudnn_generated_fort_native_sdpa_sm90_flash_fprop", "attention"),
        (None, "cudnn::bn_fw_tr_1C11_kernel", "normalisation"),
        (None, "multimem_all_reduce_kernel", "communication"),
        (None, "reshape_and_cache_flash_kernel", "memory"),
        (None, "fbgemm_gpu::permute_pooled_embs_kernel", "indexing"),
        (None, "mystery", "other"),
        (None, "fast_hadamard_transform_kernel", "other"),
        (None, "triton_poi_fused_all_reduce_silu_3", "elementwise"),
        (None, "triton_red_fused_all_gather_into_tensor_sum_0", "reduction"),
        ("aten::cudnn_convolution", "volta_sgemm_128x64_nn", "convolution"),
        ("aten::mm", "mystery", "gemm"),
        ("aten::mm", "ncclDevKernel_AllGather", "communication"),
    ],
)
def test_built_in_rules(op, kernel, label):
    assert classify(op, kernel, False, []) == label


def with_rules(tmp_path, text, encoding="utf-8"):
    trace = TraceBuilder()
    trace.run("aten::mm", "mine")
    trace.run("aten::mm", "theirs")
    (tmp_path / "rules.toml").write_bytes(text.encode(encoding))
    return trace.load(tmp_path, rules=tmp_path / "rules.toml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_own_rules_of_format_1_come_first(tmp_path, encoding):
    text = "version = 1\r\n[[rule]]\r\nclass = 'Attention'\r\nop = 'mm$'\r\nkernel = '^MINE'\r\n"
    assert by(with_rules(tmp_path, text, encoding), "launches", "name", "class") == {
        "mine": "attention",
        "theirs": "gemm",
    }


def test_the_built_in_rules_are_a_sound_rules_file():
    as_own = load_rules(Path(rules.__file__).with_name("classes.toml"))
    for kernel, label in (("ncclDevKernel_AllReduce", "communication"), ("FLASH_FWD", "attention"), ("x", "other")):
        assert classify(None, kernel, False, as_own) == classify(None, kernel, False, []) == label


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("[[rule]", "not valid TOML"),
        ("version = 3", "Upgrade"),
        ("", r"no \[\[rule\]\]"),
        ("[[rules]]", "unknown key 'rules'"),
        ("[[rule]]\nclass = 'gem'\nop = 'x'", "Did you mean gemm"),
        ("[[rule]]\nclass = 'gemm'", "would match everything"),
        ("[[rule]]\nclass = 'gemm'\nkernel = '('", "rule 1's kernel is not a regular expression"),
        ("[[rule]]\nclass = 'gemm'\nop = 'a{99999999999}'", "rule 1's op is not a regular expression"),
        pytest.param("version = " + "[" * 5000, "not valid TOML", id="deep"),
        ("[[rule]]\nclass = 'gemm'\nname = 'x'", "unknown key 'name'"),
    ],
)
def test_bad_rules(tmp_path, text, says):
    with pytest.raises(analyze.AnalyzeError, match=rf"rules\.toml: .*{says}"):
        with_rules(tmp_path, text)
