"""Questions put to a finished report: sorting, and one table across several traces."""

from dataclasses import replace

import polars as pl

from analyze.report.model import Report, Table
from analyze.report.schema import TableSchema, schemas


def sorted_by(table: Table, column: str) -> Table:
    """Numbers largest first, text in order."""
    frame = table.frame
    ordered = frame.sort(column, descending=frame.schema[column].is_numeric(), nulls_last=True, maintain_order=True)
    return Table(table.schema, lambda: ordered, table.per_step and sorted_by(table.per_step, column))


def stacked(reports: list[Report], name: str) -> Table:
    """One table of several traces, with each row's trace first."""
    titles, tables = [report.title for report in reports], [report.table(name) for report in reports]
    shown = [table.for_people for table in tables]
    # A trace of one step has no form per step, since its totals are that already.
    schema = next((table.per_step.schema for table in tables if table.per_step), None)
    return _stack(tables[0].schema, titles, tables, _stack(schema, titles, shown) if schema else None)


def _stack(schema: TableSchema, titles: list[str], tables: list[Table], per_step: Table | None = None) -> Table:
    trace = schemas("trace")["summary"].columns[0]
    frames = [
        table.frame.select(pl.lit(title).alias("trace"), pl.exclude("trace"))
        for title, table in zip(titles, tables, strict=True)
    ]
    frame = pl.concat(frames, how="vertical_relaxed")
    return Table(replace(schema, columns=tuple(dict.fromkeys((trace, *schema.columns)))), lambda: frame, per_step)
