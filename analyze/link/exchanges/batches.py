"""Sends and receives that a backend records as one batch, as torch 2.16's does for `batch_isend_irecv`.

The batch's record has the group, and the larger of what is sent and what is received. The ops before it, which launch
nothing, have each message's direction, peer and shape, but no dtype.
"""

import polars as pl

from analyze.link.exchanges.calls import CollectiveCalls
from analyze.link.exchanges.labels import IS_POINT_TO_POINT, labelled
from analyze.model.layout import look_up
from analyze.model.named import NamedTrace
from analyze.names.collectives import SHOWN, is_batch

_elements = pl.col("elements").cast(pl.Float64)


def unbatched(messages: pl.DataFrame, silent: pl.DataFrame, calls: CollectiveCalls, trace: NamedTrace) -> pl.DataFrame:
    """Each batch gives way to its messages, which have `is_in_batch` and `of_batch`: their share of its bytes."""
    are_batches = labelled(trace.collectives["collective"], is_batch, pl.Boolean)
    records = calls.records.filter(look_up(are_batches, "collective_id"))
    batches = calls.table.join(records, on="call", how="semi").select("thread", "start", batch="call").sort("start")
    members = silent.filter(IS_POINT_TO_POINT).join(calls.records, on="call", how="anti", maintain_order="left")
    members = members.join_asof(batches, on="start", by="thread", strategy="forward", check_sortedness=False)
    stated = messages.select("exchange_id", "collective_id", batch="call")
    members = members.join(stated, on="batch", maintain_order="left")

    one_way = _elements.sum().over("exchange_id", "operation")
    is_measured = (_elements.null_count() == 0).over("exchange_id")
    members = members.with_columns(one_way=one_way).with_columns(
        is_in_batch=True,
        of_batch=pl.when(pl.len().over("exchange_id") == 1)
        .then(1.0)
        .when(is_measured)
        .then(_elements / pl.col("one_way").max().over("exchange_id")),
    )
    members = members.select("exchange_id", "call", "collective_id", *SHOWN.fields, "is_in_batch", "of_batch")
    return pl.concat([messages.join(members, on="exchange_id", how="anti"), members], how="diagonal")
