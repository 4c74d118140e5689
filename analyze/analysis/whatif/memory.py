"""The peak of memory before and after the changes of `whatif`, and its words."""

from typing import Any

from analyze.analysis.findings.actions import EXPANDABLE_SEGMENTS, memory_changes
from analyze.analysis.findings.fitting import judged
from analyze.analysis.memory.demand import replays_graphs
from analyze.analysis.memory.figures import batch_figure, largest_batch
from analyze.analysis.memory.outlook import Outlook, batch_size
from analyze.analysis.scope import Scope
from analyze.analysis.whatif.applied import Asked
from analyze.model.wishes import FACTORS
from analyze.model.words import size
from analyze.report.model import Figure

_KEYS = (
    *("baseline_peak_bytes", "predicted_peak_bytes", "memory_limit_bytes", "fits"),
    *("largest_batch_factor", "largest_batch"),
)


def peak_figures(scope: Scope, outlook: Outlook | None, asked: list[Asked]) -> dict[str, Any]:
    values: dict[str, Any] = dict.fromkeys(_KEYS)
    if outlook is None:
        return values
    values |= {"baseline_peak_bytes": outlook.peak(), "memory_limit_bytes": outlook.limit and outlook.limit.bytes}
    if any(item.hides_peak for item in asked):
        return values
    expandable = any(item.action.name == EXPANDABLE_SEGMENTS for item in asked)
    peak, fits = judged(outlook, [item.action for item in asked])
    # Of the traced batch, whichever was asked for.
    others = memory_changes((item.action for item in asked if item.action.name not in FACTORS), only_sure=True)
    factor = outlook.largest_factor(others, expandable)
    return values | {
        "predicted_peak_bytes": peak,
        "fits": fits if outlook.limit else None,
        "largest_batch_factor": factor,
        "largest_batch": largest_batch(batch_size(scope), factor),
    }


def peak_verdict(values: dict[str, Any]) -> str | None:
    """Only where the peak changes, or does not fit."""
    before, after, limit = (values[key] for key in _KEYS[:3])
    if after is None or (size(before) == size(after) and values["fits"] is not False):
        return None
    peak = (
        f"stay at {size(before)}" if size(before) == size(after) else f"go from {size(before)} to about {size(after)}"
    )
    if values["fits"] is None:
        return f"The peak would {peak}."
    if values["fits"]:
        return f"The peak would {peak}, which fits."
    fit = "does not fit in" if after > limit else "leaves the allocator too little of"
    return f"The peak would {peak}, which {fit} the {size(limit)} that the job can have."


def peak_headline(scope: Scope, outlook: Outlook | None, values: dict[str, Any]) -> list[Figure]:
    if outlook is None or values["predicted_peak_bytes"] is None:
        return []
    basis = "that the step that failed needed" if scope.linked.header.ran_out_of_memory else "allocated"
    detail = f"from {size(values['baseline_peak_bytes'])} {basis}"
    found = [Figure("Predicted peak", size(values["predicted_peak_bytes"]), detail)]
    if outlook.limit and (factor := values["largest_batch_factor"]) is not None:
        found.append(batch_figure(factor, batch_size(scope), outlook.limit, outlook.is_rough))
    return found


def peak_notes(scope: Scope, outlook: Outlook | None, asked: list[Asked]) -> list[str]:
    """Why there is no peak, where a change is about memory."""
    if not any(item.action.memory or item.hides_peak for item in asked):
        return []
    if outlook:
        hidden = [item.what for item in asked if item.hides_peak]
        return [
            f"The peak is unknown after {what}: the trace does not show each layer's activations." for what in hidden
        ]
    if not scope.linked.memory["device"].count():
        return ["The peak is unknown: record with `capture`, or with profile_memory=True."]
    if replays_graphs(scope):
        return ["The peak is unknown: CUDA graphs keep their activations in a pool. Record the job without them."]
    return ["The peak is predicted only for a loop whose steps are alike, and whose events have the allocator's total."]
