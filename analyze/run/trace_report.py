"""The report of one trace. Each piece is asked of its source when it is first read."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import polars as pl

from analyze.model.options import Options
from analyze.report.model import Answer, Coverage, Figure, Overview, Pointer, Report, Table, TraceDetails
from analyze.report.per_step import with_per_step
from analyze.report.schema import schemas
from analyze.run import files
from analyze.run.pipeline import TraceSource, Watch, unwatched


class TraceReport(Report):
    def __init__(self, source: TraceSource, title: str) -> None:
        self._answer, self._coverage = source.answer, source.answer("tables:coverage", Coverage)
        self.kind, self.title, self.warnings = "trace", title, self._coverage.warnings
        self.tables = self._tables("tables:table")
        self.steady_tables = {} if self._coverage.is_all_in_steps else self._tables("tables:table_in_steps")

    def _tables(self, function: str) -> dict[str, Table]:
        declared = (schema for name, schema in schemas("trace").items() if name != "summary")
        return {one.name: Table(one, partial(self._answer, function, pl.DataFrame, one.name)) for one in declared}

    @property
    def steps(self) -> int:
        return self._coverage.steps or 1

    @cached_property
    def summary(self) -> dict[str, Any]:  # type: ignore[override]
        return {"trace": self.title} | self._answer("summary:summary_values", dict[str, Any])

    @cached_property
    def verdict(self) -> str:  # type: ignore[override]
        return str(self.summary["verdict"])

    @cached_property
    def headline(self) -> list[Figure]:  # type: ignore[override]
        return self._answer("headline:overview_of", Overview).headline

    @cached_property
    def notes(self) -> list[str]:  # type: ignore[override]
        return self._answer("headline:overview_of", Overview).notes

    @cached_property
    def details(self) -> TraceDetails:  # type: ignore[override]
        return self._answer("summary:details", TraceDetails)

    @cached_property
    def pointers(self) -> dict[str, Pointer]:  # type: ignore[override]
        return self._answer("findings.advice:evidence_pointers", dict[str, Pointer])

    def is_blank(self, name: str) -> bool:
        return name in self._coverage.blank_tables

    def ask(self, function: str, kind: type[Answer], *arguments: object) -> Answer:
        return self._answer(function, kind, *arguments)

    def prepare(self, tables: Sequence[Table]) -> None:
        """polars and numpy release the GIL, so these overlap with the replay, which the summary and findings need."""
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(1) as helper:
            frames = helper.map(lambda table: table.frame, reversed(tables))
            _ = self.summary, self.frame("findings"), list(frames)


def trace_report(source: TraceSource, title: str | None = None) -> Report:
    report = TraceReport(source, title or source.title)
    return with_per_step(report) if report._coverage.steps else report


def trace_reports(paths: list[Path], options: Options, use_cache: bool, watch: Watch = unwatched) -> Iterator[Report]:
    """One at a time, since each holds its trace in memory."""
    paths = [files.one_trace(path) for path in paths]
    for path, title in zip(paths, files.labels(paths), strict=True):
        yield trace_report(TraceSource(path, options, use_cache=use_cache, watch=watch), title)
