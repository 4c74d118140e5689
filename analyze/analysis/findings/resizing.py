"""Actions that trade memory for time, or the other way round."""

import polars as pl

from analyze.analysis.common import IS_COMMUNICATION, IS_RERUN
from analyze.analysis.findings.actions import Action, Advice
from analyze.analysis.forecast import batch
from analyze.analysis.lacks import lacks_of
from analyze.analysis.memory import changes
from analyze.analysis.replay.changes import Change, on_gpu, on_host
from analyze.analysis.replay.work import StepWork
from analyze.model.fitted import CHECKPOINTED_HOST
from analyze.model.inputs import Inputs
from analyze.model.intervals import Intervals
from analyze.model.layout import look_up


def is_timed(work: StepWork) -> bool:
    """If not, as where the job died in its first step, only the memory of these actions is known."""
    return not lacks_of(work.scope).missing


def _twice(work: StepWork, launches: pl.DataFrame) -> Change:
    return on_gpu(launches, 2, 2) + on_host(work.leading_to(launches), CHECKPOINTED_HOST)


def layers_run_again(work: StepWork, layer_ids: list[int]) -> Change:
    return _twice(
        work, work.all_launches.filter(pl.col("layer_id").is_in(layer_ids), ~IS_COMMUNICATION, phase="forward")
    )


def head_run_again(work: StepWork) -> Change:
    """A loss in chunks makes each chunk's logits again for backward. A fused one does not, so this is the most."""
    from analyze.analysis.memory.roles import classes_of

    classes, texts = classes_of(work.scope), work.scope.linked.inputs
    outside = work.all_launches.filter(pl.col("layer_id").is_null(), phase="forward")
    used = outside["inputs_id"].drop_nulls().unique()
    wide = [one for one in used if any(classes in shape for shape in Inputs.at(texts, one).shapes())]
    return _twice(work, outside.filter(pl.col("inputs_id").is_in(wide)))


def reruns_of(work: StepWork, layer_ids: list[int] | None) -> tuple[pl.DataFrame, Change]:
    """The launches that checkpointing adds in these layers, or with None everywhere, and the step without them."""
    linked = work.scope.linked
    reruns, spans = work.launches.filter(IS_RERUN), linked.reruns
    if layer_ids is not None:
        reruns = reruns.filter(pl.col("layer_id").is_in(layer_ids))
        spans = spans.filter(look_up(linked.ops["layer_id"], "node_id").is_in(layer_ids))
    return reruns, on_gpu(reruns, 0, 0) + on_host(work.leading_to(reruns) | Intervals.of(spans), 0)


def batch_times(work: StepWork, factor: float) -> Action:
    """Loading takes as long for each sample."""
    change, edits = on_host(work.scope.stalled("dataloader"), factor), (batch.batch_times(work.scope, factor),)
    return Action("batch_factor", Advice(""), change, memory=changes.batch_times(factor), edits=edits, amount=factor)


def micro_batch_times(work: StepWork, factor: float) -> Action:
    """The same samples in a step, in fewer passes or more."""
    memory, edits = changes.micro_batch_times(factor), (batch.micro_batch_times(work.scope, factor),)
    return Action("micro_batch_factor", Advice(""), Change(), memory=memory, edits=edits, amount=factor)
