"""The findings in the plan's order and in words, for every format."""

from dataclasses import dataclass
from typing import Any

from analyze.model.fitted import RUN_TO_RUN
from analyze.model.vocabulary import UPPER_BOUND
from analyze.model.words import duration, sentences
from analyze.render.plan import pays_only_with, step_before_fixes
from analyze.report.model import Report

_NEXT_TO_NOTHING = 0.005  # of the step; less would be printed as 0%


@dataclass(frozen=True)
class ShownFinding:
    place: int | None  # in the plan; None for an alternative to its fixes, or a finding that only explains
    code: str
    title: str
    saving: str
    evidence: str
    fix: str
    evidence_table: str | None


def advice_of(report: Report) -> list[ShownFinding]:
    if report.kind != "trace" or not report.is_whole or report.summary["missing"]:
        return []
    stages = {row["code"]: row | {"place": place} for place, row in enumerate(report.frame("plan").rows(named=True), 1)}
    step_us = step_before_fixes(report)
    found = [_advice(row, stages.get(row["code"]), step_us) for row in report.frame("findings").rows(named=True)]
    return sorted(found, key=lambda advice: advice.place or len(stages) + 1)


def _advice(finding: dict[str, Any], stage: dict[str, Any] | None, step_us: float) -> ShownFinding:
    return ShownFinding(
        place=stage["place"] if stage else None,
        code=finding["code"],
        title=finding["title"],
        saving=_saving(finding, stage, step_us),
        evidence=sentences(finding["evidence"], finding["overlaps"] and f"Overlaps {finding['overlaps']}."),
        fix=finding["fix"],
        evidence_table=finding["evidence_table"],
    )


def _saving(finding: dict[str, Any], stage: dict[str, Any] | None, step_us: float) -> str:
    """Of this fix alone, without the profiler."""
    alone = finding["saving_unprofiled_us"]
    if alone is None:
        return "no saving to predict"
    share = alone / step_us if step_us else 0
    if share >= _NEXT_TO_NOTHING:
        how_sure = "up to" if finding["estimate"] == UPPER_BOUND else "about"
        text = f"{how_sure} {duration(alone)} a step alone ({share:.0%})"
        # One that saves too little to plan is listed for another reason.
        return text if stage or share < RUN_TO_RUN else f"{text}; an alternative to the plan's fixes"
    if not stage:
        return "next to nothing alone"
    when = pays_only_with(stage["pays_with"]) if stage["pays_with"] else "pays after the fixes above"
    return f"next to nothing alone; {when}"
