"""The host's calls to collectives. One call is an op with the records and the backend's range inside it."""

import numpy as np
import polars as pl

from analyze.model.forest import Forest
from analyze.model.indices import Index, exists, first_of, nullable, take
from analyze.model.inputs import Inputs
from analyze.model.layout import look_up
from analyze.model.named import NamedTrace
from analyze.model.trace import SPANS
from analyze.names.collectives import SHOWN, is_message, read_call


class CollectiveCalls:
    """`table` has `call`, `thread`, `start`, the columns of `SHOWN`, and `op_collective`: what c10d's op calls it.

    `records` has the `collective_id` of each message that a `call` states.
    """

    def __init__(self, trace: NamedTrace) -> None:
        ops = trace.ops.select(*SPANS.fields, "inputs_id", "collective_id", "starts_collective")
        self._ops = Forest(ops.filter(pl.col("starts_collective") | pl.col("collective_id").is_not_null()))
        self._call_of_op = self._ops.outermost(np.ones(len(self._ops), dtype=bool))
        ranges = trace.ranges.filter("starts_collective", pl.col("kind").ne_missing("collective"))
        self._ranges = Forest.of(ranges.select(*SPANS.fields, "inputs_id"))
        # A range can outlast its op, so its start decides. One with no op is a call of its own.
        in_op = take(self._call_of_op, self._ops.innermost(self._ranges.thread, self._ranges.start))
        self._call_of_range = first_of(in_op, len(self._ops) + np.arange(len(self._ranges)))

        ops = with_shown(self._ops.spans, trace, is_range=False).with_columns(call=nullable(self._call_of_op))
        ranges = with_shown(self._ranges.spans, trace, is_range=True).with_columns(call=nullable(self._call_of_range))
        self.table = _merged(ops, ranges)
        messages = pl.Series([is_message(name) for name in trace.collectives["collective"]], dtype=pl.Boolean)
        self.states_message = look_up(messages, "collective_id")
        self.records = ops.filter(self.states_message).select("call", "collective_id")

    def at(self, thread: Index, time: Index) -> pl.Series:
        """The call around each moment."""
        call = take(self._call_of_op, self._ops.innermost(thread, time))
        if len(self._ranges):
            call = np.where(exists(call), call, take(self._call_of_range, self._ranges.innermost(thread, time)))
        return nullable(call)


def with_shown(events: pl.DataFrame, trace: NamedTrace, is_range: bool) -> pl.DataFrame:
    """Adds what each one's name and inputs show."""
    described = events.select(trace.name(), "inputs_id")
    shown = SHOWN.for_rows(described, lambda name, inputs: read_call(name, is_range, Inputs.at(trace.inputs, inputs)))
    return events.hstack(shown)


def _merged(ops: pl.DataFrame, ranges: pl.DataFrame) -> pl.DataFrame:
    """The backend's range knows the name best, and the outermost op the size."""
    name, has_size = pl.col("collective"), pl.col("bytes").is_not_null()
    columns = ("call", "thread", "start", *SHOWN.fields)
    events = pl.concat([ops.select(*columns, is_range=False), ranges.select(*columns, is_range=True)])
    of_op, of_range = (name.filter(side).drop_nulls().first() for side in (~pl.col("is_range"), pl.col("is_range")))
    calls = events.group_by("call").agg(
        pl.col("thread", "start").first(),
        pl.col("bytes", "is_whole").filter(has_size).first(),
        pl.col("local_peer", "elements").drop_nulls().first(),
        op_collective=pl.when(pl.col("is_whole").any()).then(of_op),
        own_name=of_op,
        collective=of_range,
    )
    return calls.with_columns(collective=pl.coalesce("collective", "own_name")).drop("own_name").sort("start", "call")
