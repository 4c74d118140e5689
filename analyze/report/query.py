"""Questions put to a finished report: sorting, and one table across several traces."""

from collections.abc import Iterable

import polars as pl

from analyze.model.notices import Notice
from analyze.report.model import Report, Table
from analyze.report.schema import TableSchema, schemas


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


def _detached(table: Table) -> Table:
    frame = table.frame
    return Table(table.schema, lambda: frame, table.per_step and _detached(table.per_step))


def named_warnings(reports: Iterable[Report]) -> list[Notice]:
    return [Notice(one.code, f"{report.title}: {one.message}") for report in reports for one in report.warnings]


def _stack(schema: TableSchema, titles: list[str], tables: list[Table], per_step: Table | None = None) -> Table:
    trace = schemas("trace")["summary"].columns[0]
    frames = [
        table.frame.select(pl.lit(title).alias("trace"), pl.exclude("trace"))
        for title, table in zip(titles, tables, strict=True)
    ]
    frame = pl.concat(frames, how="vertical_relaxed")
    return Table(schema._replace(columns=tuple(dict.fromkeys((trace, *schema.columns)))), lambda: frame, per_step)
