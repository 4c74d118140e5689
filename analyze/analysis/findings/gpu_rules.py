"""Findings about GPU work that could take less time."""

import polars as pl

from analyze.analysis.common import IS_COMMUNICATION, IS_GEMM, IS_KERNEL, IS_RERUN, total
from analyze.analysis.findings import versions
from analyze.analysis.findings.evidence import Evidence, Finding, made_in
from analyze.analysis.findings.group_rules import may_carry_gradients
from analyze.analysis.findings.patterns import unfused_attentions
from analyze.analysis.findings.proofs import Proof, in_kernels, in_ops
from analyze.analysis.metrics.memory import peaks
from analyze.analysis.metrics.rates import at_peak
from analyze.analysis.replay.changes import Change, on_gpu, on_host
from analyze.costs.speeds import FLOPS_PER_NS
from analyze.model.intervals import Intervals
from analyze.model.vocabulary import MATRIX_CLASSES, MODEL_PHASES
from analyze.model.words import number, percent, sentences, size

# What a well-formed matrix kernel attains in a real step.
_ATTAINABLE_COMPUTE = {"gemm": 0.7, "attention": 0.45, "convolution": 0.4}  # of the dense peak
_ATTAINABLE_BANDWIDTH = 0.8  # of the memory's peak, as for a plain copy
SHORTEST_KERNEL_NS = 3000  # starting and draining a GPU take this long, however little the work

# A GEMM with odd dimensions counts as slowed by them only if nothing else explains its time.
_LARGE_GEMM_NS = 20_000  # at the peak; a shorter one is mostly fixed cost
_COMPUTE_BOUND_INTENSITY = 400  # FLOPs a byte: above the ridge of current GPUs, so bandwidth is no excuse
_SLOW_EFFICIENCY = 0.3  # under half of what is attainable

# Shares of a time that are left after a fix, where FLOPs and a peak do not say. From steps that were timed again.
_WITH_TENSOR_CORES = 0.3
_PADDED = 0.4
_FUSED_MATMULS = 0.55  # they no longer write and read the score matrix, and all the work between them goes
_FUSED_FP32_MATMULS = 0.95  # arithmetic limits these, and not memory
_FUSED_ATTENTION_LAUNCHES = 0.3  # one op in place of five or more
_CAUSAL_KERNEL = 0.35  # it visits half of the blocks, and reads no mask

_FUSED_CHAIN_LAUNCHES = 2  # a generated kernel takes about as long to launch as this many eager ones
_SHORTEST_CHAIN = 4  # kernels; fusing fewer gains little
_FUSED_CHAIN_PASSES = 1.5  # times its longest kernel: fused, a chain still reads and writes its largest tensors

_WIDESPREAD = 0.1  # of matrix time; with more in plain fp32, the job as a whole lacks autocast

_dur = pl.col("dur")
_precision = pl.coalesce("precision", "op_precision")
_IS_FP32 = _precision == "fp32"


def _with_work(evidence: Evidence, launches: pl.DataFrame) -> pl.DataFrame:
    """With each launch's part of its op's FLOPs and bytes, and the op's `aligned`, `masked` and `op_precision`."""
    work = evidence.usage.work.select(
        "matrix_op",
        "executed",
        "aligned",
        "masked",
        "peak_tflops",
        moved="bytes",
        op_ns="gpu_ns",
        op_precision="precision",
    )
    part = _dur / pl.col("op_ns").clip(1)
    return launches.join(work, on="matrix_op", how="left").with_columns(pl.col("executed", "moved") * part)


def _at_attainable(evidence: Evidence, launches: pl.DataFrame, tflops: pl.Expr, usually_left: float) -> Change:
    """The work at this rate; without FLOPs or a rate, in the usual share of its time."""
    streaming = pl.col("moved") / (evidence.usage.peak_gbps * _ATTAINABLE_BANDWIDTH)
    computing = pl.col("executed") / (tflops * FLOPS_PER_NS)
    needed = pl.when(computing.is_not_null()).then(pl.max_horizontal(computing, streaming, SHORTEST_KERNEL_NS))
    return on_gpu(launches, (needed / _dur.clip(1)).fill_null(usually_left).clip(0, 1))


def no_tensor_cores(evidence: Evidence) -> Finding | None:
    dense = evidence.launches.filter(pl.col("class").is_in(MATRIX_CLASSES), ~pl.col("is_sparse_kernel"))
    dense = _with_work(evidence, dense)
    matrix = dense.filter(pl.col("class") != "attention")  # it has no fast fp32 form, but autocast covers it too
    plain = matrix.filter(_IS_FP32)
    if plain.is_empty():
        return None
    peak_of = evidence.usage.hardware.tflops if evidence.usage.hardware else {}
    faster = next((precision for precision in ("bf16", "fp16") if precision in peak_of), None)
    peak = peak_of[faster] if faster else None
    gain = f"The {faster} peak is {peak / peak_of.get('fp32', peak):.0f} times higher." if peak else None
    dtype = "float16" if faster == "fp16" else "bfloat16"
    tf32 = 'To stay in fp32, torch.set_float32_matmul_precision("high") gives most of that through TF32.'
    attainable = pl.col("class").cast(pl.String).replace_strict(_ATTAINABLE_COMPUTE) * pl.lit(peak, pl.Float64)
    # Autocast covers TF32 work too, as convolutions are by default. For a stray fp32 kernel, no one would turn it on.
    covered = ("fp32", "tf32") if total(plain) > _WIDESPREAD * total(matrix) else ("fp32",)
    halved = dense.filter(_precision.is_in(covered)).with_columns(pl.col("moved") / 2)
    may_have_tf32 = not peak_of or "tf32" in peak_of
    return Finding(
        title="Matrix work runs in plain fp32",
        evidence=sentences(
            f"{percent(total(plain) / (total(matrix) or 1))} of GEMM and convolution time, "
            f"{evidence.per_step(total(plain))} a step, is in fp32 kernels that leave the fast tensor paths unused.",
            gain,
        ),
        fix=sentences(f'Run under torch.autocast("cuda", dtype=torch.{dtype}).', tf32 if may_have_tf32 else None),
        proofs=[in_kernels(plain)],
        change=_at_attainable(evidence, halved, attainable, _WITH_TENSOR_CORES),
        recasts=dict.fromkeys(covered, faster) if faster else {},
    )


def misaligned_gemm(evidence: Evidence) -> Finding | None:
    gemms = _with_work(evidence, evidence.launches.filter(IS_GEMM))
    uses_tensor_cores = pl.coalesce("op_precision", "precision").is_in(["bf16", "fp16", "tf32"])
    says_so = pl.col("is_unaligned_kernel") & pl.col("aligned").ne_missing(True)
    compute_ns = at_peak("executed")
    is_large = (compute_ns > _LARGE_GEMM_NS) & (pl.col("executed") > _COMPUTE_BOUND_INTENSITY * pl.col("moved"))
    looks_so = ~pl.col("aligned") & is_large & (compute_ns < _SLOW_EFFICIENCY * _dur)
    slow = gemms.filter(uses_tensor_cores & (says_so | looks_so))
    if slow.is_empty():
        return None
    # Padded, they should do as well as the job's other large GEMMs.
    at_best, taken = gemms.filter("aligned", is_large).select(compute_ns.sum(), _dur.sum()).row(0)
    attainable = pl.col("peak_tflops") * (at_best / taken if taken else _ATTAINABLE_COMPUTE["gemm"])
    by_shapes = slow.group_by(evidence.scope.shapes()).agg(_dur.sum()).sort("dur", "shapes", descending=True)
    costliest = f"; the costliest has inputs {by_shapes['shapes'][0]}" if by_shapes["shapes"][0] else ""
    return Finding(
        title="GEMM dimensions are not multiples of 8",
        evidence=f"Slow fallback kernels run {evidence.count(slow, 'GEMM')} a step and take "
        f"{evidence.per_step(total(slow))}{evidence.mostly(slow)}{costliest}.",
        fix="Pad the odd dimension, often the vocabulary, to a multiple of 64 (50257 becomes 50304).",
        proofs=[in_ops(evidence.scope, slow)],
        change=_at_attainable(evidence, slow, attainable, _PADDED),
    )


def unfused_attention(evidence: Evidence) -> Finding | None:
    work = evidence.launches.filter(made_in(unfused_attentions(evidence.forward_kernels), evidence.launches))
    if work.is_empty():
        return None
    scope = evidence.scope
    matmuls_left = pl.when(_IS_FP32).then(_FUSED_FP32_MATMULS).otherwise(_FUSED_MATMULS)
    if scope.in_steps(scope.linked.ops.select("step", "is_math_attention"))["is_math_attention"].any():
        fix = (
            "scaled_dot_product_attention fell back to its math path. To see why, call it under "
            "sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION); a mask's dtype, strides or gradient is the usual reason."
        )
    else:
        flex = versions.flex_attention(scope.linked.header)
        fix = f'Call F.scaled_dot_product_attention (attn_implementation="sdpa"), or {flex} for custom scores.'
    return Finding(
        title="Attention is not fused",
        evidence="A softmax between two batched matmuls writes out the score matrix: "
        f"{evidence.count(work, 'launch', 'launches')} and {evidence.per_step(total(work))} of GPU time a step.",
        fix=fix,
        proofs=[in_ops(scope, work)],
        change=on_gpu(
            _with_work(evidence, work), pl.when(IS_GEMM).then(matmuls_left).otherwise(0), _FUSED_ATTENTION_LAUNCHES
        )
        + on_host(evidence.leading_to(work), _FUSED_ATTENTION_LAUNCHES),
    )


def attention_mask(evidence: Evidence) -> Finding | None:
    masked = _with_work(evidence, evidence.launches.filter(pl.col("class") == "attention")).filter("masked")
    if masked.is_empty():
        return None
    return Finding(
        title="An attention mask forces a slower kernel",
        evidence=f"Attention with an explicit mask takes {evidence.per_step(total(masked))} a step. It reads the mask "
        "and cannot skip the blocks that the mask hides.",
        fix="If the mask is causal plus right padding, drop it and pass is_causal=True. Otherwise pack the sequences "
        f"for variable-length flash attention, or use {versions.flex_attention(evidence.scope.linked.header)} "
        "with a block mask.",
        proofs=[in_ops(evidence.scope, masked)],
        change=on_gpu(masked, _CAUSAL_KERNEL),
    )


def recompute(evidence: Evidence) -> Finding | None:
    reruns = evidence.launches.filter(IS_RERUN)
    if reruns.is_empty():
        return None
    capacity = max((device.memory_bytes or 0 for device in evidence.scope.linked.header.devices), default=0)
    used, _ = peaks(evidence.scope)
    keep = "keep GEMM and attention outputs with selective checkpointing"
    selective = versions.offered(evidence.scope.linked.header, versions.SELECTIVE_CHECKPOINTING, keep)
    return Finding(
        title="Checkpointing reruns the forward pass",
        evidence=sentences(
            f"Reruns make {evidence.count(reruns, 'launch', 'launches')} and take {evidence.per_step(total(reruns))} "
            "of GPU time a step.",
            f"Memory peaked at {size(used)} of {size(capacity)}." if used and capacity else None,
        ),
        fix=f"If memory allows, {', or '.join(filter(None, ['checkpoint fewer layers', selective]))}.",
        proofs=[Proof("phases", ("launches", "gpu_us"), IS_RERUN)],
        change=on_gpu(reruns, 0, 0)
        + on_host(evidence.leading_to(reruns) | Intervals.of(evidence.scope.linked.reruns), 0),
    )


def elementwise_chain(evidence: Evidence) -> Finding | None:
    fusable = (
        pl.col("class").is_in(["elementwise", "memory", "reduction"])
        & ~pl.col("is_compiled")  # what a graph break leaves eager has a finding of its own
        & ~pl.col("is_multi_tensor_kernel")
        & (pl.col("phase").is_in(MODEL_PHASES) | pl.col("phase").is_null())
    )
    chained = (
        evidence.launches.lazy()
        .filter(IS_KERNEL)
        .select("launch", "dur", "lead_start", "launch_end", "module_id", "line", "phase", "stream", fusable=fusable)
        .with_columns(chain=pl.struct("fusable", "phase", "stream").rle_id())
        .filter(pl.col("fusable") & (pl.len().over("chain") >= _SHORTEST_CHAIN))
        .collect()
    )
    if chained.is_empty():
        return None
    chains = chained.unique("chain")
    time_left = (_FUSED_CHAIN_PASSES * _dur.max() / _dur.sum().clip(1)).over("chain").clip(0, 1)
    launches_left = _FUSED_CHAIN_LAUNCHES * chains.height / chained.height
    place = evidence.mostly(chained.with_columns(op=pl.lit(None, pl.String)))  # no one op is to blame
    fix, for_loss = "Apply torch.compile to the model, or just to those modules", " and the loss"
    if evidence.is_mostly_compiled:
        fix = "This work is outside the compiled code. Move it in, or compile it too"
        for_loss = ", as is often needed for the loss"
    return Finding(
        title="Chains of elementwise kernels could be fused",
        evidence=f"{evidence.count(chains, 'chain')} a step, of {number(chained.height / chains.height)} kernels on "
        f"average, take {evidence.per_step(total(chained))}{place}.",
        fix=f"{fix}{for_loss if evidence.trains else ''}.",
        proofs=[
            in_ops(evidence.scope, evidence.launches.select("op", "inputs_id", "name", "class")[chained["launch"]])
        ],
        change=on_gpu(chained, time_left, launches_left) + on_host(evidence.leading_to(chained), launches_left),
    )


def exposed_communication(evidence: Evidence) -> Finding | None:
    gpu_ns = sum(gpu.exposed_comm.length for gpu in evidence.scope.devices)
    host_ns = evidence.idle_ns("communication")
    if not gpu_ns + host_ns:
        return None
    waited = evidence.exchanges.with_columns(dur=pl.col("exposed_ns") + pl.col("host_wait_ns"))
    for_gradients = evidence.trains and total(waited.filter(may_carry_gradients(evidence))) >= total(waited) / 2
    remedy = (
        "overlap more (bucket_cap_mb, FSDP prefetch), reduce in bf16, or use no_sync() on accumulation steps"
        if for_gradients
        else "start collectives early with async_op=True, send fewer bytes, or split the model over fewer GPUs"
    )
    fix = f"Run `analyze ranks` first: a collective's time includes waiting for the slowest rank. Then {remedy}."
    if host_ns > gpu_ns:
        how, fix = "in collectives that run on the CPU", f"{fix} Use the nccl backend for GPU tensors."
    else:
        how = f"{percent(gpu_ns / sum(gpu.comm.length for gpu in evidence.scope.devices))} of its time"
    return Finding(
        title="Communication is not hidden behind compute",
        evidence=f"The GPU computes nothing during {evidence.per_step(gpu_ns + host_ns)} of communication a step, "
        f"{how}.",
        fix=fix,
        proofs=[Proof("groups", ("exposed_us", "host_wait_us", "comm_us"))],
        change=on_gpu(evidence.launches.filter(IS_COMMUNICATION), 0)
        + on_host(evidence.scope.stalled("communication"), 0),
        is_upper_bound=True,
    )
