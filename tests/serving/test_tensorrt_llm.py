"""TensorRT-LLM spells its ranges as SGLang does, and counts less in them."""

import polars as pl
import pytest

from analyze.names.serving import engine_of
from tests.serving.server import Server, rows

EXTEND = "step[EXTEND bs=2 toks=500]"


def iteration(name, folder, is_tensorrt=True, **batch):
    server = Server()
    server.iteration(name, **batch)
    if is_tensorrt:
        server.range(f"{name} sample", server.now, 1)
    (found,) = rows(server.load(folder), "iterations", "kind", "requests", "tokens")
    return found


@pytest.mark.parametrize(
    ("other", "engine"),
    [
        ("step[DECODE bs=8] sample", "TensorRT-LLM"),
        ("trtllm::attention", "TensorRT-LLM"),
        ("tensorrt_llm/_torch/pyexecutor/py_executor.py(1): _forward_step", "TensorRT-LLM"),
        ("flashinfer::trtllm_batch_decode", "SGLang"),
        ("vllm::all_reduce", "SGLang"),
    ],
)
def test_other_names_tell_whose_ranges_they_are(other, engine):
    assert engine_of(pl.Series(["step[DECODE bs=8]", other])) == engine
    assert engine_of(pl.Series(["step[DECODE bs=8]", other, "scheduler.run_batch"])) == "SGLang"


@pytest.mark.parametrize(
    ("batch", "expected"),
    [
        ({"rows": 506, "requests": 8}, ("mixed", 8, 506)),
        ({"rows": 500, "requests": 2}, ("prefill", 2, 500)),
        ({"rows": 512, "requests": 8, "graph": True}, ("mixed", 8, 506)),  # only the sampling has shapes
        ({"rows": 512, "requests": 2, "graph": True}, ("prefill", 2, 500)),
    ],
)
def test_requests_that_decode_beside_the_prompts_count(tmp_path, batch, expected):
    assert iteration(EXTEND, tmp_path, **batch) == expected


def test_sglangs_own_range_counts_all(tmp_path):
    assert iteration(EXTEND, tmp_path, is_tensorrt=False, rows=512, requests=2) == ("prefill", 2, 500)


@pytest.mark.parametrize(("sampled", "tokens"), [(8, 8), (32, 32), (3, 8)])
def test_a_decode_has_its_draft_tokens_and_at_least_one_for_each_request(tmp_path, sampled, tokens):
    assert iteration("step[DECODE bs=8]", tmp_path, requests=sampled, graph=True) == ("decode", 8, tokens)
