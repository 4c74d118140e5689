"""Split a series of positive figures into levels, and tell a shift from the noise between runs.

All is done on logarithms, so that noise and changes are ratios. The noise comes from the differences between
neighbours, which a shift touches only once. Every run starts as a level of its own, and the two neighbouring levels
that differ least are merged until all that are left differ clearly. One run that then stands above or below both of
its neighbours is an outlier, and the rest are split again without it. benchmarks/history.py counts the errors.
"""

import math
from itertools import pairwise
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from analyze.model.fitted import RUN_TO_RUN
from analyze.model.indices import Floats

_ASSUMED = (RUN_TO_RUN, RUN_TO_RUN)  # differences that join those seen, since a few runs say little about their noise
_NOISE_ENDS = 4.5  # times the median difference, which is three standard deviations; a larger one is no noise
_BAND = 3  # standard deviations; normal noise leaves them in one run of 370
_MARGIN = 2  # standard deviations beyond the largest that chance gives among so many runs


class Level(NamedTuple):
    places: list[int]  # in the series, without outliers
    value: float  # their median


def noise_of(values: list[float], levels: list[Level]) -> float:
    """How far one run strays from its level by chance, at most, as a share of it."""
    within = [math.log(values[one] / values[other]) for level in levels for one, other in pairwise(level.places)]
    return math.expm1(_BAND * math.sqrt(fmean(difference**2 for difference in (*within, *_ASSUMED)) / 2))


def levels_of(values: list[float], smallest: float = RUN_TO_RUN) -> list[Level]:
    """Levels differ by more than `smallest`. A run that is in none is an outlier."""
    places, logs = list(range(len(values))), np.log(values)
    while places:
        groups = [[places[index] for index in group] for group in _split(logs[places], smallest)]
        levels = [Level(group, median(values[place] for place in group)) for group in groups]
        outliers = _outliers(levels)
        if not outliers:
            return levels
        places = [place for place in places if place not in outliers]
    return []


def _deviations(differences: Floats) -> Floats:
    """For each difference, the standard deviation of one run as the other differences show it."""
    ordered = np.sort([*differences, *_ASSUMED])
    is_noise = differences <= max(_NOISE_ENDS * ordered[(len(ordered) - 1) // 2], RUN_TO_RUN)
    squares = np.where(is_noise, differences**2, 0)
    total, count = squares.sum() + sum(one**2 for one in _ASSUMED), is_noise.sum() + len(_ASSUMED)
    deviations: Floats = np.sqrt((total - squares) / (count - is_noise) / 2)  # a difference holds the noise of two runs
    return deviations


def _split(logs: Floats, smallest: float) -> list[range]:
    deviations = _deviations(np.abs(np.diff(logs)))
    clear = math.sqrt(2 * math.log(len(logs))) + _MARGIN
    sums, edges = np.concatenate([[0], np.cumsum(logs)]), np.arange(len(logs) + 1)
    while len(edges) > 2:
        counts = np.diff(edges)
        steps = np.abs(np.diff(np.diff(sums[edges]) / counts))
        scores = steps / (deviations[edges[1:-1] - 1] * np.sqrt(1 / counts[:-1] + 1 / counts[1:]))
        is_unclear = (scores < clear) | (steps <= math.log1p(smallest))
        if not is_unclear.any():
            break
        edges = np.delete(edges, 1 + np.argmin(np.where(is_unclear, scores, np.inf)))
    return list(map(range, edges[:-1], edges[1:]))


def _outliers(levels: list[Level]) -> set[int]:
    """Of two neighbours that each stand out from the other, only the one further from the usual is an outlier."""
    usual = median(level.value for level in levels for _ in level.places)
    distances = [abs(math.log(level.value / usual)) for level in levels]
    lone = {
        index
        for index, (before, level, after) in enumerate(zip(levels, levels[1:], levels[2:], strict=False), 1)
        if len(level.places) == 1 and (level.value > before.value) == (level.value > after.value)
    }
    return {
        levels[index].places[0]
        for index in lone
        if all(distances[index] >= distances[other] for other in (index - 1, index + 1) if other in lone)
    }
