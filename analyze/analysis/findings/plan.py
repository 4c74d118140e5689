"""The order of fixes that gains most."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

from analyze.analysis.common import LEAST_SHARE

Step = Callable[[Sequence[str]], float]  # the step's time after these fixes
_UNSURE_WEIGHT = 0.5  # an upper bound counts for this much of its gain, so that sure fixes come first
_SAME_GAIN = 0.002  # of the step; gains that differ by less are a tie, which the earlier code wins


class PlannedFix(NamedTuple):
    code: str
    step_ns: float  # after this fix and those before it
    saving_ns: float
    pays_with: tuple[str, ...] = ()  # the fixes after it, without which it gains too little


def make_plan(
    step: Step, least_shares: Mapping[str, float], unsure: Collection[str] = (), free: Sequence[str] = ()
) -> list[PlannedFix]:
    """Takes the fix, or the pair, that gains most for each fix. `least_shares` has what each must gain, by code.

    Those that are `free` go first if they pay, since they can distort what every other fix seems to gain.
    """
    stages: list[PlannedFix] = []
    for code in free:
        done = [stage.code for stage in stages]
        if (saving := step(done) - step([*done, code])) > least_shares[code] * step(done):
            stages.append(PlannedFix(code, step([*done, code]), saving))
    while group := _Choice(step, least_shares, unsure, [stage.code for stage in stages]).best():
        for index, code in enumerate(group):
            done = [stage.code for stage in stages]
            before, after = step(done), step([*done, code])
            pays_alone = before - after >= LEAST_SHARE * before
            stages.append(PlannedFix(code, after, before - after, () if pays_alone else tuple(group[index + 1 :])))
    return stages


class _Choice:
    """Of what to do next."""

    def __init__(self, step: Step, least_shares: Mapping[str, float], unsure: Collection[str], done: list[str]) -> None:
        self._step, self._least_shares, self._unsure, self._done = step, least_shares, unsure, done
        self._now = step(done)
        self._left = [code for code in least_shares if code not in done]

    def best(self) -> list[str]:
        best: list[str] = []
        # Nothing can gain more than all together, and mostly that spares the search for pairs.
        most = self._gain(self._left) if self._left else 0
        for size in (1, 2):
            for group in map(list, combinations(self._left, size)):
                if most / size > self._rate(best) and self._beats(group, best) and self._all_count(group):
                    best = group
        best = best or self._larger_group()
        return sorted(best, key=lambda code: -self._gain([code]))

    def _gain(self, group: list[str]) -> float:
        return self._now - self._step([*self._done, *group])

    def _rate(self, group: list[str]) -> float:
        weight = _UNSURE_WEIGHT if any(code in self._unsure for code in group) else 1
        return weight * self._gain(group) / len(group) if group else 0

    def _beats(self, group: list[str], best: list[str]) -> bool:
        return self._rate(group) > self._rate(best) + _SAME_GAIN * self._now

    def _counts(self, code: str, group: list[str]) -> bool:
        """The group would gain notably less without it."""
        without = self._step([*self._done, *(other for other in group if other != code)])
        return without - self._step([*self._done, *group]) > self._least_shares[code] * without

    def _all_count(self, group: list[str]) -> bool:
        return all(self._counts(code, group) for code in group)

    def _larger_group(self) -> list[str]:
        """Three or more limits can be equally near. What is left of all fixes, once the idle ones are dropped."""
        group = list(self._left)
        while idle := [code for code in reversed(group) if not self._counts(code, group)]:
            group.remove(idle[0])
        return group
