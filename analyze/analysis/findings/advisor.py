"""What each fix saves or costs in the replay, alone and in order."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from analyze.analysis.common import LARGE_SHARE, LEAST_SHARE
from analyze.analysis.findings.actions import Action
from analyze.analysis.findings.finding import Finding
from analyze.analysis.findings.memory_advisor import MemoryAdvisor
from analyze.analysis.findings.plan import PlannedFix, make_plan
from analyze.analysis.replay.changes import Change
from analyze.analysis.replay.model import Replays, StepModel
from analyze.model.vocabulary import ESTIMATE, UPPER_BOUND

if TYPE_CHECKING:
    from analyze.analysis.memory.outlook import Outlook

_NEGLIGIBLE = 0.005  # of the step; a fix that takes less time than this out of all work cannot matter
_OVERLAP = 0.25  # of the smaller saving; if two fixes together lose more, their savings do not add


class Advisor(MemoryAdvisor):
    def __init__(
        self, model: StepModel, findings: dict[str, Finding], outlook: "Outlook | None", made: Sequence[Action] = ()
    ) -> None:
        super().__init__(findings, outlook, made)
        self._made = [action.change for action in made if action.change]
        self._traced_ns = model.traced_ns
        self._changes: dict[str, Change] = {
            code: found.action.change for code, found in findings.items() if found.action.change
        }
        self.replays = Replays(model, [*self._made, *self._changes.values()])

    def step(self, codes: Sequence[str] = ()) -> float:
        """The unprofiled step after these fixes."""
        return self.replays.unprofiled([*self._made, *(self._changes[code] for code in codes if code in self._changes)])

    def _saving(self, *codes: str) -> float:
        return max(self.step() - self.step(codes), 0)

    def _cost(self, code: str) -> float | None:
        return max(self.step([code]) - self.step(), 0) if code in self._changes else None

    def _cost_rank(self, code: str) -> float:
        """In steps of what could be measured. A fix of unknown cost comes last."""
        cost = self._cost(code)
        return float("inf") if cost is None else cost // (LEAST_SHARE * self.step() or 1)

    @cached_property
    def _candidates(self) -> dict[str, float]:
        """Fixes for time, with the share of the step that each must save. One that takes memory needs it to spare."""
        fitting = self.fitting
        return {
            code: self._findings[code].action.least_share
            for code, change in self._changes.items()
            if not self._findings[code].cause.is_of_memory
            and self.replays.most_saved(change) > _NEGLIGIBLE * self.step()
            and ((fitting.saving(code) or 0) >= 0 or (fitting.fits() and fitting.fits([code])))
        }

    @cached_property
    def _for_time(self) -> list[PlannedFix]:
        """After what makes the job fit. Two fixes can each fit and not both, and then the later one goes."""
        enough = self._ways_to_fit[0]
        left = {code: least for code, least in self._candidates.items() if code not in enough}
        while self.fitting.fits(enough):
            stages = self._fastest(left, enough)
            codes = [stage.code for stage in stages]
            too_much = (code for count, code in enumerate(codes, 1) if not self.fitting.fits([*enough, *codes[:count]]))
            if (code := next(too_much, None)) is None:
                return stages
            del left[code]
        return []

    def _fastest(self, candidates: dict[str, float], done: list[str]) -> list[PlannedFix]:
        def step(codes: Sequence[str]) -> float:
            return self.step([*done, *codes])

        unsure = {code for code, finding in self._findings.items() if finding.action.is_upper_bound}
        last = {code: least for code, least in candidates.items() if self._findings[code].cause.is_last_resort}
        others = {code: least for code, least in candidates.items() if code not in last}
        free = [code for code in others if self._findings[code].action.is_free]
        return make_plan(step, others, unsure, free) or make_plan(step, last, unsure)

    def _planned(self) -> list[str]:
        return [*self._ways_to_fit[0], *(stage.code for stage in self._for_time)]

    def _stage(self, codes: list[str]) -> dict[str, Any]:
        before, after, code = self.step(codes[:-1]), self.step(codes), codes[-1]
        pays_with = next((stage.pays_with for stage in self._for_time if stage.code == code), ())
        return {
            "step_ns": after,
            "saving_unprofiled_ns": before - after,
            "speedup": self.step() / after if after else None,
            "pays_with": ", ".join(pays_with) or None,
            "cost_ns": max(after - before, 0) if code in self._ways_to_fit[0] and code in self._changes else None,
        }

    def _saving_time(self) -> list[str]:
        """Those that pay alone or in the plan, and those that only explain."""
        planned, findings = self._planned(), self._findings
        listed = [
            code
            for code, least in self._candidates.items()
            if code in planned
            or (not findings[code].cause.is_last_resort and self._saving(code) >= least * self.step() > 0)
        ]
        of_time = [code for code, finding in findings.items() if not finding.cause.is_of_memory and code not in listed]
        listed += [code for code in of_time if code in self._changes and findings[code].cause.is_always_listed]
        listed.sort(key=lambda code: (not self._leads(code), -self._saving(code)))
        return [*listed, *(code for code in of_time if code not in self._changes)]

    def _figures(self, code: str, of_time: list[str]) -> dict[str, Any]:
        if code not in self._changes:
            return {}
        finding = self._findings[code]
        saving = min(max(self._as_traced - self.replays.traced([self._changes[code]]), 0), self._traced_ns)
        others = (other for other in of_time if other != code and other in self._changes)
        return {
            "estimate": UPPER_BOUND if finding.action.is_upper_bound else ESTIMATE,
            "saving_ns": saving,
            "saving_share": saving / (self._traced_ns or 1),
            "saving_unprofiled_ns": self._saving(code),
            "overlaps": ", ".join(other for other in others if self._overlap(code, other)) or None,
            "cost_ns": self._cost(code) if finding.cause.is_of_memory or code not in of_time else None,
        }

    @cached_property
    def _as_traced(self) -> float:
        return self.replays.traced()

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
