"""Summaries of iterations, and each against the hardware's limit."""

import pytest
from pytest import approx

from analyze import AnalyzeError
from tests.builders import A100, by
from tests.costs.calls import BYTE, ints, recorded, tensor
from tests.serving.server import (
    ATTENTION,
    ATTENTION_US,
    BANDWIDTH,
    GEMM_US,
    GPU_US,
    KV_BYTES_PER_TOKEN,
    LAYERS,
    PEAK,
    WEIGHT_BYTES,
    WIDTH,
    Server,
    mixed_load,
    rows,
    vllm,
)

# With the 100 µs before each, and five GEMMs that take longer than a small decode's.
PREFILL_US, MIXED_US, SMALL_DECODE_US, LARGE_DECODE_US = (100 + GPU_US + 5 * more for more in (360, 60, 0, 20))


def test_two_thousand_mixed_iterations(tmp_path):
    result = mixed_load(200).load(tmp_path)
    assert rows(result, "iteration_batches", "kind", "requests", "iterations", "median_us", "host_gap_us") == [
        ("prefill", 1, 200, PREFILL_US, 100),
        ("mixed", 9, 200, MIXED_US, 100),
        ("decode", 8, 1200, SMALL_DECODE_US, 100),
        ("decode", 16, 400, LARGE_DECODE_US, 100),
    ]
    summary, round_us = result.summary, PREFILL_US + MIXED_US + 6 * SMALL_DECODE_US + 2 * LARGE_DECODE_US
    figures = [summary[key] for key in ("iterations", "decode_us", "decode_p99_us", "prefill_us")]
    assert figures == [2000, SMALL_DECODE_US, LARGE_DECODE_US, PREFILL_US]
    whole_us, tokens = 200 * round_us - 100, 200 * (8 + 6 * 8 + 2 * 16)  # nothing comes before the first prefill
    assert result.table("iterations")["wall_us"].sum() == whole_us
    assert summary["output_tokens_per_s"] == approx(tokens / whole_us * 1e6)
    # Of the 8 that decode in a mixed iteration, one has just had its prefill, and 7 waited for that.
    waited_us = 200 * (8 * MIXED_US + 48 * SMALL_DECODE_US + 32 * LARGE_DECODE_US + 7 * PREFILL_US) - 7 * 100
    assert summary["per_token_us"] == approx(waited_us / tokens, abs=0.001)
    assert by(result, "iteration_batches", "requests", "tokens_per_s")[16] == approx(16e6 / LARGE_DECODE_US)


def test_a_decode_is_held_against_bandwidth_and_a_prefill_against_compute(tmp_path):
    server = Server()
    server.prefill(2048, gemm_us=400)
    server.iteration(vllm(decoding=8, context=4000), 8, 8)
    result = server.load(tmp_path)
    prefill, decode = result.table("iterations").rows(named=True)
    assert (prefill["limit"], decode["limit"]) == ("compute", "bandwidth")
    assert prefill["limit_us"] == approx(2 * (4 * 2048 + 1) * WIDTH**2 / PEAK, abs=0.001)
    read = WEIGHT_BYTES + 4000 * KV_BYTES_PER_TOKEN
    assert (decode["weight_bytes"], decode["kv_bytes"]) == (WEIGHT_BYTES, 4000 * KV_BYTES_PER_TOKEN)
    assert (decode["gbps"], decode["limit_share"]) == approx((read / GPU_US / 1000, read / BANDWIDTH / GPU_US))
    shares = dict(result.table("iteration_parts").filter(kind="decode").select("part", "limit_share").rows())
    assert shares["dense"] == approx(WEIGHT_BYTES / BANDWIDTH / (5 * GEMM_US))
    assert shares["attention"] == approx(4000 * KV_BYTES_PER_TOKEN / BANDWIDTH / (LAYERS * ATTENTION_US))
    labels = [figure.label for figure in result._report.headline]
    assert labels[:2] == ["Decode", "Decode vs limit"] and "MFU" not in labels


def test_bytes_beside_a_bandwidth_are_in_powers_of_ten(tmp_path):
    server = Server()
    server.decode(8, graph=False)
    (dense,) = (line for line in server.load(tmp_path)._repr_markdown_().splitlines() if line.startswith("| dense"))
    assert "168 MB" in dense  # 167,772,160 bytes, which are 160 MiB


def test_a_replayed_decode_borrows_the_weights_of_a_prefill_and_says_so(tmp_path):
    server = Server()
    server.decode(8)
    assert rows(server.load(tmp_path), "iterations", "weight_bytes", "limit_us") == [(None, None)]
    server.prefill(64)
    server.decode(8, extra=[("aten::mm", "another_gemm", 5, None)])  # not the same model
    assert rows(server.load(tmp_path), "iterations", "weight_bytes", "weight_source") == [
        (WEIGHT_BYTES, "another iteration"),
        (WEIGHT_BYTES, "shapes"),
        (None, None),
    ]


def test_a_large_replayed_batch_is_held_against_compute(tmp_path):
    server = Server()
    server.prefill(64)
    server.decode(1024, gemm_us=200)
    decode = server.load(tmp_path).table("iterations").row(1, named=True)
    assert (decode["limit"], decode["limit_us"]) == ("compute", approx(2 * 5 * 1024 * WIDTH**2 / PEAK, abs=0.001))


def test_the_output_gemm_of_a_replayed_prefill_works_on_one_token_of_each_request(tmp_path):
    server = Server()
    server.prefill(64)
    server.prefill(2048, requests=2, graph=True, gemm_us=400)
    replayed = server.load(tmp_path).table("iterations").row(1, named=True)
    assert replayed["limit_us"] == approx(2 * (4 * 2048 + 2) * WIDTH**2 / PEAK, abs=0.001)


def test_each_expert_gets_few_rows_of_a_large_batch(tmp_path):
    server = Server()
    server.decode(256, extra=[("vllm::moe_forward", "fused_moe_kernel", 1000, None)])
    assert server.load(tmp_path).summary["bound"] == "memory"


def test_attention_over_the_cache_waits_for_memory_in_any_batch(tmp_path):
    server = Server()
    server.decode(512, extra=[("attend", ATTENTION, 1000, None)])
    assert server.load(tmp_path).summary["bound"] == "memory"


def test_a_sliding_window_leaves_unknown_how_much_of_the_cache_is_read(tmp_path):
    server = Server()
    server.iteration(vllm(decoding=8, context=4000), 8, 8, extra=[("attend", f"Sliding{ATTENTION}", 20, None)])
    assert rows(server.load(tmp_path), "iterations", "kv_bytes") == [(None,)]


def test_two_gpus_have_twice_the_bandwidth(tmp_path):
    server = Server()
    server.header["deviceProperties"].append(A100 | {"id": 1})
    server.decode(8, graph=False)
    kernels = [event for event in server.events if event["cat"] == "kernel"]
    for kernel in kernels[len(kernels) // 2 :]:
        kernel["pid"] = kernel["args"]["device"] = 1
    assert rows(server.load(tmp_path), "iterations", "limit_us") == [(approx(WEIGHT_BYTES / BANDWIDTH / 2, abs=0.001),)]


def test_the_99th_percentile_is_not_the_slowest_decode(tmp_path):
    server = Server()
    for gemm_us in [*197 * [GEMM_US], GEMM_US + 10, GEMM_US + 20, GEMM_US + 30]:
        server.decode(8, gemm_us=gemm_us)
    assert server.load(tmp_path).summary["decode_p99_us"] == GPU_US + 5 * 10  # the 198th of 200


def test_what_capture_measured_of_a_whole_step_is_not_taken_for_a_chosen_iteration(tmp_path):
    server = Server(kinetoscope={"format": 1, "unprofiled_step_us": 4 * GPU_US, "tokens_per_step": 32})
    with server.marked("ProfilerStep#1"):
        for _ in range(4):
            server.decode(8)
    summary = server.load(tmp_path, iterations="decode").summary
    assert (summary["unprofiled_step_us"], summary["estimated_step_us"]) == (None, approx(GPU_US, rel=0.02))


def test_unknown_experts_leave_the_weights_unknown(tmp_path):
    server = Server()
    server.decode(8, graph=False, extra=[("vllm::moe_forward", "fused_moe_kernel", 100, None)])
    result = server.load(tmp_path)
    assert rows(result, "iterations", "weight_bytes", "limit_share") == [(None, None)]
    assert by(result, "iteration_parts", "part", "read_bytes")["dense"] == WEIGHT_BYTES
    assert "experts" in result._report.headline[1].detail


def test_a_cache_that_could_not_be_read_in_the_time_is_unknown(tmp_path):
    server = Server()
    server.iteration(vllm(decoding=8, context=100_000), 8, 8)  # 819 MB in 40 µs
    result = server.load(tmp_path)
    assert rows(result, "iterations", "kv_bytes", "limit_us") == [(None, approx(WEIGHT_BYTES / BANDWIDTH, abs=0.001))]
    assert result._report.headline[1].value.startswith("≥")


@pytest.mark.parametrize(
    ("requests", "gemm", "bound"),
    [(16, "kernel_moe_gemm", "memory"), (16, "big_gemm", "memory"), (512, "gemv", "compute")],
)
def test_rows_decide_the_bound_and_not_a_kernels_name(tmp_path, requests, gemm, bound):
    server = Server()
    server.decode(requests, gemm=gemm)
    assert server.load(tmp_path).summary["bound"] == bound


@pytest.mark.parametrize(
    ("choice", "numbers"),
    [("3-4", [3, 4]), (1, [1]), ("prefill", [0, 10]), ("Decode, 8-12", [8, 9, 12]), ("mixed,prefill,10-", [10, 11])],
)
def test_chosen_iterations_are_the_steps_of_every_table(tmp_path, choice, numbers):
    result = mixed_load(2).load(tmp_path, iterations=choice)
    walls = 2 * [PREFILL_US, MIXED_US, *6 * [SMALL_DECODE_US], *2 * [LARGE_DECODE_US]]
    walls[0] -= 100
    assert result.table("iterations")["iteration"].to_list() == result.table("steps")["step"].to_list() == numbers
    wall_us = sum(walls[number] for number in numbers)
    assert (result.summary["steps"], result.summary["step_us"]) == (len(numbers), approx(wall_us / len(numbers)))
    gpu_us = wall_us - 100 * sum(number > 0 for number in numbers)
    for table, column in (("classes", "gpu_us"), ("parts", "gpu_us"), ("ops", "self_gpu_us"), ("launches", "dur_us")):
        assert result.table(table)[column].sum() == gpu_us, table
    assert by(result, "ops", "op", "calls")["aten::argmax"] == len(numbers)
    assert result.table("critical_path")["per_step_us"].sum() == approx(result.summary["step_us"], abs=0.01)
    assert result.table("iterations")["weight_bytes"].unique().to_list() == [WEIGHT_BYTES]


@pytest.mark.parametrize(
    ("choice", "message"),
    [("20", "iterations 0 to 19"), ("denoise", "of kind prefill, mixed, decode"), ("3-x", "Write 3-5"), ("", "Write")],
)
def test_a_wrong_choice_says_what_there_is(tmp_path, choice, message):
    with pytest.raises(AnalyzeError, match=message):
        mixed_load(2).load(tmp_path, iterations=choice)


def test_a_trace_without_iterations_refuses_the_option(tmp_path):
    server = Server()
    server.launch("aten::mm", "gemm", 5)
    with pytest.raises(AnalyzeError, match=r"trace\.json: it shows no iterations"):
        server.load(tmp_path, iterations="decode")


@pytest.mark.parametrize(
    "helper",
    [
        "void cublasLt::splitKreduce_kernel<32, 16, int, float>(cublasLt::cublasSplitKParams<float>)",
        "sm80_xmma_gemm_f32f32_f32f32_f32_tn_n_tilesize64x64x8_stage3_warpsize1x4x1_execute_split_k_kernel__5x_cublas",
        "Cijk_SB_BiasS_PostGSU4",
    ],
)
@pytest.mark.parametrize("graph", [True, False])
def test_the_sum_after_a_split_product_needs_no_weights(tmp_path, helper, graph):
    server = Server()
    if graph:
        server.prefill(64)
    server.decode(8, graph=graph, extra=[("aten::mm", helper, 10, None)])
    decode = server.load(tmp_path).table("iterations").row(-1, named=True)
    assert (decode["weight_bytes"], decode["limit"]) == (WEIGHT_BYTES, "bandwidth")


def test_a_weight_times_a_vector_is_read_too(tmp_path):
    server = Server()
    server.decode(1, graph=False, extra=[("aten::mv", "gemv2T_kernel", 30, [[100, WIDTH], [WIDTH]])])
    assert rows(server.load(tmp_path), "iterations", "weight_bytes") == [(WEIGHT_BYTES + LAYERS * 2 * 100 * WIDTH,)]


def test_the_share_of_the_limit_is_the_ratio_of_the_two_times_shown(tmp_path):
    server = Server()
    for gemm_us in (4000, GEMM_US, GEMM_US):  # the first is slow, as when it compiles
        server.decode(8, graph=False, gemm_us=gemm_us)
    result = server.load(tmp_path)
    assert result.summary["decode_limit_share"] == approx(WEIGHT_BYTES / BANDWIDTH / GPU_US)
    time, limit = result._report.headline[:2]
    assert (time.value, limit.value, limit.detail[-14:]) == ("290 µs", "≥ 37.2%", "108 µs at best")


def test_a_limit_that_few_iterations_have_is_shown_against_their_time(tmp_path):
    server = Server()
    server.decode(8, graph=False)
    for _ in range(2):
        server.decode(8, graph=False, extra=[("mine", "another_gemm", 500, None)])
    limit = server.load(tmp_path)._report.headline[1]
    assert limit.value == "≥ 37.2%"
    assert limit.detail.endswith("108 µs at best against 290 µs in the 1 decode whose weights are known")


NEW, LATENT = [8, 8, 128], [[8, 512], [8, 64]]


@pytest.mark.parametrize(
    ("op", "arguments", "per_token"),
    [
        ("reshape_and_cache_flash", [NEW, NEW, *2 * [tensor(BYTE, 99, 16, 8, 72)]], 2 * 8 * 72),  # nvfp4
        ("reshape_and_cache_flash", [NEW, NEW, *2 * [tensor(BYTE, 99, 16, 8, 128)]], 2 * 8 * 128),  # fp8
        ("reshape_and_cache", [NEW, NEW, [99, 8, 16, 32, 8], [99, 8, 128, 32]], 2 * 8 * 128 * 2),
        ("concat_and_cache_mla", [*LATENT, [99, 64, 576], ints(8)], 576 * 2),
        ("concat_and_cache_mla", [*LATENT, tensor(BYTE, 99, 64, 656), ints(8)], 656),  # fp8_ds_mla
        ("concat_and_cache_mla", [*LATENT, tensor(BYTE, 99, 64, 352), ints(8)], 352),  # nvfp4_ds_mla
    ],
)
def test_a_token_takes_what_the_cache_keeps_for_it(tmp_path, op, arguments, per_token):
    server = Server()
    server.iteration(vllm(decoding=8, context=4000), 8, 8)
    for event in server.events:
        if event["name"].startswith("_C_cache_ops::"):
            event.update(name=f"_C_cache_ops::{op}", args=recorded(arguments))
    assert rows(server.load(tmp_path), "iterations", "kv_bytes") == [(4000 * LAYERS * per_token,)]


def test_under_speculative_decoding_the_rate_of_output_tokens_is_unknown(tmp_path):
    server = Server()
    server.iteration("execute_context_0(0)_generation_8(32)", 32, 8)
    result = server.load(tmp_path)
    assert [result.summary[key] for key in ("decode_us", "per_token_us", "output_tokens_per_s")] == [GPU_US, None, None]
    assert rows(result, "iteration_batches", "per_token_us") == [(None,)]


def test_a_prompt_in_two_chunks_is_one_new_request_and_stalls_all_the_others(tmp_path):
    server = Server()
    server.decode(8)
    for _ in range(2):
        server.prefill(64)
    server.decode(9)
    # Every iteration takes as long. Each of 17 tokens waits for its own, and 8 for the two chunks as well.
    assert server.load(tmp_path).summary["per_token_us"] == approx((17 + 2 * 8) * GPU_US / 17, abs=0.001)
