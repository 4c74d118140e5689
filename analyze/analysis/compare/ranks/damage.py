"""Traces that lack what a verdict needs. They are listed, and count in no comparison."""

import polars as pl

from analyze.analysis.compare.ranks.fullness import JobMemory
from analyze.analysis.compare.ranks.rank import Rank
from analyze.analysis.compare.ranks.roster import Roster
from analyze.model.words import UNKNOWN, sentences, some
from analyze.report.model import Figure, Report, empty_report, no_rows, tables_of
from analyze.report.schema import schemas


def damaged_ranks(files: list[tuple[str, Rank]]) -> set[int]:
    """By their place among the files. A server's frontend has no GPU work either, and is no rank."""
    has_workers = any(rank.does_work for _, rank in files)
    return {
        key
        for key, (_, rank) in enumerate(files)
        if rank.missing and (rank.does_work or rank.number is not None or not has_workers)
    }


def what_is_lacking(files: list[tuple[str, Rank]], damaged: set[int]) -> str | None:
    """Each cause once, after the files that have it."""
    names: dict[str, list[str]] = {}
    for key, (name, rank) in enumerate(files):
        if cause := (rank.missing if key in damaged else rank.stop):
            names.setdefault(cause, []).append(name)
    return sentences(*(f"{some(having)}: {cause}" for cause, having in names.items())) or None


def no_comparison(title: str, roster: Roster, lacking: str | None, memory: JobMemory) -> Report:
    """The report on a job in which no rank's time can be judged."""
    verdict = sentences(memory.failures(), lacking, memory.imbalance())
    numbers = pl.selectors.by_name("rank", "step", "stage", require_all=False)
    frames = {name: no_rows("ranks", name).cast({numbers: pl.Int64}) for name in schemas("ranks")}
    listed = roster.traces.select("id", "rank", "trace", "cycle", is_straggler=pl.lit(None, pl.Boolean))
    listed = listed.join(memory.columns, on="id", maintain_order="left").drop("id")
    frames["ranks"] = pl.concat([frames["ranks"].drop(listed.columns), listed], how="diagonal")
    known = {"traces": roster.traces.height, "world_size": roster.world_size, "verdict": verdict} | memory.summary()
    headline = Figure("Traces", str(roster.traces.height)), Figure("Step", UNKNOWN), *memory.headline()
    report = empty_report("ranks", title, verdict, known, roster.notices, *headline)
    return report.changed(tables=tables_of("ranks", frames))
