"""The iterations of a generating model. `find.find_iterations` is the one way in.

1. `annotated` or else `inferred` finds each iteration's *core*: a stretch of host time that surely belongs to it.
2. `extents` widens the cores until they meet, so that each launch between two of them belongs to one.
3. `sizes` infers from ops and kernels what the annotations do not say of each batch.
4. `slots` gives each its time: from when earlier work is done until its own is.
"""

from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from analyze.model.intervals import Intervals
from analyze.model.layout import ID
from analyze.model.linked import ITERATIONS
from analyze.model.notices import Notice


class Iterations(NamedTuple):
    table: pl.DataFrame
    of_launches: pl.Series
    source: str | None = None
    engine: str | None = None
    is_serving: bool = False
    notices: Sequence[Notice] = ()
    no_requests: Intervals = Intervals.none()

    @classmethod
    def none(cls, launches: pl.DataFrame) -> "Iterations":
        return cls(ITERATIONS.from_rows([]), pl.Series(dtype=ID).clear(launches.height))
