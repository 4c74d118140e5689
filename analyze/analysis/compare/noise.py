"""Distinguish a change from the spread between steps."""

import math
from statistics import variance

import polars as pl

from analyze.model.fitted import RUN_TO_RUN

OPEN_CHANGE = 0.10  # a larger change is believed with one step, and is never called the same
ENOUGH_STEPS = 5  # with this many, more would not narrow the interval much
# Student's t at 97.5% for 1 to 10 degrees of freedom; beyond that, 1.96 + 2.6 / df is within 0.01.
_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)


def _critical(base_count: int, new_count: int) -> float:
    degrees = base_count + new_count - 2
    return _T[degrees - 1] if degrees <= len(_T) else 1.96 + 2.6 / degrees


def half_width(base: list[float], new: list[float]) -> float | None:
    """Of the 95% interval for the difference of the means; None if a side has one sample."""
    if min(len(base), len(new)) < 2:
        return None
    return _critical(len(base), len(new)) * math.sqrt(variance(base) / len(base) + variance(new) / len(new))


def half_width_of(base_variance: pl.Expr, base_count: int, new_variance: pl.Expr, new_count: int) -> pl.Expr:
    if min(base_count, new_count) < 2:
        return pl.lit(None, pl.Float64)
    return _critical(base_count, new_count) * (base_variance / base_count + new_variance / new_count).sqrt()


def judge(change: float, base: list[float], new: list[float]) -> str:
    """The samples are multiples of the base's mean."""
    direction, noise = "slower" if change > 0 else "faster", half_width(base, new)
    if noise is None:
        return direction if abs(change) > OPEN_CHANGE else "unsure" if change else "same"
    if abs(change) > max(noise, RUN_TO_RUN):
        return direction
    if abs(change) > OPEN_CHANGE:
        # Slow steps widen their own interval. Were the jobs the same, both would scatter as the steadier one does.
        steadier = min(base, new, key=variance)
        return direction if abs(change) > (half_width(steadier, steadier) or 0) else "unsure"
    fewest = min(len(base), len(new))
    is_settled = abs(change) <= RUN_TO_RUN or noise <= OPEN_CHANGE / 2 or fewest >= ENOUGH_STEPS
    return "same" if is_settled else "unsure"
