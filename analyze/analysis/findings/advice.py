"""The `findings` and `plan` tables of a trace, and where their evidence is."""

import polars as pl

from analyze.analysis.findings.advisor import Advisor
from analyze.analysis.findings.finding import findings_of, unclaimed_work
from analyze.analysis.findings.memory_advisor import MemoryAdvisor
from analyze.analysis.findings.proofs import Proof, first_shown, pointer
from analyze.analysis.lacks import lacks_of
from analyze.analysis.metrics.memory import shows_memory
from analyze.analysis.scope import Scope, once_for_steps
from analyze.report.model import Pointer


@once_for_steps
def _advisor(scope: Scope) -> MemoryAdvisor:
    outlook = None
    if shows_memory(scope):
        from analyze.analysis.memory.outlook import outlook_of

        outlook = outlook_of(scope)
    if lacks_of(scope).missing:
        return MemoryAdvisor(findings_of(scope), outlook)
    return Advisor(unclaimed_work(scope), findings_of(scope), outlook)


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
    has_findings = not lacks_of(scope).missing or scope.linked.header.ran_out_of_memory
    proofs = _listed(scope)[1] if has_findings else {}
    return {code: pointer(scope, proof) for code, proof in proofs.items() if proof}
