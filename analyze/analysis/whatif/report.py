"""Assemble the report of `whatif`."""

import difflib
from typing import Any, NamedTuple

import polars as pl

from analyze.analysis.common import ratio
from analyze.analysis.findings.advice import Advisor
from analyze.analysis.findings.finding import Finding, all_codes, findings_of
from analyze.analysis.lacks import lacks_of
from analyze.analysis.metrics.utilization import utilization
from analyze.analysis.replay.changes import Change
from analyze.analysis.replay.model import step_model
from analyze.analysis.replay.path_tables import Paths
from analyze.analysis.replay.work import StepWork, step_work
from analyze.analysis.scope import Scope
from analyze.analysis.whatif.device import named_device, on_device
from analyze.analysis.whatif.figures import figures, headline, limit, notes, verdict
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


class _Asked(NamedTuple):
    what: str
    change: Change
    effect: str
    why_idle: str  # to be said if it touches nothing


def check_wishes(wishes: Wishes) -> Hardware | None:
    """What can be checked before a trace is read. Returns the GPU that is asked for."""
    for code in wishes.fixes:
        if code not in all_codes():
            raise AnalyzeError(f"--fix: {no_such('fix', code, all_codes())}")
    return None if wishes.device is None else named_device(wishes.device)


def whatif_report(scope: Scope, wishes: Wishes, title: str) -> Report:
    target, scope, lacks = check_wishes(wishes), scope.steady, lacks_of(scope)
    if missing := lacks.missing:
        known = {"trace": title, "verdict": missing, "missing": missing}
        return empty_report("whatif", title, missing, known, scope.linked.notices, Figure("Predicted step", UNKNOWN))
    model, findings, work = step_model(scope), dict(findings_of(scope)), step_work(scope)
    fixed = {code: findings.pop(code, None) for code in dict.fromkeys(wishes.fixes)}
    actions = [found.action for found in fixed.values() if found]
    recasts = {old: new for action in actions for old, new in action.recasts.items()}

    asked = [*(_fix(*item) for item in fixed.items()), *(_rescaling(work, wish) for wish in wishes.rescalings)]
    if target:
        effect = f"Kernels are scaled to the peaks of the {target.name}."
        asked.append(_Asked(f"--device {target.name}", on_device(scope, target, recasts), effect, "No GPU work."))
    changes = [item.change for item in asked]
    advice = Advisor(model, findings, changes)
    before_ns, after_ns = model.unprofiled_ns, advice.step()
    path = Paths(scope, changes).after_changes(after_ns)
    change_table, unused = _change_table(advice, asked, before_ns)

    is_upper_bound = any(action.change and action.is_upper_bound for action in actions)
    values = figures(scope, (before_ns, after_ns), target, recasts) | {
        "trace": title,
        "missing": None,
        "changes": " ".join(item.what for item in asked) or None,
        "replayed_step_us": in_us(model.replayed_ns),
        "estimate": ROUGH if target else UPPER_BOUND if is_upper_bound else ESTIMATE,
        "baseline_limit": limit(path, "unprofiled_ns"),
        "predicted_limit": limit(path, "per_step_ns"),
        "inferred_waits": ratio(model.graph.inferred_waits, len(model.graph.sample.steps)),
    }
    values |= dict.fromkeys(
        (
            "baseline_peak_bytes",
            "predicted_peak_bytes",
            "memory_limit_bytes",
            "fits",
            "largest_batch_factor",
            "largest_batch",
        )
    )
    summary = summary_of("whatif", values | {"verdict": sentences(lacks.stop, verdict(values))})
    frames = {
        "changes": change_table,
        "critical_path": path,
        "plan": advice.plan_table(),
    }
    return Report(
        kind="whatif",
        title=title,
        verdict=summary["verdict"],
        headline=headline(summary, utilization(scope).mfu_kind),
        notes=notes(summary, scope),
        summary=summary,
        warnings=[*scope.linked.notices, *unused, *_doubts(summary)],
        tables=tables_of("whatif", frames),
    )


def _fix(code: str, finding: Finding | None) -> _Asked:
    """Only the rule says whether the trace has the fault. A fix can be for latency, or have nothing to replay."""
    if finding is None:
        return _Asked(f"--fix {code}", Change(), "", "The trace does not have that fault.")
    why_idle = f"The trace has this: {finding.title()}. But its fix takes no work out of the replayed step."
    return _Asked(f"--fix {code}", finding.action.change or Change(), f"Fixes this: {finding.title()}.", why_idle)


def _rescaling(work: StepWork, wish: Rescaling) -> _Asked:
    time = "GPU time" if wish.side == "gpu" else "host time"
    why_idle = f"It selects no {time} in the steps."
    if wish.selector != "all":
        names = known_names(work, wish.selector)
        if not any(map(wish.selects, names)):
            close = difflib.get_close_matches(wish.glob, names, 1) or difflib.get_close_matches(
                wish.glob.lower(), names, 1
            )
            why_idle = f"No {wish.selector} has such a name." + (f" The closest is {close[0]!r}." if close else "")
    return _Asked(str(wish), rescaled(work, wish), f"Its {time} is multiplied by {wish.factor:g}.", why_idle)


def _change_table(advice: Advisor, asked: list[_Asked], before_ns: float) -> tuple[pl.DataFrame, list[Notice]]:
    rows, unused = [], []
    for item in asked:
        touched = advice.replays.touched(item.change)
        if touched.is_nothing:
            unused.append(notice("no_effect", f"{item.what}: {item.why_idle}"))
        rows.append(
            {
                "what": item.what,
                "effect": f"None. {item.why_idle}" if touched.is_nothing else item.effect,
                "launches_per_step": round(touched.launches, 1),
                "touched_gpu_ns": touched.gpu_ns,
                "touched_host_ns": touched.host_ns,
                "saving_unprofiled_ns": before_ns - advice.replays.unprofiled([item.change]),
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
