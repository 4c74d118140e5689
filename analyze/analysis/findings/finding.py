"""A cause, and what its rule finds in one trace."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from importlib import import_module
from pkgutil import iter_modules
from typing import NamedTuple

import polars as pl

from analyze.analysis.findings import causes
from analyze.analysis.findings.actions import Action
from analyze.analysis.findings.job import job_of, job_values
from analyze.analysis.findings.places import Place, place_of, placing_columns
from analyze.analysis.findings.proofs import Proof
from analyze.analysis.findings.wording import Values, worded
from analyze.analysis.lacks import lacks_of
from analyze.analysis.metrics.memory import shows_memory
from analyze.analysis.replay.changes import Change
from analyze.analysis.replay.work import Claim, StepWork, step_work
from analyze.analysis.scope import Scope, once_for_steps
from analyze.known.actions import RISK_VALUES, risk_of

_PLACE = "[{is_most}mostly|the largest part][ in {op} of {module}| in {op}| in {module}][ at {line}]"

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
    action: Action | None  # None for a cause that only claims: it is no finding, but explains what it encloses
    rows: pl.DataFrame | None = None  # the launches or stalls that it is about, which give its place
    claim: Claim | None = None
    leads: bool = False  # it ends the job, so it comes before all that only slows it
    saved_bytes: int | None = None  # for a fix that frees memory which is no part of the allocated peak
    leaves: Change | None = None  # of the GPU's work, for later rules to explain; by default, what its action leaves


Rule = Callable[[StepWork], Found | None]


class Cause(NamedTuple):
    code: str
    rule: Rule
    precedence: int  # the lower number claims first, and is advised where two fixes save the same
    title: str  # a template for `wording`, of the evidence
    explanation: str  # another, which can also name the `{place}`, or without its op `{where}`
    jobs: Jobs
    is_always_listed: bool = False  # it matters for more than the step's time
    is_last_resort: bool = False  # it is advised only if nothing else is
    is_of_memory: bool = False  # its fix is for memory, so it needs no whole step, and may cost time


def cause(precedence: int, title: str, explanation: str, jobs: Jobs = ON_GPU, **flags: bool) -> Callable[[Rule], Cause]:
    """Declares a cause, whose code is its rule's name. Of two that share a code, the first that holds is taken."""
    return lambda rule: Cause(rule.__name__, rule, precedence, title, explanation, jobs, **flags)


def all_causes(with_memory: bool = True) -> list[Cause]:
    packages = [causes, import_module(f"{causes.__name__}.memory")] if with_memory else [causes]
    found = (one for package in packages for one in iter_modules(package.__path__, f"{package.__name__}."))
    modules = (import_module(one.name) for one in found if not one.ispkg)
    values = (value for module in modules for value in vars(module).values())
    listed = (item for value in values for item in (value if isinstance(value, list) else [value]))
    declared = dict.fromkeys(item for item in listed if isinstance(item, Cause))
    return sorted(declared, key=lambda cause: cause.precedence)


def all_codes() -> list[str]:
    return sorted({cause.code for cause in all_causes()})


class Finding:
    def __init__(self, scope: Scope, cause: Cause, found: Found, action: Action) -> None:
        self._scope, self.cause, self.action = scope, cause, action
        self.evidence, self.proofs = found.evidence, found.proofs
        self.leads, self.saved_bytes = found.leads, found.saved_bytes
        self._rows = None if found.rows is None else placing_columns(found.rows)  # the rest can be freed

    @cached_property
    def place(self) -> Place:
        return Place() if self._rows is None else place_of(self._scope, self._rows)

    def title(self) -> str:
        return self._worded(self.cause.title, self.evidence)

    def explanation(self) -> str:
        """It names an exact line that has most of the time, even if its template has no place."""
        names, is_most = self.place.names, self.place.share > 1 / 2
        place, where = (
            worded(_PLACE, {**known, "is_most": is_most}) if any(known.values()) else None
            for known in (names, names | {"op": None})
        )
        template = self.cause.explanation
        if "{place}" not in template and "{where}" not in template and is_most and self._scope.linked.has_exact_lines:
            template += "[ Most of it is at {line}.]"
        return self._worded(template, {**self.evidence, "place": place, "where": where, "line": self.place.line})

    def advice(self, after: Collection[str] | None = None) -> str:
        """In a plan it comes `after` some actions, and leaves out the alternatives that the plan has weighed."""
        advice, frameworks = self.action.advice, job_of(self._scope).frameworks
        own = next((name for name in frameworks if name in advice.settings), None)
        # An engine's loop is not the user's, so what is advised without a framework does not apply to it.
        setting = None if own is None and self._scope.linked.engine else advice.settings.get(own)
        values = {**advice.values, "after_compile": "compile" in (after or ()), "outside_plan": after is None}
        return self._worded(advice.template, {**values, "setting": setting and self._worded(setting, values)})

    def risk(self) -> str | None:
        risk = risk_of(self.action.name)
        return (risk and self._worded(risk, RISK_VALUES | self.action.advice.values)) or None

    def _worded(self, template: str, values: Values) -> str:
        return worded(template, {**job_values(self._scope), **values})


def findings_of(scope: Scope) -> dict[str, Finding]:
    """By code, in order of precedence: all that apply to this job, however little they would save."""
    return _diagnosis(scope)[0]


def unclaimed_work(scope: Scope) -> StepWork:
    return _diagnosis(scope)[1]


@once_for_steps
def _diagnosis(scope: Scope) -> tuple[dict[str, Finding], StepWork]:
    """Each rule sees only what those before it have not claimed."""
    findings: dict[str, Finding] = {}
    work, applying = step_work(scope), all_causes(shows_memory(scope)) if scope.workload.runs else []
    for cause in (cause for cause in applying if cause.is_of_memory or not lacks_of(scope).missing):
        if cause.code not in findings and all(fits(scope) for fits in cause.jobs) and (found := cause.rule(work)):
            if not cause.is_of_memory:
                work = work.after(found.leaves or (found.action and found.action.change), found.claim)
            if found.action:
                findings[cause.code] = Finding(scope, cause, found, found.action)
    return findings, work
