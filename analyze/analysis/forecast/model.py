"""From edits to a change of the replayed step."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from analyze.analysis.forecast.kernels import Edit, traced_kernels
from analyze.analysis.replay.changes import Change, HostShares
from analyze.analysis.replay.model import step_model
from analyze.analysis.replay.work import StepWork
from analyze.model.indices import Floats, as_index, exists, stretch_at
from analyze.model.intervals import Intervals

_KEPT_ROWS = 400_000  # of edited tables; a long trace whose steps differ is replayed whole, and then keeps few
_SAME = 1e-9  # a factor this near to 1 differs by rounding alone


def in_order(edits: Iterable[Edit]) -> tuple[Edit, ...]:
    return tuple(sorted({edit.name: edit for edit in edits}.values(), key=lambda edit: edit[:2]))


class _Edited(NamedTuple):
    table: pl.DataFrame
    sums: Floats  # for each launch, with what is added beside it: rows of GPU time, host time and launches
    doubts: Floats  # of each of those: the sum of the squared logarithms of the ranges of the edits that changed it


class Forecast:
    """The host's time from one launch to the next counts as the work of launching that next one."""

    def __init__(self, work: StepWork) -> None:
        """What `work` has claimed is no work of launching, and edits leave it."""
        self._work, self._model = work, step_model(work.scope)
        graph = self._model.graph
        self._rows = np.sort(graph.queues.launch)
        leads = work.all_launches.select(start="lead_start", end="launch_end")[self._rows]
        starts, ends = as_index(leads["start"]), as_index(leads["end"])
        real = np.flatnonzero(ends > starts)
        other = work.not_launching | graph.blocked
        self.cuts = np.unique(np.concatenate([graph.moments[[0, -1]], starts[real], ends[real], *other]))
        lead = stretch_at(self.cuts, starts[real], ends[real])
        # Of each piece of the host's time: the place in `_rows` of the launch that it leads to, or the one after all.
        self._owner = np.full(len(self.cuts), len(self._rows))
        is_launching = exists(lead) & ~other.contains(self.cuts)
        self._owner[is_launching] = real[lead[is_launching]]
        self._known: dict[tuple[str, ...], _Edited] = {}

    @cached_property
    def traced(self) -> pl.DataFrame:
        lengths = self._model.own_shares.within(Intervals(self.cuts[:-1], self.cuts[1:]))
        host_ns = np.bincount(self._owner[:-1], lengths, len(self._rows) + 1)[:-1]
        return traced_kernels(self._work, self._rows, host_ns.astype(np.float64))

    def change(self, edits: Iterable[Edit], lean: int = 0) -> Change:
        """With a `lean` of 1 or -1, each edit is at the slow or the fast end of its range."""
        before, after = self._edited(()).sums, self._edited(in_order(edits))
        factors = np.divide(after.sums, before, out=np.ones(before.shape), where=before > 0)
        factors[np.abs(factors - 1) < _SAME] = 1
        time, host, count = factors * np.exp(lean * np.sqrt(after.doubts))
        is_changed = (time != 1) | (count != 1)
        rates = HostShares(self.cuts, np.append(host, 1)[self._owner])
        return Change(((self._rows[is_changed], time[is_changed], count[is_changed]),), host_rates=(rates,))

    def _edited(self, edits: tuple[Edit, ...]) -> _Edited:
        key = tuple(edit.name for edit in edits)
        self._known[key] = found = self._known.pop(key, None) or self._edit(edits)  # so the oldest comes first
        if len(self._known) * len(self._rows) > _KEPT_ROWS:
            del self._known[next(iter(self._known))]
        return found

    def _edit(self, edits: tuple[Edit, ...]) -> _Edited:
        if not edits:
            sums = self._sums(self.traced)
            return _Edited(self.traced, sums, np.zeros(sums.shape))
        earlier, edit = self._edited(edits[:-1]), edits[-1]
        table = edit.apply(earlier.table)
        sums, ranges = self._sums(table), np.array([[edit.gpu_range], [edit.host_range], [1]])
        is_changed = np.abs(sums - earlier.sums) > _SAME * earlier.sums
        return _Edited(table, sums, earlier.doubts + is_changed * np.log(ranges) ** 2)

    def _sums(self, table: pl.DataFrame) -> Floats:
        places = self._rows.searchsorted(table["launch"].to_numpy())
        columns = table.select("ns", "host_ns", "launches")
        return np.array([np.bincount(places, one.to_numpy(), len(self._rows)) for one in columns], dtype=np.float64)
