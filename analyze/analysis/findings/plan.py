"""Which fixes are worth making, and in what order.

The choice is greedy. Pairs and larger groups are tried too, since one limit can hide what a fix for another would gain.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

from analyze.analysis.common import LEAST_SHARE

Step = Callable[[Sequence[str]], float]  # the time for a traced step's samples, after these fixes
_UNSURE_WEIGHT = 0.5  # an upper bound counts for this much of its gain, so that sure fixes come first
_SAME_GAIN = 0.002  # of the step; gains that differ by less are a tie, which the earlier code wins
_USUAL_ERROR = 0.5  # of the way to the end of a prediction's range
# Of the step. No prediction is usually better than the first, and a gain of the second is seen however rough it is.
_LEAST_ERROR, _MOST_ERROR = 0.05, 0.1
_MOST_ROWS = 5  # after so many changes, a new trace says more than this one can
_SECOND_GUESS = 0.25  # of the step; an upper bound that rests on another persuades no one unless it is this large


class Candidate(NamedTuple):
    least_share: float = LEAST_SHARE  # of the step, that it must gain
    is_unsure: bool = False  # its gain is an upper bound
    is_free: bool = False  # it goes first if it pays, since it can distort what every other fix seems to gain
    follows: str | None = None  # if both are planned, it comes after that one


class PlannedFix(NamedTuple):
    code: str
    pays_with: tuple[str, ...] = ()  # the fixes after it, without which it gains too little


def make_plan(step: Step, candidates: Mapping[str, Candidate], slowest: Step | None = None) -> list[PlannedFix]:
    """`slowest` is the step if each fix does as little as it well may."""
    planner = _Planner(step, slowest or step, candidates)
    free = planner.free_ones()
    chosen = list(free)
    while group := planner.next_group(chosen):
        chosen += group
    # A later fix can do all that an earlier one did, as compiling does for the layout.
    for code in reversed(chosen[len(free) :]):
        least_share = max(candidates[code].least_share, _LEAST_ERROR)
        if len(chosen) > len(free) + 1 and not planner.counts(code, chosen, least_share):
            chosen.remove(code)
    return planner.in_order(free, [code for code in chosen if code not in free])


def shortened(plan: list[PlannedFix]) -> list[PlannedFix]:
    """Its first rows, without any that would pay only with those that are cut off."""
    kept = plan[:_MOST_ROWS]
    while cut := [fix for fix in kept if not set(fix.pays_with) <= {one.code for one in kept}]:
        kept = kept[: kept.index(cut[0])]
    return kept or plan


class _Planner:
    def __init__(self, step: Step, slowest: Step, candidates: Mapping[str, Candidate]) -> None:
        self._step, self._slowest, self._candidates = step, slowest, candidates

    def free_ones(self) -> list[str]:
        done: list[str] = []
        for code, candidate in self._candidates.items():
            if candidate.is_free and self.counts(code, [*done, code], candidate.least_share):
                done.append(code)
        return done

    def counts(self, code: str, codes: Sequence[str], least_share: float) -> bool:
        """These would gain notably less without it."""
        without = self._step([other for other in codes if other != code])
        return without - self._step(codes) > least_share * without

    def next_group(self, done: list[str]) -> list[str]:
        """The fix, or the pair, that gains most for each fix. It must gain more than the error of the step so far."""
        left, now = [code for code in self._candidates if code not in done], self._step(done)
        if not (left and now):
            return []
        error = _USUAL_ERROR * (1 - now / max(self._slowest(done), now))
        error = min(max(error, _LEAST_ERROR), _MOST_ERROR) if done else 0
        best: list[str] = []
        for size in (1, 2):
            for group in map(list, combinations(left, size)):
                if now / size <= self._rate(done, best):  # no such group can gain more
                    break
                is_better = self._rate(done, group) > self._rate(done, best) + _SAME_GAIN * now
                if is_better and self._pays(done, group, error):
                    best = group
        return best or self._larger_group(done, left, error)

    def _larger_group(self, done: list[str], left: list[str], error: float) -> list[str]:
        """Three or more limits can be equally near. What is left of all fixes, once the idle ones are dropped."""
        group = list(left) if len(left) > 2 else []
        while idle := [code for code in group if not self._counts_in(done, group, code, error)]:
            group.remove(idle[-1])
        return group if self._pays(done, group, error) else []

    def _counts_in(self, done: list[str], group: list[str], code: str, error: float) -> bool:
        candidate, unsure = self._candidates[code], sum(self._candidates[one].is_unsure for one in (*done, *group))
        least_share = _SECOND_GUESS if candidate.is_unsure and unsure > 1 else candidate.least_share
        return self.counts(code, [*done, *group], max(least_share, error))

    def _pays(self, done: list[str], group: list[str], error: float) -> bool:
        """Each of them counts, and even at their worst they leave the step no slower."""
        if not all(self._counts_in(done, group, code, error) for code in group):
            return False
        return self._is_safe(done, group)

    def _is_safe(self, done: list[str], group: list[str]) -> bool:
        return self._slowest([*done, *group]) <= self._slowest(done) * (1 + _SAME_GAIN)

    def _rate(self, done: list[str], group: list[str]) -> float:
        weight = _UNSURE_WEIGHT if any(self._candidates[code].is_unsure for code in group) else 1
        return weight * (self._step(done) - self._step([*done, *group])) / len(group) if group else 0

    def in_order(self, free: list[str], others: list[str]) -> list[PlannedFix]:
        done, left = list(free), list(others)
        while left:
            ready = [code for code in left if self._candidates[code].follows not in left]
            done.append(max(ready, key=lambda code: self._promise(done, code, left)))
            left.remove(done[-1])
        return [PlannedFix(code, self._pays_with(done[:place], done[place:])) for place, code in enumerate(done)]

    def _promise(self, done: list[str], code: str, left: list[str]) -> tuple[float, float]:
        """Its gain with the best fix that could come next, and then alone, in steps of what counts as a tie."""
        others = [one for one in left if one != code and self._candidates[one].follows not in set(left) - {code}]
        alone, tie = self._rate(done, [code]), _SAME_GAIN * self._step(done) or 1
        return max([alone, *(self._rate(done, [code, other]) for other in others)]) // tie, alone // tie

    def _pays_with(self, done: list[str], rest: list[str]) -> tuple[str, ...]:
        """The fewest of the later fixes with which the first of `rest` is a sure gain."""
        for count in range(1, len(rest)):
            group = rest[:count]
            if self._is_safe(done, group) and self.counts(rest[0], [*done, *group], LEAST_SHARE):
                return tuple(rest[1:count])
        return tuple(rest[1:])
