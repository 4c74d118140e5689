"""One report, whatever the command."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import polars as pl

from analyze.model.errors import AnalyzeError
from analyze.model.notices import Notice
from analyze.model.vocabulary import MfuKind
from analyze.model.workloads import WORKLOADS, Workload
from analyze.report.schema import Kind, TableSchema, no_such, schemas

Answer = TypeVar("Answer")
TableSource = pl.DataFrame | Callable[[], pl.DataFrame]  # a function puts the work off until the table is asked for
GATE = "Gate"  # the label of the figure that says how a gate came out


class Figure(NamedTuple):
    """A headline figure, ready to print."""

    label: str
    value: str
    detail: str = ""


class Table:
    def __init__(self, schema: TableSchema, load: Callable[[], pl.DataFrame], per_step: "Table | None" = None) -> None:
        self.schema = schema
        self.per_step = per_step  # the same for one step, where that differs; see per_step.py
        self._load = load
        self._frame: pl.DataFrame | None = None

    @property
    def frame(self) -> pl.DataFrame:
        if self._frame is None:  # before Python 3.12, a cached_property lets only one table load at a time
            self._frame = self._load()
        return self._frame

    @property
    def for_people(self) -> "Table":
        return self.per_step or self


class Pointer(NamedTuple):
    """Where a finding's evidence is."""

    table: str
    columns: list[str]
    rows: list[int]  # places in the table
    rows_in_steps: list[int]  # and in its form for one step
    launch_share: float  # of the launches that those rows count, the share that the finding is about


@dataclass(frozen=True)
class TraceDetails:
    """What charts and comparisons need to know of one trace, and its tables hold only as text or not at all."""

    mfu_kind: MfuKind = "exact"
    unprofiled_steps_us: list[float] = field(default_factory=list)
    unprofiled_after_profiler: bool = False
    stray_devices: list[int] = field(default_factory=list)
    steady_totals: dict[str, Any] = field(default_factory=dict)  # the summary's totals over the steps alone
    # Where most time has no module, classes stand in for categories.
    layers_go_by_class: bool = False
    model_goes_by_class: bool = False
    # A report that was read back from JSON has no events, so work outside the steps cannot be taken out of its sums.
    is_stored: bool = False
    sums_hold_other_work: bool = False
    keys_lacking: int = 0  # of today's summary; two reports that differ in this are from different releases


class Coverage(NamedTuple):
    """What any answer about one trace needs, even a single table."""

    steps: int  # 0 if none was finished
    is_all_in_steps: bool
    warnings: list[Notice]
    blank_tables: list[str]  # those about events of which the trace has none


class Overview(NamedTuple):
    headline: list[Figure]
    notes: list[str]


@dataclass(eq=False)
class Report:
    kind: Kind
    title: str
    verdict: str
    headline: list[Figure]
    notes: list[str]  # conventions, inferences and what is missing: to be shown with the figures
    summary: dict[str, Any]
    warnings: list[Notice]
    tables: dict[str, Table]  # every table of the kind but `summary`, in order; any may be empty
    steady_tables: dict[str, Table] = field(default_factory=dict)  # see `in_steps`
    details: TraceDetails = field(default_factory=TraceDetails)
    pointers: dict[str, Pointer] = field(default_factory=dict)  # by the finding's code

    def changed(self, **pieces: Any) -> "Report":
        """Unlike `dataclasses.replace`, it reads none of the others, which may not be computed yet."""
        report = copy(self)
        vars(report).update(pieces)
        return report

    def prepare(self, tables: Sequence[Table]) -> None:
        """A hint that the whole report is about to be read, with these tables."""

    def is_blank(self, name: str) -> bool:
        """Whether it is known, without computing that table, to have nothing for people to see."""
        return False

    def ask(self, function: str, kind: type[Answer], *arguments: object) -> Answer:
        """Of one trace: what a function of its scope gives, named as "module:name" under analyze.analysis."""
        raise NotImplementedError

    @property
    def is_whole(self) -> bool:
        """False after `--table`, a query or several traces: there is then nothing to draw."""
        return all(name in self.tables for name in schemas(self.kind) if name != "summary")

    @property
    def workload(self) -> Workload:
        """Of one trace."""
        return WORKLOADS[self.summary["workload"]]

    @property
    def steps(self) -> int:
        """What totals are divided by. With no whole step they stay as they are."""
        steps: int = self.summary["steps"]
        return steps or 1

    def table(self, name: str) -> Table:
        if name == "summary" and name not in self.tables:
            return Table(schemas(self.kind)[name], lambda: pl.DataFrame([self.summary]))
        if name not in self.tables:
            raise AnalyzeError(no_such("table", name, schemas(self.kind)))
        return self.tables[name]

    def frame(self, name: str) -> pl.DataFrame:
        return self.table(name).frame

    def in_steps(self, name: str) -> pl.DataFrame:
        """A table of totals without what lies outside the steps, fit to be divided by their number."""
        return self.steady_tables[name].frame if name in self.steady_tables else self.frame(name)


def tables_of(kind: Kind, frames: Mapping[str, TableSource]) -> dict[str, Table]:
    declared = (schema for name, schema in schemas(kind).items() if name != "summary")
    return {schema.name: Table(schema, partial(in_schema, schema, frames[schema.name])) for schema in declared}


def in_schema(schema: TableSchema, rows: TableSource) -> pl.DataFrame:
    """Cut to the schema's columns. Nanoseconds become microseconds."""
    frame = rows() if callable(rows) else rows
    dtypes = frame.schema

    def column(name: str) -> pl.Expr:
        if name not in dtypes:
            return (pl.col(f"{name.removesuffix('_us')}_ns") / 1000).round(3).alias(name)
        if dtypes[name] == pl.Enum:
            return pl.col(name).cast(pl.String)
        return pl.col(name).cast(pl.Int64) if dtypes[name].is_unsigned_integer() else pl.col(name)

    return frame.select(column(entry.name) for entry in schema.columns)


def in_us(ns: float | None) -> float | None:
    """The same for a figure of a summary."""
    return None if ns is None else round(ns / 1000, 3)


def no_rows(kind: Kind, name: str) -> pl.DataFrame:
    columns = schemas(kind)[name].columns
    return pl.DataFrame(schema={column.name: pl.Float64 if column.unit else pl.String for column in columns})


def summary_of(kind: Kind, values: Mapping[str, Any]) -> dict[str, Any]:
    return {column.name: values[column.name] for column in schemas(kind)["summary"].columns}


def empty_report(
    kind: Kind, title: str, verdict: str, known: Mapping[str, Any], warnings: list[Notice], *headline: Figure
) -> Report:
    """For traces that allow no answer: tables have no rows, and the summary is null but for what is `known`."""
    summary = {column.name: known.get(column.name) for column in schemas(kind)["summary"].columns}
    tables = tables_of(kind, {name: no_rows(kind, name) for name in schemas(kind)})
    return Report(kind, title, verdict, list(headline), [], summary, warnings, tables)
