"""Exchanges that run on a GPU, with what their kernels and their calls say of the messages."""

import polars as pl

from analyze.link.exchanges.batches import unbatched
from analyze.link.exchanges.calls import CollectiveCalls
from analyze.link.exchanges.labels import IS_POINT_TO_POINT, labelled, operation
from analyze.model.indices import as_index
from analyze.model.inputs import Inputs
from analyze.model.layout import look_up
from analyze.model.linked import GROUP_ROLE
from analyze.model.named import NamedTrace
from analyze.model.vocabulary import MATRIX_CLASSES
from analyze.names.collectives import SHOWN, collective_in, read_call, role_of_kernel

_call = pl.col("call")


def numbered(launches: pl.DataFrame, calls: CollectiveCalls) -> pl.DataFrame:
    """The launches that communicate, with their row as `launch`, `exchange_id` and `is_beside_attention`.

    The kernels and copies of one call are one exchange, unless their arguments differ. One is beside
    attention if no projection lies between the two.
    """
    in_attention = pl.when(pl.col("class").is_in(MATRIX_CLASSES)).then(pl.col("part").eq_missing("attention"))
    beside = (in_attention.forward_fill() | in_attention.backward_fill()).fill_null(False)
    events = launches.with_row_index("launch").with_columns(is_beside_attention=beside)
    events = events.filter(pl.col("class") == "communication")
    events = events.with_columns(
        call=pl.when(~pl.col("graph")).then("collective_call"),
        collective_id=pl.when(calls.states_message).then("collective_id"),
    )
    first = pl.when(_call.is_null()).then("launch").otherwise(pl.col("launch").min().over("call", "collective_id"))
    return events.with_columns(exchange_id=(first.rank("dense") - 1).cast(pl.UInt32))


def gpu_exchanges(events: pl.DataFrame) -> pl.DataFrame:
    is_copy = pl.col("kind") == "copy"
    exchanges = events.group_by("exchange_id").agg(
        pl.col("step", "phase", "module_id", "thread", "call", "collective_id", "graph", "has_reference").first(),
        pl.col("is_beside_attention").first(),
        pl.col("op", "inputs_id", "name", "kernel").sort_by("dur", maintain_order=True).last(),
        pl.col("dur").sum(),
        pl.col("start").min(),
        pl.col("end").max(),
        issued=pl.col("launch_start").first(),
        copies=is_copy.sum(),
        copied_bytes=pl.col("bytes").filter(is_copy).max(),
    )
    exchanges = exchanges.with_columns(
        is_on_host=False,
        kernel_collective=labelled(exchanges["kernel"], collective_in, pl.String),
        kernel_role=labelled(exchanges["name"], role_of_kernel, GROUP_ROLE),
    )
    return exchanges.sort("exchange_id")


def gpu_messages(exchanges: pl.DataFrame, calls: CollectiveCalls, trace: NamedTrace) -> pl.DataFrame:
    """`exchange_id`, `call`, `collective_id`, the columns of `SHOWN` and of `unbatched`. Every exchange has a row."""
    silent = _silent_calls(exchanges, calls, trace)
    own = exchanges.select("exchange_id", "call", "collective_id")
    unstated = own.filter(pl.col("collective_id").is_null()).drop("collective_id")
    sources = pl.concat([unstated, _coalesced(exchanges, silent, calls, trace)]).drop_nulls("call")
    recorded = sources.join(calls.records, on="call", how="left", maintain_order="left")
    shown = calls.table.select("call", *SHOWN.fields)
    messages = pl.concat([own.drop_nulls("collective_id"), recorded]).join(shown, on="call", how="left")
    messages = messages.filter(pl.col("collective_id").is_not_null() | pl.col("collective").is_not_null())
    messages = unbatched(messages, silent, calls, trace)
    rest = exchanges.join(messages, on="exchange_id", how="anti")
    return pl.concat([messages.sort("exchange_id", "call"), _from_kernels(rest, trace)], how="diagonal")


def _silent_calls(exchanges: pl.DataFrame, calls: CollectiveCalls, trace: NamedTrace) -> pl.DataFrame:
    """Those that launch nothing, and in which no backend starts on the CPU; with their `operation`."""
    on_host = trace.ranges.filter(pl.col("kind") == "collective")
    running = pl.concat([exchanges["call"], calls.at(as_index(on_host["thread"]), as_index(on_host["start"]))])
    silent = calls.table.filter(~_call.is_in(running.drop_nulls().implode()))
    return silent.with_columns(operation(silent["collective"]))


def _coalesced(
    exchanges: pl.DataFrame, silent: pl.DataFrame, calls: CollectiveCalls, trace: NamedTrace
) -> pl.DataFrame:
    """Silent calls go to the next exchange on their thread, if that has no name of its own."""
    has_peers = look_up(trace.collectives["group_size"], "collective_id").ne_missing(1)
    stated = calls.records.filter(has_peers)["call"]
    silent = silent.filter(IS_POINT_TO_POINT | _call.is_in(stated.implode()))
    named = pl.concat([calls.table.drop_nulls("collective")["call"], calls.records["call"]])
    is_nameless = pl.col("collective_id").is_null() & ~_call.is_in(named.implode()).fill_null(False)
    launched = exchanges.select("exchange_id", "thread", start="issued", takes=is_nameless & ~pl.col("graph"))
    taken = silent.join_asof(
        launched.drop_nulls("start").sort("start"), on="start", by="thread", strategy="forward", check_sortedness=False
    )
    return taken.filter("takes").select("exchange_id", "call")


def _from_kernels(exchanges: pl.DataFrame, trace: NamedTrace) -> pl.DataFrame:
    """Where there is no call, as in a graph: from a kernel's op in a reference trace, or else from its name."""
    ops = exchanges.filter("has_reference").select("op", "inputs_id", "has_reference").drop_nulls("op").unique()
    rows = [read_call(op, False, Inputs.at(trace.inputs, inputs)) for op, inputs, _ in ops.rows()]
    shown = ops.hstack(SHOWN.from_rows(rows)).drop_nulls("collective")
    known = exchanges.join(shown, on=ops.columns, how="left", nulls_equal=True)
    known = known.with_columns(collective=pl.coalesce("collective", "kernel_collective"))
    return known.select("exchange_id", *SHOWN.fields)
