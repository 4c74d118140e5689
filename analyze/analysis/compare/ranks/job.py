"""The traces of a job on one clock, with each step split into own time, waiting and transfer."""

import polars as pl

from analyze.analysis.compare.ranks.clocks import clock_offsets
from analyze.analysis.compare.ranks.matching import OF_LINE, lines_of, matched, without_impossible
from analyze.analysis.compare.ranks.rank import gathered
from analyze.analysis.compare.ranks.roster import Roster
from analyze.analysis.compare.ranks.stages import stages_of
from analyze.analysis.compare.ranks.waits import lost_waiting, with_waits
from analyze.model.layout import ID

_SHOWS_ITS_WAITS = 0.5  # of the held time; a host with less to spare waits in a way that the trace does not show
_SLOT = ("cycle", "slot")
_wall, _held, _step = pl.col("wall_ns"), pl.col("held_ns"), pl.col("step")


class Job:
    """`traces` is the roster's table with `clock_offset_ns` and `stage`. `messages` are matched, and on one clock.

    `steps` has a row for each trace and step. Ranks that share `cycle` and `slot` took that step together. Its times:
    `wall_ns`; `skew_ns`, the wait for a profiler that started later; `late_ns`, by which the rank entered it late;
    `held_ns`, of which `wait_ns` is waiting and the rest transfer; and `own_ns`. To compare those, multiply by `scale`.
    """

    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        counting = roster.counting
        about = roster.traces.select("id", "rank", "member", "cycle", "has_steps")
        steps = _with_slots(gathered(roster.ranks, "steps").join(about, on="id", maintain_order="left"))
        self.channels = lines_of(gathered(counting, "channels").join(about, on="id", maintain_order="left"))
        messages = (
            gathered(counting, "messages")
            .join(self.channels.select("id", "channel", *OF_LINE), on=["id", "channel"], maintain_order="left")
            .join(steps.select("id", "step", "slot", "has_steps"), on=["id", "step"], maintain_order="left")
        )
        messages = matched(messages).drop("slot", "has_steps")
        offsets = pl.DataFrame(
            list(clock_offsets(messages).items()), {"id": ID, "clock_offset_ns": pl.Int64}, orient="row"
        )
        self.traces = roster.traces.join(offsets, on="id", how="left", maintain_order="left").join(
            stages_of(messages, self.channels), on="id", how="left", maintain_order="left"
        )
        self.is_pipeline = self.traces["stage"].drop_nulls().n_unique() > 1
        self.messages = with_waits(without_impossible(self.on_one_clock(messages)))
        self.lost = lost_waiting(self.messages, self.channels)
        steps = self.on_one_clock(steps).with_columns(wall_ns=pl.col("end") - pl.col("start"))
        self.steps = self._split(self._with_starts(_hidden_by_host(steps)))

    def on_one_clock(self, table: pl.DataFrame) -> pl.DataFrame:
        offsets = self.traces.select("id", ahead=pl.col("clock_offset_ns").fill_null(0))
        table = table.join(offsets, on="id", maintain_order="left")
        return table.with_columns(pl.col("start", "end") - pl.col("ahead")).drop("ahead")

    def _with_starts(self, steps: pl.DataFrame) -> pl.DataFrame:
        """Ranks begin their first step apart if one is late, and also if their profilers start apart.

        Later steps distinguish the two. With only one, a lead of more than a whole step is taken for the profiler's.
        """
        aligned = self.traces.drop_nulls("clock_offset_ns")["id"]
        is_first = (_step == _step.min().over("id")) & pl.col("id").is_in(aligned.implode())
        steps = steps.with_columns(first_start=pl.when(is_first).then("start"), is_only=pl.len().over("id") == 1)
        first_start, is_only = pl.col("first_start"), pl.col("is_only")
        after_first, before_last = (
            first_start - first_start.min().over(_SLOT),
            first_start.max().over(_SLOT) - first_start,
        )
        is_within_step = (after_first + before_last) <= _wall.min().over(_SLOT)
        is_late = is_only & pl.col("has_steps") & is_within_step
        longer_than_later = _wall - _wall.slice(1).median().over("id")
        skew = pl.min_horizontal(before_last, _held, pl.when(~is_only).then(longer_than_later))
        between_steps = (pl.col("start") - pl.col("end").shift()).over("id")
        # A pipeline's first stage finishes last, so its stages always begin apart.
        lead = pl.when(is_late & (not self.is_pipeline)).then(after_first)
        return steps.with_columns(
            skew_ns=pl.when(first_start.is_not_null() & ~is_late).then(skew.clip(0)).fill_null(0),
            late_ns=pl.coalesce(lead, between_steps - between_steps.min().over(_SLOT), 0).clip(0),
        )

    def _split(self, steps: pl.DataFrame) -> pl.DataFrame:
        lost = self.lost.group_by("id", "step").agg(pl.col("lost_ns").sum())
        counts = self.messages.group_by("id").agg(count=pl.len())
        steps = steps.join(lost, on=["id", "step"], how="left", maintain_order="left")
        steps = steps.join(counts, on="id", how="left", maintain_order="left")
        skew, count = pl.col("skew_ns"), pl.col("count")
        # With no steps, recordings can hold more or less of the job, and their collectives show how much.
        is_comparable = pl.col("has_steps") | self.is_pipeline
        return steps.with_columns(
            own_ns=_wall - _held + pl.col("late_ns"),
            held_ns=_held - skew,
            wait_ns=(pl.col("lost_ns").clip(None, _held) - skew).clip(0),
            scale=pl.when(is_comparable).then(1.0).otherwise(count.median().over("cycle") / count).fill_null(1.0),
            communicates=count.is_not_null(),
        )


def _with_slots(steps: pl.DataFrame) -> pl.DataFrame:
    """Steps go by their numbers. A trace that shares none with the cycle's first goes by their order."""
    is_of_first = pl.col("id") == pl.col("id").min().over("cycle")
    steps = steps.with_columns(of_first=pl.when(is_of_first).then(_step))
    first, last = pl.col("of_first").min().over("cycle"), pl.col("of_first").max().over("cycle")
    steps = steps.with_columns(is_shared=_step.is_between(first, last), first=first)
    by_order = pl.col("first") + _step - _step.min().over("id")
    slot = pl.when(pl.col("is_shared").any().over("id")).then(_step).otherwise(by_order)
    return steps.with_columns(slot=slot).drop("of_first", "is_shared", "first")


def _hidden_by_host(steps: pl.DataFrame) -> pl.DataFrame:
    """While a GPU waits, its host goes on with work that the step needs anyway. Only its spare time is lost."""
    spared = pl.min_horizontal("held_ns", "spare_ns")
    shows_waits = spared.sum().over("cycle") >= _SHOWS_ITS_WAITS * _held.sum().over("cycle")
    return steps.with_columns(held_ns=pl.when(shows_waits).then(spared).otherwise(_held))
