"""Tokens that only fill up a batch's rows."""

from statistics import fmean

from analyze.analysis.findings.actions import Action, Advice
from analyze.analysis.findings.finding import LOOP, ON_GPU, Found, cause
from analyze.analysis.findings.job import is_mostly_compiled
from analyze.analysis.findings.proofs import Proof
from analyze.analysis.findings.wording import Values
from analyze.analysis.forecast.batch import fewer_tokens
from analyze.analysis.memory.changes import batch_times
from analyze.analysis.metrics.throughput import throughput_of
from analyze.analysis.replay.changes import Change
from analyze.analysis.replay.work import StepWork
from analyze.model.header import RowLengths

_MUCH_PADDING = 0.15  # with less, a few traced batches do not show that another order of the data would pay
_SORTED_BATCHES = 50  # transformers sorts this many batches' samples at a time
_GROUPING = {
    None: "Sort the samples of 50 batches at a time by length, and give those batches to the DataLoader as its "
    "batch_sampler",
    "trainer": 'Set train_sampling_strategy="group_by_length" in TrainingArguments (group_by_length=True before '
    "transformers 5)",
    "lightning": "Give the DataLoader a batch_sampler that sorts the samples of 50 batches at a time by length. On "
    "several GPUs it must split them itself, with use_distributed_sampler=False in the Trainer",
}
_PACKING = {
    None: "Pack several samples into each row of a fixed length, and keep them apart with flash attention's "
    "cu_seqlens or a flex_attention mask",
    "trainer": "Pack several samples into each row: packing=True in TRL's SFTConfig, or a DataCollatorWithFlattening, "
    'with attn_implementation="flash_attention_2" to keep them apart',
}


def _left_by_grouping(masks: list[RowLengths]) -> float:
    """The share of the tokens. A sorted batch spans its part of all lengths, and is padded by half of that."""
    lengths = [length for mask in masks for length in mask.lengths]
    padded = fmean(lengths) + (max(lengths) - min(lengths)) / _SORTED_BATCHES / 2
    return min(padded * len(lengths) / sum(mask.tokens for mask in masks), 1)


@cause(
    890,
    "Much of each batch is padding",
    "{padding_share} of the tokens in {batches:batch/batches} are padding, which the model computes like any other. "
    "Rows hold {shortest} to {longest} tokens, and {mean} on average.",
    ON_GPU + LOOP,
)
def padding(work: StepWork) -> Found | None:
    throughput = throughput_of(work.scope)
    share, masks = throughput.padding_share, throughput.masks
    if share is None or not _MUCH_PADDING <= share < 1:
        return None
    lengths = [length for mask in masks for length in mask.lengths]
    # Grouped batches have many shapes, which compiled code and graphs would each be made for again.
    if work.scope.workload.trains and (is_mostly_compiled(work) or work.all_launches["graph"].any()):
        advice = Advice(
            "{setting}. Then {left_share} of the rows hold a step's samples.", _PACKING, left_share=1 - share
        )
        action = Action(
            "packing", advice, Change(), memory=batch_times(1 - share), edits=(fewer_tokens(work.scope, 1 - share),)
        )
    else:  # the batch of the longest samples is as large as any before, so the peak stays
        advice = Advice(
            "[{is_too_wide}Pad each batch only to its longest row, and group samples of like length. ]{setting}."
            "[{trains} That changes the order of the samples. Packing them into full rows saves as much, and lowers "
            "the peak too.]",
            _GROUPING,
            is_too_wide=sum(mask.width * (1 - _MUCH_PADDING) > max(mask.lengths) for mask in masks) > len(masks) / 2,
        )
        action = Action(
            "group_by_length", advice, Change(), edits=(fewer_tokens(work.scope, _left_by_grouping(masks)),)
        )
    evidence: Values = {"padding_share": share, "batches": len(masks), "mean": round(fmean(lengths))}
    evidence = {**evidence, "shortest": min(lengths), "longest": max(lengths)}
    return Found(evidence, [Proof("padding", ("padded_tokens", "tokens", "padding_share"))], action)
