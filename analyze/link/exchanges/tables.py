"""Put the exchanges on the GPU and on the host together, and settle what they carry."""

import polars as pl

from analyze.link.context import Host
from analyze.link.exchanges import Exchanges
from analyze.link.exchanges.calls import CollectiveCalls
from analyze.link.exchanges.groups import find_groups
from analyze.link.exchanges.labels import IS_POINT_TO_POINT, labelled, operation
from analyze.link.exchanges.on_gpu import gpu_exchanges, gpu_messages, numbered
from analyze.link.exchanges.on_host import host_exchanges
from analyze.link.exchanges.roles import role_by_use, serves_data_parallel
from analyze.model.header import Header
from analyze.model.indices import as_index
from analyze.model.layout import ID, LARGEST, look_up
from analyze.model.linked import EXCHANGES, MESSAGES, OPERATION
from analyze.model.members import members_of
from analyze.model.named import COLLECTIVE_KIND
from analyze.names.collectives import kind_of

_OF_GROUP = ("group", "group_size", "group_description", "group_ranks")
_OF_MESSAGE = ("collective", "collective_id", "operation", "bytes", "is_whole", "local_peer")
_PAIR = 2
_operation = pl.col("operation")


def exchange_tables(host: Host, calls: CollectiveCalls | None, launches: pl.DataFrame, workload: str) -> Exchanges:
    trace = host.trace
    calls = calls or CollectiveCalls(trace)
    events = numbered(launches, calls)
    on_gpu = gpu_exchanges(events)
    gpu_carried = gpu_messages(on_gpu, calls, trace)
    unused = calls.table.join(on_gpu, on="call", how="anti").join(gpu_carried, on="call", how="anti")
    on_host = host_exchanges(trace, calls, unused.sort("start", "call"), on_gpu.height)
    on_host = on_host.hstack(host.place(host.at(as_index(on_host["thread"]), as_index(on_host["issued"]))))
    carried = [gpu_carried, on_host.select("exchange_id", *_OF_MESSAGE)]
    messages = _with_stated(pl.concat(carried, how="diagonal"), trace.collectives)
    table = pl.concat([on_gpu.drop("collective_id"), on_host.drop(_OF_MESSAGE)], how="diagonal")
    table = table.join(_summed(messages), on="exchange_id", maintain_order="left")

    has_experts = bool(launches["part"].is_in(["experts", "routing"]).any())
    table = table.with_columns(
        in_data_parallel=serves_data_parallel(host, host.at(as_index(table["thread"]), as_index(table["issued"]))),
        is_in_place=(~pl.col("graph") | pl.col("has_reference")).fill_null(True),
    ).with_columns(used_as=role_by_use(workload, has_experts))
    groups, group_ids = find_groups(table, trace.header)
    table = table.with_columns(group_ids)
    messages = _in_groups(messages, table, groups, trace.header)
    table = table.drop("bytes").join(_summed(messages).select("exchange_id", "bytes"), on="exchange_id")
    of_launches = pl.Series("exchange_id", dtype=ID).clear(launches.height)
    if events.height:
        of_launches.scatter(events["launch"], events["exchange_id"])
    return Exchanges(EXCHANGES.select(table.sort("exchange_id")), MESSAGES.select(messages), groups, of_launches)


def _with_stated(messages: pl.DataFrame, records: pl.DataFrame) -> pl.DataFrame:
    """What a record states goes before what names and shapes show, unless it is that of a whole batch."""

    def stated(column: str) -> pl.Expr:
        return look_up(records[column], "collective_id")

    in_batch = pl.col("is_in_batch").fill_null(False)
    own_bytes = (stated("message_bytes") * pl.col("of_batch")).round().cast(pl.Int64, strict=False)
    messages = messages.sort("exchange_id", maintain_order=True).with_columns(
        *map(stated, (*_OF_GROUP, "group_sequence")),
        collective=pl.coalesce(pl.when(~in_batch).then(stated("collective")), "collective"),
        bytes=pl.coalesce(pl.when(in_batch).then(own_bytes).otherwise(stated("message_bytes")), "bytes"),
        is_whole=stated("message_bytes").is_not_null() | pl.col("is_whole").fill_null(False),
        peer=pl.coalesce(stated("target_rank"), stated("source_rank")),
    )
    return messages.with_columns(
        operation=pl.coalesce("operation", operation(messages["collective"])),
        collective_kind=labelled(messages["collective"], kind_of, COLLECTIVE_KIND),
    )


def _summed(messages: pl.DataFrame) -> pl.DataFrame:
    """Each exchange, as its messages describe it."""
    size = pl.col("bytes").cast(pl.Float64).sum()
    goes_both_ways = (_operation == "send").any() & (_operation == "receive").any()
    summed = messages.group_by("exchange_id").agg(
        pl.col("collective", "collective_kind", "operation", "group_sequence", *_OF_GROUP).first(),
        bytes=size,
        is_sized=(pl.col("bytes").null_count() == 0) & (size < LARGEST),
        goes_both_ways=goes_both_ways,
        has_direction=_operation.is_in(["send", "receive"]).any(),
    )
    return summed.with_columns(
        bytes=pl.when("is_sized").then(pl.col("bytes").cast(pl.Int64, strict=False)),
        operation=pl.when("goes_both_ways").then(pl.lit("send_and_receive", OPERATION)).otherwise(_operation),
    )


def _in_groups(messages: pl.DataFrame, exchanges: pl.DataFrame, groups: pl.DataFrame, header: Header) -> pl.DataFrame:
    """Settles the sizes and peers that depend on the group."""
    messages = messages.with_columns(look_up(exchanges[name], "exchange_id") for name in ("group_id", "copies"))
    size, ranks = pl.col("bytes"), look_up(groups["size"], "group_id")
    # A gather is given one rank's shard. One made of copies takes a shard from each other rank.
    is_kind = (_operation == "all_gather").fill_null(False) & ~pl.col("is_whole")
    is_by_shards = _operation.is_in(["all_gather", "reduce_scatter"]) & (pl.col("copies") == ranks - 1)
    shard = pl.coalesce(
        pl.when(is_kind).then(size), pl.when(is_by_shards).then(look_up(exchanges["copied_bytes"], "exchange_id"))
    )
    gathered = pl.when(shard.cast(pl.Float64) * ranks < LARGEST).then(shard * ranks)

    ends = messages.filter(IS_POINT_TO_POINT).select("group_id", "local_peer").unique()
    peers = [_peer(groups["members"][group], local, header.rank) for group, local in ends.rows()]
    ends = ends.with_columns(in_group=pl.Series(peers, dtype=pl.Int64))
    messages = messages.join(ends, on=["group_id", "local_peer"], how="left", nulls_equal=True, maintain_order="left")
    return messages.with_columns(
        bytes=pl.coalesce(pl.when(~is_kind).then(size), gathered),
        peer=pl.when(IS_POINT_TO_POINT).then(pl.coalesce("peer", "in_group")),
    )


def _peer(members: str | None, local_peer: int | None, own_rank: int | None) -> int | None:
    ranks = members_of(members)
    if local_peer is not None and 0 <= local_peer < len(ranks):
        return ranks[local_peer]
    return ranks[1 - ranks.index(own_rank)] if len(ranks) == _PAIR and own_rank in ranks else None
