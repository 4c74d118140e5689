"""Questions put to a finished report: sorting, and one table across several traces."""

from collections.abc import Callable, Iterable
from functools import partial

import polars as pl

from analyze.model.notices import Notice
from analyze.report.model import Report, Table
from analyze.report.schema import TableSchema, schemas

_MAIN_FIGURES = (
    *("trace", "bound", "step_us", "unprofiled_step_us", "decode_us", "step_idle_share", "mfu", "tokens_per_s"),
    "peak_allocated_bytes",
)


def sorted_by(table: Table, column: str) -> Table:
    """Numbers largest first, text in order."""
    frame = table.frame
    ordered = frame.sort(column, descending=frame.schema[column].is_numeric(), nulls_last=True, maintain_order=True)
    return Table(table.schema, lambda: ordered, table.per_step and sorted_by(table.per_step, column))


def stacked(reports: Iterable[Report], name: str) -> tuple[Report, Table]:
    """One table of several traces, with each row's trace first, and a report that holds their warnings."""
    titles, tables, warnings = [], [], []
    for report in reports:  # only the table is kept of each, so that memory does not grow with their number
        titles.append(report.title)
        tables.append(_detached(report.table(name)))
        warnings += named_warnings([report])
        del report
    shown = [table.for_people for table in tables]
    # A trace of one step has no form per step, since its totals are that already.
    schema = next((table.per_step.schema for table in tables if table.per_step), None)
    table = _stack(tables[0].schema, titles, tables, _stack(schema, titles, shown) if schema else None)
    return Report("trace", f"{len(titles)} traces", "", [], [], {}, warnings, {name: table}), table


def main_figures(summaries: Table) -> Table:
    """As many as fit a screen."""
    schema = summaries.schema
    return Table(
        schema._replace(columns=tuple(map(schema.column, _MAIN_FIGURES))), lambda: summaries.frame[_MAIN_FIGURES]
    )


class SeveralTraces(Report):
    """Any table of several traces, stacked when it is first asked for. The summary has a list for each key."""

    def __init__(self, reports: Callable[[], Iterable[Report]]) -> None:
        first, summaries = stacked(reports(), "summary")

        def rows(name: str) -> pl.DataFrame:
            return summaries.frame if name == "summary" else stacked(reports(), name)[1].frame

        tables = {name: Table(_with_trace(schema), partial(rows, name)) for name, schema in schemas("trace").items()}
        summary = summaries.frame.to_dict(as_series=False)
        super().__init__("trace", first.title, "", [], [], summary, first.warnings, tables)

    @property
    def is_whole(self) -> bool:
        return False


def _detached(table: Table) -> Table:
    frame = table.frame
    return Table(table.schema, lambda: frame, table.per_step and _detached(table.per_step))


def named_warnings(reports: Iterable[Report]) -> list[Notice]:
    return [Notice(one.code, f"{report.title}: {one.message}") for report in reports for one in report.warnings]


def _stack(schema: TableSchema, titles: list[str], tables: list[Table], per_step: Table | None = None) -> Table:
    frames = [
        table.frame.select(pl.lit(title).alias("trace"), pl.exclude("trace"))
        for title, table in zip(titles, tables, strict=True)
    ]
    frame = pl.concat(frames, how="vertical_relaxed")
    return Table(_with_trace(schema), lambda: frame, per_step)


def _with_trace(schema: TableSchema) -> TableSchema:
    return schema._replace(columns=tuple(dict.fromkeys((schemas("trace")["summary"].columns[0], *schema.columns))))
