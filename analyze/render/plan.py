"""The plan in words, for every format."""

from dataclasses import dataclass
from typing import Any

from analyze.model.vocabulary import ROUGH, UPPER_BOUND
from analyze.model.words import duration, percent, sentences
from analyze.render.cells import UNKNOWN, visible
from analyze.render.excerpts import Excerpt, Heading
from analyze.render.views import contents_of
from analyze.report.model import Report

BASIS = "estimates for the unprofiled step"
HOW_TO_TRY = "Try any combination: analyze whatif TRACE --fix CODE"
_ROUNDING_US = 0.01  # tables keep three decimals
_HEADINGS = [
    Heading("Fix", is_prose=True),
    Heading("Code"),
    *(Heading(text, is_number=True) for text in ("Step", "Saving", "Speed-up")),
]


@dataclass(frozen=True)
class Stage:
    place: int
    code: str
    title: str
    step_us: float
    is_at_best: bool
    # Ready to print.
    step: str
    saving: str
    speedup: str
    caveat: str


@dataclass(frozen=True)
class Plan:
    title: str
    start: str  # what to call the step before its first fix
    start_us: float
    start_step: str
    stages: list[Stage]
    if_empty: str

    @property
    def heading(self) -> str:
        return f"{self.title}: {BASIS}"

    @property
    def caveats(self) -> str:
        return sentences(*(stage.caveat for stage in self.stages))

    def excerpt(self) -> Excerpt:
        rows = [[self.start, "", self.start_step, "", ""]]
        rows += [[f"{one.place}. {one.title}", one.code, one.step, one.saving, one.speedup] for one in self.stages]
        return Excerpt(self.heading, _HEADINGS, rows, sentences(self.caveats, HOW_TO_TRY))


def plan_of(report: Report) -> Plan | None:
    """None for a report of a kind that has no plan, for a capture, and for a trace that cannot be judged."""
    if report.kind not in ("trace", "whatif") or not report.is_whole:
        return None
    summary = report.summary
    if summary["missing"] or not contents_of(report).has_times:
        return None
    start_us = step_before_fixes(report)
    if report.kind == "whatif" and summary["changes"]:
        title, start, noun = "What to fix next", "After the changes", "further change"
    else:
        has_slow_steps = report.kind == "trace" and start_us > summary["estimated_step_us"] + _ROUNDING_US
        title, start, noun = "Plan", "Now, with the slow steps" if has_slow_steps else "Now", "change"
    how_sure = summary.get("estimate")  # of the changes that the plan builds on
    stages = [_stage(place, row, how_sure) for place, row in enumerate(report.frame("plan").rows(named=True), 1)]
    if_empty = sentences(f"No {noun} was found that is worth 2% of the step.", _how_near(report))
    return Plan(title, start, start_us, _step(start_us, how_sure), stages, if_empty)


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


def step_before_fixes(report: Report) -> float:
    """What the savings come off, in µs. More than a measured step, if the trace has warm-up that it lacks."""
    plan = report.frame("plan")
    if plan.is_empty():
        return float(report.summary["estimated_step_us" if report.kind == "trace" else "predicted_step_us"])
    return float(plan["step_us"][0] + plan["saving_unprofiled_us"][0])


def pays_only_with(codes: str) -> str:
    """`codes` as the column `pays_with` has them."""
    return f"pays only together with {' and '.join(codes.rsplit(', ', 1))}"


def _stage(place: int, row: dict[str, Any], start_estimate: str | None) -> Stage:
    is_at_best = UPPER_BOUND in (row["estimate"], start_estimate)
    return Stage(
        place=place,
        code=row["code"],
        title=visible(row["title"]),
        step_us=row["step_us"],
        is_at_best=is_at_best,
        step=_step(row["step_us"], UPPER_BOUND if is_at_best else start_estimate),
        saving=duration(row["saving_unprofiled_us"]) if row["saving_unprofiled_us"] > 0 else "none yet",
        speedup=UNKNOWN if row["speedup"] is None else f"{row['speedup']:.2f}×",
        caveat=f"{row['code']} {pays_only_with(row['pays_with'])}." if row["pays_with"] else "",
    )


def _step(us: float, estimate: str | None) -> str:
    return sentences({UPPER_BOUND: "at best", ROUGH: "roughly"}.get(estimate or ""), duration(us))
