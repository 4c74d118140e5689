"""Looking up private names, any of which a release may lack."""

import sys
from typing import Any

from .messages import say

_reported: set[str] = set()


def look_up(owner: Any, path: str) -> Any:
    for name in filter(None, path.split(".")):
        owner = getattr(owner, name, None)
    return owner


def find(name: str, *, cost: str | None = None) -> Any:
    """What the dotted name stands for in `torch`, or None. If its absence has a cost, the user is told once."""
    found = look_up(sys.modules.get("torch"), name)
    if found is None and cost:
        report_missing(name, cost)
    return found


def report_missing(name: str, cost: str) -> None:
    if name not in _reported:
        _reported.add(name)
        say(f"torch {find('__version__')} has no {name}, so {cost}")
