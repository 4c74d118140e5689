"""What is kept of one trace: a few figures and small tables. Times are nanoseconds, and moments count from 1970."""

import io
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from analyze.model.layout import ID, TIME, Layout
from analyze.model.notices import Notice

_MEANS = Layout(
    per_step_ns=(pl.Float64, "its mean time in a step"),
    usual_ns=(pl.Float64, "the same without the steps in which the rank was slower than it usually is"),
)
RANK_TABLES = {
    "steps": Layout(
        step=(pl.Int64, "its number"),
        start=(TIME, "when the step before it was done"),
        end=(TIME, "when it was done itself"),
        gpu_busy_ns=(pl.Float64, "summed over devices"),
        exposed_comm_ns=(pl.Float64, "summed over devices"),
        held_ns=(pl.Float64, "the time in which the rank could only wait for a collective"),
        spare_ns=(pl.Float64, "the time that the host did not need for work of its own"),
    ),
    "channels": Layout(
        channel=(ID, "its row: one kind of message in one group, to or from one peer"),
        collective=(pl.String, "its name"),
        operation=(pl.String, "what it does; its name if that is unknown"),
        group=(pl.String, "what the same group is known by on every rank"),
        process_group=(pl.String, "torch's name for the group"),
        group_size=(pl.Int64, "its ranks"),
        role=(pl.String, "the kind of parallelism that it serves"),
        is_known_group=(pl.Boolean, "no other group of the job can be mistaken for it"),
        peer=(pl.Int64, "the rank at the other end of a send or receive"),
        place_in_group=(pl.Int64, "this rank's"),
    ),
    "messages": Layout(
        channel=(ID, "in `channels`; messages are in the order of their calls"),
        step=(pl.Int64, "the step that issued it"),
        sequence=(pl.Int64, "its place among the group's collectives, where the trace says"),
        message_bytes=(pl.Int64, "its size"),
        start=(TIME, "when the exchange began"),
        end=(TIME, "when it ended"),
        held_ns=(pl.Float64, "the time in which the rank could only wait while it ran"),
    ),
    "collectives": Layout(
        collective=(pl.String, "its name"),
        collective_kind=(pl.String, "how its data crosses the links"),
        process_group=(pl.String, "torch's name for the group"),
        group_size=(pl.Int64, "its ranks"),
        message_bytes=(pl.Int64, "its size"),
        calls=(pl.Int64, "over the whole trace"),
        call_ns=(pl.Float64, "their mean time"),
    ),
    "activities": Layout(
        _MEANS,
        activity=(pl.String, "a class of work or a cause of idle time; they add up to the step"),
        group=(pl.String, "class, idle or other"),
    ),
    "places": Layout(
        _MEANS,
        side=(pl.String, "host, for the host's time without its waits; gpu, for the work that is launched there"),
        kind=(pl.String, "range, module, line, op or kernel; places hold each other, so they do not add up"),
        place=(pl.String, "its name"),
    ),
    "kernels": Layout(
        _MEANS,
        kernel=(pl.String, "its name"),
        shapes=(pl.String, "those of its op"),
        blocks=(pl.Int64, "its grid"),
        launches=(pl.Float64, "in a step"),
    ),
    "stage_activities": Layout(
        activity=(pl.String, "forward, backward, bubble or other; only a pipeline's stages have any"),
        per_step_ns=(pl.Float64, "they add up to the step"),
    ),
    "stretches": Layout(
        activity=(pl.String, "as in `stage_activities`, for the last steps alone"),
        step=(pl.Int64, "the step that it is in"),
        start=(TIME, "when it began"),
        end=(TIME, "when it ended"),
    ),
}


@dataclass(frozen=True)
class Fullness:
    peak_bytes: int | None = None
    kinds: dict[str, int] = field(default_factory=dict)  # the bytes of each at the peak
    failure: str | None = None  # if it died of lack of memory, what follows "ran out of memory"; can be empty


@dataclass(frozen=True)
class Rank:
    """Plain values and Parquet, which travel between machines whatever their polars."""

    error: str | None = None
    missing: str | None = None  # why its trace cannot be judged
    stop: str | None = None  # what ended the job while it was traced, if not lack of memory
    number: int | None = None
    figures: dict[str, Any] = field(default_factory=dict)  # for its row of the `ranks` table
    fullness: Fullness = field(default_factory=Fullness)
    world_size: int | None = None
    devices: int = 0
    has_steps: bool = False  # if not, the whole trace counts as one
    does_work: bool = False  # on a GPU, or with other ranks
    waits_on_host: bool = False  # such waits are inferred
    start: int = 0
    end: int = 0
    warnings: list[Notice] = field(default_factory=list)
    packed: dict[str, bytes] = field(default_factory=dict)  # empty tables are left out


def packed(tables: dict[str, pl.DataFrame]) -> dict[str, bytes]:
    files = {}
    for name, table in tables.items():
        if table.height:
            RANK_TABLES[name].select(table).write_parquet(file := io.BytesIO(), statistics=False)
            files[name] = file.getvalue()
    return files


def gathered(ranks: dict[int, Rank], name: str) -> pl.DataFrame:
    """That table of all these ranks, with each one's key as `id`."""
    having = {key: rank.packed[name] for key, rank in ranks.items() if name in rank.packed}
    tables = [pl.read_parquet(content, parallel="none") for content in having.values()]
    ids = np.repeat(np.array(list(having), dtype=int), [table.height for table in tables])
    rows = pl.concat(tables, rechunk=True) if tables else RANK_TABLES[name].from_rows([])
    return rows.with_columns(pl.Series("id", ids, dtype=ID))
