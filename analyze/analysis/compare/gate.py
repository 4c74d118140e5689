"""Fail a CI job when a figure got worse by too much."""

from analyze.analysis.compare.figures import HIGHER_IS_BETTER, JUDGED
from analyze.model.errors import AnalyzeError
from analyze.model.words import percent
from analyze.report.model import Report


def gate_failure(diff: Report, limit: float, figure: str | None) -> str | None:
    """Why the gate fails, if it does. It judges the measured change, whatever the noise."""
    name = figure or JUDGED[diff.summary["basis"]]
    figures = diff.frame("figures")
    before, after = figures.filter(figure=name).select("base_value", "new_value").row(0)
    if before is None or after is None:
        raise AnalyzeError(f"{diff.title}: {name} is unknown in a trace, so it cannot be gated. Change --fail-on.")
    worse = before - after if name in HIGHER_IS_BETTER else after - before
    if worse <= limit * before:
        return None
    by = f"by {percent(worse / before)}" if before else "from 0"
    return f"{name} got worse {by}, more than the allowed {percent(limit)}."
