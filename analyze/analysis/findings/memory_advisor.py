"""The rows of `findings` and `plan`, as far as memory decides them. `Advisor` adds time."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import polars as pl

from analyze.analysis.findings.actions import Action
from analyze.analysis.findings.finding import Finding
from analyze.analysis.findings.fitting import Fitting
from analyze.analysis.findings.places import Place
from analyze.model.vocabulary import ESTIMATE, UPPER_BOUND
from analyze.model.words import sentences

if TYPE_CHECKING:
    from analyze.analysis.memory.outlook import Outlook

_TEXTS = ("code", "title", "estimate", "evidence", "fix", "overlaps", *Place().names)
_TIMES = ("saving_ns", "saving_share", "saving_unprofiled_ns", "cost_ns")
_FINDINGS = dict.fromkeys(_TEXTS, pl.String) | dict.fromkeys(_TIMES, pl.Float64) | {"saving_bytes": pl.Int64}
_PLAN = {
    **dict.fromkeys(("code", "title", "estimate", "pays_with", "action", "fix", "risk", "obstacles"), pl.String),
    **dict.fromkeys(("step_ns", "saving_unprofiled_ns", "speedup", "cost_ns"), pl.Float64),
    **dict.fromkeys(("step_low_ns", "step_high_ns", "batch_factor", "limit_step_ns"), pl.Float64),
    "peak_bytes": pl.Int64,
}


class MemoryAdvisor:
    """All that can be advised where no step was finished, and so nothing can be timed."""

    def __init__(self, findings: dict[str, Finding], outlook: "Outlook | None", made: Sequence[Action] = ()) -> None:
        """`made` are actions that the job has had already."""
        self._findings, self._made = findings, made
        self.fitting = Fitting(outlook, findings, made)

    def plan_table(self) -> pl.DataFrame:
        codes, rows, is_upper_bound = self._planned(), [], False
        for count, code in enumerate(codes, 1):
            finding, earlier = self._findings[code], (self._findings[one].action for one in codes[: count - 1])
            is_upper_bound |= finding.action.is_upper_bound  # later steps rest on it
            row = {
                "code": code,
                "title": finding.title(),
                "action": finding.action.spelling,
                "fix": finding.advice([action.name for action in (*self._made, *earlier)]),
                "risk": finding.risk(),
                "peak_bytes": self.fitting.peak(codes[:count]),
            }
            rows.append(row | {"estimate": UPPER_BOUND if is_upper_bound else ESTIMATE} | self._stage(codes[:count]))
        return pl.DataFrame(rows, schema=_PLAN)

    def findings_table(self) -> pl.DataFrame:
        """First what ends the job and what makes it fit, then what saves time, and last what only saves memory."""
        findings, (enough, helping), of_time = self._findings, self._ways_to_fit, self._saving_time()
        leading = [code for code, finding in findings.items() if finding.leads]
        of_memory = [
            code for code, finding in findings.items() if finding.cause.is_of_memory and finding.cause.is_always_listed
        ]
        if not self.fitting.has_failed:
            worthwhile = filter(self.fitting.is_worthwhile, findings)
            of_memory += sorted(worthwhile, key=lambda code: -(self.fitting.saving(code) or 0))
        listed = dict.fromkeys([*leading, *enough, *helping, *of_time, *of_memory])
        rows = [self._described(code) | self._figures(code, of_time) for code in listed]
        return pl.DataFrame(rows, schema=_FINDINGS)

    @cached_property
    def _ways_to_fit(self) -> tuple[list[str], list[str]]:
        return self.fitting.ways_to_fit(self._cost_rank) if self.fitting.has_failed else ([], [])

    def _planned(self) -> list[str]:
        return self._ways_to_fit[0]

    def _described(self, code: str) -> dict[str, Any]:
        finding = self._findings[code]
        texts = {"code": code, "title": finding.title(), "evidence": finding.explanation(), "fix": finding.advice()}
        enough, helping = self._ways_to_fit
        ways = enough or (helping[:1] if self.fitting.fits() else [])  # it only seems to fit where the limit is unknown
        if code == "out_of_memory" and ways:
            texts["fix"] = sentences(*(self._findings[way].advice() for way in ways))
        saving = self.fitting.saving(code)
        return finding.place.names | texts | {"saving_bytes": saving, "estimate": None if saving is None else ESTIMATE}

    # The rest is about time, which is unknown here.

    def _cost_rank(self, _code: str) -> float:
        return 0

    def _saving_time(self) -> list[str]:
        return []

    def _stage(self, _codes: list[str]) -> dict[str, Any]:
        return {}

    def _figures(self, _code: str, _of_time: list[str]) -> dict[str, Any]:
        return {}
