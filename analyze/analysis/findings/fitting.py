"""What fixes do to the peak of memory: whether the job then fits, and which of them make a job fit that did not."""

from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import TYPE_CHECKING

from analyze.analysis.findings.actions import EXPANDABLE_SEGMENTS, Action, memory_changes
from analyze.analysis.findings.finding import Finding

if TYPE_CHECKING:
    from analyze.analysis.memory.outlook import Outlook

# Of the peak. A smaller saving is not worth a change to the job, unless memory is short.
_WORTH_A_CHANGE, _WORTH_A_CHANGE_IF_TIGHT = 0.1, 0.02
_LEAST_BYTES = 256 << 20  # no GPU is full for less


class Fitting:
    """Without an outlook, peaks are unknown and nothing is ruled out."""

    def __init__(self, outlook: "Outlook | None", findings: Mapping[str, Finding], made: Sequence[Action] = ()) -> None:
        """`made` are actions that the job has had already."""
        self._outlook, self._findings, self._made = outlook, findings, made
        self._known: dict[tuple[str, ...], tuple[int | None, bool]] = {}

    def peak(self, codes: Sequence[str] = ()) -> int | None:
        return self._after(codes)[0]

    def fits(self, codes: Sequence[str] = ()) -> bool:
        return self._after(codes)[1]

    def saving(self, code: str) -> int | None:
        """None for a fix whose effect on memory we do not predict."""
        finding, before, after = self._findings[code], self.peak(), self.peak([code])
        if finding.saved_bytes is not None or not finding.action.memory or before is None or after is None:
            return finding.saved_bytes
        return before - after

    def is_worthwhile(self, code: str) -> bool:
        saving, peak = self.saving(code), self.peak()
        if not (self._outlook and saving and peak) or self._findings[code].action.is_peak_rough:
            return False
        if self._outlook.is_tight:
            return saving >= _WORTH_A_CHANGE_IF_TIGHT * peak or (not self.fits() and self.fits([code]))
        return saving >= max(_WORTH_A_CHANGE * peak, _LEAST_BYTES)

    @property
    def has_failed(self) -> bool:
        """The job as it stands does not fit, whether or not we know what would."""
        return not self.fits() or bool(self._outlook and self._outlook.failure and self._outlook.is_least)

    def ways_to_fit(self, cost: Callable[[str], float]) -> tuple[list[str], list[str]]:
        """For a job that does not fit: the cheapest fixes that are enough together, and the others that help.

        Of those others, the ones that are enough alone come first. Fixes that cost the same go by their precedence.
        """
        ranked = sorted(self._findings, key=cost)
        helping = [code for code in ranked if self.is_worthwhile(code)]
        # One that saves nothing alone can lower the peak that another leaves.
        usable = [code for code in ranked if code in helping or self._findings[code].cause.is_of_memory]
        enough = next((usable[:count] for count in range(len(usable) + 1) if self.fits(usable[:count])), [])
        for code in reversed(enough):
            if self.fits(without := [other for other in enough if other != code]):
                enough = without
        if any(self._findings[code].cause.is_always_listed for code in enough):
            return enough, []  # it is a fault, such as a leak, which any other fix would only put off
        is_large = (
            (self.fits([code]) and not self.fits()) or (self.saving(code) or 0) >= _WORTH_A_CHANGE * (self.peak() or 0)
            for code in helping
        )
        others = [code for code in compress(helping, is_large) if code not in enough]
        return enough, sorted(others, key=lambda code: not self.fits([code]))

    def _after(self, codes: Sequence[str]) -> tuple[int | None, bool]:
        if self._outlook is None:
            return None, True
        key = tuple(code for code in self._findings if code in codes and _affects_memory(self._findings[code].action))
        if key not in self._known:
            actions = [*self._made, *(self._findings[code].action for code in key)]
            self._known[key] = judged(self._outlook, actions)
        return self._known[key]


def judged(outlook: "Outlook", actions: Sequence[Action]) -> tuple[int, bool]:
    """The peak after these, and whether it is sure to fit."""
    changes, sure = memory_changes(actions), memory_changes(actions, only_sure=True)
    peak, fits = outlook.judge(sure, any(one.name == EXPANDABLE_SEGMENTS for one in actions))
    # A graph's pool serves nothing else, so the job needs room beyond its peak.
    if outlook.limit and any(one.name == "cuda_graphs" for one in actions):
        fits &= not outlook.limit.is_nearly_taken(peak)
    return peak if changes == sure else outlook.peak(changes), fits


def _affects_memory(action: Action) -> bool:
    return action.memory is not None or action.name in (EXPANDABLE_SEGMENTS, "cuda_graphs")
