"""Each rule on a small planted fault. Kernels of 1000 µs keep the GPU the limit; of 5 µs, the host.

A saving is checked against the same job built without the fault. Where no one can know how fast that would be, two such
jobs bound it: one at the hardware's limit, and one with a poor fix.
"""

import pytest

from analyze.analysis.findings.finding import all_causes
from tests.builders import AUTOGRAD, EPOCH, TraceBuilder, by
from tests.findings import test_unexplained
from tests.findings.test_occasions import OCCASIONS

BIG = [[4096, 4096], [4096, 6400]]
BIG_AT_PEAK = 688  # µs: 215 GFLOP at the A100's 312 TFLOP/s. A sound GEMM of this size reaches over half of that rate
QKV = [[16, 32, 4096, 64]] * 3
QKV_AT_PEAK = 7048  # µs: 4 × 16 × 32 × 4096² × 64 FLOPs
FLASH_BEST, FLASH_POOR = 0.73, 0.4  # of that peak: the most that FlashAttention 2 and 1 reach (Dao 2023, abstract)


def healthy(trace):
    for _ in range(4):
        trace.run("aten::mm", "gemm_bf16", gpu=1000, dims=BIG)


def dataloader(trace, loading=6000):
    trace.range("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 0, loading)
    trace.now = loading
    healthy(trace)


def allocator(trace, allocating=2000):
    for step in range(2):  # in the first alone, it would be warm-up
        with trace.inside(f"ProfilerStep#{step}"):
            trace.op("aten::empty", trace.now, allocating)
            trace.call("cudaMalloc", trace.now, allocating)
            trace.now += allocating
            healthy(trace)
            trace.call("cudaDeviceSynchronize", trace.now, 3970)
            trace.now += 3970


def pageable_copy(trace, exposed=5000):
    copy = trace.call("cudaMemcpyAsync", 0, exposed + 10)
    trace.kernel("Memcpy HtoD (Pageable -> Device)", 5, exposed, cat="gpu_memcpy", correlation=copy, bytes=1 << 26)
    trace.now = exposed + 10
    healthy(trace)


def launch_bound(trace, host=100):
    for _ in range(50):
        trace.run("aten::mm", "gemm_bf16", host=host, dims=[[8, 8], [8, 8]])


def sync(trace, waits=True):
    for _ in range(5):
        trace.run("aten::mm", "gemm_bf16", gpu=1000, dims=BIG)
        if waits:
            trace.op("aten::item", trace.now, 1000)
            trace.call("cudaStreamSynchronize", trace.now + 1, 998)
            trace.now += 1000
        trace.now += 300


def host_pause(trace, pause=20_000):
    trace.op("aten::empty", 0, 1)
    trace.now = pause
    healthy(trace)


def unfused_optimizer(trace, launches=40, name="Adam"):
    with trace.inside(f"Optimizer.step#{name}.step"):
        for _ in range(launches):
            trace.run("aten::mul_", "elementwise", host=100)
    healthy(trace)


def expert_loop(trace, experts=16, other_ops=0):
    trace.run("aten::topk")
    for op in ["aten::mm", "aten::silu", "aten::mm"] * experts + ["aten::index"] * other_ops:
        trace.run(op, host=100)


def warmup(trace, loading=4500):
    for step, wait in enumerate([loading, 0, 0]):
        with trace.inside(f"ProfilerStep#{step}"):
            trace.event("overhead", "Lazy Function Loading", trace.now, wait, pid=-1)
            trace.now += wait
            trace.run("aten::mm", "gemm_bf16", gpu=1000, host=1000, dims=BIG)


def no_tensor_cores(trace, gpu=12_000):
    for _ in range(4):
        trace.run("aten::mm", "ampere_sgemm_128x64_nn", gpu=gpu, dims=BIG, dtype="float")


def misaligned_gemm(trace, gpu=4000):
    for _ in range(4):
        trace.run("aten::mm", "cutlass_tensorop_bf16_align1", gpu=gpu, dims=[[4096, 4096], [4096, 6401]])


def unfused_attention(trace, fused=None):
    """QKV's scores are 17 GB, which take 11 ms to write or to read at the A100's 1.55 TB/s."""
    unfused = [("aten::bmm", 12_000), ("aten::_softmax", 24_000), ("aten::bmm", 12_000)]
    for op, gpu in [("aten::_scaled_dot_product_flash_attention", fused)] if fused else unfused:
        trace.run(op, gpu=gpu)


def attention_mask(trace, gpu=4 * QKV_AT_PEAK):
    trace.run("aten::_scaled_dot_product_efficient_attention", gpu=gpu, dims=[*QKV, [16, 32, 4096, 4096]])


def elementwise_chain(trace, passes=10):
    """Each kernel reads a tensor and writes one."""
    for op in (["aten::mul", "aten::add"] * 5)[:passes]:
        trace.run(op, gpu=1000)
    healthy(trace)


def recompute(trace, reruns=True):
    trace.node("MmBackward0", 0, 20, seq=1)
    trace.now = 1
    if reruns:
        trace.run("aten::mm", "gemm_bf16", gpu=1000, dims=BIG, seq=9, tid=AUTOGRAD)
    trace.now = 20
    healthy(trace)


def profiler_overhead(trace):
    trace.header["kinetoscope"] = {"format": 1, "unprofiled_step_us": 4100}
    trace.range("ProfilerStep#1", 0, 8000)
    healthy(trace)


# The verdict, and the arguments that build the job without the fault: at best, and at worst if that is uncertain.
PLANTED = {
    dataloader: ("input", {"loading": 0}, {"loading": 500}),
    allocator: ("host", {"allocating": 0}),
    # Pinned, 64 MiB take 2.1 ms over PCIe 4, and a side stream can hide them.
    pageable_copy: ("input", {"exposed": 0}, {"exposed": 2100}),
    launch_bound: ("host", {"host": 0}),
    sync: ("compute", {"waits": False}),
    host_pause: ("host", {"pause": 0}),
    unfused_optimizer: ("host", {"launches": 1}, {"launches": 20}),
    # Grouped, they are launched as one expert is, with some ops to sort the tokens and put them back.
    expert_loop: ("host", {"experts": 1}, {"experts": 1, "other_ops": 9}),
    warmup: ("compute", {"loading": 0}),
    no_tensor_cores: ("compute", {"gpu": BIG_AT_PEAK}, {"gpu": 2 * BIG_AT_PEAK}),
    misaligned_gemm: ("compute", {"gpu": BIG_AT_PEAK}, {"gpu": 2 * BIG_AT_PEAK}),
    unfused_attention: ("compute", {"fused": QKV_AT_PEAK / FLASH_BEST}, {"fused": QKV_AT_PEAK / FLASH_POOR}),
    # A causal kernel has half of the work: at the best rate, or at that of the masked one.
    attention_mask: ("compute", {"gpu": QKV_AT_PEAK / 2 / FLASH_BEST}, {"gpu": 2 * QKV_AT_PEAK}),
    # Fused, the chain reads and writes once, and may have two more tensors to read.
    elementwise_chain: ("memory", {"passes": 1}, {"passes": 2}),
    recompute: ("compute", {"reruns": False}),
    profiler_overhead: ("compute",),
}


def analyzed(plant, tmp_path):
    trace = TraceBuilder()
    plant(trace)
    return trace.load(tmp_path)


def step_of(plant, **how):
    """By the builder's own clock."""
    plant(trace := TraceBuilder(), **how)
    steps = sum(event["name"].startswith("ProfilerStep") for event in trace.events) or 1
    return (max(event["ts"] + event["dur"] for event in trace.events) - EPOCH) / steps


def saving_of(trace, folder, code):
    return by(trace.load(folder), "findings", "code", "saving_us")[code]


def codes_in(*topics):
    return {cause.code for cause in all_causes() if cause.rule.__module__.rpartition(".")[2] in topics}


def test_every_rule_has_a_planted_fault():
    # Each of these has a test of its own.
    elsewhere = {"launch_blocking", "cpu_optimizer", "slow_kernels", "emulated_bf16"}
    elsewhere |= {"unused_gradients", "dense_embedding", "unread_result", "channels_last", "no_tf32", "accumulation"}
    elsewhere |= {plant.__name__ for plant in test_unexplained.PLANTED} | {kind for _, kind, _ in OCCASIONS.values()}
    topics = "host", "host_work", "launches", "loops", "kernels", "chains", "precision", "slow_ops", "occasions"
    assert codes_in(*topics, "gradients", "unread") == {plant.__name__ for plant in PLANTED} | elsewhere


@pytest.mark.parametrize("plant", PLANTED, ids=lambda plant: plant.__name__)
def test_planted_fault(plant, tmp_path):
    result, (bound, *fixed) = analyzed(plant, tmp_path), PLANTED[plant]
    saving = by(result, "findings", "code", "saving_us")[plant.__name__]
    match [step_of(plant) - step_of(plant, **how) for how in fixed]:
        case [most, least]:
            assert least < saving < most
        case [real]:
            assert saving == pytest.approx(real, rel=0.03)
        case _:
            assert saving is None
    assert saving is None or result.table("findings")["code"][0] == plant.__name__
    assert result.summary["bound"] == bound
    assert set(result.table("findings")["evidence_table"]) <= set(result.tables)


def test_a_fused_update_saves_the_passes_over_memory_that_it_does_not_make(tmp_path):
    # The tensors that each op of Adam reads and writes. Fused, it reads four and writes three.
    passes = {"lerp_": 3, "mul_": 2, "addcmul_": 3, "sqrt": 2, "div_": 2, "add_": 2, "addcdiv_": 4}
    trace = TraceBuilder()
    with trace.inside("Optimizer.step#Adam.step"):
        for op, count in passes.items():
            trace.run(f"aten::_foreach_{op}", "multi_tensor_apply_kernel", gpu=1000 * count)
    assert saving_of(trace, tmp_path, "unfused_optimizer") == pytest.approx((18 - 7) * 1000, rel=0.05)


@pytest.mark.parametrize("activation", ["aten::silu", "aten::mish", "aten::hardswish", "aten::tanh"])
def test_an_expert_loop_that_keeps_the_gpu_busy_saves_the_start_of_each_kernel(tmp_path, activation):
    def saving(gpu):
        trace = TraceBuilder()
        trace.run("aten::topk", gpu=300)
        for op in ["aten::mm", activation, "aten::mm"] * 8:
            trace.run(op, gpu=gpu)
        return saving_of(trace, tmp_path, "expert_loop")

    # The work itself stays, and a kernel with none takes a few microseconds.
    assert saving(20) == pytest.approx(saving(30)) and 1 <= saving(20) / 24 <= 5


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
    assert trace.load(tmp_path).whatif(fix="no_tensor_cores").summary["change"] > -0.02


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


def test_a_sync_in_the_model_rules_out_one_graph_of_the_whole_step(tmp_path):
    trace = TraceBuilder()
    for layer in range(500):
        with trace.inside(f"module/mlp/layers.{layer}"):
            trace.run("aten::mm", "gemm_bf16", host=100, dims=[[8, 8], [8, 8]])
    with trace.inside("module/mlp/net"):
        trace.call("cudaStreamSynchronize", trace.now)
        trace.now += 2
    finding = trace.load(tmp_path).table("findings").row(0, named=True)
    assert "split at the model's 1 sync a step, as in net" in finding["fix"] and "whole step" not in finding["fix"]


def test_the_advice_says_how_many_workers_keep_up(tmp_path):
    fix = by(analyzed(dataloader, tmp_path), "findings", "code", "fix")["dataloader"]
    assert "(at least 2 to keep up)" in fix  # 6 ms of loading for 4 ms of kernels


def test_padded_gemms_are_expected_to_match_the_jobs_other_gemms(tmp_path):
    trace = TraceBuilder()
    misaligned_gemm(trace)
    trace.run("aten::mm", "gemm_bf16", gpu=2000, dims=BIG)
    saving = by(trace.load(tmp_path), "findings", "code", "saving_us")["misaligned_gemm"]
    assert saving == pytest.approx(4 * (4000 - 2000), rel=0.01)


def test_fused_attention_also_drops_the_copies_around_its_matmuls(tmp_path):
    def saving(copies):
        healthy(trace := TraceBuilder())
        for op in (*copies, "aten::bmm", "aten::_softmax", "aten::bmm", *copies):
            trace.run(op, gpu=1000)
        healthy(trace)
        return saving_of(trace, tmp_path, "unfused_attention")

    assert saving(["aten::copy_"]) - saving([]) == pytest.approx(2 * 1000, rel=0.01)


def test_autocast_speeds_fp32_attention_up_too(tmp_path):
    no_tensor_cores(trace := TraceBuilder())
    of_gemms = saving_of(trace, tmp_path, "no_tensor_cores")
    trace.run("aten::_scaled_dot_product_efficient_attention", "fmha_f32", gpu=150_000, dims=QKV, dtype="float")
    left = 150_000 - (saving_of(trace, tmp_path, "no_tensor_cores") - of_gemms)
    assert QKV_AT_PEAK / FLASH_BEST < left < QKV_AT_PEAK / FLASH_POOR


@pytest.mark.parametrize("plain_us", [12_000, 2000])
def test_autocast_covers_tf32_work_too(tmp_path, plain_us):
    trace, times = TraceBuilder(), [plain_us, 30_000]
    for kernel, gpu in zip(["ampere_sgemm_128x64_nn", "gemm_tf32"], times, strict=True):
        trace.run("aten::mm", kernel, gpu=gpu, dims=BIG, dtype="float")
    assert BIG_AT_PEAK < (sum(times) - saving_of(trace, tmp_path, "no_tensor_cores")) / 2 < 2 * BIG_AT_PEAK


def test_a_busy_gpu_is_not_the_limit_if_faster_kernels_would_gain_nothing(tmp_path):
    trace = TraceBuilder()
    for _ in range(20):
        trace.run("aten::mm", "gemm_bf16", gpu=800, host=1000, dims=BIG)
    assert trace.load(tmp_path).summary["bound"] == "host"
