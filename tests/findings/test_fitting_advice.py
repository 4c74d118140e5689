"""Advice is checked against the trace: its GPU, its framework, its shapes and what it has on already."""

import re

import pytest
from pytest import approx

from tests.builders import BF16
from tests.findings.loop import FETCH, Loop
from tests.findings.test_occasions import evaluate, marked_save

V100 = {"id": 0, "name": "Tesla V100-DGXS-32GB", "computeMajor": 7, "computeMinor": 0, "numSms": 80}
T4 = {"id": 0, "name": "Tesla T4", "computeMajor": 7, "computeMinor": 5, "numSms": 40}
GTX_1080 = {"id": 0, "name": "GeForce GTX 1080", "computeMajor": 6, "computeMinor": 1, "numSms": 20}
FP32 = {"kernel": "sgemm", "dtype": "float", "gpu": 12_000}
IN_MAIN = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"


def fix(trace, folder, code):
    return trace.findings(folder)[code]["fix"]


def test_a_v100_gets_float16_and_no_tf32(tmp_path):
    advice = fix(Loop(V100).steps(**FP32), tmp_path, "no_tensor_cores")
    assert "torch.float16" in advice and "GradScaler" in advice and not re.search("bfloat16|TF32", advice)


def test_a_gpu_without_tensor_cores_is_not_told_to_use_them(tmp_path):
    assert "no_tensor_cores" not in Loop(GTX_1080).steps(**FP32).findings(tmp_path)


def test_a_change_of_precision_says_so(tmp_path):
    assert "changes the precision" in fix(Loop().steps(**FP32), tmp_path, "no_tensor_cores")


def emulated_bf16():
    return Loop(T4).steps(kernel="magma_sgemmEx_kernel", gpu=80_000)


def test_bf16_without_its_tensor_cores_gets_float16(tmp_path):
    findings = emulated_bf16().findings(tmp_path)
    assert list(findings) == ["emulated_bf16"] and "torch.float16" in findings["emulated_bf16"]["fix"]
    at_peak = 2 * 4096 * 4096 * 6400 / 65e6  # of the T4's fp16
    assert 8 * (80_000 - 2 * at_peak) < findings["emulated_bf16"]["saving_us"] < 8 * (80_000 - at_peak)


def test_autocast_is_not_advised_where_it_is_on(tmp_path):
    trace = Loop().steps(before=lambda trace: trace.gemms(1, 12_000, "float", "sgemm"))
    advice = fix(trace, tmp_path, "no_tensor_cores")
    assert "autocast" not in advice and "Cast these operands" in advice


def test_tf32_is_not_advised_where_it_is_on(tmp_path):
    assert "TF32" in fix(Loop(matmul_tf32=False).steps(**FP32), tmp_path, "no_tensor_cores")
    assert "TF32" not in fix(Loop(matmul_tf32=True).steps(**FP32), tmp_path, "no_tensor_cores")


def small_ops(trace, dims=(8, 8), call=None):
    for layer in range(100):
        trace.launch(f"aten::op{layer}", host=100, dims=[list(dims)], call=call)


def test_an_intel_gpu_hears_nothing_of_cuda(tmp_path):
    trace = Loop(device=None).steps(
        before=lambda trace: small_ops(trace, call="urEnqueueKernelLaunch"), **FP32 | {"gpu": 2000}
    )
    findings = trace.findings(tmp_path)
    assert 'autocast("xpu"' in findings["no_tensor_cores"]["fix"] and "batch size" in findings["launch_bound"]["fix"]
    assert not re.search("(?i)cuda|TF32", " ".join(row["fix"] for row in findings.values()))


def test_a_graph_is_advised_only_for_shapes_that_stay(tmp_path):
    lengths = iter(range(8, 12))
    assert "torch.cuda.graph" in fix(Loop().steps(before=small_ops), tmp_path, "launch_bound")
    found = Loop().steps(before=lambda trace: small_ops(trace, (8, next(lengths)))).findings(tmp_path)["launch_bound"]
    assert "shapes change from step to step" in found["fix"] and "torch.cuda.graph" not in found["fix"]
    assert found["saving_us"] == approx(100 * 100 / 2, rel=0.02)


def test_a_model_built_on_sizes_from_its_data_gets_no_graph(tmp_path):
    trace = Loop().steps(before=lambda trace: (small_ops(trace), [trace.item("aten::nonzero") for _ in range(20)]))
    assert "in 20 syncs a step (aten::nonzero)" in fix(trace, tmp_path, "launch_bound")


def odd_gemm(width, table_rows):
    def work(trace):
        trace.launch("aten::embedding", "indexSelectLargeIndex", dims=[[table_rows, 768], [4096]])
        trace.gemms(1, 9000, BF16, "cutlass_tensorop_bf16_align1", [[4096, 768], [768, width]])

    return Loop().steps(before=work)


def test_only_a_vocabulary_is_called_one(tmp_path):
    assert "vocabulary from 50257 to 50304" in fix(odd_gemm(50257, 50257), tmp_path, "misaligned_gemm")
    advice = fix(odd_gemm(196, 50257), tmp_path, "misaligned_gemm")
    assert "196" in advice and "200" in advice and "vocabulary" not in advice


def attention(trace, averages=False):
    for op, shape in (("aten::bmm", [96, 49, 32]), ("aten::_softmax", [96, 49, 49]), ("aten::bmm", [96, 49, 49])):
        trace.launch(
            op, "cutlass_tensorop_bf16_align1" if "bmm" in op else "softmax", 2000, dims=[shape, [96, shape[2], 49]]
        )
    if averages:
        trace.launch("aten::mean", "reduce_kernel", dims=[[32, 3, 49, 49]])


def test_windows_of_attention_are_fused_and_not_padded(tmp_path):
    findings = Loop().steps(before=attention).findings(tmp_path)
    assert "misaligned_gemm" not in findings and "scaled_dot_product" in findings["unfused_attention"]["fix"]


def test_attention_that_averages_its_weights_is_told_not_to_return_them(tmp_path):
    assert "need_weights=False" in fix(Loop().steps(before=lambda t: attention(t, True)), tmp_path, "unfused_attention")


@pytest.mark.parametrize(
    ("read", "remedy"),
    [
        (lambda trace: trace.item(), "add it up in a tensor"),
        (lambda trace: trace.item("aten::is_nonzero"), "`if` or `assert`"),
        (lambda trace: trace.item("aten::index"), "torch.where(mask"),
        (lambda trace: trace.item("aten::to"), "A download"),
        (lambda trace: trace.copy("HtoD", 8, 1), "An upload"),
        (lambda trace: trace.item("aten::repeat_interleave"), "output_size"),
        (lambda trace: trace.item("some_library::solve"), "some_library::solve itself"),
    ],
)
def test_a_sync_gets_the_one_remedy_for_its_op(tmp_path, read, remedy):
    trace = Loop().steps(before=lambda trace: [(trace.gemms(1), read(trace), trace.pause(450)) for _ in range(4)])
    advice = fix(trace, tmp_path, "sync")
    assert remedy in advice and (".item()" in advice) == ("add it up" in remedy)


def allocate(trace, frees_in=None):
    if frees_in:
        with trace.in_op(frees_in) if frees_in != "no op" else trace.inside("loop"):
            trace.during("cudaFree", 1000, "cuda_runtime")
    with trace.in_op("aten::empty"):
        trace.during("cudaMalloc", 1000, "cuda_runtime")


@pytest.mark.parametrize(
    ("frees_in", "said"),
    [("no op", "Remove torch.cuda.empty_cache()"), ("aten::empty", "nearly full"), (None, "grows")],
)
def test_empty_cache_is_blamed_only_for_frees_outside_ops(tmp_path, frees_in, said):
    advice = fix(Loop().steps(before=lambda trace: allocate(trace, frees_in)), tmp_path, "allocator")
    assert said in advice and ("empty_cache" in advice) == (frees_in == "no op")


@pytest.mark.parametrize(
    ("planted", "code", "settings"),
    [
        (
            {"before": lambda t: t.during(IN_MAIN, 20_000)},
            "dataloader",
            {"trainer": "dataloader_num_workers", "lightning": "num_workers on"},
        ),
        (
            FP32,
            "no_tensor_cores",
            {"trainer": "bf16=True", "lightning": '"bf16-mixed"', "deepspeed": '"bf16": {"enabled": true}'},
        ),
        (
            {"after": evaluate, "only_in": [1]},
            "evaluation",
            {"trainer": "eval_steps", "lightning": "val_check_interval"},
        ),
        (
            {"after": marked_save, "only_in": [1]},
            "checkpoint_save",
            {"trainer": "save_steps", "lightning": "AsyncCheckpointIO"},
        ),
    ],
)
def test_a_framework_gets_its_own_setting(tmp_path, planted, code, settings):
    for framework, setting in settings.items():
        assert setting in fix(Loop(frameworks=[framework, "accelerate"]).steps(**planted), tmp_path, code)


def test_stacks_show_the_framework_too(tmp_path):
    trace = Loop().steps(**FP32)
    trace.event("python_function", "transformers/trainer.py(2400): _inner_training_loop", 0, trace.now)
    assert "bf16=True in TrainingArguments" in fix(trace, tmp_path, "no_tensor_cores")


def test_the_workers_that_keep_up_follow_from_those_that_there_are(tmp_path):
    trace = Loop(loaders=[{"num_workers": 2}], cpu_cores=4).steps(before=lambda trace: trace.during(FETCH, 20_000))
    advice = fix(trace, tmp_path, "dataloader")
    assert (
        "at least 7 to keep up" in advice and "only 4 cores" in advice
    )  # 2 × 28.1 ms of loading for 8.1 ms of kernels


@pytest.mark.parametrize("softmax_kernel", ["softmax_warp_forward", None])
def test_batched_products_in_fp32_are_taken_for_attention_only_beside_a_softmax(tmp_path, softmax_kernel):
    def products(trace):
        if softmax_kernel:
            trace.launch("aten::_softmax", softmax_kernel)
        trace.launch("aten::bmm", "ampere_sgemm_128x64_nn", 9000, dims=[[8, 2048, 2048]] * 2, dtype="float")

    fix = Loop().steps(before=products).findings(tmp_path)["no_tensor_cores"]["fix"]
    assert ("attention" in fix) == bool(softmax_kernel)


@pytest.mark.parametrize(("slow_steps", "may_be_a_start"), [([0], True), ([0, 1, 2], False)])
def test_one_slow_fetch_may_be_the_start_of_an_epoch(tmp_path, slow_steps, may_be_a_start):
    waits = iter(5000 if step in slow_steps else 10 for step in range(3))
    found = Loop().steps(before=lambda trace: trace.during(FETCH, next(waits))).findings(tmp_path)["dataloader"]
    assert ("persistent_workers" in found["fix"]) == may_be_a_start
