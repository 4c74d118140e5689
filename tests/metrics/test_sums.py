import polars as pl
from pytest import approx

from analyze.analysis.common import summable


def test_summable_times_add_up_the_same_in_any_order():
    times = [0.1, 0.2, 0.3]
    assert times[0] + times[1] + times[2] != times[2] + times[1] + times[0]
    first, second, third = pl.select(summable(pl.lit(pl.Series(times)))).to_series()
    assert first + second + third == third + second + first == approx(0.6, abs=0.002)
