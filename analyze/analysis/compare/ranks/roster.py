"""Which files of a folder count, for which rank, and in which of the profiler's cycles."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import polars as pl

from analyze.analysis.compare.ranks.rank import Rank
from analyze.model.errors import AnalyzeError
from analyze.model.layout import ID, Layout
from analyze.model.notices import Notice, notice
from analyze.model.words import MOST_LISTED, some

TRACES = Layout(
    id=(ID, "the file's place in the folder"),
    trace=(pl.String, "its name"),
    rank=(pl.Int64, "as recorded"),
    member=(ID, "the first of that rank's files; null if this one does not count"),
    cycle=(pl.Int64, "files that the ranks recorded together share it"),
    has_steps=(pl.Boolean, "if not, the whole trace counts as one"),
)


@dataclass(frozen=True)
class Roster:
    traces: pl.DataFrame  # all that could be read
    ranks: dict[int, Rank]  # by `id`
    world_size: int | None
    notices: list[Notice]

    @property
    def counting(self) -> dict[int, Rank]:
        return self.having(self.traces["member"].drop_nulls())

    def having(self, members: pl.Series) -> dict[int, Rank]:
        return {key: self.ranks[key] for key in self.traces.filter(pl.col("member").is_in(members.implode()))["id"]}


def roster_of(title: str, files: list[tuple[str, Rank]], left_out: Collection[int] = ()) -> Roster:
    """`files` has each one's name with what came of it. Those `left_out` are ranks of the job, but do not count."""
    names = [name for name, _ in files]
    ranks = {key: rank for key, (_, rank) in enumerate(files) if not rank.error}
    if not ranks:
        raise AnalyzeError(f"{title}: no trace in it can be read. {names[0]}: {files[0][1].error}")
    workers = {key: rank for key, rank in ranks.items() if rank.does_work or key in left_out} or ranks
    members, duplicates = _members({key: rank for key, rank in workers.items() if key not in left_out})
    cycles = _cycles(members, ranks)
    member_of = {key: keys[0] for keys in members for key in keys}
    rows = [
        (key, names[key], rank.number, member_of.get(key), cycles.get(key), rank.has_steps)
        for key, rank in ranks.items()
    ]
    world_size = max(rank.world_size or 0 for rank in workers.values()) or None

    notices = [notice("unreadable_trace", f"{name}: {rank.error}") for name, rank in files if rank.error]
    if rankless := [names[key] for key, rank in workers.items() if rank.number is None]:
        notices.append(notice("no_rank", f"No rank is recorded in {some(rankless)}."))
    if duplicates:
        notices.append(notice("duplicate_rank", f"Several traces of the same time claim rank {some(duplicates)}."))
    notices += _missing({rank.number for rank in workers.values() if rank.number is not None}, world_size)
    if idle := [names[key] for key in ranks if key not in workers]:
        notices.append(notice("not_a_worker", f"No GPU work or collective runs in {some(idle)}."))
    notices += _shared([(names[key], rank) for key, rank in workers.items()])
    return Roster(TRACES.from_rows(rows), ranks, world_size, notices)


def _members(ranks: dict[int, Rank]) -> tuple[list[list[int]], list[int]]:
    """Each rank's files, and the ranks that two files claim for the same time."""
    rankless, numbered, duplicates = [], defaultdict[int, list[int]](list), set()
    for key, rank in ranks.items():
        if rank.number is None:
            rankless.append([key])
        elif any(ranks[other].start < rank.end and rank.start < ranks[other].end for other in numbered[rank.number]):
            duplicates.add(rank.number)
        else:
            numbered[rank.number].append(key)
    return [*numbered.values(), *rankless], sorted(duplicates)


def _cycles(members: list[list[int]], ranks: dict[int, Rank]) -> dict[int, int]:
    """By their order in time. A rank that lacks some has the ones that are nearest in time."""
    starts = sorted(ranks[key].start for key in max(members, key=len, default=[]))
    cycles = {}
    for keys in members:
        first_free = 0
        for done, key in enumerate(sorted(keys, key=lambda key: ranks[key].start)):
            free = range(first_free, len(starts) - (len(keys) - done) + 1)
            cycles[key] = min((abs(starts[cycle] - ranks[key].start), cycle) for cycle in free)[1]
            first_free = cycles[key] + 1
    return cycles


def _missing(seen: set[int], world_size: int | None) -> list[Notice]:
    expected = max(world_size or 0, max(seen, default=-1) + 1)
    if not seen or expected <= len(seen):
        return []
    first = [rank for rank in range(min(expected, len(seen) + MOST_LISTED)) if rank not in seen]
    return [notice("missing_rank", f"No trace for rank {some(first, expected - len(seen))}.")]


def _shared(files: list[tuple[str, Rank]]) -> list[Notice]:
    """One line per kind, however many ranks have it."""
    by_code: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)
    for name, rank in files:
        for warning in rank.warnings:
            by_code[warning.code].append((name, warning.message))
    return [Notice(code, f"{some([name for name, _ in found])}: {found[0][1]}") for code, found in by_code.items()]
