"""What a piece of work is in a model: its purpose, by purposes.toml, and its part, by parts.toml."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any

from analyze.names.patterns import compiled, data_file, first_label, searched

_COUNTER = re.compile(r"_\d+$")


@dataclass(frozen=True)
class _LabelRule:
    label: str
    work_class: str | None
    has_op: bool | None
    patterns: dict[str, re.Pattern[str]]

    def fits(self, work_class: str, op: str | None, outer_op: str | None, kernel: str) -> bool:
        if self.work_class not in (None, work_class) or self.has_op not in (None, op is not None):
            return False
        names: dict[str, list[str | None]] = {
            "op": [op],
            "outer_op": [outer_op],
            "kernel": [kernel],
            "name": [op, kernel],
            "unless": [op, kernel],
        }
        for key, pattern in self.patterns.items():
            is_found = any(name and pattern.search(searched(name)) for name in names[key])
            if is_found == (key == "unless"):
                return False
        return True


def purpose_of(work_class: str, op: str | None, outer_op: str | None, kernel: str) -> str | None:
    """The ops are None where only the kernel is known, and the kernel is empty on the CPU."""
    return next((rule.label for rule in _rules("purpose") if rule.fits(work_class, op, outer_op, kernel)), None)


def part_of(work_class: str, op: str | None, outer_op: str | None, full_name: str) -> str:
    """As far as names tell. Modules and the order of the work can say more."""
    return next((rule.label for rule in _rules("part") if rule.fits(work_class, op, outer_op, full_name)), "other")


def parts_of_modules(categories: list[str], paths: list[str]) -> list[str | None]:
    """The part that all of a module's work belongs to, where there is one."""
    return first_label(data_file("parts")["module"], map("/".join, zip(categories, paths, strict=True)))


def family_of(name: str) -> str:
    """Inductor numbers its kernels, so the same work has another name in another graph. This drops the number."""
    return _COUNTER.sub("", name)


@cache
def _rules(kind: str) -> list[_LabelRule]:
    return [_rule(dict(entry), kind) for entry in data_file(f"{kind}s")["rule"]]


def _rule(entry: dict[str, Any], kind: str) -> _LabelRule:
    label, work_class, has_op = entry.pop(kind), entry.pop("class", None), entry.pop("has_op", None)
    return _LabelRule(label, work_class, has_op, {key: compiled(pattern) for key, pattern in entry.items()})
