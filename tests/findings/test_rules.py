"""Each rule on a small planted fault. Kernels of 1000 µs keep the GPU the limit; of 5 µs, the host."""

import pytest

from analyze.analysis.findings import compile_rules, group_rules, serving_gpu_rules, serving_host_rules
from analyze.analysis.findings.registry import RULES
from tests.builders import AUTOGRAD, TraceBuilder, by

BIG = [[4096, 4096], [4096, 6400]]  # 215 GFLOP: 688 us at the A100's peak
QKV = [[4, 8, 1024, 64]] * 3


def healthy(trace):
    for _ in range(4):
        trace.run("aten::mm", "gemm_bf16", gpu=1000, dims=BIG)


def dataloader(trace):
    trace.range("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 0, 6000)
    trace.now = 6000
    healthy(trace)


def allocator(trace):
    trace.op("aten::empty", 0, 2000)
    trace.call("cudaMalloc", 0, 2000)
    trace.now = 2000
    healthy(trace)


def pageable_copy(trace):
    copy = trace.call("cudaMemcpyAsync", 0, 5010)
    trace.kernel("Memcpy HtoD (Pageable -> Device)", 5, 5000, cat="gpu_memcpy", correlation=copy, bytes=1 << 26)
    trace.now = 5010
    healthy(trace)


def launch_bound(trace):
    for _ in range(50):
        trace.run("aten::mm", "gemm_bf16", host=100, dims=[[8, 8], [8, 8]])


def sync(trace):
    for _ in range(5):
        trace.run("aten::mm", "gemm_bf16", gpu=1000, dims=BIG)
        trace.op("aten::item", trace.now, 1000)
        trace.call("cudaStreamSynchronize", trace.now + 1, 998)
        trace.now += 1300


def host_pause(trace):
    trace.op("aten::empty", 0, 1)
    trace.now = 20_000
    healthy(trace)


def unfused_optimizer(trace):
    with trace.inside("Optimizer.step#Adam.step"):
        for _ in range(40):
            trace.run("aten::mul_", "elementwise", host=100)
    healthy(trace)


def expert_loop(trace):
    trace.run("aten::topk")
    for op in ["aten::mm", "aten::silu", "aten::mm"] * 16:
        trace.run(op, host=100)


def warmup(trace):
    for step, wait in enumerate([4500, 0, 0]):
        with trace.inside(f"ProfilerStep#{step}"):
            trace.event("overhead", "Lazy Function Loading", trace.now, wait, pid=-1)
            trace.now += wait
            trace.run("aten::mm", "gemm_bf16", gpu=1000, host=1000, dims=BIG)


def no_tensor_cores(trace):
    for _ in range(4):
        trace.run("aten::mm", "ampere_sgemm_128x64_nn", gpu=12_000, dims=BIG, dtype="float")


def misaligned_gemm(trace):
    for _ in range(4):
        trace.run("aten::mm", "cutlass_tensorop_bf16_align1", gpu=4000, dims=[[4096, 4096], [4096, 6401]])


def unfused_attention(trace):
    for op in ("aten::bmm", "aten::_softmax", "aten::bmm"):
        trace.run(op, gpu=1000)
    healthy(trace)


def attention_mask(trace):
    trace.run("aten::_scaled_dot_product_efficient_attention", gpu=3000, dims=[*QKV, [4, 8, 1024, 1024]])
    healthy(trace)


def elementwise_chain(trace):
    for op in ["aten::mul", "aten::add"] * 5:
        trace.run(op, gpu=1000)
    healthy(trace)


def recompute(trace):
    trace.node("MmBackward0", 0, 20, seq=1)
    trace.now = 1
    trace.run("aten::mm", "gemm_bf16", gpu=1000, dims=BIG, seq=9, tid=AUTOGRAD)
    trace.now = 20
    healthy(trace)


def exposed_communication(trace):
    trace.run("record_param_comms", "ncclDevKernel_AllReduce", gpu=6000)
    healthy(trace)


def profiler_overhead(trace):
    trace.header["kinetoscope"] = {"format": 1, "unprofiled_step_us": 4100}
    trace.range("ProfilerStep#1", 0, 8000)
    healthy(trace)


# The saving by hand, and the verdict.
PLANTED = {
    dataloader: (6000 - 100, "input"),
    allocator: (2000, "host"),
    pageable_copy: (0.9 * 5000, "input"),
    launch_bound: (50 * 95, "host"),
    sync: (4 * 308 + 6, "compute"),
    host_pause: (20_000, "host"),
    unfused_optimizer: (0.8 * 39 * 100, "host"),
    expert_loop: ((1 - 2 / 16) * 47 * 100, "host"),
    warmup: (4500 / 3, "host"),
    no_tensor_cores: (4 * (12_000 - 688 / 0.7), "compute"),
    misaligned_gemm: (4 * (4000 - 688 / 0.7), "compute"),
    unfused_attention: (1000 + 2 * 0.45 * 1000, "compute"),
    attention_mask: (0.65 * 3000, "compute"),
    elementwise_chain: (10_000 - 1.5 * 1000, "memory"),
    recompute: (1000, "compute"),
    exposed_communication: (6000, "communication"),
    profiler_overhead: (None, "compute"),
}


def analyzed(plant, tmp_path):
    trace = TraceBuilder()
    plant(trace)
    return trace.load(tmp_path)


def test_every_rule_has_a_planted_fault():
    elsewhere = {module.__name__ for module in (compile_rules, group_rules, serving_gpu_rules, serving_host_rules)}
    rules = {rule.__name__ for rule in RULES if rule.__module__ not in elsewhere}
    assert rules == {plant.__name__ for plant in PLANTED}


@pytest.mark.parametrize("plant", PLANTED, ids=lambda plant: plant.__name__)
def test_planted_fault(plant, tmp_path):
    result, (saving, bound) = analyzed(plant, tmp_path), PLANTED[plant]
    assert by(result, "findings", "code", "saving_us")[plant.__name__] == (saving and pytest.approx(saving, rel=0.03))
    assert saving is None or result.table("findings")["code"][0] == plant.__name__
    assert result.summary["bound"] == bound
    assert set(result.table("findings")["evidence_table"]) <= set(result.tables)


@pytest.mark.parametrize("activation", ["aten::silu", "aten::mish", "aten::hardswish", "aten::tanh"])
def test_an_expert_loop_that_keeps_the_gpu_busy_saves_the_start_of_each_kernel(tmp_path, activation):
    trace = TraceBuilder()
    trace.run("aten::topk", gpu=300)
    for op in ["aten::mm", activation, "aten::mm"] * 8:
        trace.run(op, gpu=20)
    assert by(trace.load(tmp_path), "findings", "code", "saving_us")["expert_loop"] == pytest.approx(24 * 2.5)


@pytest.mark.parametrize(
    "after",
    [
        pytest.param(["aten::mm", "aten::tanh", "aten::_log_softmax"], id="a soft cap on the logits"),
        pytest.param(["aten::mm", "aten::silu"], id="a rerun that stops before its last GEMM"),
    ],
)
def test_an_activation_with_no_gemm_after_it_is_no_expert(tmp_path, after):
    trace = TraceBuilder()
    expert_loop(trace)
    for op in after:
        trace.run(op)
    assert "32 GEMMs for about 16 experts" in by(trace.load(tmp_path), "findings", "code", "evidence")["expert_loop"]


def test_a_healthy_run_is_left_alone(tmp_path):
    result = analyzed(healthy, tmp_path)
    assert (result.table("findings").height, result.summary["bound"]) == (0, "compute")


def test_faster_kernels_save_nothing_while_the_host_is_the_limit(tmp_path):
    trace = TraceBuilder()
    for _ in range(4):
        trace.run("aten::mm", "ampere_sgemm", gpu=500, host=1000, dims=[[64, 64], [64, 64]], dtype="float")
    assert "no_tensor_cores" not in trace.load(tmp_path).table("findings")["code"]


def test_a_saving_is_given_as_traced_and_without_the_profiler(tmp_path):
    trace = TraceBuilder(kinetoscope={"format": 1, "unprofiled_step_us": 2000})
    launch_bound(trace)
    finding = trace.load(tmp_path).table("findings").row(0, named=True)
    # The graph leaves the kernels, 5 µs each.
    assert finding["saving_us"] == pytest.approx(5000 - 250, rel=0.01)
    assert finding["saving_unprofiled_us"] == pytest.approx(2000 - 250, rel=0.02)


def test_a_graph_does_not_take_over_the_hosts_own_work(tmp_path):
    trace = TraceBuilder()
    launch_bound(trace)
    trace.op("aten::sort", trace.now, 3000)  # on the CPU
    trace.now += 3000
    launch_bound(trace)
    result = trace.load(tmp_path)
    assert result.whatif(fix="launch_bound").summary["predicted_step_us"] == pytest.approx(3000 + 100 + 250, rel=0.03)


def test_a_graph_is_no_sure_gain_while_the_model_has_syncs(tmp_path):
    trace = TraceBuilder()
    with trace.inside("module/mlp/net"):
        launch_bound(trace)
        trace.call("cudaStreamSynchronize", trace.now)
        trace.now += 2
    finding = trace.load(tmp_path).table("findings").row(0, named=True)
    assert finding["estimate"] == "upper bound" and "syncs inside the model" in finding["fix"]


def test_the_advice_says_how_many_workers_keep_up(tmp_path):
    fix = by(analyzed(dataloader, tmp_path), "findings", "code", "fix")["dataloader"]
    assert "at least 2 " in fix  # 6 ms of loading for 4 ms of kernels


def test_padded_gemms_are_expected_to_match_the_jobs_other_gemms(tmp_path):
    trace = TraceBuilder()
    misaligned_gemm(trace)
    trace.run("aten::mm", "gemm_bf16", gpu=2000, dims=BIG)
    saving = by(trace.load(tmp_path), "findings", "code", "saving_us")["misaligned_gemm"]
    assert saving == pytest.approx(4 * (4000 - 2000), rel=0.01)


def test_fused_attention_also_drops_the_copies_around_its_matmuls(tmp_path):
    trace = TraceBuilder()
    healthy(trace)
    for op in ("aten::copy_", "aten::bmm", "aten::_softmax", "aten::bmm", "aten::copy_"):
        trace.run(op, gpu=1000)
    healthy(trace)
    saving = by(trace.load(tmp_path), "findings", "code", "saving_us")["unfused_attention"]
    assert saving == pytest.approx(3 * 1000 + 2 * 0.45 * 1000, rel=0.01)


def test_autocast_speeds_fp32_attention_up_too(tmp_path):
    trace = TraceBuilder()
    no_tensor_cores(trace)
    trace.run("aten::_scaled_dot_product_efficient_attention", "fmha_f32", gpu=9000, dims=QKV, dtype="float")
    attention_flops = 4 * 4 * 8 * 1024 * 1024 * 64
    saving = by(trace.load(tmp_path), "findings", "code", "saving_us")["no_tensor_cores"]
    assert saving == pytest.approx(4 * (12_000 - 688 / 0.7) + 9000 - attention_flops / (0.45 * 312e6), rel=0.002)


@pytest.mark.parametrize(("plain_us", "tf32_saving"), [(12_000, 30_000 - 688 / 0.7), (2000, 0)])
def test_autocast_covers_tf32_work_too_unless_fp32_is_a_stray(tmp_path, plain_us, tf32_saving):
    trace = TraceBuilder()
    trace.run("aten::mm", "ampere_sgemm_128x64_nn", gpu=plain_us, dims=BIG, dtype="float")
    trace.run("aten::mm", "gemm_tf32", gpu=30_000, dims=BIG, dtype="float")
    saving = by(trace.load(tmp_path), "findings", "code", "saving_us")["no_tensor_cores"]
    assert saving == pytest.approx(plain_us - 688 / 0.7 + tf32_saving, rel=0.002)


def test_a_busy_gpu_is_not_the_limit_if_faster_kernels_would_gain_nothing(tmp_path):
    trace = TraceBuilder()
    for _ in range(20):
        trace.run("aten::mm", "gemm_bf16", gpu=800, host=1000, dims=BIG)
    assert trace.load(tmp_path).summary["bound"] == "host"
