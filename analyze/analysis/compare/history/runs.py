"""What a history keeps of each run, and their order."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timezone

from analyze.report.model import Report, Table

_KEPT_TABLES = ("steps", "iterations")
_SHORT_COMMIT = 7  # as git abbreviates one


@dataclass(frozen=True)
class RecordedRun:
    name: str  # short, and unlike any other run's
    trace: str
    report: Report | None  # only its summary and `_KEPT_TABLES`; None if it could not be read
    reopen: Callable[[], Report]  # the whole report, which only the runs beside a shift need
    error: str | None = None
    label: str | None = None
    is_dirty: bool = False

    @property
    def time(self) -> datetime | None:
        with contextlib.suppress(ValueError, OverflowError):
            time = datetime.fromisoformat((self.report and self.report.summary["recorded_at"]) or "")
            return time.replace(tzinfo=time.tzinfo or timezone.utc).astimezone(timezone.utc)
        return None

    @property
    def commit(self) -> str | None:
        """With git's mark for a checkout that had changes."""
        commit = self.report and self.report.summary["commit"]
        return f"{commit[:_SHORT_COMMIT]}{'-dirty' if self.is_dirty else ''}" if commit else None


def run_of(report: Report, reopen: Callable[[], Report]) -> RecordedRun:
    """It lets go of the trace, so that memory hardly grows with the number of runs."""
    tables = {one: Table(report.table(one).schema, report.frame(one).clone) for one in _KEPT_TABLES}
    kept = Report("trace", report.title, "", [], [], report.summary, report.warnings, tables, details=report.details)
    facts = dict(report.frame("facts").rows())
    return RecordedRun(report.title, report.title, kept, reopen, label=facts.get("label"), is_dirty="is_dirty" in facts)


def in_date_order(runs: list[RecordedRun]) -> list[RecordedRun]:
    """Where the order given goes against the dates, it says nothing of the runs without one.

    Those are then taken as the oldest, but one that cannot be read as the newest, so that no gate passes over it.
    """
    dated = [run for run in runs if run.time]
    ordered = sorted(dated, key=lambda run: run.time or datetime.min)
    if all(one is other for one, other in zip(dated, ordered, strict=True)):
        return runs
    return [*(run for run in runs if run.report and not run.time), *ordered, *(run for run in runs if not run.report)]
