"""How many tokens and samples a step takes: as stated, or else as the shapes show."""

from typing import NamedTuple

from analyze.analysis.lacks import lacks_of
from analyze.analysis.metrics.batches import PassBatch, batches_of
from analyze.analysis.metrics.utilization import utilization
from analyze.analysis.scope import Scope, once_for_steps
from analyze.model.header import RowLengths
from analyze.model.indices import median_low
from analyze.model.intervals import Intervals
from analyze.model.vocabulary import FROM_SHAPES, STATED


class Throughput(NamedTuple):
    """None is unknown. Inferred tokens include padding."""

    tokens: float | None  # per step, as `samples` is
    samples: float | None
    batch: int | None  # the samples of one forward pass
    passes: float  # forward and backward, for each update of the optimizer
    padding_share: float | None
    tokens_source: str | None
    samples_source: str | None
    shown_by: tuple[tuple[int, ...], ...]  # the shapes that were counted in the first pass
    masks: list[RowLengths]  # those that `padding_share` is of


@once_for_steps
def throughput_of(steady: Scope) -> Throughput:
    linked, header = steady.linked, steady.linked.header
    # A server's tokens are those of its iterations.
    can_tell = linked.has_shapes and steady.workload.has_like_steps and steady.workload.runs
    batches = batches_of(steady) if can_tell and not lacks_of(steady).whole_step else []
    tokens, samples = _counts([one.tokens for one in batches]), _counts([one.samples for one in batches])
    if not _fit_a_loader(steady, samples):
        samples = []
    batch = median_low(samples) if samples else None
    masks = _masks_in_use(header.masks, batches) if steady.workload.has_like_steps else []
    # A packed row holds any number of samples. With a mask, only attention packs them.
    if batch and not masks and utilization(steady).model.has_packing:
        samples = []
    stated_tokens, stated_samples = steady.options.tokens_per_step or header.tokens_per_step, header.samples_per_step
    return Throughput(
        tokens=stated_tokens or sum(tokens) / steady.steps or None,
        samples=stated_samples or sum(samples) / steady.steps or None,
        batch=batch,
        passes=_passes_per_update(steady, batches),
        padding_share=1 - sum(sum(mask.lengths) for mask in masks) / sum(mask.tokens for mask in masks)
        if masks
        else None,
        tokens_source=STATED if stated_tokens else FROM_SHAPES if tokens else None,
        samples_source=STATED if stated_samples else FROM_SHAPES if samples else None,
        shown_by=batches[0].shown_by if batches else (),
        masks=masks,
    )


def _counts(of_passes: list[int | None]) -> list[int]:
    """Empty unless all are known."""
    known = [count for count in of_passes if count]
    return known if len(known) == len(of_passes) else []


def _masks_in_use(masks: list[RowLengths], batches: list[PassBatch]) -> list[RowLengths]:
    """A loader's batch may be for another step or an evaluation, or the job may take its padding out."""
    if not batches or not all(batch.tokens for batch in batches):
        return masks
    shapes = {tuple(sorted(shape)) for batch in batches for shape in batch.shown_by}
    # A model that predicts the next token may be given all but the last.
    return [mask for mask in masks if shapes & {tuple(sorted((len(mask.lengths), mask.width - cut))) for cut in (0, 1)}]


def _fit_a_loader(steady: Scope, samples: list[int]) -> bool:
    """If `capture` saw loaders with other batches, the rows are parts of samples: nodes, frames, crops or pairs."""
    sizes = {loader.batch_size for loader in steady.linked.header.settings.loaders}
    return not sizes or None in sizes or bool(sizes & {*samples, sum(samples) / steady.steps})


def _passes_per_update(steady: Scope, batches: list[PassBatch]) -> float:
    optimizer_steps = (steady.in_steps(steady.linked.ranges.select("step", "kind"))["kind"] == "optimizer_step").sum()
    if not steady.workload.trains or len(batches) == steady.steps <= optimizer_steps:
        return 1
    from analyze.analysis.memory.passes import find_passes

    found, steps = find_passes(steady), Intervals.of(steady.slots)
    updates = int(steps.contains(found.update_ends - 1).sum())
    passes = len(batches) or int(steps.contains(found.backward_starts).sum())
    # Without batches, a fraction comes from a second backward pass over the same data, as for a gradient penalty.
    return max(passes / updates, 1) if updates and (batches or passes % updates == 0) else 1
