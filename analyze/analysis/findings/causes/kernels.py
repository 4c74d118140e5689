"""GPU work that could take less time."""

from bisect import bisect_left
from math import prod

import polars as pl

from analyze.analysis.common import IS_GEMM, IS_KERNEL, IS_RERUN, total
from analyze.analysis.findings.actions import Action, Advice
from analyze.analysis.findings.finding import LOOP, ON_GPU, OWN_CODE, Found, cause
from analyze.analysis.findings.job import is_mostly_compiled
from analyze.analysis.findings.matrix_work import PRECISION, at_attainable, matrix_launches
from analyze.analysis.findings.patterns import SMALL_KERNEL_NS, is_made_in, streaming_lines, unfused_attentions
from analyze.analysis.findings.places import commonest
from analyze.analysis.findings.proofs import Proof, in_ops
from analyze.analysis.findings.wording import since
from analyze.analysis.memory.changes import fused_attention, not_checkpointed
from analyze.analysis.metrics.memory import peaks
from analyze.analysis.metrics.rates import at_peak
from analyze.analysis.replay.changes import on_gpu, on_host
from analyze.analysis.replay.work import StepWork
from analyze.model import fitted
from analyze.model.inputs import Inputs
from analyze.model.layout import look_up
from analyze.model.vocabulary import MATRIX_CLASSES, MODEL_PHASES

# A GEMM with odd dimensions counts as slowed by them only if nothing else explains its time.
_LARGE_GEMM_NS = 20_000  # at the peak; a shorter one is mostly fixed cost
_COMPUTE_BOUND_INTENSITY = 400  # FLOPs a byte: above the ridge of current GPUs, so bandwidth is no excuse
_SLOW_EFFICIENCY = 0.3  # under half of what is attainable

_SHORTEST_CHAIN = 4  # kernels; fusing fewer gains little
_TILE, _ALIGNED = 64, 8  # elements: what suits every kernel, and what fast ones need

_dur, _class = pl.col("dur"), pl.col("class")
_IS_FP32 = PRECISION == "fp32"
_FLEX = "flex_attention[{has_flex}| (after an upgrade to torch 2.5)]"


@cause(
    310,
    "GEMM dimensions are not multiples of 8",
    "Slow fallback kernels run {launches:GEMM} a step and take {gpu_ns}[, {place}]"
    "[; the costliest has inputs {shapes}].",
)
def misaligned_gemm(work: StepWork) -> Found | None:
    gemms = matrix_launches(work, "gemm")
    uses_tensor_cores = pl.coalesce("op_precision", "precision").is_in(["bf16", "fp16", "tf32"])
    says_so = pl.col("is_unaligned_kernel") & pl.col("aligned").ne_missing(True)
    compute_ns = at_peak("executed")
    is_large = (compute_ns > _LARGE_GEMM_NS) & (pl.col("executed") > _COMPUTE_BOUND_INTENSITY * pl.col("moved"))
    looks_so = ~pl.col("aligned") & is_large & (compute_ns < _SLOW_EFFICIENCY * _dur)
    slow = gemms.filter(uses_tensor_cores & (says_so | looks_so))
    if slow.height:  # attention's sizes are the model's own, and its remedy is to be fused
        slow = slow.filter(~is_made_in(unfused_attentions(work.scope), slow))
    if slow.is_empty():
        return None
    # Padded, they should do as well as the job's other large GEMMs.
    at_best, taken = gemms.filter("aligned", is_large).select(compute_ns.sum(), _dur.sum()).row(0)
    attainable = pl.col("peak_tflops") * (at_best / taken if taken else fitted.ATTAINABLE_COMPUTE["gemm"])
    costliest = slow.group_by("inputs_id").agg(_dur.sum()).sort("dur", "inputs_id", descending=True).head(1)
    advice = _padding(work, costliest["inputs_id"][0])
    action = Action("pad_dimensions", advice, at_attainable(work.scope, slow, attainable, fitted.PADDED_GEMM))
    shapes = costliest.select(work.scope.shapes()).item() or None
    return Found(work.load(slow) | {"shapes": shapes}, [in_ops(work.scope, slow)], action, slow)


def _math_attentions(work: StepWork) -> pl.DataFrame:
    ops = work.scope.linked.ops.select("step", "inputs_id", "is_math_attention")
    return work.scope.in_steps(ops).filter("is_math_attention")


def _averages_scores(work: StepWork, unfused: pl.DataFrame) -> bool:
    """Whether the scores, which that module's softmax gets with batch and heads as one, are reduced over the heads."""

    def first_shapes(launches: pl.DataFrame) -> list[list[int]]:
        return [
            Inputs.at(work.scope.linked.inputs, one).shape(0) for one in launches["inputs_id"].drop_nulls().unique()
        ]

    scores = first_shapes(unfused.filter(purpose="softmax"))
    reductions = work.launches.select("class", "purpose", "phase", "inputs_id").filter(pl.col("purpose").is_null())
    reduced = first_shapes(reductions.filter(_class == "reduction", phase="forward"))
    return any([prod(shape[:2]), *shape[2:]] in scores for shape in reduced if shape[3:])


def _rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _padding(work: StepWork, inputs_id: int | None) -> Advice:
    """The largest odd dimension. It is the vocabulary if an embedding table has as many rows."""
    inputs = work.scope.linked.inputs
    odd = max(
        (size for shape in Inputs.at(inputs, inputs_id).shapes() for size in shape[-2:] if size % _ALIGNED),
        default=None,
    )
    tables = work.all_launches.filter(purpose="embedding")["inputs_id"].drop_nulls().unique()
    return Advice(
        "[{is_vocabulary}Pad the vocabulary from {odd:.0f} to {padded:.0f}, as with resize_token_embeddings("
        "pad_to_multiple_of=64) in transformers. Mask the extra logits, or the softmax changes a little."
        "|Make the dimension of {odd:.0f} a multiple of 8, such as {padded:.0f}, by padding it or choosing that size."
        "|Make the GEMM's dimensions multiples of 8.][{lacks_shapes} Record with shapes to see which is not.]",
        is_vocabulary=any(Inputs.at(inputs, table).shape(0)[:1] == [odd] for table in tables),
        odd=odd,
        padded=odd and _rounded_up(odd, _TILE if odd > _TILE * _TILE else _ALIGNED),
        lacks_shapes=inputs_id is None,
    )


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
    if _averages_scores(work, unfused):
        advice = Advice(
            "nn.MultiheadAttention also returns its weights, which no fused kernel can. Pass need_weights=False."
        )
    if (fallbacks := _math_attentions(work)).height:
        inputs = Inputs.at(scope.linked.inputs, fallbacks["inputs_id"][0])
        advice = Advice(
            "scaled_dot_product_attention fell back to its math path[{is_grouped}, since no fused kernel takes fp32 "
            "with fewer key heads than query heads. Run it in 16 bits, or repeat the keys and values for each head.|. "
            "To see why, call it under sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION); a mask's dtype, strides or "
            "gradient is the usual reason.]",
            is_grouped=inputs.dtype(0) == "float" and inputs.shape(0)[-3:-2] != inputs.shape(1)[-3:-2],
        )
    precisions = matrix_launches(work, *MATRIX_CLASSES).select("launch", "op_precision")
    precise = unfused.join(precisions, on="launch", how="left")
    matmuls_left = pl.when(_IS_FP32).then(fitted.FUSED_FP32_MATMULS).otherwise(fitted.FUSED_MATMULS)
    change = on_gpu(precise, pl.when(IS_GEMM).then(matmuls_left).otherwise(0), fitted.FUSED_ATTENTION_LAUNCHES)
    change += on_host(work.leading_to(unfused), fitted.FUSED_ATTENTION_LAUNCHES)
    action = Action("sdpa", advice, change, memory=fused_attention)
    return Found(work.load(unfused), [in_ops(scope, unfused)], action, unfused)


@cause(
    410,
    "An attention mask forces a slower kernel",
    "Attention with an explicit mask takes {gpu_ns} a step. It reads the mask and cannot skip the blocks that the mask "
    "hides.",
    jobs=ON_GPU + LOOP,
)
def attention_mask(work: StepWork) -> Found | None:
    masked = matrix_launches(work, "attention").filter("masked")
    # Where other calls fall back to the math path, the mask is a bias that cannot be dropped.
    if masked.is_empty() or _math_attentions(work).height:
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
    "{chains:chain} a step, of {length} kernels on average, take {gpu_ns}[, {place}]."
    "[ There the costliest is {op}, on {shapes}.]",
    jobs=ON_GPU + OWN_CODE,
)
def elementwise_chain(work: StepWork) -> Found | None:
    ops = work.scope.linked.ops
    fusable = (
        _class.is_in(["elementwise", "memory", "reduction"])
        & ~pl.col("is_compiled")  # what a graph break leaves eager is a cause of its own
        & ~pl.col("is_multi_tensor_kernel")
        & ~pl.lit(ops["stores_gradient"])
        .gather(look_up(ops["node_id"], "op_id"))
        .fill_null(False)  # no graph has those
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
    advice = Advice(
        "[{setting}|Apply torch.compile to the model, or just to those modules][{trains} and the loss].",
        {"trainer": "Set torch_compile=True in TrainingArguments, which compiles the model"},
    )
    if is_mostly_compiled(work):
        advice = Advice(
            "This work is outside the compiled code. Move it in, or compile it too"
            "[{trains}, as is often needed for the loss]."
        )
    whole = work.all_launches.select("op", "inputs_id", "name", "class", "line", "dur")[chained["launch"]]
    op = shapes = None
    at_line = whole.filter(pl.col("line").eq_missing(line := commonest(whole, "line")))
    if line in streaming_lines(work) and total(at_line) > SMALL_KERNEL_NS * at_line.height:
        advice = Advice(
            "That line writes large intermediate tensors and reads them again. Compute its result without them, as by "
            "a matrix product in place of a broadcast and a sum, or put it in a function under torch.compile."
        )
        op, shapes = at_line.sort("dur").tail(1).select("op", work.scope.shapes()).row(0)
    time_left = (fitted.FUSED_CHAIN_PASSES * _dur.max() / _dur.sum().clip(1)).over("chain").clip(0, 1)
    launches_left = fitted.FUSED_LAUNCHES * chains.height / chained.height
    # The host's time before a chain's first launch can be anything's, and that launch stays.
    later = chained.filter(~pl.col("chain").is_first_distinct())
    change = on_gpu(chained, time_left, launches_left)
    change += on_host(work.leading_to(later), (fitted.FUSED_LAUNCHES - 1) * chains.height / later.height)
    evidence: dict[str, float | str | None] = {
        **work.load(chained),
        "chains": work.count(chains),
        "length": chained.height / chains.height,
    }
    evidence |= {"op": op, "shapes": shapes}
    return Found(evidence, [in_ops(work.scope, whole)], Action("compile", advice, change), chained)


@cause(
    430,
    "Checkpointing reruns the forward pass",
    "Reruns make {launches:launch/launches} and take {gpu_ns} of GPU time a step."
    "[ Memory peaked at {peak_bytes} of {capacity_bytes}.]",
    jobs=ON_GPU + LOOP,
)
def recompute(work: StepWork) -> Found | None:
    scope = work.scope
    if not work.launches.select(IS_RERUN.any()).item() or scope.linked.header.ran_out_of_memory:
        return None
    from analyze.analysis.findings.resizing import reruns_of
    from analyze.analysis.memory.outlook import outlook_of

    outlook, freed, kept = outlook_of(scope), None, 0
    if outlook and not outlook.fits([not_checkpointed()]):
        layers = outlook.checkpointed_layers()
        kept = bisect_left(range(len(layers)), True, key=lambda some: outlook.fits([not_checkpointed(layers[some:])]))
        freed = layers[kept:]
    reruns, change = reruns_of(work, freed)
    if reruns.is_empty():
        return None
    advice = Advice(
        "[Checkpoint only the first {kept:layer}, which memory allows|{fits}Memory allows it: {setting}|"
        "If memory allows, {setting}]"
        "[, or keep GEMM and attention outputs with selective checkpointing{has_selective}].",
        {
            None: "turn checkpointing off" if outlook else "checkpoint fewer layers",
            "trainer": "set gradient_checkpointing=False in TrainingArguments",
        },
        kept=kept or None,
        fits=bool(outlook and outlook.limit),
        has_selective=since(scope, 2, 5),
    )
    capacity = max((device.memory_bytes or 0 for device in scope.linked.header.devices), default=0)
    all_reruns = work.launches.filter(IS_RERUN)
    evidence = work.load(all_reruns) | {"peak_bytes": peaks(scope)[0] or None, "capacity_bytes": capacity or None}
    proof = Proof("phases", ("launches", "gpu_us"), IS_RERUN)
    return Found(
        evidence, [proof], Action("no_checkpointing", advice, change, memory=not_checkpointed(freed)), all_reruns
    )
