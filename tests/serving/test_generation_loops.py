"""Hand-written generation, which nothing marks: with and without a cache, and with and without shapes."""

import pytest

import analyze
from tests.builders import SAMPLES, by
from tests.serving.server import WIDTH, Server

REQUESTS, PROMPT, ROUNDS = 4, 512, 6


def loop(tokens, gemm_us, has_shapes, appends=True, uploads=False):
    """Both are functions of the round."""
    server = Server()

    def launch(op, kernel, gpu, *dims):
        server.launch(op, kernel, gpu, list(dims) if has_shapes else None)

    for turn in range(ROUNDS):
        if uploads:
            server.kernel("Memcpy HtoD (Pinned -> Device)", server.now, 1, launch=server.now, cat="gpu_memcpy")
            server.pause(2)
        heads = [REQUESTS, 32, tokens(turn), 128]
        keys = [REQUESTS, 32, max(tokens(turn), PROMPT + turn * (tokens(turn) == 1)), 128]
        launch("aten::embedding", "indexSelectLargeIndex", 5)
        for _ in range(2):
            launch("aten::_scaled_dot_product_flash_attention", "flash_fwd_kernel", 20, heads, keys, keys)
            launch("aten::mm", "gemm_bf16", gemm_us(turn), [REQUESTS * tokens(turn), WIDTH], [WIDTH, WIDTH])
        launch("aten::argmax", "reduce_kernel<ArgMaxOps>", 5, [REQUESTS, WIDTH])
        if appends:
            launch("aten::cat", "CatArrayBatchedCopy", 5)
    return server


@pytest.mark.parametrize("has_shapes", [True, False])
def test_a_loop_that_runs_the_text_again_is_told_to_keep_a_cache(tmp_path, has_shapes):
    result = loop(lambda turn: PROMPT + turn, lambda _: 2000, has_shapes).load(tmp_path)
    first = result.table("findings").row(0, named=True)
    assert (result.summary["workload"], first["code"]) == ("serving", "no_kv_cache")
    assert ("inferred" in first["evidence"]) == (not has_shapes)
    assert 0.7 * 5 * 4000 < first["saving_us"] < 5 * 4050  # most of the later rounds


@pytest.mark.parametrize("appends", [True, False])
@pytest.mark.parametrize("has_shapes", [True, False])
def test_light_rounds_after_a_prompt_are_decodes(tmp_path, has_shapes, appends):
    trace = loop(lambda turn: 1 if turn else PROMPT, lambda turn: 40 if turn else 2000, has_shapes, appends)
    result = trace.load(tmp_path)
    assert result.table("iterations")["kind"].to_list() == ["prefill", *["decode"] * (ROUNDS - 1)]
    assert "no_kv_cache" not in by(result, "findings", "code", "title")


@pytest.mark.parametrize("has_shapes", [True, False])
@pytest.mark.parametrize(("appends", "uploads"), [(False, False), (True, True)])
def test_a_classifier_over_batches_generates_nothing(tmp_path, has_shapes, appends, uploads):
    result = loop(lambda _: PROMPT, lambda _: 2000, has_shapes, appends, uploads).load(tmp_path)
    assert (result.summary["workload"], result.summary["iterations"]) == ("inference", 0)


def test_a_compiled_decode_that_writes_its_cache_last_is_one_iteration():
    """examples/slow_server.py --static generates 8 tokens for each of 4 prompts of 256."""
    iterations = analyze.load(SAMPLES / "slow_server_fixed.pt.trace.json.gz").table("iterations")
    assert iterations.select("kind", "tokens").rows() == [("prefill", 4 * 256), *[("decode", 4)] * 7]
