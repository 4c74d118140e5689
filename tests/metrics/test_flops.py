import pytest

from tests.builders import A100, AUTOGRAD, TraceBuilder, by, codes

FLASH = "aten::_scaled_dot_product_flash_attention"
QKV = [[4, 12, 197, 64]] * 3
IMAGE = [10, 512, 7, 7]


def conv(stride, padding, transposed="False"):
    return {3: f"[{stride}, {stride}]", 4: f"[{padding}]", 5: "[1, 1]", 6: transposed}


@pytest.mark.parametrize(
    ("op", "dims", "values", "flops"),
    [
        ("aten::mm", [[2, 3], [3, 5]], {}, 60),
        ("aten::_scaled_mm", [[2, 3], [3, 5], [], []], {}, 60),
        ("aten::addmm", [[5], [2, 3], [3, 5]], {}, 60),
        ("aten::bmm", [[7, 2, 3], [7, 3, 5]], {}, 420),
        ("aten::baddbmm", [[1], [7, 2, 3], [7, 3, 5]], {}, 420),
        ("aten::_grouped_mm", [[2, 3], [7, 3, 5], [7]], {}, 60),
        ("aten::_grouped_mm", [[7, 2, 3], [3, 5], [7]], {}, 60),
        ("aten::_grouped_mm", [[7, 2, 3], [7, 3, 5]], {}, 420),
        ("aten::convolution", [[4, 3, 224, 224], [768, 3, 16, 16]], conv(16, 0), 924_844_032),
        ("aten::convolution", [IMAGE, [512, 512, 3, 3]], conv(1, 1), 2_312_110_080),
        ("aten::convolution", [[1, 2, 4, 4], [2, 3, 2, 2]], conv(2, 0, "True"), 2 * 16 * 24),
        ("aten::convolution_backward", [IMAGE, IMAGE, [512, 1, 3, 3]], {10: "[True, True, False]"}, 9_031_680),
        ("aten::convolution_backward", [IMAGE, IMAGE, [512, 1, 3, 3]], {10: "[False, True, True]"}, 4_515_840),
        (FLASH, QKV, {4: "True"}, 476_884_992),
        (f"{FLASH}_backward", [QKV[0], *QKV], {}, 2 * 476_884_992),
        ("aten::_efficient_attention_forward", [[4, 197, 12, 64]] * 3, {}, 476_884_992),
        ("aten::_scaled_dot_product_cudnn_attention", [[1, 8, 2, 4], [1, 2, 3, 4], [1, 2, 3, 6]], {}, 2 * 8 * 6 * 10),
    ],
)
def test_formulas(tmp_path, op, dims, values, flops):
    trace = TraceBuilder()
    trace.run(op, dims=dims, values=values)
    assert trace.load(tmp_path).summary["model_flops"] == flops


def test_nested_ops_count_once_and_an_op_that_launched_nothing_not_at_all(tmp_path):
    trace = TraceBuilder()
    trace.op(FLASH, -1, 12, dims=QKV)
    trace.run("aten::_flash_attention_forward", dims=[[4, 197, 12, 64]] * 3)
    trace.op("aten::mm", 20, 5, dims=[[2, 3], [3, 5]])
    assert trace.load(tmp_path).summary["model_flops"] == 476_884_992


def test_each_precision_has_its_own_peak(tmp_path):
    trace = TraceBuilder()
    square = [[1000, 1000], [1000, 78]]  # 156 MFLOP: 0.5 us in bf16, 1 us in tf32, 8 us in fp32
    trace.run("aten::mm", "nvjet_tst", dims=square)
    trace.run("aten::mm", "xmma_gemm_tf32", dims=square, dtype="float")
    trace.run("aten::mm", "sgemm", dims=square, dtype="float", gpu=10, host=80)
    result = trace.load(tmp_path)
    assert (result.summary["mfu"], result.summary["kernel_efficiency"]) == pytest.approx((9.5 / 100, 9.5 / 20))
    assert by(result, "budget", "activity", "per_step_us")["GEMM inefficiency"] == 10.5


def test_a_short_helper_kernel_gets_none_of_its_ops_flops(tmp_path):
    trace = TraceBuilder()
    trace.op("aten::mm", 0, 10, dims=[[1000, 1000], [1000, 1000]])
    trace.kernel("gemm_bf16", 5, 90, launch=1)
    trace.kernel("gemm_sum", 95, 10, launch=3)
    assert by(trace.load(tmp_path), "kernels", "kernel", "flops") == {"gemm_bf16": 2e9, "gemm_sum": None}


def test_reruns_have_a_row_of_their_own_in_the_budget(tmp_path):
    trace = gpt_step(0.001, 1, 1, 64, 64, 64, reruns=["gemm", "attention"])  # each kernel takes 5
    assert by(trace.load(tmp_path), "budget", "group", "per_step_us")["recompute"] == 2 * 5


def test_kernel_efficiency_halves_causal_attention(tmp_path):
    trace = TraceBuilder()
    trace.run(FLASH, dims=QKV, values={4: "True"})
    assert by(trace.load(tmp_path), "efficiency", "class", "executed_flops") == {"attention": 476_884_992 / 2}


def test_attention_backward_runs_two_and_a_half_times_forward(tmp_path):
    trace = TraceBuilder()
    trace.run(f"{FLASH}_backward", dims=[QKV[0], *QKV])
    # The FlashAttention-2 paper counts five products in backward against two in forward.
    assert by(trace.load(tmp_path), "efficiency", "class", "executed_flops") == {"attention": 476_884_992 * 5 / 2}


def test_packed_attention_without_its_longest_length_makes_mfu_a_lower_bound(tmp_path):
    trace = TraceBuilder()
    trace.run("aten::mm", dims=[[2, 3], [3, 5]], gpu=1)
    trace.run("aten::_flash_attention_forward", dims=[[99, 12, 64]] * 3 + [[5], [5]], gpu=3)
    result = trace.load(tmp_path)
    assert (result.summary["unknown_flops_share"], result.summary["attention_flops"]) == (0.75, None)
    assert codes(result) == ["partial_flops"]
    assert "≥" in result._repr_markdown_()


def test_what_is_unknown_stays_unknown_until_a_flag_fills_it(tmp_path):
    trace = TraceBuilder(device={"id": 0, "name": "Novel GPU"})
    trace.run("aten::mm", "gemm_bf16")
    result = trace.load(tmp_path)
    assert (result.summary["gemm_flops"], result.summary["mfu"]) == (None, None)
    assert codes(result) == ["no_shapes", "unknown_device"]
    assert trace.load(tmp_path, flops_per_step=1e6, peak_tflops=1).summary["mfu"] == 0.1
    assert trace.load(tmp_path, params=1e3, tokens_per_step=1e3, peak_tflops=1).summary["mfu"] == 0.2  # forward only


def training_step(seconds, *, sequences, layers, heads, head_size, length, gemm=None, reruns=()):
    """A step in which one attention op stands for all layers, and likewise one GEMM."""
    trace = TraceBuilder()
    trace.step(1, 0, seconds * 1e6)
    qkv = [[sequences * layers, heads, length, head_size]] * 3
    work = {"attention": (FLASH, qkv), "gemm": ("aten::mm", gemm)}
    for op, dims in filter(lambda pair: pair[1], work.values()):
        trace.run(op, dims=dims, seq=1)
    trace.node("Backward0", trace.now, 200, seq=1)
    trace.now += 1
    for name in reruns:
        trace.run(work[name][0], dims=work[name][1], seq=2, tid=AUTOGRAD)
    trace.run(f"{FLASH}_backward", dims=[qkv[0], *qkv], tid=AUTOGRAD)
    for _ in range(2 if gemm else 0):
        trace.run("aten::mm", dims=gemm, tid=AUTOGRAD)
    trace.call("cudaDeviceSynchronize", seconds * 1e6 - 1)
    return trace


def gpt_step(seconds, batch, layers, length, hidden, vocabulary, reruns=()):
    weights = [[batch * length, hidden], [hidden, 12 * hidden * layers + vocabulary]]
    shape = {"layers": layers, "heads": hidden // 64, "head_size": 64, "length": length}
    return training_step(seconds, sequences=batch, gemm=weights, reruns=reruns, **shape)


def percents(result):
    return pytest.approx((100 * result.summary["mfu"], 100 * result.summary["hfu"]), abs=0.05)


def test_palm_540b(tmp_path):
    # One sequence on one of the 6144 chips, at the paper's 238,300 tokens/s for all of them.
    trace = training_step(2048 * 6144 / 238_300, sequences=1, layers=118, heads=48, head_size=256, length=2048)
    assert percents(trace.load(tmp_path, params=540e9, tokens_per_step=2048, peak_tflops=275)) == (46.2, 46.2)


@pytest.mark.parametrize(
    ("seconds", "layers", "hidden", "published"), [(13.75, 96, 12288, (51.4, 52.8)), (71.49, 128, 25600, (56.3, 57.0))]
)
def test_korthikanti_table_5(tmp_path, seconds, layers, hidden, published):
    # Both runs have one sequence per GPU. The paper counts selective recomputation as three attention forwards.
    trace = gpt_step(seconds, 1, layers, 2048, hidden, 51200, reruns=["attention"] * 3)
    assert percents(trace.load(tmp_path)) == published


def test_llm_foundry_mpt_7b(tmp_path):
    weights = [[8192, 4096], [4096, 6_684_024_832 // 4096]]
    shape = {"sequences": 1, "layers": 32, "heads": 32, "head_size": 128, "length": 8192}
    trace = training_step(8192 * 8 / 55_481, gemm=weights, reruns=["gemm", "attention"], **shape)
    assert percents(trace.load(tmp_path, peak_tflops=989.5)) == (37.14, 49.52)


def test_nanogpt(tmp_path):
    result = gpt_step(0.755, 100, 12, 1024, 768, 50257).load(tmp_path)
    assert result.summary["model_flops"] == 100 * 874_944_921_600
    assert percents(result) == (37.14, 37.14)


def test_a_weak_source_is_marked_and_rocm_numbering_is_no_obstacle(tmp_path):
    trace = TraceBuilder(device=A100 | {"name": "AMD Instinct MI210", "numSms": 104})
    trace.op("aten::mm", 0, 5, dims=[[2, 3], [3, 5]])
    trace.kernel("Cijk_", 3, 1, launch=1, device=9)
    assert "181 TFLOP/s bf16 († one source)" in trace.load(tmp_path).summary["peak_source"]
