"""The ranks of a process group as short text, such as "0-7" or "1,3"."""

import re
from collections.abc import Sequence

_SHORTEST_RUN = 3


def members_text(ranks: Sequence[int]) -> str | None:
    """Ranks at even distances read "0-24 by 8"."""
    if len(ranks) >= _SHORTEST_RUN:
        stride = ranks[1] - ranks[0]
        steps = (rank == ranks[0] + place * stride for place, rank in enumerate(ranks))
        if stride > 0 and (isinstance(ranks, range) or all(steps)):
            return f"{ranks[0]}-{ranks[-1]}" + (f" by {stride}" if stride > 1 else "")
    return ",".join(map(str, ranks)) or None


def members_of(text: str | None) -> Sequence[int]:
    run = re.fullmatch(r"([0-9]+)-([0-9]+)(?: by ([0-9]+))?", text or "")
    if run:
        return range(int(run[1]), int(run[2]) + 1, int(run[3] or 1))
    return [int(rank) for rank in text.split(",")] if text else []


def listed_members(listed: str | None, size: int | None) -> Sequence[int]:
    """From the profiler's "[0, 1, 2, ..., 63]", which leaves out the middle of a long list."""
    ranks = [int(digits) for digits in re.findall(r"[0-9]{1,9}", listed or "")]
    if "..." not in (listed or ""):
        return ranks if size in (None, len(ranks)) else []
    if len(ranks) < _SHORTEST_RUN or ranks[1] <= ranks[0]:
        return []
    even = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0])
    return even if len(even) == size else []
