"""The findings in the plan's order and in words, for every format."""

from itertools import takewhile
from typing import Any

from msgspec import Struct

from analyze.model.fitted import RUN_TO_RUN
from analyze.model.vocabulary import UPPER_BOUND
from analyze.model.words import duration, sentences, size
from analyze.render.plan import names_in_plan, pays_only_with, step_before_fixes
from analyze.report.model import Report

_NEXT_TO_NOTHING = 0.005  # of the step; less would be printed as 0%
_NOTABLE_BYTES = 0.02  # of the peak; what a fix for time does to memory is not worth a mention below that
_ALARMS = ("out_of_memory", "memory_growth")  # the job dies of them, so no speed-up matters more


class ShownFinding(Struct, frozen=True):
    place: int | None  # in the plan; None for an alternative to its fixes, or a finding that only explains
    code: str
    title: str
    saving: str
    evidence: str
    fix: str
    evidence_table: str | None

    @property
    def is_alarm(self) -> bool:
        return self.code in _ALARMS


def advice_of(report: Report) -> list[ShownFinding]:
    if report.kind != "trace" or not report.is_whole:
        return []
    names, planned = names_in_plan(report), enumerate(report.frame("plan").rows(named=True), 1)
    stages: dict[str, dict[str, Any]] = {row["code"]: row | {"place": place, "names": names} for place, row in planned}
    step_us, peak, has_died = (
        step_before_fixes(report),
        report.summary["peak_allocated_bytes"],
        report.summary["ran_out_of_memory"],
    )
    findings = report.frame("findings").rows(named=True)
    leading = {row["code"] for row in takewhile(lambda row: row["code"] in _ALARMS, findings)}

    def order(row: dict[str, Any]) -> tuple[bool, bool, int]:
        """Alarms, then for a job that died the ways to make it fit, each in the plan's order."""
        place = stages[row["code"]]["place"] if row["code"] in stages else len(stages) + 1
        if row["code"] in leading:
            return False, False, 0
        return True, not (has_died and _is_for_memory(row)), place

    return [_advice(row, stages.get(row["code"]), step_us or 0, peak or 0) for row in sorted(findings, key=order)]


def _is_for_memory(finding: dict[str, Any]) -> bool:
    return finding["cost_us"] is not None or (finding["saving_unprofiled_us"] is None and bool(finding["saving_bytes"]))


def _advice(finding: dict[str, Any], stage: dict[str, Any] | None, step_us: float, peak_bytes: int) -> ShownFinding:
    return ShownFinding(
        place=stage["place"] if stage else None,
        code=finding["code"],
        title=finding["title"],
        saving=_outcome(finding, stage, step_us, peak_bytes),
        evidence=sentences(finding["evidence"], finding["overlaps"] and f"Overlaps {finding['overlaps']}."),
        fix=finding["fix"],
        evidence_table=finding["evidence_table"],
    )


def _outcome(finding: dict[str, Any], stage: dict[str, Any] | None, step_us: float, peak_bytes: int) -> str:
    """What this fix alone does to the step and the peak. Empty for an alarm with no figure."""
    saved, cost_us = finding["saving_bytes"] or 0, finding["cost_us"]
    of_peak = f"about {size(abs(saved))} {'less' if saved > 0 else 'more'} at the peak" if saved else None
    if finding["code"] in _ALARMS and not saved:
        return ""
    if not _is_for_memory(finding) or (finding["saving_unprofiled_us"] or 0) > _NEXT_TO_NOTHING * step_us:
        of_time = _saving(finding, stage, step_us)
        return f"{of_time}; {of_peak}" if abs(saved) > _NOTABLE_BYTES * peak_bytes else of_time
    if cost_us is None:
        cost = "its cost in time is unknown"
    else:
        share = f" ({cost_us / step_us:.0%})" if step_us and cost_us >= _NEXT_TO_NOTHING * step_us else ""
        cost = f"costs about {duration(cost_us)} a step{share}" if cost_us > 0 else "costs no time"
    return "; ".join(filter(None, (of_peak, cost)))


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
    when = pays_only_with(stage["pays_with"], stage["names"]) if stage["pays_with"] else "pays after the fixes above"
    return f"next to nothing alone; {when}"
