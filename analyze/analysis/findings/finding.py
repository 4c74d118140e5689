"""A cause, and what its rule finds in one trace."""

from collections.abc import Callable, Sequence
from functools import cached_property
from importlib import import_module
from pkgutil import iter_modules
from typing import NamedTuple

import polars as pl

from analyze.analysis.common import total
from analyze.analysis.findings import causes
from analyze.analysis.findings.actions import Action
from analyze.analysis.findings.proofs import Proof
from analyze.analysis.findings.wording import Values, worded
from analyze.analysis.replay.work import StepWork, step_work
from analyze.analysis.scope import Scope, once_for_steps
from analyze.model.words import shortened

_LONGEST_NAME = 300  # characters in a sentence; the table has it whole
_WHERE = "[{is_most}mostly|the largest part][ in {op}][ of {module}][ at {line}]"

# The jobs that a cause applies to are those that pass all of its tests. Add these up to ask for more.
Jobs = tuple[Callable[[Scope], bool], ...]
ON_GPU: Jobs = (lambda scope: scope.launches.height > 0,)
LOOP: Jobs = (lambda scope: scope.workload.has_like_steps,)
SERVER: Jobs = (lambda scope: not scope.workload.has_like_steps,)
OWN_CODE: Jobs = (lambda scope: scope.workload.has_like_steps or not scope.linked.engine,)  # the user can change it


class Found(NamedTuple):
    """What a rule returns."""

    evidence: Values  # a name ends with its unit, as `wording` knows them. Times and counts are per step as a rule
    proofs: Sequence[Proof]  # where the evidence can be seen, best first
    action: Action
    rows: pl.DataFrame | None = None  # the launches or stalls that it is about, which give its place


Rule = Callable[[StepWork], Found | None]


class Cause(NamedTuple):
    code: str
    rule: Rule
    precedence: int  # of two fixes that save the same, that with the lower number is advised
    title: str  # a template for `wording`, of the evidence
    explanation: str  # another, which can also name the `{place}`
    jobs: Jobs
    is_always_listed: bool  # it matters for more than the step's time


def cause(
    precedence: int, title: str, explanation: str, jobs: Jobs = ON_GPU, is_always_listed: bool = False
) -> Callable[[Rule], Cause]:
    """Declares a cause, whose code is its rule's name. Two can share a code if no job gets both."""
    return lambda rule: Cause(rule.__name__, rule, precedence, title, explanation, jobs, is_always_listed)


def all_causes() -> list[Cause]:
    modules = (import_module(found.name) for found in iter_modules(causes.__path__, f"{causes.__name__}."))
    declared = {value for module in modules for value in vars(module).values() if isinstance(value, Cause)}
    return sorted(declared, key=lambda cause: (cause.precedence, cause.code))


def all_codes() -> list[str]:
    return sorted({cause.code for cause in all_causes()})


class Place(NamedTuple):
    op: str | None = None
    module: str | None = None  # with N for each index
    line: str | None = None
    share: float = 0  # of the time of the finding's launches or stalls

    @property
    def names(self) -> dict[str, str | None]:
        return {"op": self.op, "module": self.module, "line": self.line}


class Finding:
    def __init__(self, scope: Scope, cause: Cause, found: Found) -> None:
        self._scope, self.cause = scope, cause
        self.evidence, self.proofs, self.action, rows = found
        self._rows = None if rows is None else rows["op", "module_id", "line", "dur"]  # the rest can be freed

    @cached_property
    def place(self) -> Place:
        """The one that has most of the time."""
        if self._rows is None or self._rows.is_empty():
            return Place()
        keys = "op", self._scope.linked.module("generic_path").alias("module"), "line"
        places = self._rows.group_by(keys).agg(pl.col("dur").sum())
        op, module, line, time = places.sort("dur", "op", "module", "line", descending=True).row(0)
        return Place(op, module, line, time / (total(self._rows) or 1))

    def title(self) -> str:
        return self._worded(self.cause.title, self.evidence)

    def explanation(self) -> str:
        names = {key: shortened(name, _LONGEST_NAME) if name else None for key, name in self.place.names.items()}
        where = worded(_WHERE, {**names, "is_most": self.place.share > 1 / 2}) if any(names.values()) else None
        return self._worded(self.cause.explanation, {**self.evidence, "place": where})

    def advice(self) -> str:
        advice = self.action.advice
        setting = advice.settings.get(self._scope.linked.engine)
        return self._worded(advice.template, {**advice.values, "setting": setting})

    def _worded(self, template: str, values: Values) -> str:
        of_job = {"trains": self._scope.workload.trains, "has_engine": bool(self._scope.linked.engine)}
        return worded(template, {**of_job, **values})


@once_for_steps
def findings_of(scope: Scope) -> dict[str, Finding]:
    """By code, in order of precedence: all that apply to this job, however little they would save."""
    fitting = (cause for cause in all_causes() if scope.workload.runs and all(fits(scope) for fits in cause.jobs))
    return {cause.code: Finding(scope, cause, found) for cause in fitting if (found := cause.rule(step_work(scope)))}
