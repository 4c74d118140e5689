"""The actions that were taken and their prediction, for people."""

from collections.abc import Callable

from analyze.analysis.compare.comparison import TracePair, change_of
from analyze.analysis.compare.taken.actions import FIXED, OTHER, TAKEN, UNDONE
from analyze.analysis.compare.taken.outcome import DeedsOutcome
from analyze.model.words import duration, duration_range, percent, sentences, size
from analyze.report.model import Figure

_NOTABLE_WORK = 0.1  # of a step's; less is within a prediction's own error
_LEADS = {TAKEN: "Taken", FIXED: "Fixed", UNDONE: "Undone", OTHER: "Changed"}


def outcome_sentence(outcome: DeedsOutcome) -> str | None:
    if not outcome.deeds:
        return None
    listed = {lead: [deed.what for deed in outcome.deeds if deed.status == status] for status, lead in _LEADS.items()}
    done = sentences(*(f"{lead}: {', '.join(names)}." for lead, names in listed.items() if names))
    if outcome.obstacle:
        return f"{done} There is no prediction: {outcome.obstacle}"
    values, work = outcome.values, outcome.change_of_work or 0
    took = "an estimated " if values["is_measured_step_estimated"] else ""
    return sentences(
        f"{done} For that, whatif predicts an unprofiled step of {_predicted_step(outcome)}, and the new one is "
        f"{took}{duration(values['measured_step_us'])}.",
        f"A step's work changed by {percent(work, signed=True)} besides." if abs(work) > _NOTABLE_WORK else None,
    )


def _predicted_step(outcome: DeedsOutcome) -> str:
    at_best = "at best " if outcome.prediction and outcome.prediction.is_upper_bound else ""
    return f"{at_best}{duration(outcome.values['predicted_step_us'])}"


def outcome_headline(outcome: DeedsOutcome) -> list[Figure]:
    values, figures = outcome.values, []
    shown: dict[str, tuple[str, Callable[[float | None], str]]] = {
        "step_us": ("Predicted step", duration),
        "gpu_us": ("Predicted GPU time", duration),
        "peak_bytes": ("Predicted peak", size),
    }
    for name, (label, text) in shown.items():
        predicted, measured = values[f"predicted_{name}"], values[f"measured_{name}"]
        if predicted is None:
            continue
        value, lead, how = text(predicted), "", "measured"
        if name == "step_us":
            value, low, high = _predicted_step(outcome), values["predicted_low_us"], values["predicted_high_us"]
            lead = f"likely {duration_range(low, high)}; " if low and high else ""
            how = "estimated from the new trace" if values["is_measured_step_estimated"] else how
        came = f"{how} {text(measured)} ({percent(change_of(predicted, measured), signed=True)})"
        figures.append(Figure(label, value, lead + ("not in the new trace" if measured is None else came)))
    return figures


def outcome_notes(outcome: DeedsOutcome, comparison: TracePair) -> list[str]:
    if not outcome.prediction:
        return []
    base, new = comparison.sides
    notes = [f"The prediction is that of `whatif` on the base, with {outcome.flags}.", *outcome.prediction.doubts]
    if not (base.summary["unprofiled_step_us"] and new.summary["unprofiled_step_us"]):
        notes.append(
            "An unprofiled step that `capture` did not measure is an estimate, and adds its error to the prediction's."
        )
    elif base.details.unprofiled_after_profiler != new.details.unprofiled_after_profiler:
        notes.append(
            "One unprofiled step was timed after the profiler had run, which the prediction does not allow for."
        )
    return notes
