"""How each serving engine is told to make a fix. The flags are those of vLLM 0.36 and SGLang 1.0."""

_HINTS: dict[str | None, dict[str, str]] = {
    "vLLM": {
        "launch_bound": "In vLLM, drop --enforce-eager, keep cudagraph_mode at FULL_AND_PIECEWISE, and have "
        "--max-cudagraph-capture-size cover the batch.",
        "eager_prefill": "In vLLM, drop --enforce-eager, and have --max-cudagraph-capture-size cover the tokens.",
        "scheduler": "In vLLM, that is --async-scheduling.",
        "prefill_stall": "In vLLM, lower --max-num-batched-tokens.",
        "graph_padding": "In vLLM, list them in --cudagraph-capture-sizes.",
        "larger_batch": "In vLLM, --max-num-seqs caps it.",
        "quantise": "In vLLM, try --quantization fp8_per_tensor (older releases call it fp8).",
        "exposed_communication": "In vLLM, trade --tensor-parallel-size for --data-parallel-size, and do not pass "
        "--disable-custom-all-reduce.",
    },
    "SGLang": {
        "launch_bound": "In SGLang, drop --disable-decode-cuda-graph, and have --cuda-graph-max-bs-decode cover the "
        "batch (older releases: --disable-cuda-graph, --cuda-graph-max-bs).",
        "eager_prefill": "In SGLang, do not pass --disable-prefill-cuda-graph.",
        "scheduler": "In SGLang, do not pass --disable-overlap-schedule.",
        "prefill_stall": "In SGLang, lower --chunked-prefill-size and pass --enable-mixed-chunk.",
        "graph_padding": "In SGLang, list them in --cuda-graph-bs-decode.",
        "larger_batch": "In SGLang, --max-running-requests caps it.",
        "quantise": "In SGLang, try --quantization fp8.",
        "exposed_communication": "In SGLang, lower --tp-size, and do not pass --disable-custom-all-reduce.",
    },
    # A loop of the user's own, or generate().
    None: {"launch_bound": 'That needs a cache of fixed size; in transformers, pass cache_implementation="static".'},
}


def hint(engine: str | None, topic: str) -> str | None:
    return _HINTS.get(engine, {}).get(topic)
