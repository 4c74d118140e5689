"""The `findings` and `plan` tables: what each fix saves in the replay, alone and in order."""

from collections.abc import Sequence
from functools import cached_property
from itertools import combinations
from typing import Any

import polars as pl

from analyze.analysis.common import LARGE_SHARE, LEAST_SHARE
from analyze.analysis.findings.finding import Finding, findings_of
from analyze.analysis.findings.places import Place
from analyze.analysis.findings.plan import PlannedFix, make_plan
from analyze.analysis.findings.proofs import Proof, first_shown, pointer
from analyze.analysis.lacks import lacks_of
from analyze.analysis.replay.changes import Change
from analyze.analysis.replay.model import Replays, StepModel, step_model
from analyze.analysis.scope import Scope, once_for_steps
from analyze.model.vocabulary import ESTIMATE, UPPER_BOUND
from analyze.report.model import Pointer

_NEGLIGIBLE = 0.005  # of the step; a fix that takes less time than this out of all work cannot matter
_OVERLAP = 0.25  # of the smaller saving; if two fixes together lose more, their savings do not add
_TEXTS = ("code", "title", "estimate", "evidence", "fix", "overlaps", *Place().names)
_SAVINGS = ("saving_ns", "saving_share", "saving_unprofiled_ns", "cost_ns")
_FINDINGS = dict.fromkeys(_TEXTS, pl.String) | dict.fromkeys(_SAVINGS, pl.Float64) | {"saving_bytes": pl.Int64}
_PLAN = (
    dict.fromkeys(("code", "title", "estimate", "pays_with"), pl.String)
    | dict.fromkeys(("step_ns", "saving_unprofiled_ns", "speedup", "cost_ns"), pl.Float64)
    | {"peak_bytes": pl.Int64}
)


class Advisor:
    def __init__(self, model: StepModel, findings: dict[str, Finding], made: Sequence[Change] = ()) -> None:
        """`made` are changes that the step has had already."""
        self._findings, self._made = findings, made
        self._traced_ns = model.traced_ns
        self._changes = {code: found.action.change for code, found in findings.items() if found.action.change}
        self.replays = Replays(model, [*made, *self._changes.values()])

    def step(self, codes: Sequence[str] = ()) -> float:
        """The unprofiled step after these fixes."""
        return self.replays.unprofiled([*self._made, *(self._changes[code] for code in codes)])

    def _saving(self, *codes: str) -> float:
        return max(self.step() - self.step(codes), 0)

    @cached_property
    def _candidates(self) -> dict[str, float]:
        """With the share of the step that each must save."""
        return {
            code: self._findings[code].action.least_share
            for code, change in self._changes.items()
            if self.replays.most_saved(change) > _NEGLIGIBLE * self.step()
        }

    @cached_property
    def _plan(self) -> list[PlannedFix]:
        unsure = {code for code, finding in self._findings.items() if finding.action.is_upper_bound}
        last = {code: least for code, least in self._candidates.items() if self._findings[code].cause.is_last_resort}
        others = {code: least for code, least in self._candidates.items() if code not in last}
        free = [code for code in others if self._findings[code].action.is_free]
        return make_plan(self.step, others, unsure, free) or make_plan(self.step, last, unsure)

    def plan_table(self) -> pl.DataFrame:
        rows, is_upper_bound = [], False
        for stage in self._plan:
            is_upper_bound |= self._findings[stage.code].action.is_upper_bound  # later steps rest on it
            rows.append(
                {
                    "code": stage.code,
                    "title": self._findings[stage.code].title(),
                    "step_ns": stage.step_ns,
                    "saving_unprofiled_ns": stage.saving_ns,
                    "speedup": self.step() / stage.step_ns if stage.step_ns else None,
                    "estimate": UPPER_BOUND if is_upper_bound else ESTIMATE,
                    "pays_with": ", ".join(stage.pays_with) or None,
                }
            )
        return pl.DataFrame(rows, schema=_PLAN)

    def findings_table(self) -> pl.DataFrame:
        """Those that pay alone or in the plan, and those that only explain."""
        planned = {stage.code for stage in self._plan}
        listed = [
            code
            for code, least in self._candidates.items()
            if code in planned
            or (not self._findings[code].cause.is_last_resort and self._saving(code) >= least * self.step() > 0)
        ]
        listed += [code for code in self._changes if self._findings[code].cause.is_always_listed and code not in listed]
        listed.sort(key=lambda code: (not self._leads(code), -self._saving(code)))
        overlapping = {frozenset(pair) for pair in combinations(listed, 2) if self._overlap(*pair)}
        as_traced = self.replays.traced() if listed else 0
        rows = []
        for code in listed:
            saving = min(max(as_traced - self.replays.traced([self._changes[code]]), 0), self._traced_ns)
            figures = {
                "estimate": UPPER_BOUND if self._findings[code].action.is_upper_bound else ESTIMATE,
                "saving_ns": saving,
                "saving_share": saving / (self._traced_ns or 1),
                "saving_unprofiled_ns": self._saving(code),
                "overlaps": ", ".join(other for other in listed if frozenset((code, other)) in overlapping) or None,
            }
            rows.append(self._described(code) | figures)
        rows += [self._described(code) for code in self._findings if code not in self._changes]
        return pl.DataFrame(rows, schema=_FINDINGS)

    def _leads(self, code: str) -> bool:
        """A costly switch that was left on, whose symptoms can seem to be worth more than it."""
        finding = self._findings[code]
        return (
            finding.action.is_free and finding.cause.is_always_listed and self._saving(code) > LARGE_SHARE * self.step()
        )

    def _overlap(self, one: str, other: str) -> bool:
        savings = self._saving(one), self._saving(other)
        if min(savings) < LEAST_SHARE * self.step():
            return False
        return sum(savings) - self._saving(one, other) > _OVERLAP * min(savings)

    def _described(self, code: str) -> dict[str, Any]:
        finding = self._findings[code]
        texts = {"code": code, "title": finding.title(), "evidence": finding.explanation(), "fix": finding.advice()}
        return finding.place.names | texts


@once_for_steps
def _advisor(scope: Scope) -> Advisor:
    return Advisor(step_model(scope), findings_of(scope))


@once_for_steps
def plan_table(scope: Scope) -> pl.DataFrame:
    return _advisor(scope).plan_table()


@once_for_steps
def _listed(scope: Scope) -> tuple[pl.DataFrame, dict[str, Proof | None]]:
    plan_table(scope)  # first, so that no two threads replay at once
    listed = _advisor(scope).findings_table()
    return listed, {code: first_shown(scope, findings_of(scope)[code].proofs) for code in listed["code"]}


def findings_table(scope: Scope) -> pl.DataFrame:
    listed, proofs = _listed(scope)
    return listed.with_columns(
        evidence_table=pl.Series([proof and proof.table for proof in proofs.values()], dtype=pl.String)
    )


def evidence_pointers(scope: Scope) -> dict[str, Pointer]:
    proofs = {} if lacks_of(scope).missing else _listed(scope)[1]
    return {code: pointer(scope, proof) for code, proof in proofs.items() if proof}
