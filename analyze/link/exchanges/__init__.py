"""Give every collective its name, size and process group.

An *exchange* is one run of a collective on this rank: the kernels or copies of one call, or a range of a backend that
runs on the CPU. It carries one *message*, or several where calls were coalesced.

Most traces have none, so the modules that do the work are imported only when there is a sign of one.
"""

from typing import TYPE_CHECKING, NamedTuple

import polars as pl

from analyze.link.context import Host
from analyze.model.layout import ID
from analyze.model.linked import EXCHANGES, GROUPS, MESSAGES
from analyze.model.named import NamedTrace

if TYPE_CHECKING:
    from analyze.link.exchanges.calls import CollectiveCalls


class Exchanges(NamedTuple):
    table: pl.DataFrame
    messages: pl.DataFrame
    groups: pl.DataFrame
    of_launches: pl.Series


def collective_calls(trace: NamedTrace) -> "CollectiveCalls | None":
    if not (
        trace.collectives.height or trace.ops["starts_collective"].any() or trace.ranges["starts_collective"].any()
    ):
        return None
    from analyze.link.exchanges.calls import CollectiveCalls

    return CollectiveCalls(trace)


def find_exchanges(host: Host, calls: "CollectiveCalls | None", launches: pl.DataFrame, workload: str) -> Exchanges:
    """The launches need their labels, their place and `collective_call`."""
    if not (launches["class"] == "communication").any() and not host.trace.has_ranges("collective"):
        of_launches = pl.Series("exchange_id", dtype=ID).clear(launches.height)
        return Exchanges(EXCHANGES.from_rows([]), MESSAGES.from_rows([]), GROUPS.from_rows([]), of_launches)
    from analyze.link.exchanges.tables import exchange_tables

    return exchange_tables(host, calls, launches, workload)
