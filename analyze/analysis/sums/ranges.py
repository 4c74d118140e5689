"""Time by the user's own ranges."""

import numpy as np
import polars as pl

from analyze.analysis.scope import Scope
from analyze.model.forest import Forest
from analyze.model.indices import Index, Mask, as_index, exists, take, total_by
from analyze.model.layout import look_up
from analyze.model.linked import RANGE_LINKS


def range_totals(scope: Scope) -> pl.DataFrame:
    """By `range` and `phase`: `launches`, `self_gpu_ns` and `total_gpu_ns`; and with no phase, `calls` and `cpu_ns`."""
    ranges, launches = scope.linked.ranges, scope.launches.select("phase", "dur", *RANGE_LINKS)
    named = NamedRanges(ranges)
    own = launches.with_columns(range_id=pl.coalesce("range_id", "waiting_range_id"))
    by_name = own.group_by(look_up(ranges["name_id"], "range_id"), "phase")
    parts = [by_name.agg(self_gpu_ns=pl.col("dur").sum(), launches=pl.len(), total_gpu_ns=pl.lit(0, pl.Int64))]
    for alike in launches.group_by("phase", *RANGE_LINKS).agg(pl.col("dur").sum()).partition_by("phase"):
        totals = named.totals(np.stack([as_index(alike[link]) for link in RANGE_LINKS]), as_index(alike["dur"]))
        whole = ranges.select("name_id", phase=pl.lit(alike["phase"]).first()).with_columns(total_gpu_ns=totals)
        parts.append(whole.filter(totals > 0).group_by("name_id", "phase").sum())
    on_host = scope.in_steps(
        ranges.with_columns(cpu_ns=(pl.col("end") - pl.col("start")) * pl.Series(named.is_outermost))
    )
    parts.append(on_host.group_by("name_id").agg(pl.col("cpu_ns").sum(), calls=pl.len()))
    return pl.concat(parts, how="diagonal").with_columns(range=scope.linked.name()).drop("name_id")


class NamedRanges:
    """Time counts once toward each name among the ranges around it, however many of them have that name."""

    def __init__(self, ranges: pl.DataFrame) -> None:
        self._nested = Forest(ranges)
        rows = np.arange(ranges.height)
        self._ends = rows + self._nested.inclusive(np.ones_like(rows))  # each encloses the rows up to its end
        # With a stretch of numbers for each name, one sorted array shows which rows lie in a range of that name.
        self._bases = as_index(ranges["name_id"]) * ranges.height
        order = np.argsort(self._bases, kind="stable")
        self._firsts, self._reach = (
            (self._bases + rows)[order],
            np.maximum.accumulate((self._bases + self._ends)[order]),
        )
        self.is_outermost = np.ones(ranges.height, dtype=bool)  # of those with its name
        self.is_outermost[order[1:]] = self._firsts[1:] >= self._reach[:-1]

    def totals(self, links: Index, times: Index) -> Index:
        """Each range's part of its name's total. `links` has a column for each time, with the ranges that it is in."""
        nested = self._nested
        deepest_first = np.argsort(-take(nested.depth, links.ravel()).reshape(links.shape), axis=0)
        links = np.take_along_axis(links, deepest_first, axis=0)
        totals = nested.inclusive(total_by(links[0], times, len(nested)))
        for done, rows in enumerate(links[1:], 1):
            at = np.flatnonzero(exists(rows))
            rows = rows[at]
            while len(at):  # up through the ranges that are around no earlier link
                earlier = links[:done, at]
                is_apart = ~((rows <= earlier) & (earlier < self._ends[rows])).any(axis=0)
                is_new = is_apart & ~self._has_namesake_around(rows, earlier).any(axis=0)
                np.add.at(totals, rows[is_new], times[at[is_new]])
                goes_on = is_apart & exists(nested.parent[rows])
                at, rows = at[goes_on], nested.parent[rows[goes_on]]
        return totals * self.is_outermost

    def _has_namesake_around(self, rows: Index, others: Index) -> Mask:
        places = self._bases[rows] + others
        before = self._firsts.searchsorted(places, side="right") - 1
        return exists(before) & (self._reach[before] > places)
