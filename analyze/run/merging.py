"""`analyze merge`: one trace for a viewer, from a job's folder or from some steps of one trace."""

import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import orjson
import polars as pl

from analyze.analysis.compare.ranks.job import Job
from analyze.analysis.compare.ranks.roster import roster_of
from analyze.analysis.excerpt import excerpt_of
from analyze.model.errors import AnalyzeError
from analyze.model.excerpt import Placing
from analyze.model.notices import Notice, notice
from analyze.model.options import Options, number_spans
from analyze.model.words import some
from analyze.read.kineto.copying import Copier
from analyze.read.reader import blocks_of
from analyze.run import files
from analyze.run.pipeline import TraceSource, Watch
from analyze.run.several import Workers, reduce_folder

_GZIP = 16 + zlib.MAX_WBITS  # zlib's way to ask for that container
_QUICK = 1  # gzip's level: the file is for one look, and higher levels would take most of the time
# The other warnings are about figures, of which a merged trace has none.
_ABOUT_THE_FILES = ("unreadable_trace", "duplicate_rank", "truncated", "invalid_json", "bad_time", "mixed_up_times")


class Input(NamedTuple):
    path: Path
    name: str
    options: Options
    rank: int | None = None
    clock_offset_ns: int | None = None


def inputs_of_folder(
    folder: Path, ranks: str | None, options: Options, workers: Workers
) -> tuple[list[Input], list[Notice]]:
    """All ranks are read, since two that share no collective are aligned through others."""
    wanted, paths = number_spans("--ranks", ranks, "ranks"), files.candidates(folder)
    every_step = replace(options, steps=None, iterations=None)
    roster = roster_of(str(folder), reduce_folder(folder, paths, every_step, workers))
    job = Job(roster)
    traces = job.traces.sort("rank", "cycle", "id", nulls_last=True)
    traces = _chosen(traces, "rank", wanted, f"{folder}: --ranks {ranks}")
    steps = _chosen(
        job.steps.join(traces, on="id", how="semi"), "step", options.step_spans(), f"{folder}: --steps {options.steps}"
    )
    lacking = traces.filter(~pl.col("id").is_in(steps["id"].implode()))
    lacking = lacking.filter(~pl.col("member").is_in(steps["member"].drop_nulls().implode()).fill_null(False))
    traces = traces.join(steps.group_by("id").agg("step"), on="id", maintain_order="left")

    inputs = []
    for row in traces.rows(named=True):
        own = replace(options, steps=",".join(map(str, row["step"]))) if options.steps else options
        rank = None if row["member"] is None else row["rank"]
        inputs.append(Input(paths[row["id"]], row["trace"], own, rank, row["clock_offset_ns"]))
    notices = [found for found in roster.notices if found.code in _ABOUT_THE_FILES]
    if lacking.height:
        notices.append(notice("missing_steps", f"None of those steps is in {some(lacking['trace'].to_list())}."))
    if len(inputs) > 1 and (unaligned := [entry.name for entry in inputs if entry.clock_offset_ns is None]):
        notices.append(notice("unaligned_clock", f"No collective of {some(unaligned)} matches another rank's."))
    return inputs, notices


def _chosen(table: pl.DataFrame, column: str, spans: list[tuple[int, float]], asked: str) -> pl.DataFrame:
    conditions = [pl.col(column).is_between(*span) for span in spans]
    if any(table.filter(condition).is_empty() for condition in conditions):
        present = table[column].drop_nulls().unique().sort().to_list()
        raise AnalyzeError(f"{asked} asks for some that it lacks. It has {some(present) or 'none'}. Change or drop it.")
    return table.filter(pl.any_horizontal(conditions)) if spans else table


class MergedTrace:
    """The counts and `notices` are complete once `content` is used up."""

    def __init__(self, inputs: list[Input], use_cache: bool, watch: Watch) -> None:
        self._inputs, self._use_cache, self._watch = inputs, use_cache, watch
        self.copier = Copier()
        self.bytes = 0
        self.notices: list[Notice] = []

    def content(self, is_gzipped: bool) -> Iterator[bytes]:
        packer = zlib.compressobj(_QUICK, wbits=_GZIP)
        for text in self._texts():
            self.bytes += len(text)
            yield packer.compress(text) if is_gzipped else text
        if is_gzipped:
            yield packer.flush()

    def _texts(self) -> Iterator[bytes]:
        sources = [
            {"trace": entry.name, "rank": entry.rank, "clock_offset_ns": entry.clock_offset_ns}
            for entry in self._inputs
        ]
        yield files.MERGED_START + orjson.dumps(sources) + b',\n"traceEvents":[\n'
        origin = None
        for entry in self._inputs:
            source = TraceSource(entry.path, entry.options, use_cache=self._use_cache, watch=self._watch)
            excerpt = excerpt_of(source.scope())
            self.notices += [found for found in source.scope().linked.notices if found.code in _ABOUT_THE_FILES]
            del source  # its tables are not needed for the copying
            own_origin = excerpt.base_time_ns - (entry.clock_offset_ns or 0)
            origin = own_origin if origin is None else origin
            placing = Placing(entry.name if entry.rank is None else f"rank {entry.rank}", own_origin - origin)
            with blocks_of(entry.path) as blocks:
                yield from self.copier.events(blocks, excerpt, placing if len(self._inputs) > 1 else None)
        header = {
            key: value for key, value in self.copier.header.items() if key not in ("traceEvents", files.MERGED_KEY)
        }
        yield b"\n]" + (b"," if header else b"") + orjson.dumps(header)[1:] + b"\n"
