"""Whether a prediction from one trace is about the job of another."""

from math import isclose, prod

from analyze.analysis.compare.comparison import change_of
from analyze.analysis.compare.sides import per_step
from analyze.analysis.compare.taken.actions import Deed
from analyze.analysis.compare.taken.habits import Habits
from analyze.model.wishes import FACTORS
from analyze.report.model import Report

_PADDING = 0.01  # of the parameters; aligning dimensions adds less


def are_one_model(sides: tuple[Report, Report], habits: tuple[Habits, Habits]) -> bool:
    """Something must show it, and nothing speak against it."""
    base, new = habits
    signs = []
    if all(counts := [side.summary["parameters"] for side in sides]):
        signs.append(isclose(*counts, rel_tol=_PADDING))
    elif base.layers and new.layers and base.layers != new.layers:
        return False
    if base.weights.possible and new.weights.possible:
        signs += [base.weights.are_in(new.weights), new.weights.are_in(base.weights)]
    return all(signs) if signs else bool(base.matrix_kernels) and base.matrix_kernels == new.matrix_kernels


def change_of_work(sides: tuple[Report, Report], habits: tuple[Habits, Habits], deeds: list[Deed]) -> float | None:
    """Beyond what these explain: by a step's FLOPs where all are known, or else by its tokens."""
    names, summaries = {deed.name for deed in deeds}, [side.summary for side in sides]
    if "padding" in names:
        return None
    # A mask makes attention compute what a window or packing leaves out.
    if all(summary["model_flops_high"] for summary in summaries) and "attention_mask" not in names:
        # Compiled reruns can pass for the model's own work, so the nearer of the two counts holds.
        needed = [per_step(side, "model_flops") or 0 for side in sides]
        reruns = [per_step(side, "recompute_flops") or 0 for side in sides]
        pairs = [needed, [flops + rerun for flops, rerun in zip(needed, reruns, strict=True)]]
    elif summaries[0]["tokens_source"] == summaries[1]["tokens_source"] is not None:
        pairs = [[summary["tokens_per_step"] for summary in summaries]]
    else:
        return None
    factor = prod(deed.amount or 1 for deed in deeds if deed.name in FACTORS)
    factor *= habits[1].passes / habits[0].passes
    return min((change_of(before * factor, after) or 0 for before, after in pairs), key=abs)
