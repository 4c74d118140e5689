"""What each fix saves or costs in the replay, alone and in order."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from analyze.analysis.common import LARGE_SHARE, LEAST_SHARE
from analyze.analysis.findings.actions import Action
from analyze.analysis.findings.compiling import blocked_graphs
from analyze.analysis.findings.finding import Finding
from analyze.analysis.findings.memory_advisor import MemoryAdvisor
from analyze.analysis.findings.obstacles import model_syncs
from analyze.analysis.findings.plan import Candidate, PlannedFix, make_plan, shortened
from analyze.analysis.findings.predictions import SLOW, Predictions, batch_factor_of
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
    """A fix that changes the batch is judged by throughput: by the time that it takes for the samples of a step."""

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
        self._actions = {code: found.action for code, found in findings.items() if found.action.change}
        self.predictions = Predictions(work, [*made, *self._actions.values()])

    def _chosen(self, codes: Sequence[str]) -> list[Action]:
        return [*self._made, *(self._actions[code] for code in codes if code in self._actions)]

    def _time(self, codes: Sequence[str] = (), lean: int = 0) -> float:
        """For as many samples as a step has before these fixes."""
        actions = self._chosen(codes)
        return self.predictions.step(actions, lean) * batch_factor_of(self._made) / batch_factor_of(actions)

    def _saving(self, *codes: str) -> float:
        credited = [other for code in codes for other in self._credited(code) if other not in codes]
        return max(self._time(credited) - self._time([*credited, *codes]), 0)

    def _credited(self, code: str) -> list[str]:
        """What must come before it, and the large faults that it would cure by the way. They keep their own gain."""
        own = self._actions.get(code)
        return [
            other
            for other, action in self._actions.items()
            if own and (action.name == own.needs or (action.name in own.includes and self._is_large(other)))
        ]

    def _is_large(self, code: str) -> bool:
        """By the GPU's time, since another limit can hide it in the step."""
        before, after = (self.predictions.gpu_busy(self._chosen(codes)) for codes in ([], [code]))
        return after < (1 - LARGE_SHARE) * before

    def _cost(self, code: str) -> float | None:
        return max(self._time([code]) - self._time(), 0) if code in self._actions else None

    def _cost_rank(self, code: str) -> float:
        """In steps of what could be measured. A fix of unknown cost comes last."""
        cost = self._cost(code)
        return float("inf") if cost is None else cost // (LEAST_SHARE * self._time() or 1)

    @cached_property
    def _worthwhile(self) -> list[str]:
        """Fixes for time that might matter."""
        return [
            code
            for code, action in self._actions.items()
            if not self._findings[code].cause.is_of_memory
            and self.predictions.most_saved(action) > _NEGLIGIBLE * self._time()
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
            stages = self._fastest(left, enough)
            codes = [stage.code for stage in stages]
            too_much = (code for count, code in enumerate(codes, 1) if not self.fitting.fits([*enough, *codes[:count]]))
            if (code := next(too_much, None)) is None:
                return stages
            left.remove(code)
        return []

    def _fastest(self, codes: list[str], done: list[str]) -> list[PlannedFix]:
        """A substitute is planned only where it ends faster than what it stands in for.

        A larger batch comes after all else, since it changes the training and would hide any fault of fixed cost.
        """
        larger = [code for code in codes if self._actions[code].batch_factor != 1]
        codes = [code for code in codes if code not in larger]
        last = [code for code in codes if self._findings[code].cause.is_last_resort]
        substitutes = [code for code in codes if self._actions[code].stands_in_for]
        usual = [code for code in codes if code not in (*last, *substitutes)]
        plan = self._plan(usual, done)
        for substitute in substitutes:
            replaced = [code for code in usual if self._actions[code].name == self._actions[substitute].stands_in_for]
            planned = [*done, *(stage.code for stage in plan)]
            swapped = [substitute, *(code for code in planned if code not in replaced)]
            if self._time(swapped) < (1 - LEAST_SHARE) * self._time(planned):
                plan = self._plan([code for code in codes if code not in (*last, *replaced)], done)
        plan += self._plan(larger, [*done, *(stage.code for stage in plan)])
        return shortened(plan) or self._plan(last, done)

    def _plan(self, codes: list[str], done: list[str]) -> list[PlannedFix]:
        by_action: dict[str, str] = {}  # of two causes with one action, the first has it
        for code in codes:
            action = self._actions[code]
            by_action.setdefault(action.name if action.edits and action.spelling else code, code)
        candidates = {
            code: Candidate(
                action.least_share, action.is_upper_bound, action.is_free, by_action.get(action.follows or "")
            )
            for code, action in self._actions.items()
            if code in by_action.values()
        }

        def time(more: Sequence[str], lean: int = 0) -> float:
            ready = (code for code in more if all(one in more or one not in candidates for one in self._credited(code)))
            return self._time([*done, *ready], lean)

        plan = make_plan(time, candidates, lambda more: time(more, SLOW))
        # What gains nothing at its turn needs no row, if a later row does it by the way.
        included = {other for stage in plan for other in self._credited(stage.code)}
        needed = {self._actions[stage.code].needs for stage in plan}
        idle = [stage.code for stage in plan if stage.pays_with and stage.code in included]
        idle = [code for code in idle if self._actions[code].name not in needed]
        return self._plan([code for code in codes if code not in idle], done) if idle else plan

    def _planned(self) -> list[str]:
        return [*self._ways_to_fit[0], *(stage.code for stage in self._for_time)]

    def _stage(self, codes: list[str]) -> dict[str, Any]:
        before, after, code, actions = self._time(codes[:-1]), self._time(codes), codes[-1], self._chosen(codes)
        pays_with = next((stage.pays_with for stage in self._for_time if stage.code == code), ())
        low, high = self.predictions.likely_range(actions)
        step, has_limit = self.predictions.step(actions), limit_step_ns(self._work.scope) is not None
        return {
            "step_ns": step,
            "step_low_ns": low,
            "step_high_ns": high,
            "batch_factor": batch_factor_of(actions),
            "saving_unprofiled_ns": before - after,
            "speedup": self._time() / after if after else None,
            "pays_with": ", ".join(pays_with) or None,
            "cost_ns": max(after - before, 0) if code in self._ways_to_fit[0] and code in self._actions else None,
            "limit_step_ns": min(self.predictions.limit(actions, self._hardware), step) if has_limit else None,
            "obstacles": self._obstacles(codes) if codes == self._planned() else None,
        }

    def _obstacles(self, codes: list[str]) -> str | None:
        """Only of what would gain much."""
        actions, now = self._chosen(codes), self._time(codes)
        step, said = self.predictions.step(actions), []
        blocked = blocked_graphs(self._work)
        if blocked and self.predictions.step([*actions, blocked[0]]) < (1 - LARGE_SHARE) * step:
            lifts_waits = model_syncs(self._work).height and any(one.change and one.change.unblocked for one in actions)
            said += [blocked[1], *(["Record again once those are gone."] if lifts_waits else [])]
        for code in self._worthwhile:
            if not self.fitting.fits([*codes, code]) and self._time([*codes, code]) < (1 - LARGE_SHARE) * now:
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
            if code in planned or self._saving(code) >= actions[code].least_share * self._time() > 0
        ]
        listed += [code for code in self._candidates if code in planned and code not in listed]
        of_time = [code for code, finding in findings.items() if not finding.cause.is_of_memory and code not in listed]
        listed += [code for code in of_time if code in actions and findings[code].cause.is_always_listed]
        listed.sort(key=lambda code: (not self._leads(code), -self._saving(code)))
        return [*listed, *(code for code in of_time if code not in actions)]

    def _figures(self, code: str, of_time: list[str]) -> dict[str, Any]:
        if code not in self._actions:
            return {}
        action, traced_ns = self._actions[code], step_model(self._work.scope).traced_ns
        credited = [self._actions[other] for other in self._credited(code)]
        before = self.predictions.traced(credited) if credited else self._as_traced
        saving = min(max(before - self.predictions.traced([*credited, action]) / action.batch_factor, 0), traced_ns)
        others = (other for other in of_time if other != code and other in self._actions)
        return {
            "estimate": UPPER_BOUND if action.is_upper_bound else ESTIMATE,
            "saving_ns": saving,
            "saving_share": saving / (traced_ns or 1),
            "saving_unprofiled_ns": self._saving(code),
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
            and self._saving(code) > LARGE_SHARE * self._time()
        )

    def _overlap(self, one: str, other: str) -> bool:
        savings = self._saving(one), self._saving(other)
        if min(savings) < LEAST_SHARE * self._time():
            return False
        return sum(savings) - self._saving(one, other) > _OVERLAP * min(savings)
