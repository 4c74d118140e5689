"""The report on the ranks of one job."""

from functools import partial
from typing import Any

import polars as pl

from analyze.analysis.common import LEAST_SHARE
from analyze.analysis.compare.ranks import wording
from analyze.analysis.compare.ranks.causes import Causes
from analyze.analysis.compare.ranks.damage import damaged_ranks, no_comparison, what_is_lacking
from analyze.analysis.compare.ranks.fullness import JobMemory
from analyze.analysis.compare.ranks.job import Job
from analyze.analysis.compare.ranks.rank import Rank, gathered
from analyze.analysis.compare.ranks.roster import roster_of
from analyze.analysis.compare.ranks.stages import stage_table, stage_timeline
from analyze.analysis.compare.ranks.stragglers import Stragglers, find_stragglers
from analyze.analysis.metrics.collectives import KEYS, bus_bandwidth
from analyze.model.notices import Notice, notice
from analyze.model.words import duration, percent, sentences
from analyze.report.model import Report, TableSource, in_us, summary_of, tables_of

_NOTABLE_UNMATCHED = 0.1  # of the time in collectives; less cannot change the waits by much
_NOTABLE_SKEW = 0.25  # of a step; first steps are often a little longer
_BY_RANK = ("rank", "cycle", "id")
_skew = pl.col("skew_ns")


def ranks_report(title: str, files: list[tuple[str, Rank]]) -> Report:
    """`files` has each one's name with what came of it."""
    damaged = damaged_ranks(files)
    roster, lacking = roster_of(title, files, damaged), what_is_lacking(files, damaged)
    memory = JobMemory(roster)
    if not roster.counting:
        return no_comparison(title, roster, lacking, memory)
    job, counting = Job(roster), roster.counting
    found = find_stragglers(job)
    causes = Causes(job, found)
    ranks = _rank_table(job, found).join(memory.columns, on="id", how="left", maintain_order="left")
    names = job.traces.select("rank", "trace", "stage", member="id")
    stragglers = causes.table.join(names, on="member", maintain_order="left").with_columns(steps=found.steps)
    stages = stage_table(job.traces, gathered(counting, "stage_activities"), ranks.select("id", "skew_ns"))
    drawn = {key: counting[key] for key in _of_each_stage(ranks)}
    counted = ranks.drop_nulls("member")

    summary = _summary(job, counted, stragglers, found.gain_ns, is_judged=found.steps > 0) | memory.summary()
    unmatched = _unmatched(job)
    judgement = wording.verdict(summary, counted, stragglers, stages, all_match=not (unmatched or damaged))
    others = "The other ranks are compared." if damaged else None
    summary["verdict"] = sentences(memory.failures(), lacking, others, judgement, memory.imbalance())
    frames: dict[str, TableSource] = {
        "ranks": ranks,
        "stragglers": stragglers,
        "straggler_places": stragglers.select("member", "rank", "trace").join(
            causes.places, on="member", maintain_order="left_right"
        ),
        "stages": stages,
        "stage_timeline": stage_timeline(ranks, job.on_one_clock(gathered(drawn, "stretches")), job.steps),
        "collectives": _collective_table(gathered(counting, "collectives")),
        "rank_steps": _step_table(job, found).filter(~pl.col("id").is_in(damaged)),
        "matches": partial(_match_table, job),
    }
    has_gpu = any(rank.devices for rank in counting.values())
    return Report(
        kind="ranks",
        title=title,
        verdict=summary["verdict"],
        headline=[*wording.headline(summary, counted, has_gpu), *memory.headline()],
        notes=[
            *wording.NOTES,
            *([wording.INFERRED_WAITS] if any(rank.waits_on_host for rank in counting.values()) else []),
        ],
        summary=summary_of("ranks", summary),
        warnings=[*roster.notices, *unmatched, *_start_skew(job, summary["step_us"])],
        tables=tables_of("ranks", frames),
    )


def _summary(
    job: Job, ranks: pl.DataFrame, stragglers: pl.DataFrame, gain_ns: float, is_judged: bool
) -> dict[str, Any]:
    steps = pl.col("steps")
    members = ranks.group_by("member").agg((pl.col("step_ns", "wait_per_step_ns") * steps).mean() / steps.mean())
    step, wait = members.select(pl.col("step_ns", "wait_per_step_ns").median()).row(0)
    worst = stragglers.row(0, named=True) if stragglers.height else {}
    return {
        "traces": job.traces.height,
        "world_size": job.roster.world_size,
        "step_us": in_us(step),
        "wait_per_step_us": in_us(wait),
        "stragglers": stragglers.height if is_judged else None,
        "straggler": worst.get("rank"),
        "straggler_cost_us": in_us(worst.get("cost_ns")),
        "straggler_part": worst.get("activity"),
        "straggler_excess_us": in_us(worst.get("excess_ns")),
        "straggler_place": worst.get("place"),
        "step_without_stragglers_us": in_us(max(step - gain_ns, 0)) if worst else None,
    }


def _rank_table(job: Job, found: Stragglers) -> pl.DataFrame:
    """Figures per step leave out the wait for a profiler that started later."""
    figures = pl.DataFrame([rank.figures for rank in job.roster.ranks.values()], infer_schema_length=None)
    figures = figures.cast({"mfu": pl.Float64})
    is_matched, wait = pl.col("wait_ns").count() > 0, pl.col("wait_ns").fill_null(0)
    steps = job.steps.join(found.by_step, on=["id", "step"], how="left", maintain_order="left")
    means = steps.group_by("id").agg(
        _skew.mean(),
        pl.col("cost_ns").mean(),
        own_per_step_ns=pl.when(pl.col("communicates").any()).then(pl.col("own_ns").mean()),
        wait_per_step_ns=pl.when(is_matched).then(wait.mean()),
        transfer_per_step_ns=pl.when(is_matched).then((pl.col("held_ns") - wait).mean()),
    )
    table = job.traces.hstack(figures).join(means, on="id").join(_waits_for(job), on="id", how="left")
    exposed, step = pl.col("exposed_comm_per_step_ns"), pl.col("step_ns") - _skew
    skew_on_gpu = pl.min_horizontal(exposed, _skew)
    is_only_file = pl.len().over("member") == 1
    is_late_here = is_only_file | (pl.col("cost_ns") > LEAST_SHARE * step)
    is_straggler = pl.col("member").is_in(found.table["member"].implode()) & is_late_here
    return table.with_columns(
        pl.col("busy_per_step_ns", "exposed_comm_per_step_ns") - skew_on_gpu,
        (pl.col("idle_per_step_ns") - (_skew - skew_on_gpu)).clip(0),
        pl.when(pl.col("wait_per_step_ns") > LEAST_SHARE * step).then("waits_for").alias("waits_for"),
        pl.col("mfu") * pl.col("step_ns") / step,
        step_ns=step,
        is_straggler=pl.when(pl.col("cost_ns").is_not_null()).then(is_straggler),
    ).sort(_BY_RANK, nulls_last=True)


def _waits_for(job: Job) -> pl.DataFrame:
    lost = job.lost.filter(pl.col("id") != pl.col("last_id")).group_by("id", "last_id").agg(pl.col("lost_ns").sum())
    longest = lost.sort(-pl.col("lost_ns"), "last_id").unique("id", keep="first")
    return longest.join(job.traces.select(last_id="id", waits_for="rank"), on="last_id").select("id", "waits_for")


def _of_each_stage(ranks: pl.DataFrame) -> pl.Series:
    """One trace of each stage in the last cycle: a straggler's, if the stage has one."""
    last = ranks.drop_nulls("stage").filter(pl.col("cycle") == pl.col("cycle").max())
    return last.sort(~pl.col("is_straggler").fill_null(False), "id").unique("stage", keep="first")["id"]


def _step_table(job: Job, found: Stragglers) -> pl.DataFrame:
    steps = job.steps.join(job.traces.select("id", "trace"), on="id").join(found.by_step, on=["id", "step"], how="left")
    return steps.with_columns(
        own_ns=pl.when("communicates").then("own_ns"), transfer_ns=pl.col("held_ns") - pl.col("wait_ns")
    ).sort(*_BY_RANK, "step", nulls_last=True)


def _match_table(job: Job) -> pl.DataFrame:
    about = job.channels.select("id", "channel", "rank", "cycle", "collective", "process_group", "role", "peer")
    lasts = job.traces.select(last_id="id", last_rank="rank")
    start = pl.col("start")
    return (
        job.messages.join(about, on=["id", "channel"], maintain_order="left")
        .join(lasts, on="last_id", how="left", maintain_order="left")
        .with_columns(start_ns=start - job.steps["start"].min(), dur_ns=pl.col("end") - start)
        .with_columns(transfer_ns=pl.col("dur_ns") - pl.col("wait_ns"))
        .sort(pl.col("match").is_null(), start.min().over("match"), "match", *_BY_RANK, "start", nulls_last=True)
        .with_columns(pl.when(pl.col("match").is_not_null()).then(pl.col("match").rle_id()).alias("match"))
    )


def _collective_table(collectives: pl.DataFrame) -> pl.DataFrame:
    each = pl.col("call_ns")
    return (
        collectives.group_by("collective_kind", *KEYS)
        .agg(pl.col("calls").max(), min_ns=each.min(), mean_ns=each.mean(), max_ns=each.max())
        .with_columns(bus_bandwidth(pl.col("min_ns")))
        .sort(-pl.col("mean_ns") * pl.col("calls"), *KEYS)
    )


def _unmatched(job: Job) -> list[Notice]:
    """A message to a rank that has no trace here has a warning of its own."""
    time = (pl.col("end") - pl.col("start")).cast(pl.Float64)
    alone, whole = job.messages.select(alone=time.filter(pl.col("match").is_null()).sum(), whole=time.sum()).row(0)
    if job.traces["member"].drop_nulls().n_unique() == 1 or alone <= _NOTABLE_UNMATCHED * whole:
        return []
    return [notice("unmatched_collectives", f"{percent(alone / whole)} of collective time matches no other rank's.")]


def _start_skew(job: Job, step_us: float) -> list[Notice]:
    longest_us = job.steps.select(_skew.max()).item() / 1000
    if longest_us <= _NOTABLE_SKEW * step_us:
        return []
    return [notice("start_skew", f"In their first step, ranks wait up to {duration(longest_us)} for others to begin.")]
