"""Actions that trade memory for time, or the other way round."""

import polars as pl

from analyze.analysis.common import IS_COMMUNICATION, IS_RERUN
from analyze.analysis.lacks import lacks_of
from analyze.analysis.memory.passes import find_passes
from analyze.analysis.memory.roles import classes_of
from analyze.analysis.memory.weights import Weights
from analyze.analysis.replay.changes import FIXED_SHARE, Change, beyond_fixed_cost, on_gpu, on_host
from analyze.analysis.replay.work import StepWork
from analyze.model.fitted import CHECKPOINTED_HOST
from analyze.model.inputs import Inputs
from analyze.model.intervals import Intervals
from analyze.model.layout import look_up

_phase, _inputs = pl.col("phase"), pl.col("inputs_id")
_IN_PASSES = ~_phase.is_in(["optimizer", "other"]).fill_null(False)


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
    classes, texts = classes_of(work.scope), work.scope.linked.inputs
    outside = work.all_launches.filter(pl.col("layer_id").is_null(), phase="forward")
    used = outside["inputs_id"].drop_nulls().unique()
    wide = [one for one in used if any(classes in shape for shape in Inputs.at(texts, one).shapes())]
    return _twice(work, outside.filter(_inputs.is_in(wide)))


def reruns_of(work: StepWork, layer_ids: list[int] | None) -> tuple[pl.DataFrame, Change]:
    """The launches that checkpointing adds in these layers, or with None everywhere, and the step without them."""
    linked = work.scope.linked
    reruns, spans = work.launches.filter(IS_RERUN), linked.reruns
    if layer_ids is not None:
        reruns = reruns.filter(pl.col("layer_id").is_in(layer_ids))
        spans = spans.filter(look_up(linked.ops["layer_id"], "node_id").is_in(layer_ids))
    return reruns, on_gpu(reruns, 0, 0) + on_host(work.leading_to(reruns) | Intervals.of(spans), 0)


def _by_batch(work: StepWork) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The launches of forward and backward that grow with the batch, and those that only move weights."""
    scope = work.scope
    launches = work.all_launches.filter(_IN_PASSES)
    weights, used = Weights(scope, find_passes(scope)), launches["inputs_id"].drop_nulls().unique()
    of_weights = [one for one in used if weights.are_all(Inputs.at(scope.linked.inputs, one).shapes())]
    role = pl.lit(scope.linked.groups["role"]).gather(look_up(scope.linked.exchanges["group_id"], "exchange_id"))
    sends_activations = role.is_in(["tp", "pp", "ep"]).fill_null(False)
    is_fixed = pl.when(IS_COMMUNICATION).then(~sends_activations).otherwise(_inputs.is_in(of_weights).fill_null(False))
    return launches.filter(~is_fixed), launches.filter(is_fixed)


def batch_scaled(work: StepWork, factor: float) -> Change:
    """Each kernel keeps its efficiency, and the host launches as many. Loading takes as long for each sample."""
    return beyond_fixed_cost(_by_batch(work)[0], factor) + on_host(work.scope.stalled("dataloader"), factor)


def batch_split(work: StepWork, parts: float) -> Change:
    """The same samples in so many passes: what does not grow with the batch comes as often."""
    growing, fixed = _by_batch(work)
    change = on_gpu(growing, 1 + FIXED_SHARE * (parts - 1), parts)
    change += on_gpu(fixed.filter(~IS_COMMUNICATION), parts, parts)
    return change + on_host(work.leading_to(work.all_launches.filter(_IN_PASSES)), parts)
