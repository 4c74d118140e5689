"""The memory that a step asks for: its blocks, with what a change to the job needs to know of each."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import polars as pl

from analyze.analysis.memory.blocks import BEFORE, NOT_FREED, is_live
from analyze.analysis.memory.changes import MemoryChange
from analyze.analysis.memory.passes import Passes
from analyze.analysis.memory.roles import with_roles
from analyze.analysis.memory.usage import gpu_usage
from analyze.analysis.scope import Scope, once_for_steps
from analyze.model.indices import Floats, Index, as_index

_AS_FULL = 0.99  # of the peak: steps differ this much by the allocator's slack alone
NOT_TINY = 0.01  # of what a layer makes; a norm's statistics are less, and are made after its result
_REPLAYED = 0.1  # of GPU time; if graphs replay more, their pools hide the activations from the allocator's events
_born, _freed, _phase = pl.col("born"), pl.col("freed"), pl.col("phase")


class Demand:
    """Here positions are floats, so that a change can put a block between two events."""

    def __init__(self, blocks: pl.DataFrame, window: tuple[float, float], unexplained: float = 0) -> None:
        """`unexplained` is what the allocator counts beyond the tensors, such as its slack."""
        self.blocks, self._window, self._unexplained = blocks, window, unexplained

    def after(self, changes: Iterable[MemoryChange]) -> "Demand":
        blocks = self.blocks
        for change in changes:
            blocks = change(blocks)
        return self if blocks is self.blocks else Demand(blocks, self._window, self._unexplained)

    def reaching(self, peak: float) -> "Demand":
        return Demand(self.blocks, self._window, self._unexplained + peak - self.peak)

    @property
    def peak(self) -> int:
        return round(float(np.add(*self._levels).max()))

    @property
    def lasting(self) -> int:
        """What is allocated all the time."""
        return round(float(np.add(*self._levels).min()))

    def at_peak(self) -> pl.DataFrame:
        position = self._moments[np.argmax(np.add(*self._levels))]
        return self.blocks.filter(is_live(position))

    @property
    def largest_block(self) -> float:
        """Of those that grow with the batch."""
        return float(self.blocks.filter("grows")["bytes"].to_numpy().max(initial=0))

    def largest_factor(self, room: float, gap: float = 0) -> float | None:
        """Of the batch, for a peak that leaves a `gap` which grows with it, within `room`.

        It is 0 if none is small enough, and None if the batch makes no difference.
        """
        fixed, growing = self._levels
        if fixed.max() > room:
            return 0
        grows = growing >= 1
        return float(((room - fixed[grows]) / (growing[grows] + gap)).min()) if grows.any() else None

    @cached_property
    def _moments(self) -> Floats:
        """The window's ends, and each birth within it."""
        first, last = self._window
        return np.unique(np.append(self.blocks["born"].to_numpy().clip(first, last), [first, last]))

    @cached_property
    def _levels(self) -> tuple[Floats, Floats]:
        """At those moments: the bytes that do not grow with the batch, and those that do."""
        blocks, count = self.blocks.select("born", "freed", "bytes", "grows").filter(_freed > _born), len(self._moments)
        born, freed = (self._moments.searchsorted(blocks[column].to_numpy()) for column in ("born", "freed"))
        sizes, grows = blocks["bytes"].to_numpy(), blocks["grows"].to_numpy()
        fixed, growing = (
            np.cumsum(np.bincount(born, part, count + 1) - np.bincount(freed, part, count + 1))[:-1]
            for part in (sizes * ~grows, sizes * grows)
        )
        return fixed + self._unexplained, growing


@once_for_steps
def traced_demand(scope: Scope) -> Demand | None:
    """Of the fullest whole step, with all that leads to its update."""
    usage = gpu_usage(scope)
    if usage is None or not scope.workload.has_like_steps or not scope.workload.runs or replays_graphs(scope):
        return None
    in_steps = usage.positions_of(scope.slots)
    if not len(in_steps) or (scope.linked.step_source is None and usage.stop is not None):
        return None
    peak = usage.level(usage.fullest(in_steps))
    # The last step that is as full, since the first can hold blocks that the trace knows little of.
    is_full = np.maximum(usage.allocated[in_steps], usage.allocated[in_steps + 1]) >= _AS_FULL * peak
    updates = np.concatenate([[BEFORE], usage.passes.update_ends, [NOT_FREED]])
    update = max(int(updates.searchsorted(in_steps[is_full][-1])), 1)
    first, last = max(updates[update - 1], in_steps[0]) - 1, min(updates[update], in_steps[-1])
    blocks = usage.blocks.filter(_born <= last, _freed > first)
    blocks = with_roles(scope, blocks, usage.weights.hold_weights(blocks))
    return demand_of(blocks, usage.passes, (first, last)).reaching(peak)


def replays_graphs(scope: Scope) -> bool:
    dur = pl.col("dur")
    return bool(scope.launches.select(dur.filter("graph").sum() > _REPLAYED * dur.sum()).item())


def demand_of(blocks: pl.DataFrame, passes: Passes, window: tuple[int, int]) -> Demand:
    """`blocks` are in the order of birth, and have their roles. Adds the moments to which a change can move them."""
    born, freed = as_index(blocks["born"]), as_index(blocks["freed"])
    starts, ends, updates = (np.append(moments, NOT_FREED) - 0.5 for moments in passes)
    run = passes.run_at(np.maximum(born, window[0] + 1))
    is_stale = (born == BEFORE) & (freed < starts[0])  # gradients that an update has used already
    blocks = blocks.with_columns(
        pl.col("born", "freed").cast(pl.Float64),
        bytes=pl.col("own_bytes").cast(pl.Float64),
        run=run,
        freed_run=passes.run_at(freed),
        is_freed=_freed != NOT_FREED,
        forward_begun=np.append(window[0], ends)[run].clip(window[0]),
        forward_done=starts[run],
        backward_done=ends[passes.run_at(freed)].clip(max=NOT_FREED - 1),
        last_gradient=ends[run] - 0.25,
        update_done=np.where(is_stale, born, updates[_next_update(passes, born, freed, window[0])]),
    )
    return Demand(_with_layer_moments(blocks, window[0]), window)


def _next_update(passes: Passes, born: Index, freed: Index, first: int) -> Index:
    """A block that is never freed is needed anew in each step, and so in the window's."""
    return passes.updates_by(np.where(freed == NOT_FREED, np.maximum(born, first + 1), born))


def _with_layer_moments(blocks: pl.DataFrame, first: int) -> pl.DataFrame:
    """A *stretch* is blocks that one layer makes in a row, in one phase."""
    stretch = pl.struct("phase", "layer_id").rle_id()
    blocks = blocks.with_columns(stretch=stretch, next_born=_born.shift(-1).fill_null(NOT_FREED))
    blocks = blocks.with_columns(stretch_done=pl.col("next_born").max().over("stretch") - 0.5)
    is_large = pl.col("bytes") >= NOT_TINY * pl.col("bytes").filter("grows").sum()
    may_be_result = pl.col("grows") & is_large & (_freed > pl.col("stretch_done"))
    blocks = blocks.with_columns(is_result=(_born == _born.filter(may_be_result).max()).over("stretch"))

    in_backward = _phase.is_in(["backward", "recompute"])
    layers = blocks.filter(_born > first).drop_nulls("layer_id").group_by("run", "layer_id")
    moments = layers.agg(
        layer_made=pl.col("stretch_done").filter(_phase == "forward").max(),
        layer_back=_born.filter(in_backward).min() - 0.5,
        layer_left=_born.filter(in_backward).max(),
        is_checkpointed=(_phase == "recompute").any(),
    )
    by_release = moments.select("layer_id", "layer_back", freed_run="run")
    blocks = blocks.join(moments.drop("layer_back"), on=["run", "layer_id"], how="left", maintain_order="left")
    blocks = blocks.join(by_release, on=["freed_run", "layer_id"], how="left", maintain_order="left")
    return blocks.with_columns(
        pl.col("is_checkpointed").fill_null(False),
        first_made=pl.coalesce("layer_made", "forward_done"),
        gradient_made=pl.coalesce("layer_left", "last_gradient"),
    )
