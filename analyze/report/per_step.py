"""Tables of totals as people read them: for one step, so that they agree with the headline and the findings."""

from functools import partial

import polars as pl

from analyze.report.model import Report, Table
from analyze.report.schema import Column

_COUNTS = ("calls", "launches", "occurrences", "allocations")  # a column's last word
_NOT_SUMS = ("mean_us", "max_us", "launch_latency_us", "queue_wait_us", "at_peak_bytes", "self_at_peak_bytes")


def is_sum(column: Column) -> bool:
    """In a table of totals."""
    is_amount = column.unit in ("us", "bytes", "flops") or column.name.rpartition("_")[2] in _COUNTS
    return is_amount and column.name not in _NOT_SUMS


def with_per_step(report: Report) -> Report:
    """The report of one trace, with a `per_step` for each table of totals unless the trace is just one step."""
    if report.steps == 1 and not report.steady_tables:
        return report
    both = {
        name: Table(table.schema, partial(report.frame, name), _per_step(report, table))
        for name, table in report.tables.items()
        if table.schema.has_totals
    }
    return report.changed(tables=report.tables | both)


def in_totals(report: Report) -> Report:
    """The opposite: people see the whole trace's totals."""
    tables = {name: _in_totals(table) if table.per_step else table for name, table in report.tables.items()}
    return report.changed(tables=tables)


def extent_of(report: Report, table: Table) -> str:
    """What a table of totals covers, to follow "time"."""
    return "per step" if table is report.table(table.schema.name).per_step else "over the whole trace"


def _in_totals(table: Table) -> Table:
    return Table(table.schema._replace(title=f"{table.schema.title}, whole trace"), lambda: table.frame)


def _per_step(report: Report, table: Table) -> Table:
    schema, steps = table.schema, report.steps
    sums = pl.col([column.name for column in schema.columns if is_sum(column)])
    titled = schema._replace(title=f"{schema.title}, per step")
    return Table(titled, lambda: report.in_steps(schema.name).with_columns((sums / steps).round(3)))
