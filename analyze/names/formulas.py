"""Which cost formula an op has, by the entries of formulas.toml."""

from functools import cache
from typing import Any

from analyze.names.patterns import compiled, data_file, first_label


def formula_entry(op: str, work_class: str | None, input_count: int | None) -> tuple[str, dict[str, Any]] | None:
    """The formula's name and its arguments."""
    for patterns, entry in _entries(_library(op)):
        is_this_kind = entry.get("class", work_class) == work_class and entry.get("count", input_count) == input_count
        if is_this_kind and compiled(patterns).fullmatch(op):
            return entry["cost"], entry.get("inputs", {}) | entry.get("options", {})
    return None


def gathers_input(collective: str) -> bool | None:
    """Whether a collective inside an autograd function makes its input larger. None if its name does not say."""
    effect = first_label(data_file("formulas")["collective"], [collective])[0]
    return None if effect is None else effect == "gathers"


def _library(name: str) -> str:
    return name.partition("::")[0] if "::" in name else ""


@cache
def _entries(library: str) -> list[tuple[list[str], dict[str, Any]]]:
    """By library, so that a trace does not pay for the patterns of those that it lacks."""
    found = []
    for entry in data_file("formulas")["formula"]:
        patterns = [entry["op"]] if isinstance(entry["op"], str) else entry["op"]
        if own := [pattern for pattern in patterns if _library(pattern) == library]:
            found.append((own, entry))
    return found
