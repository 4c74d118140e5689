"""Assemble the report of `whatif`."""

import difflib
from typing import Any

import polars as pl

from analyze.analysis.common import ratio
from analyze.analysis.findings.actions import EXPANDABLE_SEGMENTS
from analyze.analysis.findings.advisor import Advisor
from analyze.analysis.findings.finding import all_codes, unclaimed_work
from analyze.analysis.findings.predictions import Predictions, batch_factor_of
from analyze.analysis.lacks import lacks_of
from analyze.analysis.memory.outlook import Outlook, outlook_of
from analyze.analysis.metrics.utilization import utilization
from analyze.analysis.replay.changes import Change
from analyze.analysis.replay.model import step_model
from analyze.analysis.replay.path_tables import Paths
from analyze.analysis.replay.work import StepWork, step_work
from analyze.analysis.scope import Scope
from analyze.analysis.whatif.applied import Asked, asked_actions, only
from analyze.analysis.whatif.device import named_device, on_device, why_not_timed_on
from analyze.analysis.whatif.figures import figures, headline, limit, notes, verdict
from analyze.analysis.whatif.memory import peak_figures, peak_headline, peak_notes, peak_verdict
from analyze.analysis.whatif.selection import known_names, rescaled
from analyze.costs.hardware import Hardware
from analyze.model.errors import AnalyzeError
from analyze.model.notices import Notice, notice
from analyze.model.vocabulary import ESTIMATE, ROUGH, UPPER_BOUND
from analyze.model.wishes import Rescaling, Wishes
from analyze.model.words import UNKNOWN, counted, percent, sentences
from analyze.report.model import Figure, Report, empty_report, in_us, summary_of, tables_of
from analyze.report.schema import no_such

_CHANGES = (
    dict.fromkeys(("what", "effect"), pl.String)
    | dict.fromkeys(("launches_per_step", "touched_gpu_ns", "touched_host_ns", "saving_unprofiled_ns"), pl.Float64)
    | {"saving_bytes": pl.Int64}
)


def check_wishes(wishes: Wishes) -> Hardware | None:
    """What can be checked before a trace is read. Returns the GPU that is asked for."""
    for code in wishes.fixes:
        if code not in all_codes():
            raise AnalyzeError(f"--fix: {no_such('fix', code, all_codes())}")
    return None if wishes.device is None else named_device(wishes.device)


def whatif_report(scope: Scope, wishes: Wishes, title: str) -> Report:
    target, scope, lacks = check_wishes(wishes), scope.steady, lacks_of(scope)
    if lacks.missing:
        return _untimed(scope, wishes, target, title, lacks.missing)
    if reason := target and why_not_timed_on(scope, target):
        return _untimed(scope, wishes, target, title, reason)
    model, work = step_model(scope), unclaimed_work(scope)
    asked, findings = asked_actions(step_work(scope), wishes)
    asked += [_rescaling(step_work(scope), wish) for wish in wishes.rescalings]
    if target:
        effect = f"Kernels are scaled to the peaks of the {target.name}."
        action = only(Change())._replace(edits=(on_device(scope, target),))
        asked.append(Asked(f"--device {target.name}", action, effect, "No GPU work."))
    actions, outlook = [item.action for item in asked], outlook_of(scope, target)
    shown = None if any(item.hides_peak for item in asked) else outlook
    advice = Advisor(work, findings, shown, actions, target)
    predictions = advice.predictions
    path = Paths(scope, predictions.changes(actions)).after_changes(predictions.step(actions))
    change_table, unused = _change_table(predictions, shown, asked)

    is_upper_bound = any(action.change and action.is_upper_bound for action in actions)
    values = figures(scope, predictions, actions, target) | {
        "trace": title,
        "missing": None,
        "changes": " ".join(item.what for item in asked) or None,
        "replayed_step_us": in_us(model.replayed_ns),
        "estimate": ROUGH if target else UPPER_BOUND if is_upper_bound else ESTIMATE,
        "baseline_limit": limit(path, "unprofiled_ns"),
        "predicted_limit": limit(path, "per_step_ns"),
        "inferred_waits": ratio(model.graph.inferred_waits, len(model.graph.sample.steps)),
    }
    values |= peak_figures(scope, outlook, asked)
    summary = summary_of("whatif", values | {"verdict": sentences(lacks.stop, verdict(values), peak_verdict(values))})
    frames = {
        "changes": change_table,
        "critical_path": path,
        "plan": advice.plan_table(),
    }
    return Report(
        kind="whatif",
        title=title,
        verdict=summary["verdict"],
        headline=headline(
            summary, utilization(scope).mfu_kind, peak_headline(scope, outlook, summary), batch_factor_of(actions)
        ),
        notes=[*notes(summary, scope), *peak_notes(scope, outlook, asked)],
        summary=summary,
        warnings=[*scope.linked.notices, *unused, *_doubts(summary)],
        tables=tables_of("whatif", frames),
    )


def _untimed(scope: Scope, wishes: Wishes, target: Hardware | None, title: str, missing: str) -> Report:
    """A job that died of memory in its first step, or moves to another maker's GPU, has a peak and no time."""
    known: dict[str, Any] = {"trace": title, "verdict": missing, "missing": missing}
    shown = [Figure("Predicted step", UNKNOWN)]
    has_steps = not lacks_of(scope).missing
    if (has_steps or scope.linked.header.ran_out_of_memory) and (outlook := outlook_of(scope, target)):
        asked, _ = asked_actions(step_work(scope), wishes)
        values = peak_figures(scope, outlook, asked)
        unknown = "No whole step was traced, so the peak is a rough estimate, and there is no time to predict."
        said = sentences(peak_verdict(values), missing if has_steps else unknown, *peak_notes(scope, outlook, asked))
        known |= values | {"verdict": said, "changes": " ".join(item.what for item in asked) or None}
        shown += peak_headline(scope, outlook, values)
    return empty_report("whatif", title, known["verdict"], known, scope.linked.notices, *shown)


def _rescaling(work: StepWork, wish: Rescaling) -> Asked:
    time = "GPU time" if wish.side == "gpu" else "host time"
    why_idle = f"It selects no {time} in the steps."
    if wish.selector != "all":
        names = known_names(work, wish.selector)
        if not any(map(wish.selects, names)):
            close = difflib.get_close_matches(wish.glob, names, 1) or difflib.get_close_matches(
                wish.glob.lower(), names, 1
            )
            why_idle = f"No {wish.selector} has such a name." + (f" The closest is {close[0]!r}." if close else "")
    action = only(rescaled(work, wish))._replace(is_exact=True)
    return Asked(str(wish), action, f"Its {time} is multiplied by {wish.factor:g}.", why_idle)


def _change_table(
    predictions: Predictions, outlook: Outlook | None, asked: list[Asked]
) -> tuple[pl.DataFrame, list[Notice]]:
    rows, unused = [], []
    for item in asked:
        action, others = item.action, [other.action for other in asked if other is not item]
        touched = predictions.touched(action, others)
        saved = outlook.peak() - outlook.peak([action.memory]) if outlook and action.memory else None
        is_idle = touched.is_nothing and not saved and action.name != EXPANDABLE_SEGMENTS
        if is_idle:
            unused.append(notice("no_effect", f"{item.what}: {item.why_idle}"))
        rows.append(
            {
                "what": item.what,
                "effect": f"None. {item.why_idle}" if is_idle else item.effect,
                "saving_bytes": saved,
                "launches_per_step": round(touched.launches, 1),
                "touched_gpu_ns": touched.gpu_ns,
                "touched_host_ns": touched.host_ns,
                "saving_unprofiled_ns": predictions.step() - predictions.step([action]),
            }
        )
    return pl.DataFrame(rows, schema=_CHANGES), unused


def _doubts(summary: dict[str, Any]) -> list[Notice]:
    found = []
    if summary["inferred_waits"]:
        waits = counted(round(summary["inferred_waits"], 1), "wait")
        found.append(
            notice("inferred_dependencies", f"The trace does not record {waits} a step for streams or events.")
        )
    if (summary["predicted_mfu"] or 0) > max(summary["baseline_mfu"] or 0, 1):
        found.append(notice("beyond_peak", f"The predicted MFU is {percent(summary['predicted_mfu'])}."))
    return found
