"""The batches and the GPU work of a model that generates tokens."""

import polars as pl

from analyze.analysis.common import IS_COMMUNICATION, IS_GEMM, ratio, total
from analyze.analysis.findings.actions import Action, Advice, Settings, hide_communication
from analyze.analysis.findings.finding import ON_GPU, OWN_CODE, SERVER, Found, cause
from analyze.analysis.findings.patterns import is_uncached
from analyze.analysis.findings.proofs import Proof, among, in_iterations
from analyze.analysis.metrics.exposure import exposure_of
from analyze.analysis.metrics.utilization import utilization
from analyze.analysis.replay.changes import beyond_fixed_cost, on_gpu
from analyze.analysis.replay.work import Claim, StepWork
from analyze.analysis.scope import Scope
from analyze.analysis.serving.limits import has_many_rows, part_costs, ridge_rows
from analyze.analysis.serving.tables import iterations_with_stalls
from analyze.model.fitted import WITH_KV_CACHE
from analyze.model.intervals import Intervals

_HALF_THE_BYTES = 0.5  # 8-bit weights in place of 16-bit ones
_WEIGHTS_MATTER = 0.3  # of a decode's GPU time; with less in its GEMMs, a larger batch costs about as much more
_NOTABLE_STALL = 3  # times a decode; readers of a stream do not notice a shorter wait
_IS_QUANTISED = pl.col("precision").is_in(["fp8", "fp4", "int8"])
_QUANTISE: Settings = {
    "vLLM": "In vLLM, try --quantization fp8_per_tensor (older releases call it fp8).",
    "SGLang": "In SGLang, try --quantization fp8.",
}
_BATCH_CAP: Settings = {
    "vLLM": "In vLLM, --max-num-seqs caps it.",
    "SGLang": "In SGLang, --max-running-requests caps it.",
}


def _reads_weights(scope: Scope) -> pl.Expr:
    has_few_rows = ~has_many_rows(scope, utilization(scope)).fill_null(~pl.col("is_thin_kernel"))
    return IS_GEMM & pl.col("part").is_in(["dense", "experts"]) & has_few_rows


@cause(
    9,
    "Generation runs without a KV cache",
    "Each of {iterations:iteration} samples a token and then runs the whole text again[, {tokens:token} in the last]. "
    "All but the first take {gpu_ns} on the GPU.[{is_inferred} Without shapes, that is inferred from its kernels.]",
    jobs=ON_GPU + SERVER + OWN_CODE,
)
def no_kv_cache(work: StepWork) -> Found | None:
    scope, iterations = work.scope, work.scope.iterations
    if not is_uncached(scope):
        return None
    again = work.launches.join(iterations[1:], on="iteration", how="semi").filter(pl.col("part") != "sampling")
    advice = Advice(
        "Keep each layer's keys and values, and feed only the new token. In transformers, pass use_cache=True to "
        "generate, and turn gradient checkpointing off, which disables it."
    )
    # Below the ridge, fewer rows no longer make a GEMM faster.
    rows = pl.max_horizontal(scope.of_iteration("requests"), pl.when(IS_GEMM).then(ridge_rows(utilization(scope))))
    left = (rows / scope.of_iteration("tokens")).fill_null(WITH_KV_CACHE).clip(0, 1)
    tokens = iterations["tokens"][-1]
    evidence = {
        "iterations": iterations.height,
        "tokens": tokens,
        "gpu_ns": total(again),
        "is_inferred": tokens is None,
    }
    action = Action("kv_cache", advice, beyond_fixed_cost(again, left))
    return Found(evidence, [in_iterations(iterations, "tokens", "wall_us")], action, again, Claim(launches=again))


@cause(
    320,
    "Prefills stall the requests that are decoding",
    "In {stalls:iteration}, the next token had to wait for prompts. At worst [{requests:request}|they] waited "
    "{longest_ns}, where a decode takes {decode_ns}. The fix evens that out, and gains little throughput.",
    jobs=ON_GPU + SERVER,
    is_always_listed=True,
)
def prefill_stall(work: StepWork) -> Found | None:
    iterations = iterations_with_stalls(work.scope)
    if not (usual_ns := iterations.filter(kind="decode").select(pl.col("wall_ns").median()).item()):
        return None
    # A mixed iteration holds its decoding requests for as long as its prompts take.
    held = iterations.with_columns(gap_ns=pl.col("stall_ns") + pl.col("wall_ns")).filter(
        (pl.col("stall_ns") > 0) | (pl.col("kind") == "mixed"), pl.col("gap_ns") > _NOTABLE_STALL * usual_ns
    )
    if held.is_empty():
        return None
    longest = held.sort("gap_ns", "iteration").row(-1, named=True)
    # In one iteration with a prefill, a decode's GEMMs would need no read of their own.
    has_carrier = (pl.col("iteration") - 1).is_in(iterations["iteration"].implode())  # --iterations may leave it out
    riders = work.launches.join(held.filter(has_carrier, kind="decode"), on="iteration", how="semi")
    riders = riders.filter(_reads_weights(work.scope))
    advice = Advice(
        "Cut prompts into smaller chunks that run together with the decodes, or prefill on other GPUs.[ {setting}]",
        {
            "vLLM": "In vLLM, lower --max-num-batched-tokens.",
            "SGLang": "In SGLang, lower --chunked-prefill-size and pass --enable-mixed-chunk.",
        },
    )
    action = Action("chunked_prefill", advice, on_gpu(riders, 0) if riders.height else None, is_upper_bound=True)
    waiting = longest["stalled"] or longest["decoding"] or None
    evidence = {"stalls": held.height, "requests": waiting, "longest_ns": longest["gap_ns"], "decode_ns": usual_ns}
    return Found(evidence, [in_iterations(held, "stall_us", "wall_us")], action, riders)


@cause(
    330,
    "Batches are padded to a graph's size",
    "In {padded:iteration} of {iterations}, {padding_share} of the rows are padding. Most often {tokens:token} run as "
    "{size}.",
    jobs=ON_GPU + SERVER,
)
def graph_padding(work: StepWork) -> Found | None:
    scope, padded = work.scope, work.scope.iterations.filter(pl.col("padded_tokens") > pl.col("tokens"))
    if padded.is_empty():
        return None
    # Padding has no context to attend to, and adds nothing to a read of the weights.
    grows = pl.col("graph") & (pl.col("part") != "attention") & ~_reads_weights(scope)
    launches = work.launches.join(padded, on="iteration", how="semi").filter(grows)
    advice = Advice(
        "Capture graphs for the sizes that occur.[ {setting}]",
        {
            "vLLM": "In vLLM, list them in --cudagraph-capture-sizes.",
            "SGLang": "In SGLang, list them in --cuda-graph-bs-decode.",
        },
    )
    change = beyond_fixed_cost(launches, scope.of_iteration("tokens") / scope.of_iteration("padded_tokens"))
    action = Action("more_graph_sizes", advice, change, is_upper_bound=True)  # in tiles, fewer rows may take as long
    tokens, size = padded.group_by("tokens", "padded_tokens").len().sort("len", "tokens", "padded_tokens").row(-1)[:2]
    counts = {"padded": padded.height, "iterations": scope.iterations.height, "tokens": tokens, "size": size}
    evidence = counts | {"padding_share": 1 - total(padded, "tokens") / total(padded, "padded_tokens")}
    return Found(evidence, [in_iterations(padded, "tokens", "padded_tokens")], action, launches)


@cause(
    340,
    "Decode's GEMMs wait for their weights",
    "[With {tokens:token} in a decode, its|Decode's] GEMMs mostly read weights: {gemm_ns} of {decode_ns} on the GPU."
    "[ That is {read_gb} at {read_gbps}, {peak_share} of the peak.| That is {read_gb} at {read_gbps}.] "
    "[{can_quantise}The saving is for 8-bit weights.|Most of them are quantised already.]",
    jobs=ON_GPU + SERVER,
)
def weight_bound(work: StepWork) -> Found | None:
    scope, usage = work.scope, utilization(work.scope)
    decodes = work.launches.filter(scope.of_iteration("kind") == "decode")
    gemms = decodes.filter(_reads_weights(scope))
    if total(gemms) <= _WEIGHTS_MATTER * total(decodes):
        return None
    narrow = usage.work.filter(_IS_QUANTISED)["matrix_op"]
    is_narrow = pl.col("is_quantised_kernel") | _IS_QUANTISED
    wide = gemms.filter(~(is_narrow | pl.col("matrix_op").is_in(narrow.implode())).fill_null(False))
    can_quantise = total(wide) > total(gemms) / 2
    advice = Advice(
        "[{can_quantise}Quantise the weights to halve what they read, and check the model's quality.]"
        "[{can_quantise} {setting}] For throughput, raise the batch: [{in_experts}until each expert gets|up to] about "
        "{rows:.0f} rows, more tokens share the same read.[ {cap}]",
        _QUANTISE,
        can_quantise=can_quantise,
        in_experts=total(gemms.filter(part="experts")) > total(gemms) / 2,
        rows=ridge_rows(usage),
        cap=_BATCH_CAP.get(scope.linked.engine),
    )
    change = beyond_fixed_cost(wide, _HALF_THE_BYTES) if can_quantise else None
    # An upper bound, as activations have to be quantised too, and smaller reads are less efficient.
    action = Action("quantise", advice, change, is_upper_bound=True)
    costs = part_costs(scope).join(gemms, on=["iteration", "part"], how="semi")
    read = None if costs["read_bytes"].has_nulls() else float(costs["read_bytes"].sum())
    gbps = ratio(read, total(costs, "gpu_ns"))
    evidence = {
        "tokens": scope.iterations.join(gemms, on="iteration", how="semi").select(pl.median("tokens")).item() or None,
        "gemm_ns": total(gemms) / gemms["iteration"].n_unique(),
        "decode_ns": total(decodes) / decodes["iteration"].n_unique(),
        "read_gb": ratio(read, costs["iteration"].n_unique() * 1e9),
        "read_gbps": gbps,
        "peak_share": ratio(gbps, usage.hardware.gbps if usage.hardware else None),
        "can_quantise": can_quantise,
    }
    rows = (pl.col("kind") == "decode") & among(gemms, "part")
    return Found(evidence, [Proof("iteration_parts", ("per_iteration_us", "read_bytes", "gbps"), rows)], action, gemms)


@cause(
    350,
    "[{reduces}Tensor-parallel all-reduce is exposed|Communication is not hidden behind compute]",
    "The GPU computes nothing during {exposed_ns} of communication an iteration, in {calls:call}. That includes "
    "waiting for the slowest rank, which `analyze ranks` names.",
    jobs=ON_GPU + SERVER,
)
def exposed_communication(work: StepWork) -> Found | None:
    scope, collectives = work.scope, work.launches.filter(IS_COMMUNICATION)
    if not (exposed_ns := sum(gpu.exposed_comm.length for gpu in scope.devices)):
        return None
    in_layers = exposure_of(scope).chosen.filter(role="tp", operation="all_reduce", is_on_host=False)
    reduces, count = total(in_layers) > total(collectives) / 2, max(scope.iterations.height, 1)
    advice = Advice(
        "[{reduces}Split the model over fewer GPUs and run more replicas, keep each replica on one node's fast links, "
        "and use an all-reduce that is made for small messages.|Keep the ranks on one node's fast links, or overlap it "
        "with the compute of another part of the batch.][{reduces} {setting}]",
        {
            "vLLM": "In vLLM, trade --tensor-parallel-size for --data-parallel-size, and do not pass "
            "--disable-custom-all-reduce.",
            "SGLang": "In SGLang, lower --tp-size, and do not pass --disable-custom-all-reduce.",
        },
        reduces=reduces,
    )
    each = {"exposed_ns": exposed_ns / len(scope.devices) / count, "calls": collectives.height / count}
    action = hide_communication(work, advice, Intervals.none())
    return Found(each | {"reduces": reduces}, [Proof("groups", ("exposed_us", "calls"))], action, collectives)
