"""Exchanges that run on the CPU, as gloo's do. Most run on a thread of the backend, some time after their call."""

import polars as pl

from analyze.link.exchanges.calls import CollectiveCalls, with_shown
from analyze.link.exchanges.labels import operation
from analyze.model.layout import ID
from analyze.model.named import NamedTrace

_RUNS_AS = {"reduce_scatter": "all_reduce"}  # gloo reduces everything, and keeps its own shard
_MOST_WAITING = 256  # calls of one kind; an older one has lost its range


def host_exchanges(trace: NamedTrace, calls: CollectiveCalls, unused: pl.DataFrame, first_id: int) -> pl.DataFrame:
    """Each is its own one message. `unused` are the calls that launched nothing on a GPU."""
    ranges = trace.ranges.filter(pl.col("kind") == "collective").sort("start", "end")
    ranges = with_shown(ranges.select("name_id", "inputs_id", "thread", "start", "end"), trace, is_range=True)
    ranges = ranges.with_columns(operation(ranges["collective"]), collective=trace.name())
    unused = unused.drop_nulls("op_collective")
    unused = unused.with_columns(operation(unused["op_collective"]))
    of_call = unused.select(pl.col("call"), pl.exclude("call").name.prefix("call_"))
    paired = ranges.with_columns(call=_callers(ranges, unused)).join(
        of_call, on="call", how="left", maintain_order="left"
    )
    stated = calls.records.unique("call", keep="first")
    return paired.join(stated, on="call", how="left", maintain_order="left").select(
        "start",
        "end",
        "collective",
        "collective_id",
        exchange_id=pl.int_range(first_id, first_id + ranges.height, dtype=ID),
        dur=pl.col("end") - pl.col("start"),
        is_on_host=pl.repeat(True, ranges.height),
        own_thread="thread",
        thread=pl.coalesce("call_thread", "thread"),
        issued=pl.coalesce("call_start", "start"),
        operation=pl.coalesce("call_operation", "operation"),
        bytes=pl.coalesce("call_bytes", "bytes"),
        is_whole=pl.col("call_is_whole").fill_null(False),
        local_peer="call_local_peer",
    )


def _callers(ranges: pl.DataFrame, calls: pl.DataFrame) -> pl.Series:
    """The backend takes calls in their order, so each range has the oldest call of its kind that still waits."""
    coming = calls.select("start", "call", "operation").rows()[::-1]
    waiting: list[tuple[int, str | None]] = []
    callers = []
    for start, runs in ranges.select("start", "operation").rows():
        while coming and coming[-1][0] <= start:
            waiting.append(coming.pop()[1:])
        del waiting[:-_MOST_WAITING]
        caller = next((call for call in waiting if runs in (call[1], _RUNS_AS.get(call[1] or "", call[1]))), None)
        if caller:
            waiting.remove(caller)
        callers.append(caller[0] if caller else None)
    return pl.Series(callers, dtype=ID)
