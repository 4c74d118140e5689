"""What was predicted for the actions that were taken, beside what came of them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import polars as pl

from analyze.analysis.common import ratio
from analyze.analysis.compare.comparison import TracePair, change_of
from analyze.analysis.compare.peaks import hides_peak
from analyze.analysis.compare.sides import per_step
from analyze.analysis.compare.taken.actions import FIXED, OTHER, TAKEN, UNDONE, Deed, actions_between
from analyze.analysis.compare.taken.fixes import fixes_between
from analyze.analysis.compare.taken.habits import Habits
from analyze.analysis.compare.taken.likeness import are_one_model, change_of_work
from analyze.analysis.compare.yardstick import unprofiled_us
from analyze.analysis.scope import Scope
from analyze.model.vocabulary import UPPER_BOUND
from analyze.model.wishes import Wishes
from analyze.model.words import percent
from analyze.report.model import Report

_OTHER_WORK = 1.5  # times the FLOPs. Batches of random lengths differ by less; beyond it, the job is another
_PREDICTED = ("predicted_step_us", "predicted_low_us", "predicted_high_us", "predicted_gpu_us", "predicted_peak_bytes")
_MEASURED = ("measured_step_us", "is_measured_step_estimated", "measured_gpu_us", "measured_peak_bytes")


class Prediction(NamedTuple):
    values: dict[str, Any]  # of the summary of `whatif`
    is_upper_bound: bool
    doubts: list[str]  # whole sentences


class DeedsOutcome(NamedTuple):
    deeds: Sequence[Deed] = ()
    values: Mapping[str, Any] = dict.fromkeys((*_PREDICTED, *_MEASURED, "prediction_change"))
    obstacle: str | None = None  # why there is no prediction for the deeds
    prediction: Prediction | None = None
    change_of_work: float | None = None  # that the deeds do not explain

    @property
    def flags(self) -> str | None:
        """As `whatif` takes them."""
        flags = (
            f"--fix {deed.name}" if deed.status == FIXED else str(deed.applied)
            for deed in self.deeds
            if deed.status in (TAKEN, FIXED)
        )
        return " ".join(flags) or None

    def summary(self) -> dict[str, Any]:
        return {**self.values, "actions": self.flags, "no_prediction_reason": self.obstacle}

    def table(self) -> pl.DataFrame:
        rows = [(deed.what, deed.status, deed.evidence) for deed in self.deeds]
        return pl.DataFrame(rows, schema=dict.fromkeys(("action", "status", "evidence"), pl.String), orient="row")


def outcome_of(comparison: TracePair) -> DeedsOutcome:
    base, new = sides = comparison.sides
    if comparison.missing or not all(side.summary["devices"] and side.workload.has_like_steps for side in sides):
        return DeedsOutcome()
    if base.details.is_stored or new.details.is_stored:  # habits show only in the events
        return DeedsOutcome()
    if base.summary["workload"] != new.summary["workload"] or not base.workload.runs:
        return DeedsOutcome()
    before, after = (side.ask("compare.taken.habits:habits_of", Habits) for side in sides)
    if not are_one_model(sides, (before, after)):
        return DeedsOutcome()
    deeds = actions_between(before, after)
    if not (deeds := [*deeds, *fixes_between(sides, (before, after), deeds)]):
        return DeedsOutcome()
    other_work = change_of_work(sides, (before, after), deeds)
    if _is_another_job(other_work) and not all(side.summary["parameters"] for side in sides):
        return DeedsOutcome()  # many models have weights of the same shapes
    if obstacle := _obstacle(comparison, deeds, other_work):
        return DeedsOutcome(deeds, obstacle=obstacle)
    fixes = tuple(deed.name for deed in deeds if deed.status == FIXED)
    wishes = Wishes(fixes, actions=tuple(deed.applied for deed in deeds if deed.status == TAKEN))
    prediction = base.ask("compare.taken.outcome:predicted", Prediction, wishes)
    values = prediction.values | _measured(new, base)
    values["prediction_change"] = change_of(values["predicted_step_us"], values["measured_step_us"])
    return DeedsOutcome(deeds, values, None, prediction, other_work)


def _is_another_job(other_work: float | None) -> bool:
    return other_work is not None and not 1 / _OTHER_WORK < 1 + other_work < _OTHER_WORK


def _obstacle(comparison: TracePair, deeds: list[Deed], other_work: float | None) -> str | None:
    """A prediction for only some of what changed would be held against the effect of all of it."""
    base, new = (side.summary for side in comparison.sides)
    if undone := [deed.what for deed in deeds if deed.status == UNDONE]:
        return f"whatif cannot take {undone[0]} away. Swap the traces to see what it predicts for adding it."
    if other := [deed.what for deed in deeds if deed.status == OTHER]:
        return f"whatif cannot change {other[0]}."
    if base["device"] != new["device"] or (base["world_size"] or 1) != (new["world_size"] or 1):
        return "the traces are from different GPUs, or different numbers of them."
    if comparison.obstacle:
        return "the steps do not compare."
    if _is_another_job(other_work):
        return f"the work of a step changed by {percent(other_work, signed=True)} besides."
    return None


def _measured(new: Report, base: Report) -> dict[str, Any]:
    measured_us = unprofiled_us(new)
    busy_us = ratio(per_step(new, "gpu_busy_us"), new.details.steady_totals["devices"])
    step_us = measured_us or new.summary["estimated_step_us"]
    peak = None if hides_peak(new, base) else new.summary["peak_allocated_bytes"]
    figures = step_us, measured_us is None, busy_us and round(busy_us, 3), peak
    return dict(zip(_MEASURED, figures, strict=True))


def predicted(scope: Scope, wishes: Wishes) -> Prediction:
    from analyze.analysis.whatif.report import whatif_report  # a diff with no action never loads it

    report = whatif_report(scope, wishes, "")
    doubts = [warning.message for warning in report.warnings if warning.code == "no_effect"]
    return Prediction(
        {key: report.summary[key] for key in _PREDICTED}, report.summary["estimate"] == UPPER_BOUND, doubts
    )
