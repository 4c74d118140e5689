"""GPU work that could take less time."""

from bisect import bisect_left
from math import prod

import polars as pl

from analyze.analysis.common import IS_RERUN
from analyze.analysis.findings.actions import Action, Advice
from analyze.analysis.findings.finding import LOOP, ON_GPU, OWN_CODE, Found, cause
from analyze.analysis.findings.matrix_work import PRECISION, matrix_launches
from analyze.analysis.findings.patterns import is_made_in, math_attentions, unfused_attentions
from analyze.analysis.findings.proofs import Proof, in_kernels, in_ops
from analyze.analysis.findings.wording import since
from analyze.analysis.forecast import layout
from analyze.analysis.forecast.attention import fused_attention
from analyze.analysis.forecast.layout import signs_of_channels_first
from analyze.analysis.forecast.padding import padding
from analyze.analysis.forecast.precision import alignments
from analyze.analysis.forecast.speeds import IS_MISALIGNED
from analyze.analysis.memory.changes import not_checkpointed, without_scores
from analyze.analysis.metrics.memory import peaks
from analyze.analysis.replay.changes import Change, on_gpu
from analyze.analysis.replay.work import StepWork
from analyze.model import fitted
from analyze.model.inputs import Inputs
from analyze.model.vocabulary import ALIGNED_ELEMENTS

_TILE = 64  # elements; it suits every kernel

_dur, _class = pl.col("dur"), pl.col("class")
_IS_FP32 = PRECISION == "fp32"
_FLEX = "flex_attention[{has_flex}| (after an upgrade to torch 2.5)]"


@cause(
    310,
    "GEMM dimensions are not multiples of 8",
    "[{is_ahead}On the tensor cores, slow fallback kernels would run {launches:GEMM} a step|Slow fallback kernels run "
    "{launches:GEMM} a step and take {gpu_ns}][, {place}][; the costliest has inputs {shapes}].",
)
def misaligned_gemm(work: StepWork) -> Found | None:
    """In plain fp32 it is a fault that autocast would bring out."""
    scope, gemms = work.scope, matrix_launches(work, "gemm")
    odd = gemms.filter(IS_MISALIGNED | (_IS_FP32 & ~pl.col("aligned")))
    if odd.height:  # attention's sizes are the model's own, and its remedy is to be fused
        odd = odd.filter(~is_made_in(unfused_attentions(scope), odd))
    slow = odd.filter(IS_MISALIGNED)
    rows = slow if slow.height or odd.is_empty() else odd.filter(alignments(scope, odd["inputs_id"]) < ALIGNED_ELEMENTS)
    if rows.is_empty():
        return None
    costliest = rows.group_by("inputs_id").agg(_dur.sum()).sort("dur", "inputs_id", descending=True).head(1)
    action = Action("pad_dimensions", _padding(work, costliest["inputs_id"][0]), Change(), edits=(padding(scope, odd),))
    evidence = work.load(rows) | {
        "shapes": costliest.select(scope.shapes()).item() or None,
        "is_ahead": slow.is_empty(),
    }
    return Found(evidence, [in_ops(scope, rows)], action, rows, leaves=on_gpu(slow, 0))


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
        (size for shape in Inputs.at(inputs, inputs_id).shapes() for size in shape[-2:] if size % ALIGNED_ELEMENTS),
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
        padded=odd and _rounded_up(odd, _TILE if odd > _TILE * _TILE else ALIGNED_ELEMENTS),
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
    falls_back, is_grouped = math_attentions(scope)
    if falls_back:
        advice = Advice(
            "scaled_dot_product_attention fell back to its math path[{is_grouped}, since no fused kernel takes fp32 "
            "with fewer key heads than query heads. Run it in 16 bits, or repeat the keys and values for each head.|. "
            "To see why, call it under sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION); a mask's dtype, strides or "
            "gradient is the usual reason.]",
            is_grouped=is_grouped,
        )
    name = "fused_attention_kernel" if falls_back else "sdpa"
    action = Action(name, advice, Change(), memory=without_scores, edits=(fused_attention(scope, unfused),))
    return Found(work.load(unfused), [in_ops(scope, unfused)], action, unfused, leaves=on_gpu(unfused, 0))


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
    if masked.is_empty() or math_attentions(work.scope)[0]:
        return None
    advice = Advice(
        "If the mask is causal plus right padding, drop it and pass is_causal=True. Otherwise pack the sequences for "
        "variable-length flash attention, or use " + _FLEX + " with a block mask.",
        has_flex=since(work.scope, 2, 5),
    )
    action = Action("causal_attention", advice, on_gpu(masked, fitted.CAUSAL_ATTENTION))
    return Found(work.load(masked), [in_ops(work.scope, masked)], action, masked)


@cause(
    415,
    "Convolutions work in channels-first layout",
    "Tensor cores want channels last. Conversions there and back, and slower kernels for this layout, take {gpu_ns} a "
    "step in {launches:launch/launches}.",
)
def channels_last(work: StepWork) -> Found | None:
    if not (work.launches["class"] == "convolution").any():
        return None
    scope = work.scope
    slow = work.launches.filter(signs_of_channels_first(scope, work.launches))
    if slow.is_empty():
        return None
    advice = Advice(
        "Call .to(memory_format=torch.channels_last) on the model and on its input (channels_last_3d for volumes)."
        "[{is_amd} On ROCm, also set PYTORCH_MIOPEN_SUGGEST_NHWC=1.]"
    )
    action = Action("channels_last", advice, Change(), edits=(layout.channels_last(scope),))
    return Found(work.load(slow), [in_ops(scope, slow), in_kernels(slow)], action, slow, leaves=on_gpu(slow, 0))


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
    action = Action(
        "no_checkpointing", advice, change, memory=not_checkpointed(freed), amount=len(freed) if freed else None
    )
    return Found(evidence, [proof], action, all_reruns)
