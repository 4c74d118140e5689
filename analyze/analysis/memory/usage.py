"""All blocks on the fullest device, and their peak."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from analyze.analysis.common import total
from analyze.analysis.memory.blocks import BEFORE, as_blocks, is_live, levels, paired
from analyze.analysis.memory.kinds import STATE_KINDS, named_by_census, with_kinds
from analyze.analysis.memory.passes import find_passes
from analyze.analysis.memory.shapes import with_own_bytes, with_tensors
from analyze.analysis.memory.state import inferred_state
from analyze.analysis.memory.weights import weights_of
from analyze.analysis.scope import Scope, once
from analyze.known.memory import layer_in
from analyze.model.header import OUT_OF_MEMORY
from analyze.model.indices import Index, as_index
from analyze.model.linked import LAYERS, Linked
from analyze.model.vocabulary import MEMORY_KINDS

SLACK = "the allocator's slack"
_allocated, _change = pl.col("allocated"), pl.col("change")


class Usage:
    """Over the whole trace, whichever steps are chosen: a block can be older than they are."""

    def __init__(self, scope: Scope, device: int | None) -> None:
        """`device` is None for the host."""
        linked = scope.linked
        self.device = device
        is_own = pl.col("device").eq_missing(device) & _allocated.is_not_null()
        self._all_events, self._rows = linked.memory, linked.memory.select(is_own.arg_true()).to_series()
        self.count = len(self._rows)  # of events
        self.times = as_index(self.events("start")["start"])
        allocated, change = self.events("allocated", "change")
        self.allocated = np.append(allocated[0] - change[0], allocated)  # before the first event, and after each
        # A thread that the profiler does not see can allocate between two events. The next release shows that.
        self.allocated[:-1] = np.maximum(self.allocated[:-1], (allocated - change).to_numpy() * (change < 0).to_numpy())
        self.passes = find_passes(scope).in_positions(self.times)
        self.weights = weights_of(scope)
        self.stop = self._stop(linked)

        blocks = with_tensors(linked, paired(linked, self._rows), self.weights)
        blocks = with_kinds(scope, blocks, self.events("start", "step", "phase"), self.passes, self.stop)
        census = linked.census.filter(pl.col("moment") != "failure", pl.lit(linked.header.memory.gpu == device))
        if census.height:
            blocks, unseen = named_by_census(blocks, census)
            blocks = as_blocks(with_own_bytes(with_layers(linked, unseen)), with_own_bytes(blocks))
        else:
            blocks = as_blocks(blocks)
            blocks = as_blocks(self._inferred(scope, blocks), blocks)
        self.blocks = blocks

    def events(self, *columns: str, at: Index | None = None) -> pl.DataFrame:
        """These columns of all its events, or of those at some positions. A long trace's are too many to keep twice."""
        return self._all_events.select(columns)[self._rows if at is None else self._rows.gather(at)]

    def by_kind(self) -> Iterator[tuple[str, Index]]:
        """Levels that add up to `allocated`. What no block accounts for is `other`."""
        blocks, left = without_slack(self.blocks).select("kind", "born", "freed", "bytes"), self.allocated
        for kind in MEMORY_KINDS[:-1]:
            # A release on a thread that the profiler does not see would leave them above the allocator's own count.
            level = np.minimum(levels(blocks.filter(kind=kind), self.count), left)
            left = left - level
            yield kind, level
        yield MEMORY_KINDS[-1], left

    def level(self, position: int) -> int:
        return int(self.allocated[position + 1])

    def live_at(self, position: int) -> pl.DataFrame:
        return with_rest(self.blocks.filter(is_live(position)), self.level(position))

    def positions_of(self, steps: pl.DataFrame) -> Index:
        """Those of the events in these steps."""
        return as_index(self.events("step")["step"].is_in(steps["step"].implode()).fill_null(False).arg_true())

    def fullest(self, positions: Index) -> int:
        """Among these events, the last at which most is allocated. Before a release, that is the position before it."""
        positions = positions - (as_index(self.events("change", at=positions)["change"]) < 0)
        allocated = self.allocated[positions + 1]
        return int(positions[np.flatnonzero(allocated == allocated.max())[-1]])

    def _stop(self, linked: Linked) -> int | None:
        """The position of the first event after the request that ended the job."""
        if linked.header.stopped_by != OUT_OF_MEMORY or linked.out_of_memory.is_empty():
            return None
        device, moment = linked.out_of_memory.select("device", "start").row(-1)
        return int(self.times.searchsorted(moment)) if device == self.device else None

    def _inferred(self, scope: Scope, blocks: pl.DataFrame) -> pl.DataFrame:
        count, sizes = self.count, blocks.select("kind", "born", "freed", "bytes")
        room = max(int((self.allocated - levels(blocks, count)).min()), 0)
        stored = blocks.filter(pl.col("kind") == "gradients", pl.col("born") != BEFORE)
        ends = self.passes.backward_ends
        last = int(ends[np.argmax(levels(stored, count)[ends])]) - 1 if len(ends) else BEFORE
        seen = {kind: int(levels(sizes.filter(kind=kind), count).max()) for kind in STATE_KINDS}
        return inferred_state(scope, self.weights, stored.filter(is_live(last)), seen, room)


def usage_of(scope: Scope) -> Usage | None:
    """Of the fullest GPU, or with none of the host. None without events that give the allocator's total."""
    return once(_usage)(scope.whole)


def _usage(scope: Scope) -> Usage | None:
    events = scope.linked.memory.select("device", "allocated", "change").drop_nulls("allocated")
    if events.is_empty():
        return None
    by_device = events.group_by("device").agg((_allocated - _change.clip(None, 0)).max())
    return Usage(scope, by_device.sort(pl.col("device").is_not_null(), "allocated", -pl.col("device"))["device"][-1])


def gpu_usage(scope: Scope) -> Usage | None:
    """Not of a file that is cut short: the peak can be among the events that are lost."""
    if scope.linked.header.is_cut or not scope.linked.memory["device"].count():
        return None
    usage = usage_of(scope)
    return usage if usage and usage.device is not None else None


def chosen_positions(scope: Scope, usage: Usage) -> Index:
    """Those of the events in the chosen steps."""
    return as_index(scope.in_steps(usage.events("step").with_row_index())["index"])


@once
def peak_position(scope: Scope) -> int | None:
    """In the chosen steps."""
    if (usage := usage_of(scope)) is None:
        return None
    chosen = chosen_positions(scope, usage)
    return usage.fullest(chosen) if len(chosen) else None


def with_rest(blocks: pl.DataFrame, allocated: int | None) -> pl.DataFrame:
    """With a row for the slack around state, and one for what the allocator counts and these blocks lack."""
    whole, exact = total(blocks, "bytes"), without_slack(blocks)
    sizes = [whole - total(exact, "bytes"), (allocated or 0) - whole]
    rest = pl.DataFrame({"kind": "other", "holder": [SLACK, None], "bytes": sizes})
    return as_blocks(exact, rest.filter(pl.col("bytes") > 0))


def without_slack(blocks: pl.DataFrame) -> pl.DataFrame:
    """State counts as its tensors do, so that it agrees with what the job itself would add up."""
    return blocks.with_columns(bytes=pl.when(pl.col("kind").is_in(STATE_KINDS)).then("own_bytes").otherwise("bytes"))


def counted_blocks(linked: Linked, moment: str) -> pl.DataFrame:
    """The census at one moment, as `BLOCKS`."""
    return as_blocks(with_own_bytes(with_layers(linked, linked.census.filter(moment=moment))))


def layers_of(linked: Linked) -> pl.DataFrame:
    """`LAYERS`. Where no step was traced, the paths in the census show them."""
    return linked.layers if linked.layers.height else census_layers(linked)


def census_layers(linked: Linked) -> pl.DataFrame:
    places = (layer_in(path) for path in linked.census["module"].drop_nulls().unique(maintain_order=True))
    return LAYERS.from_rows(sorted({place for place in places if place}))


def with_layers(linked: Linked, blocks: pl.DataFrame) -> pl.DataFrame:
    """Adds `layer_id` by each block's `module`, or by the nearest module above it that has one."""
    paths = blocks["module"].drop_nulls().unique().to_list()
    if linked.layers.height:
        calls = linked.module_calls.select(linked.module(), "layer_id").drop_nulls().unique("module", keep="first")
        of_module = dict(calls.rows())
        ids = [next((of_module[above] for above in _upwards(path) if above in of_module), None) for path in paths]
    else:
        of_place = {place: row for row, place in enumerate(layers_of(linked).rows())}
        ids = [of_place.get(layer_in(path) or ()) for path in paths]
    layer_id = pl.col("module").replace_strict(paths, pl.Series(ids, dtype=pl.UInt32), default=None)
    return blocks.with_columns(layer_id=layer_id if paths else pl.lit(None, pl.UInt32))


def _upwards(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[:count]) for count in range(len(parts), 0, -1)]
