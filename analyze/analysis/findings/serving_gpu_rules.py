"""Findings about the batches and the GPU work of a model that generates tokens."""

import polars as pl

from analyze.analysis.common import IS_COMMUNICATION, IS_GEMM, total
from analyze.analysis.findings.engines import hint
from analyze.analysis.findings.evidence import Evidence, Finding
from analyze.analysis.findings.gpu_rules import SHORTEST_KERNEL_NS
from analyze.analysis.findings.proofs import Proof, among, in_iterations
from analyze.analysis.replay.changes import Change, on_gpu
from analyze.analysis.serving.figures import count_of
from analyze.analysis.serving.limits import has_many_rows, part_costs, ridge_rows
from analyze.analysis.serving.tables import iterations_with_stalls
from analyze.model.words import bandwidth, counted, duration, gigabytes, number, percent, sentences

_HALF_THE_BYTES = 0.5  # 8-bit weights in place of 16-bit ones
_WEIGHTS_MATTER = 0.3  # of a decode's GPU time; with less in its GEMMs, a larger batch costs about as much more
_NOTABLE_STALL = 3  # times a decode; readers of a stream do not notice a shorter wait
_IS_QUANTISED = pl.col("precision").is_in(["fp8", "fp4", "int8"])
_dur = pl.col("dur")


def _scaled(launches: pl.DataFrame, factor: pl.Expr | float) -> Change:
    """A kernel's fixed cost stays."""
    fixed = (SHORTEST_KERNEL_NS / _dur.clip(1)).clip(0, 1)
    return on_gpu(launches, fixed + (1 - fixed) * factor)


def _reads_weights(evidence: Evidence) -> pl.Expr:
    has_few_rows = ~has_many_rows(evidence.scope, evidence.usage).fill_null(~pl.col("is_thin_kernel"))
    return IS_GEMM & pl.col("part").is_in(["dense", "experts"]) & has_few_rows


def weight_bound(evidence: Evidence) -> Finding | None:
    scope, engine = evidence.scope, evidence.scope.linked.engine
    decodes = evidence.launches.filter(scope.of_iteration("kind") == "decode")
    gemms = decodes.filter(_reads_weights(evidence))
    if total(gemms) <= _WEIGHTS_MATTER * total(decodes):
        return None
    count = gemms["iteration"].n_unique()
    narrow = evidence.usage.work.filter(_IS_QUANTISED)["matrix_op"]
    is_narrow = pl.col("is_quantised_kernel") | _IS_QUANTISED
    wide = gemms.filter(~(is_narrow | pl.col("matrix_op").is_in(narrow.implode())).fill_null(False))
    can_quantise = total(wide) > total(gemms) / 2
    tokens = scope.iterations.join(gemms, on="iteration", how="semi").select(pl.col("tokens").median()).item()
    rows = f"With {counted(tokens, 'token')} in a decode, its" if tokens else "Decode's"
    in_experts = total(gemms.filter(part="experts")) > total(gemms) / 2
    until = "until each expert gets" if in_experts else "up to"
    return Finding(
        title="Decode's GEMMs wait for their weights",
        evidence=sentences(
            f"{rows} GEMMs mostly read weights: {duration(total(gemms) / count / 1000)} of "
            f"{duration(total(decodes) / decodes['iteration'].n_unique() / 1000)} on the GPU.",
            _weight_traffic(evidence, gemms),
            "The saving is for 8-bit weights." if can_quantise else "Most of them are quantised already.",
        ),
        fix=sentences(
            "Quantise the weights to halve what they read, and check the model's quality." if can_quantise else None,
            hint(engine, "quantise") if can_quantise else None,
            f"For throughput, raise the batch: {until} about {ridge_rows(evidence.usage)} rows, more tokens share "
            "the same read.",
            hint(engine, "larger_batch"),
        ),
        proofs=[
            Proof(
                "iteration_parts",
                ("per_iteration_us", "read_bytes", "gbps"),
                (pl.col("kind") == "decode") & among(gemms, "part"),
            )
        ],
        change=_scaled(wide, _HALF_THE_BYTES) if can_quantise else None,
        is_upper_bound=True,  # activations have to be quantised too, and smaller reads are less efficient
    )


def _weight_traffic(evidence: Evidence, gemms: pl.DataFrame) -> str | None:
    costs = part_costs(evidence.scope).join(gemms, on=["iteration", "part"], how="semi")
    if costs["read_bytes"].has_nulls() or not (time := total(costs, "gpu_ns")):
        return None
    read, hardware = float(costs["read_bytes"].sum()), evidence.usage.hardware
    of_peak = f", {percent(read / time / hardware.gbps)} of the peak" if hardware and hardware.gbps else ""
    return f"That is {gigabytes(read / costs['iteration'].n_unique())} at {bandwidth(read / time)}{of_peak}."


def prefill_stall(evidence: Evidence) -> Finding | None:
    scope = evidence.scope
    iterations = iterations_with_stalls(scope)
    usual_ns = iterations.filter(kind="decode").select(pl.col("wall_ns").median()).item()
    if not usual_ns:
        return None
    # A mixed pass holds its decoding requests for as long as its prompts take.
    held = iterations.with_columns(gap_ns=pl.col("stall_ns") + pl.col("wall_ns")).filter(
        (pl.col("stall_ns") > 0) | (pl.col("kind") == "mixed"), pl.col("gap_ns") > _NOTABLE_STALL * usual_ns
    )
    if held.is_empty():
        return None
    longest = held.sort("gap_ns", "iteration").row(-1, named=True)
    waiting = longest["stalled"] or longest["decoding"]
    # In one pass with a prefill, a decode's GEMMs would need no read of their own.
    has_carrier = (pl.col("iteration") - 1).is_in(iterations["iteration"].implode())  # --iterations may leave it out
    riders = evidence.launches.join(held.filter(has_carrier, kind="decode"), on="iteration", how="semi")
    riders = riders.filter(_reads_weights(evidence))
    return Finding(
        title="Prefills stall the requests that are decoding",
        evidence=f"In {count_of(held.height, None)}, the next token had to wait for prompts. At worst "
        f"{counted(waiting, 'request') if waiting else 'they'} waited {duration(longest['gap_ns'] / 1000)}, where a "
        f"decode takes {duration(usual_ns / 1000)}. The fix evens that out, and gains little throughput.",
        fix=sentences(
            "Cut prompts into smaller chunks that run together with the decodes, or prefill on other GPUs.",
            hint(scope.linked.engine, "prefill_stall"),
        ),
        proofs=[in_iterations(held, "stall_us", "wall_us")],
        change=on_gpu(riders, 0) if riders.height else None,
        is_upper_bound=True,
        is_always_listed=True,
    )


def graph_padding(evidence: Evidence) -> Finding | None:
    scope = evidence.scope
    padded = scope.iterations.filter(pl.col("padded_tokens") > pl.col("tokens"))
    if padded.is_empty():
        return None
    # Padding has no context to attend to, and adds nothing to a read of the weights.
    grows = pl.col("graph") & (pl.col("part") != "attention") & ~_reads_weights(evidence)
    work = evidence.launches.join(padded, on="iteration", how="semi").filter(grows)
    tokens, size = padded.group_by("tokens", "padded_tokens").len().sort("len", "tokens", "padded_tokens").row(-1)[:2]
    wasted = 1 - total(padded, "tokens") / total(padded, "padded_tokens")
    return Finding(
        title="Batches are padded to a graph's size",
        evidence=f"In {count_of(padded.height, None)} of {number(scope.iterations.height)}, {percent(wasted)} of the "
        f"rows are padding. Most often {counted(tokens, 'token')} run as {number(size)}.",
        fix=sentences("Capture graphs for the sizes that occur.", hint(scope.linked.engine, "graph_padding")),
        proofs=[in_iterations(padded, "tokens", "padded_tokens")],
        change=_scaled(work, scope.of_iteration("tokens") / scope.of_iteration("padded_tokens")),
        is_upper_bound=True,  # kernels work on tiles, so fewer rows may take as long
    )


def exposed_communication(evidence: Evidence) -> Finding | None:
    scope, collectives = evidence.scope, evidence.launches.filter(IS_COMMUNICATION)
    exposed_ns = sum(gpu.exposed_comm.length for gpu in scope.devices)
    if not exposed_ns:
        return None
    count = max(scope.iterations.height, 1)
    in_layers = evidence.exchanges.filter(role="tp", operation="all_reduce", is_on_host=False)
    reduces = total(in_layers) > total(collectives) / 2
    remedy = (
        "Split the model over fewer GPUs and run more replicas, keep each replica on one node's fast links, and use "
        "an all-reduce that is made for small messages."
        if reduces
        else "Keep the ranks on one node's fast links, or overlap it with the compute of another part of the batch."
    )
    return Finding(
        title="Tensor-parallel all-reduce is exposed" if reduces else "Communication is not hidden behind compute",
        evidence=f"The GPU computes nothing during {duration(exposed_ns / len(scope.devices) / count / 1000)} of "
        f"communication an iteration, in {counted(round(collectives.height / count, 1), 'call')}. That includes "
        "waiting for the slowest rank, which `analyze ranks` names.",
        fix=sentences(remedy, hint(scope.linked.engine, "exposed_communication") if reduces else None),
        proofs=[Proof("groups", ("exposed_us", "calls"))],
        change=on_gpu(collectives, 0),
        is_upper_bound=True,
    )
