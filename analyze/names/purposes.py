"""What a piece of work is in a model: its purpose, by purposes.toml, and its part, by parts.toml."""

import re

from analyze.names.patterns import data_file, finder, first_label

_COUNTER = re.compile(r"_\d+$")


def purpose_of(work_class: str, op: str | None, outer_op: str | None, kernel: str) -> str | None:
    """The ops are None where only the kernel is known, and the kernel is empty on the CPU."""
    return _label("purpose", work_class, op, outer_op, kernel)


def part_of(work_class: str, op: str | None, outer_op: str | None, full_name: str) -> str:
    """As far as names show. Modules and the order of the work can say more."""
    return _label("part", work_class, op, outer_op, full_name) or "other"


def parts_of_modules(categories: list[str], paths: list[str]) -> list[str | None]:
    """The part that all of a module's work belongs to, where there is one."""
    return first_label(data_file("parts")["module"], map("/".join, zip(categories, paths, strict=True)))


def family_of(name: str) -> str:
    """Inductor numbers its kernels, so the same work has another name in another graph. This drops the number."""
    return _COUNTER.sub("", name)


def _label(kind: str, work_class: str, op: str | None, outer_op: str | None, kernel: str) -> str | None:
    """Of the first rule that fits. purposes.toml explains the keys."""
    has_op = op is not None
    names: dict[str, list[str | None]] = {"op": [op], "outer_op": [outer_op], "kernel": [kernel], "name": [op, kernel]}

    def holds(key: str, pattern: str | list[str]) -> bool:
        if key == "unless":
            return not holds("name", pattern)
        return any(name and finder(pattern)(name) for name in names[key])

    settings = kind, "class", "has_op"
    for rule in data_file(f"{kind}s")["rule"]:
        is_this_kind = rule.get("class", work_class) == work_class and rule.get("has_op", has_op) == has_op
        if is_this_kind and all(holds(key, pattern) for key, pattern in rule.items() if key not in settings):
            return str(rule[kind])
    return None
