"""One planted fault for each rule about serving. Savings are as traced, and checked against the fixed simulation."""

import re

import pytest
from pytest import approx

from tests.builders import TraceBuilder, by
from tests.findings.test_rules import codes_in
from tests.serving.server import GPU_US, LAYERS, Server, mixed_load, vllm

ITERATIONS = 10
FOR_TRAINING = re.compile("(?i)optimizer|DataLoader|num_workers|no_sync|bucket_cap|FSDP|gradient|loss|learning")
LARGE = 512  # requests, so that weights are no limit


def launch_bound(fixed):
    server = Server()
    for _ in range(ITERATIONS):
        server.decode(LARGE, graph=fixed, host=100, gemm_us=100, waits=False)
    return server


def eager_prefill(fixed):
    server = Server()
    for _ in range(ITERATIONS):
        server.prefill(256, graph=fixed, host=100, gemm_us=100, waits=False)
    return server


def scheduler(fixed):
    server = Server()
    for _ in range(ITERATIONS):
        server.pause(200)
        server.decode(LARGE, waits=not fixed)
    return server


def sync(fixed):
    server = Server()
    for _ in range(ITERATIONS):
        server.decode(LARGE, waits=not fixed)
        server.pause(200)
        server.launch("aten::multinomial", "sampleMultinomialOnce", 5)
    return server


def weight_bound(fixed):
    server = Server()
    for _ in range(ITERATIONS):
        server.decode(8, gemm_us=200 if fixed else 400, waits=False)
    return server


def graph_padding(fixed):
    server = Server()
    for _ in range(ITERATIONS):
        server.decode(300, grid=300 if fixed else 400, gemm_us=3000 if fixed else 4000, waits=False)
    return server


def exposed_communication(fixed):
    server = Server()
    reduce = [] if fixed else [("vllm::all_reduce", "cross_device_reduce_all_reduce_1stage", 30, None)]
    for _ in range(ITERATIONS):
        server.decode(LARGE, extra=reduce, waits=False)
    return server


def prefill_stall(fixed):
    server = Server()
    server.decode(8, waits=False)
    for _ in range(ITERATIONS):
        if fixed:  # the decode's attention and small kernels remain, and its GEMMs ride along
            server.iteration(vllm(1, 2048, 8), 2056, 9, gemm_us=400, waits=False)
            server.launch("attend", "rest_of_the_decode", GPU_US - 200)
        else:
            server.prefill(2048, gemm_us=400, waits=False)
            server.decode(8, waits=False)
    return server


PLANTED = {
    launch_bound: "--enforce-eager",
    eager_prefill: "--max-cudagraph-capture-size",
    scheduler: "--async-scheduling",
    sync: "logits processor",
    weight_bound: "--quantization",
    graph_padding: "--cudagraph-capture-sizes",
    exposed_communication: "--tensor-parallel-size",
    prefill_stall: "--max-num-batched-tokens",
}


def test_every_rule_has_a_planted_fault():
    assert codes_in("serving_gpu", "serving_host") == {plant.__name__ for plant in PLANTED} | {"no_kv_cache"}


@pytest.mark.parametrize("plant", PLANTED, ids=lambda plant: plant.__name__)
def test_planted_fault(tmp_path, plant):
    faulty, fixed = plant(False), plant(True)
    findings = {row["code"]: row for row in faulty.load(tmp_path).table("findings").rows(named=True)}
    found = findings[plant.__name__]
    assert found["saving_us"] == approx(faulty.gpu_free - fixed.gpu_free, rel=0.06)
    assert PLANTED[plant] in found["fix"]
    assert not any(FOR_TRAINING.search(f"{row['title']} {row['fix']}") for row in findings.values())


@pytest.mark.parametrize("plant", [launch_bound, eager_prefill, scheduler, sync, graph_padding, exposed_communication])
def test_the_fixed_job_is_not_advised_again(tmp_path, plant):
    assert plant.__name__ not in plant(True).load(tmp_path).table("findings")["code"]


def test_flags_are_those_of_the_engine_that_ran(tmp_path):
    def fix_for(name):
        server = Server()
        for _ in range(2):
            server.iteration(name, 8, 8, graph=True)
        return by(server.load(tmp_path), "findings", "code", "fix")["weight_bound"]

    assert "--max-running-requests" in fix_for("step[DECODE bs=8]")
    assert "--" not in fix_for("decode[bs=8 tok=8 d=8]") + fix_for(None)


def test_quantised_weights_are_not_to_be_quantised_again(tmp_path):
    server = Server()
    server.decode(8, gemm="marlin_gemm_kernel")
    (found,) = server.load(tmp_path).table("findings").rows(named=True)
    assert (found["code"], found["saving_us"], "Quantise" in found["fix"]) == ("weight_bound", None, False)


def test_a_stall_is_listed_though_it_saves_little_and_saves_nothing_without_its_prefill(tmp_path):
    server = Server()
    server.decode(8)
    server.prefill(8192, gemm_us=8000)
    server.decode(9)
    (found,) = server.load(tmp_path).table("findings").filter(code="prefill_stall").rows(named=True)
    assert found["saving_share"] < 0.01 and "8 requests waited 40.4 ms" in found["evidence"]
    decodes = server.load(tmp_path, iterations="decode")
    assert by(decodes, "findings", "code", "saving_us")["prefill_stall"] is None


def test_a_prefill_stalls_nobody_if_no_request_was_decoding(tmp_path):
    server = Server()
    for _ in range(2):
        server.prefill(8192, requests=4, gemm_us=8000)
        server.decode(4)
    result = server.load(tmp_path)
    assert "prefill_stall" not in result.table("findings")["code"]
    assert result.summary["per_token_us"] == GPU_US


def test_a_first_prefill_is_no_warm_up(tmp_path):
    assert "warmup" not in mixed_load(1).load(tmp_path, iterations="0-").table("findings")["code"]


def test_whatif_selects_a_part(tmp_path):
    summary = weight_bound(False).load(tmp_path).whatif(gpu={"part:attention": 0}).summary
    assert summary["baseline_step_us"] - summary["predicted_step_us"] == approx(ITERATIONS * LAYERS * 20, rel=0.01)


def test_plain_inference_gets_no_advice_for_training(tmp_path):
    trace = TraceBuilder()
    for _ in range(5):
        trace.run("aten::add", "elementwise_kernel", gpu=100)
    trace.run("record_param_comms", "ncclDevKernel_AllReduce", gpu=900)
    fixes = by(trace.load(tmp_path), "findings", "code", "fix")
    assert {"exposed_communication", "elementwise_chain"} <= fixes.keys()
    assert not FOR_TRAINING.search(" ".join(fixes.values()))
