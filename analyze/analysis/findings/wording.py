"""Templates and values become sentences here, and nowhere else.

In a template, `{name}` is a value in the unit that its name ends with, and `{name:launch/launches}` a count with its
noun. `[this {a}|that {b}|other]` is the first choice whose values are neither None nor False, or nothing if there is no
such choice. True prints as nothing, so `[{trains}…]` is a condition. Brackets with no value in them are plain text.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from analyze.analysis.scope import Scope
from analyze.model import words

Values = Mapping[str, float | str | None]

_LONGEST_TEXT = 400  # characters of a value in a sentence; tables have names whole
_CHOICES, _NAME = re.compile(r"\[([^\[\]]*\{[^\[\]]*)\]"), re.compile(r"\{(\w+)")
_UNITS: dict[str, Callable[[float], str]] = {
    "ns": lambda ns: words.duration(ns / 1000),
    "share": words.percent,
    "bytes": words.size,
    "gb": lambda gb: words.gigabytes(gb * 1e9),
    "gbps": words.bandwidth,
}


class _Field(NamedTuple):
    name: str
    value: Any

    def __format__(self, spec: str) -> str:
        if self.value is True:
            return ""
        if spec[:1].isalpha():
            return words.counted(round(self.value, 1), *spec.split("/"))
        if isinstance(self.value, str):
            return words.shortened(self.value, _LONGEST_TEXT)
        if spec:
            return format(self.value, spec)
        return _UNITS.get(self.name.rpartition("_")[2], words.number)(self.value)


def worded(template: str, values: Values) -> str:
    def holds(choice: str) -> bool:
        return all(values[name] is not None and values[name] is not False for name in _NAME.findall(choice))

    chosen = _CHOICES.sub(lambda found: next(filter(holds, found[1].split("|")), ""), template)
    return chosen.format_map({name: _Field(name, value) for name, value in values.items()}).strip()


def since(scope: Scope, major: int, minor: int) -> bool | str:
    """The condition for advice that needs a torch newer than 2.4. If the version is unknown, it names the release."""
    release = scope.linked.header.torch_release
    return f" (torch {major}.{minor} or later)" if release is None else release >= (major, minor)
