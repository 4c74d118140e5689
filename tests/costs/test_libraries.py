"""The GEMMs of quantisation and serving libraries, and Transformer Engine."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from analyze.costs.matrix import MatrixFormula
from analyze.costs.registry import built
from analyze.model.inputs import Inputs
from analyze.names.patterns import data_file
from tests.builders import AUTOGRAD, TraceBuilder, by, codes
from tests.costs.calls import BYTE, FP8, H100, INT8, floats, ints, one_call, only, recorded, run, tensor

M, K, N = 16, 1024, 896
PRODUCT = 2 * M * K * N
HALVES = 2 * (M * K + M * N)  # bytes of a bf16 input and output
NARROW = M * K + K * N + 2 * M * N  # of 8-bit operands and a bf16 output
X, OUT, INT4 = [M, K], [M, N], K * N // 2


SHAPES = st.lists(st.sampled_from([0, 1, 2, 8]), max_size=5)
ARGUMENTS = st.lists(SHAPES | SHAPES.map(lambda shape: ints(*shape)) | st.sampled_from([None, -1, 0, 1, 8]), min_size=1)


@given(ARGUMENTS, st.integers(1, 6))
def test_no_formula_fails_on_arguments_of_another_release(arguments, repeats):
    inputs = Inputs(*recorded(arguments * repeats).values())
    for entry in data_file("formulas")["formula"]:
        formula = built(entry["cost"], entry.get("inputs", {}) | entry.get("options", {}))
        if isinstance(formula, MatrixFormula):
            formula.cost(inputs)
            formula.precision(inputs)
        else:
            formula.bytes_moved(inputs)


@pytest.mark.parametrize(
    ("op", "arguments", "precision", "moved"),
    [
        ("aten::_weight_int4pack_mm", [X, ints(112, 8, 32, 4), 128, [8, N, 2]], "bf16", HALVES + INT4 + 32 * N),
        ("aten::_weight_int8pack_mm", [X, tensor(INT8, N, K), [N]], "bf16", HALVES + K * N + 2 * N),
        (
            "bitsandbytes::gemm_4bit",
            [[2, 8, K], tensor(BYTE, INT4, 1), f"[{N}, {K}]", floats(K * N // 64)],
            "bf16",
            HALVES + INT4 + K * N // 16,
        ),
        ("bitsandbytes::int8_linear_matmul", [tensor(INT8, M, K), tensor(INT8, N, K)], "int8", NARROW + 2 * M * N),
        ("bitsandbytes::int8_scaled_mm", {0: tensor(INT8, M, K), 1: tensor(INT8, N, K), 5: 5}, "int8", NARROW),
        ("sgl_kernel::dsv3_router_gemm", [floats(M, N), X, [N, K]], "bf16", HALVES + 2 * K * N + 2 * M * N),
        ("aiter::gemm_a16w16", [X, [N, K], None, 6], "bf16", HALVES + 2 * K * N + 2 * M * N),
        ("_C::cutlass_scaled_mm", [OUT, tensor(FP8, M, K), tensor(FP8, K, N)], "fp8", NARROW),
        (
            "_C::cutlass_scaled_fp4_mm",
            [OUT, tensor(BYTE, M, K // 2), tensor(BYTE, N, K // 2)],
            "fp4",
            M * K // 2 + INT4 + 2 * M * N,
        ),
        ("_C::machete_mm", [X, ints(K // 8, N)], "bf16", HALVES + INT4),
        ("_C::awq_gemm", [X, ints(K, N // 8), [8, N]], "bf16", HALVES + INT4 + 16 * N),
        ("_C::marlin_gemm", {0: X, 2: ints(K // 16, 2 * N), 9: 7, 10: M, 11: N, 12: K}, "bf16", HALVES + INT4),
        ("_C::gptq_marlin_gemm", {0: X, 1: ints(K // 16, 4 * N), 8: M, 9: N, 10: K, 11: True}, "bf16", HALVES + K * N),
        ("_rocm_C::wvSplitK", [[N, K], X, None, 304], "bf16", HALVES + 2 * K * N),
        ("vllm::rocm_unquantized_gemm", [X, [N, K]], "bf16", HALVES + 2 * K * N),
        ("sgl_kernel::fp8_scaled_mm", [tensor(FP8, M, K), tensor(FP8, K, N)], "fp8", NARROW),
        ("aiter::gemm_a16w16", [X, [N, K]], "bf16", HALVES + 2 * K * N),
        ("aiter::gemm_a8w8_blockscale_ck", [tensor(FP8, M, K), tensor(FP8, N, K)], "fp8", NARROW),
        ("tex_ts::te_gemm_ts", {0: tensor(BYTE, N, K), 4: 1, 5: tensor(BYTE, M, K), 10: OUT}, "fp8", NARROW),
        ("tex_ts::te_gemm_ts", {0: [K, N], 4: 0, 5: X, 10: OUT}, "bf16", HALVES + 2 * K * N),
    ],
)
def test_gemms(tmp_path, op, arguments, precision, moved):
    result = one_call(tmp_path, op, arguments, "some_kernel")
    described = only(result, "roofline", "class", "executed_flops", "precision", "moved_bytes")
    assert (described, result.summary["gemm_share"]) == (("gemm", PRODUCT, precision, moved), 1)


def test_a_weight_of_another_layout_is_unknown(tmp_path):
    assert one_call(tmp_path, "aiter::gemm_a16w16", [X, [K // 2, N]]).summary["gemm_flops"] is None


def test_an_op_that_falls_back_to_torch_counts_once_and_as_it_ran(tmp_path):
    trace = TraceBuilder(device=H100)
    trace.op("bitsandbytes::gemm_4bit", -1, 30)["args"] |= recorded([X, tensor(BYTE, INT4, 1), f"[{N}, {K}]"])
    trace.run("bitsandbytes::dequantize_4bit", "kDequantizeBlockwise")
    result = run(trace, "aten::mm", [X, [K, N]], "nvjet_tst").load(tmp_path)
    assert only(result, "roofline", "op", "executed_flops") == ("aten::mm", PRODUCT)


GEMM, FP8_GEMM, NORM = "nvjet_tst_128x256", "nvjet_qqtst_128x256", "ln_fwd_rmsnorm_kernel"
TOKENS = [8, 2, K]


def function(name, arguments, forward, backward=()):
    """An autograd function and its backward, with the kernels that each launches. One can be a name and arguments."""
    trace = TraceBuilder(device=H100)
    trace.op(name, 0, 100, seq=1)["args"] |= recorded(arguments)
    if backward:
        trace.node(f"{name}Backward", 200, 100, seq=1)
    for start, kernels, thread in ((10, forward, 1), (210, backward, AUTOGRAD)):
        for index, kernel in enumerate(kernels):
            kernel, more = (kernel, {}) if isinstance(kernel, str) else kernel
            trace.kernel(kernel, start + 10 * index + 3, 10, launch=start + 10 * index, tid=thread, **more)
    return trace


@pytest.mark.parametrize(
    ("name", "arguments", "gemms", "flops"),
    [
        ("_Linear", [[N, K], TOKENS, [N]], 1, PRODUCT),
        ("_Linear", [[N, K], tensor(BYTE, N, K), tensor(BYTE, K, N), TOKENS, [N]], 1, PRODUCT),
        ("_LayerNormLinear", [TOKENS, [K], None, [N, K], [N]], 1, PRODUCT),
        ("_LayerNormMLP", [TOKENS, [K], [K], [2 * N, K], [2 * N], [K, N], [K]], 2, 3 * PRODUCT),
        ("_LayerNormMLP", [TOKENS, [K], [K], [N, K], [N, K], True, [K, N], [K, N]], 2, 2 * PRODUCT),
        ("_GroupedLinear", [X, "[10, 6]", False, [N, K], [N, K], [N], [N]], 2, PRODUCT),
    ],
)
def test_transformer_engine_counts_forward_and_both_gradients(tmp_path, name, arguments, gemms, flops):
    result = function(name, arguments, [NORM, *[GEMM] * gemms], [*[GEMM] * 2 * gemms, NORM]).load(tmp_path)
    assert (result.summary["model_flops"], codes(result)) == (3 * flops, [])
    assert only(result, "efficiency", "gpu_us") == 30 * gemms  # without the norms


@pytest.mark.parametrize(
    "after_splits",
    [
        [[N, K], [N, K]],
        [OUT, [N, K], [N, K], [N], [N]],
        [None, X, [N, K], [N, K]],
        [OUT, X, [N, K], [N, K], [2, N]],
        [OUT, X, [2, N, K], [2, N]],
    ],
    ids=["no buffers", "out", "dgrad_out", "stacked biases", "stacked weights"],
)
def test_a_grouped_linears_buffers_are_no_weights(tmp_path, after_splits):
    result = function("_GroupedLinear", [X, tensor("long int", 2), *after_splits], [GEMM]).load(tmp_path)
    assert only(result, "roofline", "executed_flops", "moved_bytes") == (PRODUCT, HALVES + 2 * 2 * N * K)


def test_transformer_engine_narrows_its_operands_and_not_its_outputs(tmp_path):
    result = function("_Linear", [[N, K], TOKENS], [FP8_GEMM], [FP8_GEMM] * 2).load(tmp_path)
    to_input, to_weight = M * N + N * K + 2 * M * K, M * N + M * K + 2 * N * K
    assert by(result, "roofline", "op", "moved_bytes") == {"_Linear": NARROW, "_LinearBackward": to_input + to_weight}


def test_gathered_tokens_meet_one_weight(tmp_path):
    result = function("_Linear", [[N, K], TOKENS], [collective("_allgather_base"), GEMM]).load(tmp_path)
    assert by(result, "roofline", "op", "moved_bytes")["_Linear"] == 4 * HALVES + 2 * N * K


def test_transformer_engines_paged_attention_is_unknown(tmp_path):
    cache, table = [4, 16, 8, 64], ints(4, 1)
    arguments = [False, 1, 16, ints(5), ints(5), None, None, table, table, [4, 1, 8, 64], cache, cache]
    assert function("FusedAttnFunc", arguments, ["cudnn_sdpa_fprop"]).load(tmp_path).summary["attention_flops"] is None


@pytest.mark.parametrize(
    ("backward", "flops"),
    [([GEMM], 2 * PRODUCT), ([GEMM, GEMM, "splitKreduce_kernel"], 3 * PRODUCT), ([GEMM] * 3, PRODUCT)],
    ids=["a frozen weight", "a helper kernel", "an unknown number of products"],
)
def test_a_backwards_kernels_show_its_products(tmp_path, backward, flops):
    assert function("_Linear", [[N, K], TOKENS], [GEMM], backward).load(tmp_path).summary["model_flops"] == flops


def test_a_backward_whose_forward_was_not_recorded_is_unknown(tmp_path):
    trace = function("Other", [[N, K], TOKENS], [])
    trace.node("_LinearBackward", 200, 100, seq=1)
    trace.kernel(GEMM, 220, 10, launch=210, tid=AUTOGRAD)
    assert trace.load(tmp_path).summary["gemm_flops"] is None


def test_the_kernels_name_shows_fp8(tmp_path):
    result = function("_Linear", [[N, K], TOKENS], [FP8_GEMM], [GEMM, GEMM]).load(tmp_path)
    assert by(result, "efficiency", "precision", "flops") == {"fp8": PRODUCT, "bf16": 2 * PRODUCT}


def collective(name):
    sizes = {"In msg nelems": 8, "Out msg nelems": 32, "Group size": 4, "dtype": "BFloat16"}
    return "ncclDevKernel", {"Collective name": name, **sizes}


@pytest.mark.parametrize(
    ("communication", "flops"),
    [
        (collective("_allgather_base"), 4 * 3 * PRODUCT),
        (collective("_reduce_scatter_base"), 3 * PRODUCT),
        ("ncclDevKernel_AllGather_RING_LL", None),
        ("kuserbuffers_pushrecv", None),
    ],
)
def test_under_sequence_parallelism_it_multiplies_every_ranks_tokens(tmp_path, communication, flops):
    trace = function("_Linear", [[N, K], TOKENS], [communication, GEMM], [GEMM, GEMM])
    assert trace.load(tmp_path).summary["gemm_flops"] == flops


@pytest.mark.parametrize("shape", [[100, 4, 8, 64], [4, 100, 8, 64], [400, 8, 64]], ids=["sbhd", "bshd", "thd"])
def test_transformer_engines_attention(tmp_path, shape):
    arguments = [True, 100, 100, ints(5), ints(5), None, None, shape, shape, shape]
    summary = function("FusedAttnFunc", arguments, ["cudnn_sdpa_fprop"], ["cudnn_sdpa_bprop"]).load(tmp_path).summary
    assert (summary["attention_flops"], summary["kernel_efficiency"]) == (3 * 4 * 4 * 8 * 100**2 * 64, None)
