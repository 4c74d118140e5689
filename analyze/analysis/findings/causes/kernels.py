"""GPU work that could take less time."""

import polars as pl

from analyze.analysis.common import IS_GEMM, IS_KERNEL, IS_RERUN, total
from analyze.analysis.findings.actions import Action, Advice
from analyze.analysis.findings.compiled_code import compiled_code
from analyze.analysis.findings.finding import LOOP, ON_GPU, OWN_CODE, Found, cause
from analyze.analysis.findings.patterns import is_made_in, unfused_attentions
from analyze.analysis.findings.proofs import Proof, in_kernels, in_ops
from analyze.analysis.findings.wording import since
from analyze.analysis.metrics.memory import peaks
from analyze.analysis.metrics.rates import at_peak
from analyze.analysis.metrics.utilization import utilization
from analyze.analysis.replay.changes import Change, on_gpu, on_host
from analyze.analysis.replay.work import StepWork, step_work
from analyze.analysis.scope import Scope
from analyze.costs.speeds import FLOPS_PER_NS
from analyze.model import fitted
from analyze.model.intervals import Intervals
from analyze.model.vocabulary import MATRIX_CLASSES, MODEL_PHASES

# A GEMM with odd dimensions counts as slowed by them only if nothing else explains its time.
_LARGE_GEMM_NS = 20_000  # at the peak; a shorter one is mostly fixed cost
_COMPUTE_BOUND_INTENSITY = 400  # FLOPs a byte: above the ridge of current GPUs, so bandwidth is no excuse
_SLOW_EFFICIENCY = 0.3  # under half of what is attainable

_SHORTEST_CHAIN = 4  # kernels; fusing fewer gains little
_WIDESPREAD = 0.1  # of matrix time; with more in plain fp32, the job as a whole lacks autocast

_dur, _class = pl.col("dur"), pl.col("class")
_precision = pl.coalesce("precision", "op_precision")
_IS_FP32 = _precision == "fp32"
_FLEX = "flex_attention[{has_flex}| (after an upgrade to torch 2.5)]"


def _matrix_launches(scope: Scope, *classes: str) -> pl.DataFrame:
    """With each launch's share of its op's FLOPs and bytes, and the op's `aligned`, `masked` and `op_precision`.

    Not `once`: it can be a copy of most launches, which would still be held when the replay needs most memory.
    """
    renamed = {"moved": "bytes", "op_ns": "gpu_ns", "op_precision": "precision"}
    ops = utilization(scope).work.select("matrix_op", "executed", "aligned", "masked", "peak_tflops", **renamed)
    launches = step_work(scope).launches.filter(_class.is_in(classes)).join(ops, on="matrix_op", how="left")
    return launches.with_columns(pl.col("executed", "moved") * (_dur / pl.col("op_ns").clip(1)))


def _at_attainable(scope: Scope, launches: pl.DataFrame, tflops: pl.Expr, usually_left: float) -> Change:
    """The work at this rate; without FLOPs or a rate, in the usual share of its time."""
    streaming = pl.col("moved") / (utilization(scope).peak_gbps * fitted.ATTAINABLE_BANDWIDTH)
    computing = pl.col("executed") / (tflops * FLOPS_PER_NS)
    needed = pl.when(computing.is_not_null()).then(pl.max_horizontal(computing, streaming, fitted.KERNEL_FIXED_NS))
    return on_gpu(launches, (needed / _dur.clip(1)).fill_null(usually_left).clip(0, 1))


@cause(
    300,
    "Matrix work runs in plain fp32",
    "{fp32_share} of GEMM and convolution time, {gpu_ns} a step, is in fp32 kernels that leave the fast tensor paths "
    "unused.[ The {faster} peak is {gain:.0f} times higher.]",
)
def no_tensor_cores(work: StepWork) -> Found | None:
    dense = _matrix_launches(work.scope, *MATRIX_CLASSES).filter(~pl.col("is_sparse_kernel"))
    matrix = dense.filter(_class != "attention")  # it has no fast fp32 form, but autocast covers it too
    plain = matrix.filter(_IS_FP32)
    if plain.is_empty():
        return None
    hardware = utilization(work.scope).hardware
    peak_of = hardware.tflops if hardware else {}
    faster = next((precision for precision in ("bf16", "fp16") if precision in peak_of), None)
    peak = peak_of[faster] if faster else None
    advice = Advice(
        'Run under torch.autocast("cuda", dtype=torch.{dtype}).[{may_have_tf32} To stay in fp32, '
        'torch.set_float32_matmul_precision("high") gives most of that through TF32.]',
        dtype="float16" if faster == "fp16" else "bfloat16",
        may_have_tf32=not peak_of or "tf32" in peak_of,
    )
    attainable = _class.cast(pl.String).replace_strict(fitted.ATTAINABLE_COMPUTE) * pl.lit(peak, pl.Float64)
    # Autocast covers TF32 work too, as convolutions are by default. For a stray fp32 kernel, no one would turn it on.
    covered = ("fp32", "tf32") if total(plain) > _WIDESPREAD * total(matrix) else ("fp32",)
    halved = dense.filter(_precision.is_in(covered)).with_columns(pl.col("moved") / 2)
    change = _at_attainable(work.scope, halved, attainable, fitted.WITH_TENSOR_CORES)
    action = Action("autocast", advice, change, recasts=dict.fromkeys(covered, faster) if faster else {})
    share, gain = total(plain) / (total(matrix) or 1), peak and peak / peak_of.get("fp32", peak)
    evidence = work.load(plain) | {"fp32_share": share, "faster": faster, "gain": gain}
    return Found(evidence, [in_kernels(plain)], action, plain)


@cause(
    310,
    "GEMM dimensions are not multiples of 8",
    "Slow fallback kernels run {launches:GEMM} a step and take {gpu_ns}[, {place}]"
    "[; the costliest has inputs {shapes}].",
)
def misaligned_gemm(work: StepWork) -> Found | None:
    gemms = _matrix_launches(work.scope, "gemm")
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
    attainable = pl.col("peak_tflops") * (at_best / taken if taken else fitted.ATTAINABLE_COMPUTE["gemm"])
    advice = Advice("Pad the odd dimension, often the vocabulary, to a multiple of 64 (50257 becomes 50304).")
    action = Action("pad_dimensions", advice, _at_attainable(work.scope, slow, attainable, fitted.PADDED_GEMM))
    by_shapes = slow.group_by(work.scope.shapes()).agg(_dur.sum()).sort("dur", "shapes", descending=True)
    return Found(work.load(slow) | {"shapes": by_shapes["shapes"][0] or None}, [in_ops(work.scope, slow)], action, slow)


@cause(
    400,
    "Attention is not fused",
    "A softmax between two batched matmuls writes out the score matrix: {launches:launch/launches} and {gpu_ns} of GPU "
    "time a step.",
    jobs=ON_GPU + OWN_CODE,
)
def unfused_attention(work: StepWork) -> Found | None:
    scope, spans = work.scope, unfused_attentions(work.scope)
    if not spans.length or (unfused := work.launches.filter(is_made_in(spans, work.launches))).is_empty():
        return None
    advice = Advice(
        'Call F.scaled_dot_product_attention (attn_implementation="sdpa"), or ' + _FLEX + " for custom scores.",
        has_flex=since(scope, 2, 5),
    )
    if scope.in_steps(scope.linked.ops.select("step", "is_math_attention"))["is_math_attention"].any():
        advice = Advice(
            "scaled_dot_product_attention fell back to its math path. To see why, call it under "
            "sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION); a mask's dtype, strides or gradient is the usual reason."
        )
    precisions = _matrix_launches(scope, *MATRIX_CLASSES).select("launch", "op_precision")
    precise = unfused.join(precisions, on="launch", how="left")
    matmuls_left = pl.when(_IS_FP32).then(fitted.FUSED_FP32_MATMULS).otherwise(fitted.FUSED_MATMULS)
    change = on_gpu(precise, pl.when(IS_GEMM).then(matmuls_left).otherwise(0), fitted.FUSED_ATTENTION_LAUNCHES)
    change += on_host(work.leading_to(unfused), fitted.FUSED_ATTENTION_LAUNCHES)
    return Found(work.load(unfused), [in_ops(scope, unfused)], Action("sdpa", advice, change), unfused)


@cause(
    410,
    "An attention mask forces a slower kernel",
    "Attention with an explicit mask takes {gpu_ns} a step. It reads the mask and cannot skip the blocks that the mask "
    "hides.",
    jobs=ON_GPU + LOOP,
)
def attention_mask(work: StepWork) -> Found | None:
    masked = _matrix_launches(work.scope, "attention").filter("masked")
    if masked.is_empty():
        return None
    advice = Advice(
        "If the mask is causal plus right padding, drop it and pass is_causal=True. Otherwise pack the sequences for "
        "variable-length flash attention, or use " + _FLEX + " with a block mask.",
        has_flex=since(work.scope, 2, 5),
    )
    action = Action("causal_attention", advice, on_gpu(masked, fitted.CAUSAL_ATTENTION))
    return Found(work.load(masked), [in_ops(work.scope, masked)], action, masked)


@cause(
    420,
    "Chains of elementwise kernels could be fused",
    "{chains:chain} a step, of {length} kernels on average, take {gpu_ns}[, {place}].",
    jobs=ON_GPU + OWN_CODE,
)
def elementwise_chain(work: StepWork) -> Found | None:
    fusable = (
        _class.is_in(["elementwise", "memory", "reduction"])
        & ~pl.col("is_compiled")  # what a graph break leaves eager is a cause of its own
        & ~pl.col("is_multi_tensor_kernel")
        & (pl.col("phase").is_in(MODEL_PHASES) | pl.col("phase").is_null())
    )
    chained = (
        work.launches.lazy()
        .filter(IS_KERNEL)
        .select("launch", "dur", "lead_start", "launch_end", "module_id", "line", "phase", "stream", fusable=fusable)
        .with_columns(chain=pl.struct("fusable", "phase", "stream").rle_id())
        .filter(pl.col("fusable") & (pl.len().over("chain") >= _SHORTEST_CHAIN))
        .with_columns(op=pl.lit(None, pl.String))  # no one op is to blame
        .collect()
    )
    if chained.is_empty():
        return None
    chains = chained.unique("chain")
    advice = Advice("Apply torch.compile to the model, or just to those modules[{trains} and the loss].")
    if compiled_code(work.scope).is_most_work:
        advice = Advice(
            "This work is outside the compiled code. Move it in, or compile it too"
            "[{trains}, as is often needed for the loss]."
        )
    time_left = (fitted.FUSED_CHAIN_PASSES * _dur.max() / _dur.sum().clip(1)).over("chain").clip(0, 1)
    launches_left = fitted.FUSED_LAUNCHES * chains.height / chained.height
    change = on_gpu(chained, time_left, launches_left) + on_host(work.leading_to(chained), launches_left)
    evidence = work.load(chained) | {"chains": work.count(chains), "length": chained.height / chains.height}
    proof = in_ops(work.scope, work.launches.select("op", "inputs_id", "name", "class")[chained["launch"]])
    return Found(evidence, [proof], Action("compile", advice, change), chained)


@cause(
    430,
    "Checkpointing reruns the forward pass",
    "Reruns make {launches:launch/launches} and take {gpu_ns} of GPU time a step."
    "[ Memory peaked at {peak_bytes} of {capacity_bytes}.]",
    jobs=ON_GPU + LOOP,
)
def recompute(work: StepWork) -> Found | None:
    linked, reruns = work.scope.linked, work.launches.filter(IS_RERUN)
    if reruns.is_empty():
        return None
    capacity = max((device.memory_bytes or 0 for device in linked.header.devices), default=0)
    advice = Advice(
        "If memory allows, checkpoint fewer layers"
        "[, or keep GEMM and attention outputs with selective checkpointing{has_selective}].",
        has_selective=since(work.scope, 2, 5),
    )
    change = on_gpu(reruns, 0, 0) + on_host(work.leading_to(reruns) | Intervals.of(linked.reruns), 0)
    evidence = work.load(reruns) | {"peak_bytes": peaks(work.scope)[0] or None, "capacity_bytes": capacity or None}
    proof = Proof("phases", ("launches", "gpu_us"), IS_RERUN)
    return Found(evidence, [proof], Action("no_checkpointing", advice, change), reruns)
