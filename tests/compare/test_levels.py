"""Levels, outliers and noise of a series."""

from math import exp, log, sqrt

import pytest
from pytest import approx

from analyze.analysis.compare.history.levels import levels_of, noise_of

QUIET = [100, 100.5, 99.5, 100, 100.5]
NOISY = [100, 108, 95, 106, 93, 104, 97, 107, 94, 103]


def times(values, factor):
    return [value * factor for value in values]


def places(values):
    return [level.places for level in levels_of(values)]


@pytest.mark.parametrize("values", [[100], [100, 100], [100] * 50, QUIET, NOISY, [*QUIET, *times(QUIET, 1.015)]])
def test_noise_and_changes_under_two_percent_are_one_level(values):
    assert places(values) == [list(range(len(values)))]


@pytest.mark.parametrize("factor", [1.05, 1.56, 0.5])
def test_a_level_starts_where_the_series_shifts(factor):
    first, second = levels_of([*QUIET, *times(QUIET, factor)])
    assert (first.value, second.value, second.places) == (100, approx(100 * factor), [5, 6, 7, 8, 9])


def test_the_same_shift_is_lost_among_noisy_runs_and_a_large_one_is_not():
    assert len(places([*NOISY, *times(NOISY, 1.05)])) == 1
    assert [level[0] for level in places([*NOISY, *times(NOISY, 1.5)])] == [0, 10]


def test_a_regression_and_its_fix_are_two_shifts():
    assert places([*QUIET, 130, 131, *QUIET]) == [[0, 1, 2, 3, 4], [5, 6], [7, 8, 9, 10, 11]]


@pytest.mark.parametrize(
    ("values", "wanted"),
    [
        ([100, 100, 150, 100, 100], [[0, 1, 3, 4]]),
        ([100, 100, 60, 100], [[0, 1, 3]]),
        ([100, 100, 100, 150, 100, 150, 100, 100, 100], [[0, 1, 2, 4, 6, 7, 8]]),  # not the run between the two
        ([100, 100, 100, 200, 130, 130, 130], [[0, 1, 2], [4, 5, 6]]),
    ],
)
def test_a_lone_run_between_others_is_an_outlier(values, wanted):
    assert places(values) == wanted


def test_a_last_run_or_a_stair_may_be_a_level():
    assert places([*QUIET, 150]) == [[0, 1, 2, 3, 4], [5]]
    assert places([100, 150, 225]) == [[0], [1], [2]]


def test_two_runs_differ_only_by_much():
    assert (len(places([100, 105])), len(places([100, 115]))) == (1, 2)


def test_noise_leaves_out_shifts_and_outliers():
    """Five differences of 1% are seen, and two of 2% assumed. Each holds the noise of two runs."""
    values = [100, 101, 180, 100, 101, 150, 151.5, 150]
    deviation = sqrt((5 * log(1.01) ** 2 + 2 * 0.02**2) / 7 / 2)
    assert noise_of(values, levels_of(values)) == approx(exp(3 * deviation) - 1)
