"""Engines' ranges in every spelling, and the iterations that come of them."""

import pytest

from analyze.names.serving import Batch, batch_of
from tests.builders import by, codes
from tests.serving.server import GPU_US, Server, rows, vllm

# Kind, requests, those that decode, tokens, padded tokens, context.
SPELLINGS = {
    "execute_context_2(700)_generation_0(0)": Batch("prefill", 2, 0, 700),
    "execute_context_0(0)_generation_5(5)": Batch("decode", 5, 5, 5),
    "execute_context_1(90)_generation_3(3)": Batch("mixed", 4, 3, 93),
    "execute_context_1(30_900)_generation_0(0)": Batch("prefill", 1, 0, 30),
    "execute_13_context_1(sq10sk50sqsq100sqsk500)_generation_3(sq3sk70sqsq3sqsk70)": Batch(
        "mixed", 4, 3, 13, None, 120
    ),
    "step[EXTEND bs=3 toks=900]": Batch("prefill", 3, 0, 900),
    "step[DECODE bs=7]": Batch("decode", 7, 7, 7),
    "step[MIXED bs=9]": Batch("mixed", 9),
    "step[DECODE bs=7 g_sq=7 g_sqsq=7 g_sqsk=800 g_sk=800 forward_id=3]": Batch("decode", 7, 7, 7, None, 800),
    "step[VERIFY bs=2 g_sq=8 g_sqsq=32 g_sqsk=400 g_sk=100]": Batch("decode", 2, 2, 8, None, 100),
    "step[TARGET_VERIFY bs=2]": Batch("decode", 2, 2),
    "step[MIXED bs=3 c=1 g=2 c_sq=40 c_sk=60 c_sqsq=1 c_sqsk=1 g_sq=2 g_sk=30]": Batch("mixed", 3, 2, 42, None, 90),
    "prefill[bs=2 tok=70 ctx=[30, 40]]": Batch("prefill", 2, 0, 70),
    "decode[bs=5/8 tok=5 d=5]": Batch("decode", 5, 5, 5, 8),
    "decode[bs=5 tok=24 p=1 d=4 sk=99]": Batch("mixed", 5, 4, 24, None, 99),
    "[Executor] _forward_step 12: 0 ctx reqs, 6 gen reqs": Batch("decode", 6, 6, 6),
    "[Executor] _forward_step 12: 2 ctx reqs, 6 gen reqs": Batch("mixed", 8, 6),
    "scheduler.run_batch": Batch(),
    "step[DRAFT bs=4]": None,
    "execute_query": None,
    "decode": None,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling(name):
    assert batch_of(name) == SPELLINGS[name]


def test_an_absurd_count_is_unknown(tmp_path):
    server = Server()
    server.iteration(f"step[DECODE bs={'9' * 5000}]", graph=True, requests=4)
    assert rows(server.load(tmp_path), "iterations", "kind", "requests") == [("decode", 4)]  # from the sampling op


def test_nested_ranges_count_once_and_each_adds_what_it_knows(tmp_path):
    server = Server()
    for _ in range(2):
        with server.marked("scheduler.run_batch"), server.marked(vllm(decoding=4, context=400)):
            server.iteration("step[DECODE bs=4]", graph=True)
    result = server.load(tmp_path)
    assert rows(result, "iterations", "kind", "requests", "context_length") == 2 * [("decode", 4, 100)]
    assert [result.summary[key] for key in ("workload", "engine", "steps")] == ["serving", "SGLang", 1]


def test_a_draft_models_passes_belong_to_the_batch_around_them(tmp_path):
    server = Server()
    with server.marked("scheduler.run_batch"):
        server.iteration("step[DRAFT bs=2]", graph=True, waits=False)
        server.iteration("step[VERIFY bs=2 g_sq=8 g_sk=100]", graph=True)
    result = server.load(tmp_path)
    assert rows(result, "iterations", "kind", "requests", "tokens", "gpu_us") == [("decode", 2, 8, 2 * GPU_US)]
    assert "how many were accepted" in " ".join(result._report.notes)


def test_an_iteration_runs_from_when_the_one_before_is_done(tmp_path):
    server = Server()
    server.prefill(512, gemm_us=100)  # 300 more than a decode
    server.pause(70)
    server.launch("aten::copy_", "direct_copy_kernel", 10)  # prepares the next iteration, so it is that one's
    server.decode(4)
    assert rows(server.load(tmp_path), "iterations", "wall_us", "gpu_us", "host_gap_us") == [
        (GPU_US + 300, GPU_US + 300, 0),
        (70 + 10 + GPU_US, 10 + GPU_US, 70),
    ]


def test_a_host_that_runs_ahead_has_no_gap(tmp_path):
    server = Server()
    for _ in range(3):
        server.decode(4, waits=False)
        server.pause(100)
    assert rows(server.load(tmp_path), "iterations", "wall_us", "host_gap_us") == 3 * [(GPU_US, 0)]


def test_waiting_for_requests_is_no_part_of_a_prefill_and_nobodys_fault(tmp_path):
    server = Server()
    server.decode(1)
    server.pause(2_000_000)
    server.prefill(4096, gemm_us=1000)
    result = server.load(tmp_path)
    assert rows(result, "iterations", "wall_us") == [(GPU_US,), (GPU_US + 4800,)]
    assert by(result, "idle", "cause", "idle_us")["no_requests"] == 2_000_000
    assert result.summary["bound"] == "compute"
    assert "scheduler" not in result.table("findings")["code"]


def test_a_long_pause_before_a_decode_is_that_decodes(tmp_path):
    server = Server()
    server.decode(1)
    server.pause(200_000)
    server.decode(1)
    assert rows(server.load(tmp_path), "iterations", "wall_us") == [(GPU_US,), (200_000 + GPU_US,)]


def test_turns_without_work_are_no_iterations(tmp_path):
    server = Server()
    server.range(vllm(), -20, 10)
    server.decode(2)
    assert (len(server.load(tmp_path).table("iterations")), codes(server.load(tmp_path))[0]) == (1, "graph_replay")
    server.range(vllm(decoding=2), server.now + 10, 10)
    result = server.load(tmp_path)
    assert (result.summary["iterations"], "empty_iteration" in codes(result)) == (1, True)


def test_the_schedulers_ranges_are_no_data_loader(tmp_path):
    server = Server()
    for _ in range(3):
        with server.marked("scheduler.get_next_batch_to_run"):
            server.pause(4000)
        server.iteration("scheduler.run_batch", graph=True, waits=False)
        server.pause(GPU_US)
    result = server.load(tmp_path)
    idle = by(result, "idle", "cause", "idle_us")
    assert (idle["scheduler"], "dataloader" in idle, result.summary["bound"]) == (3 * 4000, False, "host")


def test_a_frontend_without_a_gpu_still_has_its_iterations(tmp_path):
    server = Server()
    server.range(vllm(decoding=3), 0, 50)
    server.range(vllm(decoding=3), 60, 50)
    assert rows(server.load(tmp_path), "iterations", "wall_us", "gpu_us", "host_gap_us") == [
        (50, None, None),
        (60, None, None),
    ]


def test_ranks_that_were_merged_into_one_file_count_once(tmp_path):
    server = Server()
    for _ in range(2):
        server.event("user_annotation", vllm(decoding=4), server.now + 50, 5, pid=101)
        server.decode(4)
    assert rows(server.load(tmp_path), "iterations", "wall_us") == 2 * [(GPU_US,)]
    assert "empty_iteration" not in codes(server.load(tmp_path))
