"""The cost formula of an op. names/formulas.toml says which op has which, and where its arguments are."""

from functools import lru_cache
from pkgutil import resolve_name

from analyze.costs.matrix import MatrixFormula
from analyze.costs.traffic import TrafficFormula
from analyze.names.formulas import formula_entry

Formula = MatrixFormula | TrafficFormula

_OPS_REMEMBERED = 4096  # more than torch has


@lru_cache(maxsize=_OPS_REMEMBERED)
def formula_for(op: str, work_class: str | None = None, input_count: int | None = None) -> Formula | None:
    entry = formula_entry(op, work_class, input_count)
    return None if entry is None else built(*entry)


def built(name: str, arguments: dict[str, object]) -> Formula:
    """A trace imports only the formulas that its ops need."""
    formula: Formula = resolve_name(f"analyze.costs.{name}")(**arguments)
    return formula
