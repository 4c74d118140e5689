"""The plan in words, for every format."""

from typing import Any

from msgspec import Struct

from analyze.model.vocabulary import ROUGH, UPPER_BOUND
from analyze.model.words import duration, duration_range, percent, sentences, size
from analyze.render.cells import UNKNOWN, visible
from analyze.render.excerpts import Excerpt, Heading
from analyze.render.views import contents_of
from analyze.report.model import Report

BASIS = "estimates for the unprofiled step"
HOW_TO_TRY = "Try any combination: analyze whatif TRACE --apply ACTION --fix CODE"
_ROUNDING_US = 0.01  # tables keep three decimals


class Stage(Struct, frozen=True):
    place: int
    name: str  # its action, or with none its finding's code
    change: str  # with its risk
    step_us: float | None
    peak_bytes: int | None
    is_at_best: bool
    # Ready to print; empty if there is nothing to say.
    step: str
    likely: str
    saving: str
    cost: str
    speedup: str
    peak: str
    caveat: str


class Plan(Struct, frozen=True):
    title: str
    start: str  # what to call the step before its first fix
    start_us: float | None  # None where no step was finished: the plan then only makes the job fit
    start_step: str
    start_bytes: int | None
    stages: list[Stage]
    if_empty: str
    ending: str  # how far the job then is from its limit, and what stands in the way of more

    @property
    def heading(self) -> str:
        return f"{self.title}: {'estimates for the peak of memory' if self.start_us is None else BASIS}"

    @property
    def start_peak(self) -> str:
        return "" if self.start_bytes is None else size(self.start_bytes)

    @property
    def hint(self) -> str:
        return "" if self.start_us is None else HOW_TO_TRY

    @property
    def caveats(self) -> str:
        return sentences(*(stage.caveat for stage in self.stages))

    @property
    def notes(self) -> str:
        return sentences(self.caveats, self.ending, self.hint)

    def excerpt(self) -> Excerpt:
        """Without the columns that no row has a figure for."""
        stages = self.stages
        figures = {
            "Step": [self.start_step, *(one.step for one in stages)],
            "Likely": ["", *(one.likely for one in stages)],
            "Saving": ["", *(one.saving for one in stages)],
            "Cost": ["", *(one.cost for one in stages)],
            "Speed-up": ["", *(one.speedup for one in stages)],
            "Peak": [self.start_peak, *(one.peak for one in stages)],
        }
        figures = {name: cells for name, cells in figures.items() if any(cells[1:])}
        headings = [Heading("Change", is_prose=True), Heading("Action"), *(Heading(name, True) for name in figures)]
        names = [self.start, *(f"{one.place}. {one.change}" for one in stages)]
        rows = zip(names, ["", *(one.name for one in stages)], *figures.values(), strict=True)
        return Excerpt(self.heading, headings, list(map(list, rows)), self.notes)


def plan_of(report: Report) -> Plan | None:
    """None for a report of a kind that has no plan, for a capture, and for a trace with no fix and no verdict."""
    if report.kind not in ("trace", "whatif") or not report.is_whole:
        return None
    summary = report.summary
    if (summary["missing"] and report.frame("plan").is_empty()) or not contents_of(report).has_times:
        return None
    start_us = step_before_fixes(report)
    if report.kind == "whatif" and summary["changes"]:
        title, start, noun = "What to do next", "After the changes", "further change"
    elif report.kind == "trace" and report.summary["ran_out_of_memory"]:
        title, start, noun = "Plan", "Now: it does not fit", "change"
    else:
        has_slow_steps = report.kind == "trace" and (start_us or 0) > summary["estimated_step_us"] + _ROUNDING_US
        title, start, noun = "Plan", "Now, with the slow steps" if has_slow_steps else "Now", "change"
    how_sure = summary.get("estimate")  # of the changes that the plan builds on
    rows, names = report.frame("plan").rows(named=True), names_in_plan(report)
    stages = [_stage(place, row, how_sure, names) for place, row in enumerate(rows, 1)]
    if_empty = sentences(f"No {noun} was found that is worth 2% of the step.", _how_near(report))
    ending = _ending(rows[-1]) if rows else ""
    return Plan(title, start, start_us, _step(start_us, how_sure), _peak_before_fixes(report), stages, if_empty, ending)


def names_in_plan(report: Report) -> dict[str, str]:
    """By code."""
    return {code: action or code for code, action in report.frame("plan").select("code", "action").rows()}


def _ending(last: dict[str, Any]) -> str:
    step_us, limit_us = last["step_us"], last["limit_step_us"]
    near = None
    if step_us and limit_us:
        limit = f"{duration(limit_us)}, with every op at its roofline and no waiting"
        near = f"The step then takes {step_us / limit_us:.1f} times its limit: {limit}."
    return sentences(near, last["obstacles"] and visible(last["obstacles"]))


def _peak_before_fixes(report: Report) -> int | None:
    if report.kind == "whatif":
        key = "predicted_peak_bytes"
    else:
        key = "needed_bytes" if report.summary["ran_out_of_memory"] else "peak_allocated_bytes"
    peak: int | None = report.summary[key]
    return peak


def _how_near(report: Report) -> str | None:
    summary = report.summary
    if report.kind != "trace" or not summary["devices"] or not summary["estimated_step_us"]:
        return None
    if summary["limit_step_us"] is None:
        return "How near the step is to its limit is unknown: that takes a known GPU, and shapes for most of its work."
    near = percent(min(summary["limit_step_us"] / summary["estimated_step_us"], 1))
    limit = duration(summary["limit_step_us"])
    return (
        f"With every op at its roofline and no waiting, it would take about {limit}, which is {near} of its time now."
    )


def step_before_fixes(report: Report) -> float | None:
    """What the savings come off, in µs. More than a measured step, if the trace has warm-up that it lacks."""
    if report.summary["missing"]:
        return None
    plan = report.frame("plan").drop_nulls(["step_us", "saving_unprofiled_us"])
    if plan.is_empty():
        return float(report.summary["estimated_step_us" if report.kind == "trace" else "predicted_step_us"])
    if report.kind == "whatif":
        return float(report.summary["predicted_step_us"])
    return float(plan["step_us"][0] / plan["batch_factor"][0] + plan["saving_unprofiled_us"][0])


def pays_only_with(codes: str, names: dict[str, str]) -> str:
    """`codes` as the column `pays_with` has them."""
    listed = ", ".join(names[code] for code in codes.split(", "))
    return f"pays only together with {' and '.join(listed.rsplit(', ', 1))}"


def _stage(place: int, row: dict[str, Any], start_estimate: str | None, names: dict[str, str]) -> Stage:
    is_at_best = UPPER_BOUND in (row["estimate"], start_estimate)
    saving, cost, speedup = _gain(row)
    return Stage(
        place=place,
        name=names[row["code"]],
        change=visible(
            sentences(
                None if row["action"] else f"{row['title']}.", row["fix"], row["risk"] and f"Risk: {row['risk']}."
            )
        ),
        step_us=row["step_us"],
        peak_bytes=row["peak_bytes"],
        is_at_best=is_at_best,
        step=_step(row["step_us"], UPPER_BOUND if is_at_best else start_estimate),
        likely="" if row["step_us"] is None else duration_range(row["step_low_us"], row["step_high_us"]),
        saving=saving,
        cost=cost,
        speedup=speedup,
        peak="" if row["peak_bytes"] is None else size(row["peak_bytes"]),
        caveat=sentences(
            row["pays_with"] and f"{names[row['code']]} {pays_only_with(row['pays_with'], names)}.",
            _of_larger_batch(row["action"]),
        ),
    )


def _of_larger_batch(action: str | None) -> str | None:
    is_larger = (action or "").partition("=")[0] == "batch_factor"
    return (
        f"From {action} on, a step has more samples: savings and speed-ups are for as many as now."
        if is_larger
        else None
    )


def _gain(row: dict[str, Any]) -> tuple[str, str, str]:
    """The saving, the cost and the speed-up. A fix for memory that saves no time has only a cost."""
    saved_us, cost_us = row["saving_unprofiled_us"] or 0, row["cost_us"]
    if cost_us is not None and saved_us <= 0:
        return "", duration(cost_us) if cost_us > 0 else "none", ""
    if row["step_us"] is None:
        return "", "", ""
    speedup = UNKNOWN if row["speedup"] is None else f"{row['speedup']:.2f}×"
    return duration(saved_us) if saved_us > 0 else "none yet", "", speedup


def _step(us: float | None, estimate: str | None) -> str:
    if us is None:
        return ""
    return sentences({UPPER_BOUND: "at best", ROUGH: "roughly"}.get(estimate or ""), duration(us))
