"""Time by the user's own ranges."""

import polars as pl

from analyze.analysis.scope import Scope
from analyze.model.layout import look_up
from analyze.model.linked import RANGE_LINKS


def range_totals(scope: Scope) -> pl.DataFrame:
    """By `range` and `phase`: `launches`, `self_gpu_ns` and `total_gpu_ns`; and with no phase, `calls` and `cpu_ns`."""
    ranges = scope.linked.ranges
    launches = scope.launches.select("phase", "dur", *RANGE_LINKS).with_row_index("launch")
    name_id, keys = look_up(ranges["name_id"], "range_id"), ["name_id", "phase"]

    own = launches.with_columns(range_id=pl.coalesce("range_id", "waiting_range_id")).with_columns(name_id)
    # A launch counts once toward each name among the ranges around it, however many of them have that name.
    members = pl.concat(launches.select("launch", range_id=link) for link in RANGE_LINKS).drop_nulls().unique()
    around = [members]
    while members.height:
        members = members.with_columns(range_id=look_up(ranges["parent_id"], "range_id")).drop_nulls()
        around.append(members)
    whole = pl.concat(around).select("launch", name_id).unique().join(launches, on="launch")

    parts = [
        own.group_by(keys).agg(self_gpu_ns=pl.col("dur").sum(), launches=pl.len()),
        whole.group_by(keys).agg(total_gpu_ns=pl.col("dur").sum()),
        scope.in_steps(ranges).group_by("name_id").agg(calls=pl.len(), cpu_ns=(pl.col("end") - pl.col("start")).sum()),
    ]
    return pl.concat(parts, how="diagonal").with_columns(range=scope.linked.name()).drop("name_id")
