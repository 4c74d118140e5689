"""The process groups of a trace's exchanges: as their records state them, or else inferred from the job's list."""

from collections import Counter
from typing import NamedTuple

import polars as pl

from analyze.model.header import Header, ProcessGroup
from analyze.model.layout import ID
from analyze.model.linked import GROUPS
from analyze.model.members import listed_members, members_text
from analyze.model.vocabulary import GROUP_ROLES
from analyze.names.collectives import can_run, role_of_group

_KEYS = ("group", "group_size", "group_description", "group_ranks", "is_on_host", "used_as")


class _Group(NamedTuple):
    """A row of `GROUPS`."""

    name: str | None = None
    description: str | None = None
    size: int | None = None
    members: str | None = None
    is_inferred: bool = False
    role: str | None = None
    role_source: str | None = None


def find_groups(exchanges: pl.DataFrame, header: Header) -> tuple[pl.DataFrame, pl.Series]:
    """The table, and each exchange's row in it. The exchanges need the columns of `_KEYS`, and `bytes`."""
    uses = exchanges.group_by(_KEYS, maintain_order=True).agg(
        weight=pl.col("bytes").cast(pl.Float64).fill_null(1).sum()
    )
    votes: dict[_Group, Counter[str | None]] = {}
    ids = []
    for name, size, description, ranks, is_on_host, used_as, weight in uses.rows():
        if name is None and size is None:
            group = _inferred(header, is_on_host, used_as)
        else:
            group = _stated(header, name, size, description, ranks)
        # One record can know less of a group than another, and it is the same group.
        group = next((known for known in votes if group.name is not None and known.name == group.name), group)
        votes.setdefault(group, Counter())[used_as] += weight
        ids.append(list(votes).index(group))
    table = GROUPS.from_rows(_with_role(group, used) for group, used in votes.items())
    keyed = uses.with_columns(group_id=pl.Series(ids, dtype=ID))
    return table, exchanges.join(keyed, on=_KEYS, nulls_equal=True, maintain_order="left")["group_id"]


def _stated(header: Header, name: str | None, size: int | None, description: str | None, ranks: str | None) -> _Group:
    listed = next((group for group in header.process_groups if group.name == name), ProcessGroup())
    size = size or listed.size
    members = _members(listed, header) or members_text(listed_members(ranks, size))
    return _Group(name, _defined(description or listed.description), size, members or _everyone(size, header))


def _inferred(header: Header, is_on_host: bool, used_as: str | None) -> _Group:
    """The ranks that all possible groups have, or else all those that are described as serving this use."""
    possible = [group for group in header.process_groups if group.size != 1 and can_run(group.backend, is_on_host)]
    described = [group for group in possible if used_as and role_of_group(group.description) == used_as]
    for groups in (described, possible):
        first = groups[0] if groups else ProcessGroup()
        if len(groups) == 1:
            return _Group(first.name, _defined(first.description), first.size, _members(first, header), True)
        if len({(group.size, _members(group, header)) for group in groups}) == 1:
            return _Group(size=first.size, members=_members(first, header), is_inferred=True, role=used_as)
    return _Group(role=used_as)


def _members(group: ProcessGroup, header: Header) -> str | None:
    return members_text(group.ranks) or _everyone(group.size, header)


def _everyone(size: int | None, header: Header) -> str | None:
    return members_text(range(size)) if size and size == header.world_size else None


def _defined(description: str | None) -> str | None:
    return None if description == "undefined" else description or None


def _with_role(group: _Group, used: Counter[str | None]) -> _Group:
    """Its description decides, or else the use that has most of its bytes. A use that has no role keeps its source."""
    described = role_of_group(group.description)
    use = described or used.most_common(1)[0][0]
    source = "description" if described else "inferred" if use else None
    return group._replace(role=use if use in GROUP_ROLES else None, role_source=source)
