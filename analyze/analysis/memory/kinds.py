"""The kind of each block."""

import numpy as np
import polars as pl

from analyze.analysis.memory.blocks import BEFORE, LARGEST_SLACK, NOT_FREED
from analyze.analysis.memory.passes import Passes
from analyze.analysis.occasions.signs import signs_of
from analyze.analysis.scope import Scope
from analyze.known.memory import sharding_ranges
from analyze.model.indices import Index, as_index
from analyze.model.intervals import Intervals
from analyze.model.layout import first_that_holds
from analyze.model.trace import MEMORY_KIND

STATE_KINDS = ("parameters", "optimizer_state", "gradients")  # their size follows from the model, not from the batch
_born, _freed, _kind, _phase = pl.col("born"), pl.col("freed"), pl.col("kind"), pl.col("phase")
_SHARDING_HOLDERS = {"parameters": "gathered by FSDP", "gradients": "reduced by FSDP"}
_NAMED = ("kind", "module", "holder", "dims", "dtype")


def with_kinds(
    scope: Scope, blocks: pl.DataFrame, events: pl.DataFrame, passes: Passes, stop: int | None
) -> pl.DataFrame:
    """For those made in the recording, by when they are made and freed. `stop` is where the job ran out of memory."""
    born, freed = as_index(blocks["born"]), as_index(blocks["freed"])
    run = passes.run_at(born)
    # The pass that a job died in still has its activations and gradients. An error frees them as it is passed on.
    never = stop if stop is not None and scope.workload.trains else NOT_FREED + 1
    starts, ends = (np.minimum(np.append(moments, never), never)[run] for moments in passes[:2])
    ends = np.where(born >= starts, ends, NOT_FREED + 1)
    made_in, freed_in = _in_sharding(scope, as_index(events["start"]), born, freed)
    freed_phase = events["phase"].extend_constant(None, 1).gather(np.minimum(freed, events.height))

    is_old = pl.Series(passes.updates_by(freed) - passes.updates_by(born) > 1)
    outlives_update = pl.Series(passes.updates_by(freed) > passes.updates_by(born)) | (_freed == NOT_FREED)
    is_for_backward = _phase.is_in(["forward", "data"]) & pl.Series((born < starts) & (freed >= starts))
    # Some gradients are used up inside backward. And in a backward pass that failed, all that it held outlives it.
    has_weights_shape, outlives_backward = pl.col("has_weights_shape").fill_null(False), pl.Series(freed >= ends)
    may_be_stored = freed_in["gradients"] | (freed_phase == "optimizer") | outlives_backward
    is_stored = (may_be_stored & has_weights_shape) | (outlives_backward & pl.Series(ends < never))
    is_in_failed_step = pl.col("step").is_null() & pl.lit(stop is not None)
    kind = first_that_holds(
        (_born == BEFORE, "other"),
        *((pl.lit(is_made_there), kind) for kind, is_made_there in made_in.items()),
        ((_phase == "optimizer") & outlives_update, "optimizer_state"),
        ((_phase == "backward") & is_stored & (~pl.lit(is_old) | has_weights_shape), "gradients"),
        (pl.lit(is_old), "other"),
        (is_for_backward, "activations"),
        ((_freed == NOT_FREED) & ~is_in_failed_step, "other"),
        otherwise="temporaries",
    )
    blocks = blocks.with_columns(kind=kind.cast(MEMORY_KIND), run=pl.when(_born != BEFORE).then(pl.Series(run)))
    by_sharding = first_that_holds(*((pl.lit(made_in[kind]), holder) for kind, holder in _SHARDING_HOLDERS.items()))
    blocks = blocks.with_columns(holder=pl.coalesce(by_sharding, "holder"))
    blocks = blocks.with_columns(is_inferred=_born == BEFORE)
    return _older_like_twins(blocks, freed_phase, _step_ends(events))


def _in_sharding(scope: Scope, times: Index, born: Index, freed: Index) -> list[dict[str, pl.Series]]:
    """By kind: whether each block is made in one of FSDP's ranges for it, and whether it is freed in one."""
    ranges = {kind: Intervals.of(signs_of(scope).calls_named(pattern)) for kind, pattern in sharding_ranges().items()}
    is_inside = {kind: np.append(spans.contains(times), False) for kind, spans in ranges.items()}
    return [
        {kind: pl.Series(inside[np.minimum(positions, len(times))]) for kind, inside in is_inside.items()}
        for positions in (born, freed)
    ]


def _step_ends(events: pl.DataFrame) -> Index:
    """The last position of each step, and of the recording."""
    step = pl.col("step")
    return as_index(events.select(step.ne_missing(step.shift(-1)).arg_true().append(pl.len() - 1)).to_series())


def _older_like_twins(blocks: pl.DataFrame, freed_phase: pl.Series, step_ends: Index) -> pl.DataFrame:
    """A block from before the recording that is freed in it is like one of its size that a later step hands on."""
    is_older = blocks["born"] == BEFORE
    if not is_older.any():
        return blocks
    born, freed = as_index(blocks["born"]), as_index(blocks["freed"])
    is_handed_on = pl.Series(step_ends.searchsorted(freed) > step_ends.searchsorted(born))
    twins = blocks.filter(~is_older & is_handed_on).group_by("bytes", maintain_order=True)
    only_module = pl.when(pl.col("module").n_unique() == 1).then(pl.col("module").first())
    like = twins.agg(pl.col("kind", "holder", "dims", "dtype").last(), only_module).sort("bytes")
    older = blocks.with_columns(freed_phase=freed_phase).filter(is_older).drop(_NAMED).sort("bytes")
    older = older.join_asof(like, on="bytes", strategy="nearest", tolerance=LARGEST_SLACK, coalesce=False)
    has_twin = (pl.col("bytes") > LARGEST_SLACK) | (pl.col("bytes") == pl.col("bytes_right"))
    by_release = pl.when(pl.col("freed_phase") == "optimizer").then(pl.lit("gradients")).otherwise(pl.lit("other"))
    older = older.with_columns(pl.when(has_twin).then(pl.col(_NAMED)))
    older = older.with_columns(_kind.fill_null(by_release.cast(MEMORY_KIND)))
    return pl.concat([older.select(blocks.columns).sort("freed"), blocks.filter(~is_older)])


def named_by_census(blocks: pl.DataFrame, census: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The blocks with the names that `capture` found, and the named blocks that no event shows."""
    # When a tensor that is no state was made and freed says more than the census can. One that stays is `other`.
    is_state = _kind.is_in([*STATE_KINDS, "other"])
    census = census.filter(_kind.is_not_null()).with_columns(kind=pl.when(is_state).then(_kind))
    before, after = (census.filter(moment=moment).unique("address", keep="last") for moment in ("before", "after"))
    is_older, is_last = _born == BEFORE, (_freed == NOT_FREED) & (_born != BEFORE)
    moment = pl.when(is_older).then(pl.lit("before")).when(is_last).then(pl.lit("after"))
    keys = ["moment", "address", "bytes"]
    names = pl.concat([before, after]).with_columns(pl.col("moment").cast(pl.String))
    joined = blocks.with_columns(moment=moment).join(names, on=keys, how="left", suffix="_named", maintain_order="left")
    is_named = pl.col("kind_named").is_not_null()
    named = joined.with_columns(
        *(pl.coalesce(f"{column}_named", column).alias(column) for column in _NAMED),
        pl.col("is_inferred") & ~is_named,
    )
    # A later name counts, as for state that an optimizer took over during the recording.
    unseen = pl.concat([before, after]).unique("address", keep="last", maintain_order=True)
    unseen = unseen.join(blocks, on="address", how="anti").sort("address")
    return named.select(blocks.columns), unseen.drop("moment").with_columns(_kind.fill_null("other"))
