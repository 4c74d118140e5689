"""Find the signs of known causes among a trace's events."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from analyze.known.catalogue import Sign
from analyze.model.fitted import PAUSE_NS
from analyze.model.forest import Forest
from analyze.model.indices import Index, Mask, as_index, exists, is_marked, take, total_by
from analyze.model.intervals import Intervals
from analyze.model.layout import NEVER
from analyze.model.linked import Linked
from analyze.names.patterns import compiled, data_file, searched

_PLANNING_NS = 1_000_000  # of an op's own time; with its plan in the cache, it takes a tenth of that under the profiler
_PER_CALL_NS = 20_000  # a recurrent layer makes thousands of calls, and is not slow for planning
_MUCH_FASTER = 3  # a call that finds its plan, against the one that made it
_SPAN = ("start", "end")


class Match(NamedTuple):
    spans: pl.DataFrame  # the ops, ranges or frames, as `start` and `end`; none for a sign that names only kernels
    launches: Mask  # over `Linked.launches`

    def __bool__(self) -> bool:
        return bool(self.spans.height or self.launches.any())


class Signs:
    def __init__(self, linked: Linked, ops: Forest, shapes: pl.Series) -> None:
        """`shapes` has the text of each of `Linked.inputs`."""
        self._linked, self._ops, self._shapes = linked, ops, shapes
        self._used: dict[str, list[tuple[int, str]]] = {}

    def marks(self) -> set[str]:
        """What the names show of the job as a whole."""
        patterns = data_file("causes")["marks"].items()
        return {mark for mark, tables in patterns if any(self._named(*place).any() for place in tables.items())}

    def calls_of(self, phase: str) -> pl.DataFrame:
        """The ranges and frames that mark a phase of the job, such as saving."""
        return self.calls_named(data_file("causes")["phases"][phase])

    def find(self, sign: Sign) -> Match:
        is_chosen = np.ones(self._linked.launches.height, dtype=bool)
        spans = self._no_spans
        if sign.op or sign.call:
            found = [self._op_spans(sign)] if sign.op else []
            spans = pl.concat([*found, self.calls_named(sign.call)]) if sign.call else found[0]
            if sign.needs == "sync" and spans.height:
                spans = spans.filter(self._syncs.within(as_index(spans["start"]), as_index(spans["end"])) > 0)
            if spans.is_empty():
                return Match(spans, ~is_chosen)
            is_chosen = Intervals.of(spans).contains(self._launched)
        elif sign.inputs:
            is_chosen = self._has_inputs(sign.inputs, self._linked.launches["inputs_id"])
        if sign.kernel and is_chosen.any():
            is_chosen &= self._named("launches", sign.kernel)[as_index(self._linked.launches["name_id"])]
        return Match(self._no_spans if sign.kernel else spans, is_chosen)

    @cached_property
    def own_ns(self) -> Index:
        """Each op's time outside other ops, and beyond its runtime calls and what it takes to prepare them."""
        calls = self._linked.calls
        in_calls = total_by(
            as_index(calls["op_id"]), as_index(calls["end"] - calls["start"]) + _PER_CALL_NS, len(self._ops)
        )
        return self._ops.self_time() - in_calls

    def launch_any(self, spans: pl.DataFrame) -> Mask:
        times = np.sort(self._launched)
        found: Mask = times.searchsorted(as_index(spans["end"])) > times.searchsorted(as_index(spans["start"]))
        return found

    def _op_spans(self, sign: Sign) -> pl.DataFrame:
        if not (is_named := self._named("ops", sign.op or "")).any():
            return self._no_spans
        ops = self._linked.ops
        name_ids = ops["name_id"].to_numpy()
        rows = np.flatnonzero(is_named[name_ids])
        if sign.parent:
            rows = rows[is_marked(self._named("ops", sign.parent), take(name_ids, self._ops.parent[rows]))]
        if sign.inputs:
            rows = rows[self._has_inputs(sign.inputs, ops["inputs_id"].gather(rows))]
        if sign.inside:
            rows = rows[Intervals.of(self.calls_named(sign.inside)).contains(self._ops.start[rows])]
        if sign.after:
            rows = self._first_after(rows, sign.after, sign.before)
        if sign.needs == "gradient":
            rows = np.intersect1d(rows, as_index(ops["origin_id"].drop_nulls()))
        if sign.needs == "new_shapes":
            rows = self._slow_for_new_shapes(rows)
        if not len(rows):
            return self._no_spans
        last = self._last_following(rows, sign.then) if sign.then else rows
        return pl.DataFrame({"start": self._ops.start[rows], "end": self._ops.end[last]})

    def _last_following(self, rows: Index, pattern: str) -> Index:
        """For each outermost op, the last of the unbroken run of such ops after it, or else itself."""
        outer = np.flatnonzero(~exists(self._ops.parent))
        follows = self._named("ops", pattern)[self._linked.ops["name_id"].to_numpy()[outer]]
        follows[1:] &= np.diff(self._ops.thread[outer]) == 0
        breaks = np.append(np.flatnonzero(~follows), len(outer))
        last = outer[breaks[breaks.searchsorted(outer.searchsorted(rows, side="right"))] - 1]
        found: Index = np.maximum(last, rows)
        return found

    def _first_after(self, rows: Index, after: str, before: str | None) -> Index:
        if not (is_named := self._named("ops", after)).any():
            return rows[:0]
        rows = rows[np.argsort(self._ops.start[rows])]
        opened = self._ops.end[is_named[self._linked.ops["name_id"].to_numpy()]]
        closings = np.append(np.sort(as_index(self.calls_named(before)["start"])) if before else rows[:0], NEVER)
        starts = np.append(self._ops.start[rows], NEVER)
        following = starts.searchsorted(opened)
        found: Index = rows[np.unique(following[starts[following] < closings[closings.searchsorted(opened)]])]
        return found

    def _slow_for_new_shapes(self, rows: Index) -> Index:
        """Libraries keep a plan for each shape and thread. Without shapes, only a long pause shows one being made."""
        if not (self.own_ns[rows] > _PLANNING_NS).any():
            return rows[:0]
        ops = self._linked.ops.select("op_id", "name_id", "inputs_id", "thread", *_SPAN)[rows]
        collecting = Intervals.of(self._linked.stalls.filter(cause="garbage_collection"))
        ops = ops.with_columns(own=self.own_ns[rows] - collecting.within(as_index(ops["start"]), as_index(ops["end"])))
        own, alike = pl.col("own"), ("name_id", "inputs_id", "thread")
        is_new = pl.struct(alike).is_first_distinct() & (own > _PLANNING_NS)
        is_new &= (own > _MUCH_FASTER * own.slice(1).median().over(alike)).fill_null(True)
        slow = ops.filter(pl.when(pl.col("inputs_id").is_null()).then(own > PAUSE_NS).otherwise(is_new))
        return as_index(slow.filter(self.launch_any(slow))["op_id"])

    def calls_named(self, pattern: str) -> pl.DataFrame:
        found = [self._no_spans]
        for table in ("ranges", "frames") if self._linked.has_stacks else ("ranges",):
            if (is_named := self._named(table, pattern)).any():
                spans: pl.DataFrame = getattr(self._linked, table)
                found.append(spans.select(_SPAN).filter(is_named[spans["name_id"].to_numpy()]))
        return pl.concat(found) if found[1:] else found[0]

    def _has_inputs(self, pattern: str, inputs_ids: pl.Series) -> Mask:
        """An op without shapes has the empty text."""
        search = compiled(pattern).search
        fits: Mask = np.array([search(text) is not None for text in [*self._shapes, ""]])[as_index(inputs_ids)]
        return fits

    def _named(self, table: str, pattern: str) -> Mask:
        """Over `Linked.names`: those of this table's events in which the pattern is found."""
        names = self._linked.names
        if table not in self._used:
            name_ids = getattr(self._linked, table)["name_id"].unique()
            self._used[table] = list(zip(name_ids, map(searched, names[name_ids]), strict=True))
        is_found = np.zeros(len(names), dtype=bool)
        if self._used[table]:
            search = compiled(pattern).search
            is_found[[name_id for name_id, name in self._used[table] if search(name)]] = True
        return is_found

    @cached_property
    def _launched(self) -> Index:
        return as_index(self._linked.launches["launch_start"])

    @cached_property
    def _syncs(self) -> Intervals:
        return Intervals.of(self._linked.stalls.filter(cause="sync"))

    @cached_property
    def _no_spans(self) -> pl.DataFrame:
        return Intervals.none().frame()
