"""The rows of `findings` and `plan`, with what each fix saves or costs in the replay."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from analyze.analysis.common import LARGE_SHARE, LEAST_SHARE
from analyze.analysis.findings.actions import Action
from analyze.analysis.findings.compiling import blocked_graphs
from analyze.analysis.findings.finding import Finding
from analyze.analysis.findings.fixes import Fixes
from analyze.analysis.findings.memory_advisor import MemoryAdvisor
from analyze.analysis.findings.obstacles import model_syncs
from analyze.analysis.findings.plan import PlannedFix
from analyze.analysis.findings.predictions import batch_factor_of
from analyze.analysis.metrics.limits import limit_step_ns
from analyze.analysis.metrics.utilization import utilization
from analyze.analysis.replay.model import step_model
from analyze.analysis.replay.work import StepWork
from analyze.costs.hardware import Hardware
from analyze.model.vocabulary import ESTIMATE, UPPER_BOUND
from analyze.model.words import sentences

if TYPE_CHECKING:
    from analyze.analysis.memory.outlook import Outlook

_NEGLIGIBLE = 0.005  # of the step; a fix that takes less time than this out of all work cannot matter
_OVERLAP = 0.25  # of the smaller saving; if two fixes together lose more, their savings do not add


class Advisor(MemoryAdvisor):
    def __init__(
        self,
        work: StepWork,
        findings: dict[str, Finding],
        outlook: "Outlook | None",
        made: Sequence[Action] = (),
        target: Hardware | None = None,
    ) -> None:
        super().__init__(findings, outlook, made)
        self._work, self._hardware = work, target or utilization(work.scope).hardware
        self._fixes = Fixes(work, findings, made)
        self._actions, self.predictions = self._fixes.actions, self._fixes.predictions

    def _cost(self, code: str) -> float | None:
        return max(self._fixes.time([code]) - self._fixes.time(), 0) if code in self._actions else None

    def _cost_rank(self, code: str) -> float:
        """In steps of what could be measured. A fix of unknown cost comes last."""
        cost = self._cost(code)
        return float("inf") if cost is None else cost // (LEAST_SHARE * self._fixes.time() or 1)

    @cached_property
    def _worthwhile(self) -> list[str]:
        """Fixes for time that might matter."""
        return [
            code
            for code, action in self._actions.items()
            if not self._findings[code].cause.is_of_memory
            and self.predictions.most_saved(action) > _NEGLIGIBLE * self._fixes.time()
        ]

    @cached_property
    def _candidates(self) -> list[str]:
        """One that takes memory needs it to spare."""
        fitting = self.fitting
        return [
            code
            for code in self._worthwhile
            if (fitting.saving(code) or 0) >= 0 or (fitting.fits() and fitting.fits([code]))
        ]

    @cached_property
    def _for_time(self) -> list[PlannedFix]:
        """After what makes the job fit. Two fixes can each fit and not both, and then the later one goes."""
        enough = self._ways_to_fit[0]
        left = [code for code in self._candidates if code not in enough]
        while self.fitting.fits(enough):
            stages = self._fixes.fastest(left, enough)
            codes = [stage.code for stage in stages]
            too_much = (code for count, code in enumerate(codes, 1) if not self.fitting.fits([*enough, *codes[:count]]))
            if (code := next(too_much, None)) is None:
                return stages
            left.remove(code)
        return []

    def _planned(self) -> list[str]:
        return [*self._ways_to_fit[0], *(stage.code for stage in self._for_time)]

    def _stage(self, codes: list[str]) -> dict[str, Any]:
        code, actions = codes[-1], self._fixes.chosen(codes)
        before, after = self._fixes.time(codes[:-1]), self._fixes.time(codes)
        pays_with = next((stage.pays_with for stage in self._for_time if stage.code == code), ())
        low, high = self.predictions.likely_range(actions)
        step, has_limit = self.predictions.step(actions), limit_step_ns(self._work.scope) is not None
        return {
            "step_ns": step,
            "step_low_ns": low,
            "step_high_ns": high,
            "batch_factor": batch_factor_of(actions),
            "saving_unprofiled_ns": before - after,
            "speedup": self._fixes.time() / after if after else None,
            "pays_with": ", ".join(pays_with) or None,
            "cost_ns": max(after - before, 0) if code in self._ways_to_fit[0] and code in self._actions else None,
            "limit_step_ns": min(self.predictions.limit(actions, self._hardware), step) if has_limit else None,
            "obstacles": self._obstacles(codes) if codes == self._planned() else None,
        }

    def _obstacles(self, codes: list[str]) -> str | None:
        """Only of what would gain much."""
        actions, now = self._fixes.chosen(codes), self._fixes.time(codes)
        step, said = self.predictions.step(actions), []
        blocked = blocked_graphs(self._work)
        if blocked and self.predictions.step([*actions, blocked[0]]) < (1 - LARGE_SHARE) * step:
            lifts_waits = model_syncs(self._work).height and any(one.change and one.change.unblocked for one in actions)
            said += [blocked[1], *(["Record again once those are gone."] if lifts_waits else [])]
        for code in self._worthwhile:
            if not self.fitting.fits([*codes, code]) and self._fixes.time([*codes, code]) < (1 - LARGE_SHARE) * now:
                said.append(f"There is too little memory for {self._actions[code].spelling or code}.")
        return sentences(*said) or None

    def _saving_time(self) -> list[str]:
        """Those that pay alone or in the plan, and those that only explain."""
        planned, findings, actions = self._planned(), self._findings, self._actions
        alone = (
            code
            for code in self._candidates
            if not (findings[code].cause.is_last_resort or actions[code].stands_in_for)
        )
        listed = [
            code
            for code in alone
            if code in planned or self._fixes.saving(code) >= actions[code].least_share * self._fixes.time() > 0
        ]
        listed += [code for code in self._candidates if code in planned and code not in listed]
        of_time = [code for code, finding in findings.items() if not finding.cause.is_of_memory and code not in listed]
        listed += [code for code in of_time if code in actions and findings[code].cause.is_always_listed]
        listed.sort(key=lambda code: (not self._leads(code), -self._fixes.saving(code)))
        return [*listed, *(code for code in of_time if code not in actions)]

    def _figures(self, code: str, of_time: list[str]) -> dict[str, Any]:
        if code not in self._actions:
            return {}
        action, traced_ns = self._actions[code], step_model(self._work.scope).traced_ns
        credited = [self._actions[other] for other in self._fixes.credited(code)]
        before = self.predictions.traced(credited) if credited else self._as_traced
        saving = min(max(before - self.predictions.traced([*credited, action]) / action.batch_factor, 0), traced_ns)
        others = (other for other in of_time if other != code and other in self._actions)
        return {
            "estimate": UPPER_BOUND if action.is_upper_bound else ESTIMATE,
            "saving_ns": saving,
            "saving_share": saving / (traced_ns or 1),
            "saving_unprofiled_ns": self._fixes.saving(code),
            "overlaps": ", ".join(other for other in others if self._overlap(code, other)) or None,
            "cost_ns": self._cost(code) if self._findings[code].cause.is_of_memory or code not in of_time else None,
        }

    @cached_property
    def _as_traced(self) -> float:
        return self.predictions.traced()

    def _leads(self, code: str) -> bool:
        """A costly switch that was left on, whose symptoms can seem to be worth more than it."""
        finding = self._findings[code]
        return (
            finding.action.is_free
            and finding.cause.is_always_listed
            and self._fixes.saving(code) > LARGE_SHARE * self._fixes.time()
        )

    def _overlap(self, one: str, other: str) -> bool:
        savings = self._fixes.saving(one), self._fixes.saving(other)
        if min(savings) < LEAST_SHARE * self._fixes.time():
            return False
        return sum(savings) - self._fixes.saving(one, other) > _OVERLAP * min(savings)
