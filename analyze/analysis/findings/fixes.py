"""The findings' fixes by their codes: what each saves, and which of them to plan."""

from collections.abc import Mapping, Sequence

from analyze.analysis.common import LARGE_SHARE, LEAST_SHARE
from analyze.analysis.findings.actions import Action
from analyze.analysis.findings.finding import Finding
from analyze.analysis.findings.plan import Candidate, PlannedFix, make_plan, shortened
from analyze.analysis.findings.predictions import SLOW, Predictions, batch_factor_of
from analyze.analysis.replay.work import StepWork


class Fixes:
    """A fix that changes the batch is judged by throughput: by the time that it takes for the samples of a step."""

    def __init__(self, work: StepWork, findings: Mapping[str, Finding], made: Sequence[Action]) -> None:
        """`made` are actions that the job has had already."""
        self._findings, self._made = findings, made
        self.actions = {code: found.action for code, found in findings.items() if found.action.change}
        self.predictions = Predictions(work, [*made, *self.actions.values()])

    def chosen(self, codes: Sequence[str]) -> list[Action]:
        return [*self._made, *(self.actions[code] for code in codes if code in self.actions)]

    def time(self, codes: Sequence[str] = (), lean: int = 0) -> float:
        """For as many samples as a step has before these fixes."""
        actions = self.chosen(codes)
        return self.predictions.step(actions, lean) * batch_factor_of(self._made) / batch_factor_of(actions)

    def saving(self, *codes: str) -> float:
        credited = [other for code in codes for other in self.credited(code) if other not in codes]
        return max(self.time(credited) - self.time([*credited, *codes]), 0)

    def credited(self, code: str) -> list[str]:
        """What must come before it, and the large faults that it would cure by the way. They keep their own gain."""
        own = self.actions.get(code)
        return [
            other
            for other, action in self.actions.items()
            if own and (action.name == own.needs or (action.name in own.includes and self._is_large(other)))
        ]

    def _is_large(self, code: str) -> bool:
        """By the GPU's time, since another limit can hide it in the step."""
        before, after = (self.predictions.gpu_busy(self.chosen(codes)) for codes in ([], [code]))
        return after < (1 - LARGE_SHARE) * before

    def fastest(self, codes: list[str], done: list[str]) -> list[PlannedFix]:
        """A substitute is planned only where it ends faster than what it stands in for.

        A larger batch comes after all else, since it changes the training and would hide any fault of fixed cost.
        """
        larger = [code for code in codes if self.actions[code].batch_factor != 1]
        last = [code for code in codes if self._findings[code].cause.is_last_resort]
        substitutes = [code for code in codes if self.actions[code].stands_in_for]
        usual = [code for code in codes if code not in (*larger, *last, *substitutes)]
        plan = self._plan(usual, done)
        for substitute in substitutes:
            replaced = [code for code in usual if self.actions[code].name == self.actions[substitute].stands_in_for]
            planned = [*done, *(stage.code for stage in plan)]
            swapped = [substitute, *(code for code in planned if code not in replaced)]
            if self.time(swapped) < (1 - LEAST_SHARE) * self.time(planned):
                plan = self._plan([substitute, *(code for code in usual if code not in replaced)], done)
        plan += self._plan(larger, [*done, *(stage.code for stage in plan)])
        return shortened(plan) or self._plan(last, done)

    def _plan(self, codes: list[str], done: list[str]) -> list[PlannedFix]:
        candidates = self._candidates(codes)

        def time(more: Sequence[str], lean: int = 0) -> float:
            ready = (code for code in more if all(one in more or one not in candidates for one in self.credited(code)))
            return self.time([*done, *ready], lean)

        plan = make_plan(time, candidates, lambda more: time(more, SLOW))
        # What gains nothing at its turn needs no row, if a later row does it by the way.
        included = {other for stage in plan for other in self.credited(stage.code)}
        needed = {self.actions[stage.code].needs for stage in plan}
        idle = [stage.code for stage in plan if stage.pays_with and stage.code in included]
        idle = [code for code in idle if self.actions[code].name not in needed]
        return self._plan([code for code in codes if code not in idle], done) if idle else plan

    def _candidates(self, codes: list[str]) -> dict[str, Candidate]:
        """Of two causes with one action, the first has it."""
        by_action: dict[str | None, str] = {}
        for code in codes:
            action = self.actions[code]
            by_action.setdefault(action.name if action.edits and action.spelling else code, code)
        return {
            code: Candidate(action.least_share, action.is_upper_bound, action.is_free, by_action.get(action.follows))
            for code, action in self.actions.items()
            if code in by_action.values()
        }
