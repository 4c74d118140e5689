"""What kind of job a trace is, and the iterations of one that nothing marks."""

import pytest

import analyze
from tests.builders import BF16, SAMPLES, TraceBuilder
from tests.serving.server import GEMM, Server, rows

FLASH = "aten::_scaled_dot_product_flash_attention"
THIN_GEMM = "nvjet_tst_64x8_64x16_4x1_v_bz_TNT"


def layer(batch, queries, keys, gemm=GEMM):
    product = ("aten::mm", gemm, [[batch * queries, 64], [64, 64]])
    norm = ("aten::native_layer_norm", "vectorized_layer_norm_kernel", None)
    add = ("aten::add", "elementwise_kernel<CUDAFunctor_add>", None)
    attention = (FLASH, "flash_fwd_kernel", [[batch, 2, queries, 32], *2 * [[batch, 2, keys, 32]]])
    cache = [("aten::cat", "CatArrayBatchedCopy", None)] if keys > queries else []
    return [norm, product, *cache, attention, product, add, norm, product, ("aten::gelu", "gelu", None), product, add]


def language_pass(server, batch, queries, keys, logits=1000, shapes=True, **how):
    work = [
        ("aten::embedding", "indexSelectLargeIndex", None),
        *3 * layer(batch, queries, keys, **how),
        ("aten::mm", GEMM, [[batch, 64], [64, logits]]),
        ("aten::argmax", "reduce_kernel<ArgMaxOps>", [[batch, logits]]),
    ]
    for op, kernel, dims in work:
        server.launch(op, kernel, 5, dims if shapes else None)
    server.sync("cudaStreamSynchronize")


def test_generate_is_detected_from_its_shapes(tmp_path):
    server = Server()
    language_pass(server, 4, 100, 100)
    for keys in (101, 102):
        language_pass(server, 4, 1, keys)
    result = server.load(tmp_path)
    assert rows(result, "iterations", "kind", "requests", "tokens", "context_length") == [
        ("prefill", 4, 400, 100),
        ("decode", 4, 4, 101),
        ("decode", 4, 4, 102),
    ]
    # Three layers of keys and values, each of 4 sequences × 101 tokens × 64 features in bf16.
    assert result.table("iterations")["kv_bytes"][1] == 3 * 2 * 4 * 101 * 64 * 2
    assert [result.summary[key] for key in ("workload", "engine", "iteration_source")] == ["serving", None, "inferred"]


def test_without_shapes_thin_gemms_and_a_growing_cache_tell_a_decode(tmp_path):
    server = Server()
    language_pass(server, 4, 100, 100, shapes=False)
    language_pass(server, 4, 1, 101, shapes=False, gemm=THIN_GEMM)
    assert rows(server.load(tmp_path), "iterations", "kind", "tokens") == [("prefill", None), ("decode", None)]


def test_a_server_with_no_shapes_is_told_of_the_limit_and_not_of_training_flags(tmp_path):
    server = Server()
    language_pass(server, 4, 100, 100, shapes=False)
    language_pass(server, 4, 1, 101, shapes=False, gemm=THIN_GEMM)
    (message,) = (warning["message"] for warning in server.load(tmp_path).warnings if warning["code"] == "no_shapes")
    assert "the hardware's limit" in message and "--flops-per-step" not in message


def test_a_replayed_decode_gets_its_batch_from_the_sampling(tmp_path):
    server = Server()
    for _ in range(3):
        server.iteration(None, requests=6, graph=True)
    assert rows(server.load(tmp_path), "iterations", "kind", "requests", "tokens") == 3 * [("decode", 6, 6)]


@pytest.mark.parametrize("how", [{}, {"shapes": False, "gemm": THIN_GEMM}])
def test_a_classifier_over_batches_generates_nothing(tmp_path, how):
    server = Server()
    for _ in range(3):
        language_pass(server, 4, 8, 8, logits=10, **how)
    result = server.load(tmp_path)
    assert [result.summary[key] for key in ("workload", "iterations", "decode_us")] == ["inference", 0, None]


def test_denoising_steps_are_passes_and_the_decoder_is_not(tmp_path):
    server = Server()
    stem = [("aten::sin", "sin_kernel_cuda", None), ("aten::mm", GEMM, None), ("aten::silu", "silu_kernel", None)]
    for _ in range(4):
        for op, kernel, dims in [*stem, *3 * layer(2, 256, 256)]:
            server.launch(op, kernel, 5, dims)
        server.sync("cudaDeviceSynchronize")
    server.launch("aten::cudnn_convolution", "implicit_gemm_fprop", 9000)
    result = server.load(tmp_path)
    assert rows(result, "iterations", "kind", "requests", "tokens") == 4 * [("denoise", 2, 512)]
    assert result.table("iterations")["wall_us"].to_list() == 4 * [33 * 5]
    assert (result.summary["workload"], result.summary["layers"]) == ("inference", 3)


def test_training_has_no_iterations_even_with_an_engine_in_it(tmp_path):
    server = Server()
    server.decode(4)
    server.node("MmBackward0", server.now, 10, seq=1)
    for result in (server.load(tmp_path), analyze.load(SAMPLES / "train.pt.trace.json.gz")):
        assert (result.summary["workload"], result.table("iterations").height) == ("training", 0)


@pytest.mark.parametrize(
    ("kernel", "workload"), [("flash_bwd_dq_kernel", "training"), ("cudnn_dgrad_engine", "inference")]
)
def test_with_no_ops_only_a_gradient_that_inference_cannot_need_means_training(tmp_path, kernel, workload):
    trace = TraceBuilder()
    trace.kernel(kernel, 10, 5, launch=0)
    assert trace.load(tmp_path).summary["workload"] == workload


def capture():
    trace = TraceBuilder()
    trace.kernel("fill", 2, 1, launch=0)
    trace.call("cudaStreamBeginCapture", 10)
    trace.op("aten::mm", 9000, 10, dims=[[8, 8], [8, 8]], dtype=BF16)
    trace.call("cudaLaunchKernel", 9002)
    trace.call("cudaStreamEndCapture", 20_000)
    return trace


def test_a_capture_says_what_it_is_and_gets_no_advice(tmp_path):
    result = capture().load(tmp_path)
    assert (result.summary["workload"], result.summary["bound"]) == ("graph_capture", None)
    assert "--graphs" in result.summary["verdict"]
    assert (result.table("findings").height, result.table("plan").height) == (0, 0)
    assert "No change was found" not in result._repr_markdown_()


def test_a_capture_that_is_then_replayed_is_a_job(tmp_path):
    trace = capture()
    trace.kernel(GEMM, 21_005, 5, correlation=trace.call("cudaGraphLaunch", 21_000))
    assert trace.load(tmp_path).summary["workload"] == "inference"


def test_sampling_tells_passes_and_their_layers_apart_with_no_ops_at_all(tmp_path):
    server = Server()
    language_pass(server, 4, 100, 100)
    for keys in (101, 102):
        language_pass(server, 4, 1, keys, gemm=THIN_GEMM)
    server.events = [event for event in server.events if event["cat"] != "cpu_op" and "Select" not in event["name"]]
    result = server.load(tmp_path)
    assert (result.table("iterations")["kind"].to_list(), result.summary["layers"]) == (["prefill", *2 * ["decode"]], 3)


def test_an_engines_prefill_that_was_cut_before_its_sampling_is_detected_by_its_logits(tmp_path):
    server = Server()
    for op, kernel, gpu, dims in server.work(rows=900, requests=3):
        server.launch(op, kernel, gpu, dims)
    result = server.load(tmp_path)
    assert (result.summary["engine"], rows(result, "iterations", "kind", "requests", "tokens")) == (
        "vLLM",
        [("prefill", 3, 900)],
    )


def test_a_pass_that_began_before_the_recording_is_no_iteration(tmp_path):
    server = Server()
    for keys in (101, 102, 103):
        language_pass(server, 4, 1, keys)
    del server.events[: 3 * 20]  # an op, a launch and a kernel for each of the first twenty
    assert rows(server.load(tmp_path), "iterations", "context_length") == [(102,), (103,)]


@pytest.mark.parametrize(("decodes", "basis"), [(2, "traced"), (3, "iterations")])
def test_two_calls_of_generate_are_compared_whole_if_they_did_the_same(tmp_path, decodes, basis):
    def generated(name, count):
        server = Server()
        language_pass(server, 4, 100, 100)
        for keys in range(101, 101 + count):
            language_pass(server, 4, 1, keys)
        return server.load(tmp_path, name)

    assert analyze.diff(generated("base.json", 2), generated("new.json", decodes)).summary["basis"] == basis
