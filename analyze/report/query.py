"""Questions put to a finished report: sorting, and one table across several traces."""

from dataclasses import replace

import polars as pl

from analyze.report.model import Report, Table
from analyze.report.schema import schemas


def sorted_by(table: Table, column: str) -> Table:
    """Numbers largest first, text in order."""
    frame = table.frame
    ordered = frame.sort(column, descending=frame.schema[column].is_numeric(), nulls_last=True, maintain_order=True)
    return Table(table.schema, lambda: ordered)


def stacked(reports: list[Report], name: str) -> Table:
    """One table of several traces, with each row's trace first."""
    schema, trace = reports[0].table(name).schema, schemas("trace")["summary"].columns[0]
    frames = [report.frame(name).select(pl.lit(report.title).alias("trace"), pl.exclude("trace")) for report in reports]
    frame = pl.concat(frames, how="vertical_relaxed")
    return Table(replace(schema, columns=tuple(dict.fromkeys((trace, *schema.columns)))), lambda: frame)
