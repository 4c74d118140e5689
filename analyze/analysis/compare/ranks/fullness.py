"""How full each rank's GPU got, which rank is the fullest, and which ran out of memory."""

from statistics import median
from typing import Any, NamedTuple

import polars as pl

from analyze.analysis.compare.ranks.rank import Fullness
from analyze.analysis.compare.ranks.roster import Roster
from analyze.analysis.compare.sides import NOTABLE_PEAK_CHANGE
from analyze.analysis.metrics.memory import peaks, shows_memory
from analyze.analysis.scope import Scope
from analyze.model.layout import ID
from analyze.model.words import kind_in_words, percent, sentences, signed_size, size, some
from analyze.report.model import Figure


def fullness_of(scope: Scope) -> Fullness:
    if not shows_memory(scope):
        return Fullness(scope.linked.header.peak_allocated_bytes)
    from analyze.analysis.memory.failure import failure_of
    from analyze.analysis.memory.tables import memory_kind_table

    kinds, failure = dict(memory_kind_table(scope).select("kind", "at_peak_bytes").rows()), failure_of(scope)
    if failure is None:
        return Fullness(peaks(scope)[0], kinds)
    request = failure.request
    when = "" if request.step is None else f" in step {request.step}"
    asked = f", asking for {size(request.requested)}" if request.requested else ""
    in_use = f" with {size(request.allocated)} in use" if request.allocated else ""
    return Fullness(peaks(scope)[0], kinds, when + asked + in_use)


class _Holder(NamedTuple):
    rank: int | None
    trace: str
    fullness: Fullness

    @property
    def name(self) -> str:
        return self.trace if self.rank is None else f"Rank {self.rank}"

    @property
    def peak(self) -> int:
        return self.fullness.peak_bytes or 0


class JobMemory:
    """A rank whose time cannot be judged counts here too: running out of memory is often why."""

    def __init__(self, roster: Roster) -> None:
        listed = roster.traces.sort("rank", "id", nulls_last=True).select("id", "rank", "trace").rows()
        files = {key: _Holder(rank, trace, roster.ranks[key].fullness) for key, rank, trace in listed}
        self.columns = pl.DataFrame(
            [(key, one.fullness.peak_bytes, one.fullness.failure is not None) for key, one in files.items()],
            {"id": ID, "peak_allocated_bytes": pl.Int64, "ran_out_of_memory": pl.Boolean},
            orient="row",
        )
        self._failed = _one_of_each([one for one in files.values() if one.fullness.failure is not None])
        # Fullest first. Of a rank's several files, the fullest stands for it.
        self._known = _one_of_each(sorted((one for one in files.values() if one.peak), key=lambda one: -one.peak))
        self._count = roster.world_size or len(_one_of_each(list(files.values())))

    def summary(self) -> dict[str, Any]:
        fullest = self._known[0] if self._known else None
        return {"fullest_rank": fullest and fullest.rank, "peak_allocated_bytes": fullest and fullest.peak}

    def headline(self) -> list[Figure]:
        if not self._known:
            return []
        fullest, lowest = self._known[0], self._known[-1]
        where = fullest.trace if fullest.rank is None else f"rank {fullest.rank}"
        if len(self._known) < self._count:
            detail = f"on {where}; known for {len(self._known)} of {self._count} ranks"
        else:
            detail = f"on {where}; the lowest is {size(lowest.peak)}" if lowest.peak < fullest.peak else "on every rank"
        return [Figure("Peak memory", size(fullest.peak), detail)]

    def failures(self) -> str | None:
        if not self._failed:
            return None
        first = self._failed[0]
        if len(self._failed) == 1:
            return f"{first.name} ran out of memory{first.fullness.failure}."
        names = some([one.trace if one.rank is None else one.rank for one in self._failed])
        detail = first.fullness.failure and f"{first.name} did so{first.fullness.failure}."
        return sentences(f"Ranks {names} ran out of memory.", detail)

    def imbalance(self) -> str | None:
        """The fullest rank against those that hold notably less: half of a job can be as full as it is."""
        if not self._known:
            return None
        fullest = self._known[0]
        others = [one for one in self._known if fullest.peak >= (1 + NOTABLE_PEAK_CHANGE) * one.peak]
        if not others:
            return None
        usual = median(one.peak for one in others)
        whose = "the others' median" if len(others) == len(self._known) - 1 else "the median of those with less"
        excess = f"{percent(fullest.peak / usual - 1)} above {whose}"
        return (
            f"{fullest.name} is the fullest: it peaks at {size(fullest.peak)}, {excess}{_main_kind(fullest, others)}."
        )


def _one_of_each(files: list[_Holder]) -> list[_Holder]:
    """Each rank's first."""
    firsts: dict[str, _Holder] = {}
    for one in files:
        firsts.setdefault(one.name, one)
    return list(firsts.values())


def _main_kind(fullest: _Holder, others: list[_Holder]) -> str:
    own, theirs = fullest.fullness.kinds, [one.fullness.kinds for one in others if one.fullness.kinds]
    if not own or not theirs:
        return ""
    excess, kind = max((held - median(kinds[kind] for kinds in theirs), kind) for kind, held in own.items())
    return f", most of all through {kind_in_words(kind)} ({signed_size(excess)})" if excess > 0 else ""
