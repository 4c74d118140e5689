"""Reduce one trace to a `Rank`."""

import polars as pl

from analyze.analysis.common import summable
from analyze.analysis.compare.ranks.activities import activity_tables
from analyze.analysis.compare.ranks.fullness import fullness_of
from analyze.analysis.compare.ranks.own_time import OwnTime
from analyze.analysis.compare.ranks.rank import Rank, packed
from analyze.analysis.lacks import lacks_of
from analyze.analysis.metrics.collectives import KEYS, message_rows
from analyze.analysis.metrics.exposure import Exposure, exposure_of
from analyze.analysis.metrics.idle import steady_pieces
from analyze.analysis.metrics.plausibility import plausibility_notices
from analyze.analysis.metrics.utilization import utilization, utilization_notices
from analyze.analysis.scope import Scope
from analyze.analysis.withheld import known_values
from analyze.model.header import OUT_OF_MEMORY
from analyze.model.indices import Index, as_index
from analyze.model.intervals import Intervals
from analyze.model.layout import look_up
from analyze.model.linked import Linked
from analyze.model.members import members_of
from analyze.model.vocabulary import POINT_TO_POINT

_CHANNEL = ("group_id", "collective", "operation", "peer")


def reduced(scope: Scope) -> Rank:
    linked, steady, usage, lacks = scope.linked, scope.steady, utilization(scope), lacks_of(scope)
    exposure = exposure_of(steady)
    steps = _steps(exposure)
    tables = {"steps": steps}
    if linked.exchanges.height:
        own = OwnTime(exposure, steps)
        tables |= _message_tables(exposure) | activity_tables(exposure)
        tables |= {"activities": own.activities(steady_pieces(scope)), "places": own.places()}
        tables |= {"kernels": own.kernels(), "collectives": _collectives(scope)}

    base = linked.header.base_time_ns
    moments = pl.selectors.by_name("start", "end", require_all=False)
    totals = {"gpu_busy_us": _of_devices(scope, "busy"), "exposed_comm_us": _of_devices(scope, "exposed_comm")}
    figures = known_values({name: ns / 1000 for name, ns in totals.items()}, lacks) | {"steps": steady.steps}
    if not lacks.missing:
        figures |= _per_step(steady) | {"mfu": usage.share_of_peak(usage.model.count, steady.available_ns)}
    may_work = scope.has_gpu or linked.exchanges.height > 0 or linked.header.is_cut
    if lacks.stopped_by == OUT_OF_MEMORY:  # `fullness` says more of it
        lacks = lacks._replace(stopped_by=None)
    return Rank(
        missing=lacks.missing,
        stop=lacks.stop,
        number=linked.header.rank,
        figures=figures,
        fullness=fullness_of(scope),
        world_size=linked.header.world_size,
        devices=len(steady.devices),
        has_steps=linked.step_source is not None,
        does_work=may_work and scope.workload.runs,
        waits_on_host=exposure.on_host.length > 0,
        start=base + steps["start"][0],
        end=base + steps["end"][-1],
        warnings=[*linked.notices, *utilization_notices(steady), *plausibility_notices(steady)],
        packed=packed({name: table.with_columns(moments + base) for name, table in tables.items()}),
    )


def _of_devices(scope: Scope, time: str) -> int:
    return sum(getattr(gpu, time).length for gpu in scope.devices)


def _per_step(steady: Scope) -> dict[str, float]:
    times = {f"{time}_per_step_ns": _of_devices(steady, time) for time in ("compute", "busy", "exposed_comm", "idle")}
    return {name: ns / steady.steps for name, ns in (times | {"step_ns": steady.window.length}).items()}


def _steps(exposure: Exposure) -> pl.DataFrame:
    scope = exposure.scope
    slots = scope.slots
    starts, ends = as_index(slots["slot_start"]), as_index(slots["slot_end"])

    host_waits = (scope.blocked | exposure.on_host).within(as_index(slots["start"]), as_index(slots["end"]))
    host_needs = slots["end"] - slots["start"] - host_waits
    return slots.select(
        "step",
        start="slot_start",
        end="slot_end",
        gpu_busy_ns=_within([gpu.busy for gpu in scope.devices], starts, ends),
        exposed_comm_ns=_within([gpu.exposed_comm for gpu in scope.devices], starts, ends),
        held_ns=_held(exposure, starts, ends),
        spare_ns=(pl.col("slot_end") - pl.col("slot_start") - host_needs).clip(0),
    )


def _held(exposure: Exposure, starts: Index, ends: Index) -> pl.Series:
    """The mean over devices."""
    held = [time | exposure.on_host for time in exposure.on_gpus] or [exposure.on_host]
    return _within(held, starts, ends) / len(held)


def _within(times: list[Intervals], starts: Index, ends: Index) -> pl.Series:
    return pl.Series(sum((time.within(starts, ends) for time in times), start=0 * starts), dtype=pl.Float64)


def _message_tables(exposure: Exposure) -> dict[str, pl.DataFrame]:
    """Calls that were coalesced count as one, unless they go to or from single peers."""
    scope = exposure.scope
    exchanges = exposure.chosen.drop_nulls(["start", "step"])
    since = exchanges.select(pl.when("is_on_host").then(pl.min_horizontal("issued", "start")).otherwise("start"))
    exchanges = exchanges.with_columns(held_ns=_held(exposure, as_index(since.to_series()), as_index(exchanges["end"])))
    messages = message_rows(scope.linked, exchanges).with_columns(
        operation=pl.coalesce(pl.col("operation").cast(pl.String), "collective", pl.lit("unknown"))
    )
    is_single = pl.col("operation").is_in(POINT_TO_POINT)
    messages = (
        messages.with_columns(together=pl.when(is_single).then(pl.int_range(pl.len())))
        .group_by("exchange_id", "together", maintain_order=True)
        .agg(
            pl.col(*_CHANNEL, "step", "start", "end", "held_ns").first(),
            sequence=pl.col("group_sequence").first(),
            message_bytes=pl.when(pl.col("bytes").null_count() == 0).then(pl.col("bytes").sum()),
        )
    )
    channels = messages.select(_CHANNEL).unique(maintain_order=True).with_row_index("channel")
    messages = messages.join(channels, on=_CHANNEL, nulls_equal=True, maintain_order="left")
    groups = _groups(scope.linked)
    return {
        "messages": messages,
        "channels": channels.with_columns(look_up(column, "group_id") for column in groups),
    }


def _groups(linked: Linked) -> pl.DataFrame:
    rank, groups = linked.header.rank, linked.groups
    places = [ranks.index(rank) if rank in ranks else None for ranks in map(members_of, groups["members"])]
    has_one_group = sum(group.size != 1 for group in linked.header.process_groups) <= 1
    identity = pl.col("name"), pl.col("members")
    is_named = pl.any_horizontal(column.is_not_null() for column in identity)
    role = pl.col("role").cast(pl.String)
    return groups.select(
        group=pl.concat_str(*identity, pl.when(~is_named).then(role), separator="/", ignore_nulls=True),
        process_group="name",
        group_size="size",
        role=role,
        is_known_group=is_named | has_one_group,
        place_in_group=pl.Series(places, dtype=pl.Int64),
    )


def _collectives(scope: Scope) -> pl.DataFrame:
    messages = message_rows(scope.linked, scope.exchanges).group_by("collective_kind", *KEYS)
    return messages.agg(calls=pl.len(), call_ns=summable(pl.col("call_ns").sum() / pl.len()))
