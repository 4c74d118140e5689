"""Where a finding is: its op, its module and the user's line."""

from typing import NamedTuple

import numpy as np
import polars as pl

from analyze.analysis.common import total
from analyze.analysis.scope import Scope, once
from analyze.known.memory import generic_paths
from analyze.model.forest import Forest
from analyze.model.indices import Index, as_index, exists, first_of, is_marked, no_rows, pick, take
from analyze.model.intervals import Intervals

_SAMPLES = 400  # moments of the host's time; a place's share is then right within a few percent
_MOSTLY = 0.5


class Place(NamedTuple):
    op: str | None = None
    module: str | None = None  # with N for each index
    line: str | None = None
    share: float = 0  # of the time of the finding's launches or stalls: the line's, or else the op's in that module

    @property
    def names(self) -> dict[str, str | None]:
        return {"op": self.op, "module": self.module, "line": self.line}


def placing_columns(rows: pl.DataFrame) -> pl.DataFrame:
    """A block of memory has its module's path, since a parameter's module may have no range and so no id."""
    return rows["op", "module_id" if "module_id" in rows.columns else "module", "line", "dur"]


def place_of(scope: Scope, rows: pl.DataFrame) -> Place:
    """The line that has most of the time, and the op and the module that have most of that line's."""
    if rows.is_empty():
        return Place()
    module = generic_paths(rows["module"]) if "module" in rows.columns else scope.linked.module("generic_path")
    keys = "op", module.alias("module"), "line"
    places = rows.group_by(keys).agg(pl.col("dur").sum()).with_columns(of_line=pl.col("dur").sum().over("line"))
    places = places.sort(pl.col("line").is_not_null(), "of_line", "dur", "op", "module", "line", descending=True)
    if places["of_line"][0] < _MOSTLY * max(places["of_line"]):  # most of it is at no line of the user's
        places = places.filter(pl.col("line").is_null())
    op, path, line, time, of_line = places.row(0)
    return Place(op, path, line, (of_line if line and time > _MOSTLY * of_line else time) / (total(rows) or 1))


def host_rows(scope: Scope, spans: Intervals) -> pl.DataFrame:
    """`placing_columns` for evenly spaced moments of these stretches, and whether the op `is_aten`."""
    linked, ops, threads, times = scope.linked, scope.ops, driving_threads(scope), _moments(spans)
    op = _innermost(ops, threads, times)
    outer_op = first_of(take(ops.outermost(ops.mask("is_aten")), op), op) if exists(op).any() else op
    # In backward, the place is that of the forward op.
    origin = take(as_index(linked.ops["origin_id"]), take(as_index(linked.ops["node_id"]), op))
    made_at = first_of(take(ops.start, origin), times)
    module_call = _innermost(Forest(linked.module_calls), threads, made_at)
    return pl.DataFrame(
        {
            "op": linked.names[pick(linked.ops["name_id"], outer_op)],
            "is_aten": is_marked(ops.mask("is_aten"), outer_op),
            "module_id": pick(linked.module_calls["module_id"], module_call),
            "line": pick(linked.lines["line"], _innermost(Forest(linked.lines), threads, made_at)),
            "dur": np.full(len(times), spans.length // _SAMPLES + 1),
        }
    )


def enclosing_call(scope: Scope, spans: Intervals) -> str | None:
    """The innermost function, or without stacks the innermost range, that has most of this time."""
    linked = scope.linked
    calls = Forest(linked.frames if linked.has_stacks else linked.ranges)
    call = _innermost(calls, driving_threads(scope), _moments(spans))
    name_ids = as_index(calls.spans["name_id"])
    levels: list[pl.DataFrame] = []
    while len(moments := np.flatnonzero(exists(call))):
        levels.append(pl.DataFrame({"moment": moments, "name_id": name_ids[call[moments]], "up": len(levels)}))
        call = take(calls.parent, call)
    if not levels:
        return None
    by_name = pl.concat(levels).group_by("name_id").agg(pl.col("moment").n_unique(), pl.col("up").mean())
    most = by_name.filter(pl.col("moment") > _MOSTLY * _SAMPLES).sort("moment", "up", "name_id")
    return linked.names[most["name_id"][0]] if most.height else None


def _moments(spans: Intervals) -> Index:
    offsets = ((np.arange(_SAMPLES if spans.length else 0) + 0.5) * spans.length / _SAMPLES).astype(np.int64)
    reached = np.cumsum(spans.ends - spans.starts)
    stretch = reached.searchsorted(offsets, side="right")
    return (spans.ends[stretch] - (reached[stretch] - offsets)).astype(np.int64)


def commonest(rows: pl.DataFrame, column: str) -> str | None:
    """The value that has most of the time, if one has."""
    if rows.is_empty():
        return None
    value, time = rows.group_by(column).agg(pl.col("dur").sum()).sort("dur", column).row(-1)
    return value if time > _MOSTLY * total(rows) else None


@once
def driving_threads(scope: Scope) -> list[int]:
    """Those that launch work or, with no GPU, run ops. Autograd's comes first: while it works, the main one waits."""
    linked = scope.linked
    if scope.has_gpu:
        events = scope.launches.select("phase", thread=pl.lit(linked.calls["thread"]).gather(pl.col("call_id")))
    else:
        events = linked.ops.select("phase", "thread").filter(pl.col("phase").ne_missing("data"))
    by_thread = (
        events.drop_nulls("thread").group_by("thread").agg(pl.len(), is_main=(pl.col("phase") == "forward").any())
    )
    return by_thread.sort("is_main", "len", "thread", descending=[False, True, False])["thread"].to_list()


def _innermost(spans: Forest, threads: list[int], times: Index) -> Index:
    found = no_rows(len(times))
    for thread in threads if len(spans) else ():
        found = first_of(found, spans.innermost(np.full(len(times), thread), times))
    return found
