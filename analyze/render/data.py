"""Formats for programs and spreadsheets: JSON, CSV, TSV and Parquet."""

from io import BytesIO

import msgspec
import polars as pl

from analyze.report.model import Report
from analyze.report.schema import REPORT_SCHEMA

_FORMULA = r"^(\s*[=+\-@＝＋－＠]|[\t\r])"


def report_json(report: Report) -> bytes:
    listed = [table for table in report.tables.values() if not table.schema.per_event]
    report.prepare(listed)
    tables = {table.schema.name: table.frame.to_dicts() for table in listed}
    whole = {"schema": REPORT_SCHEMA, "summary": report.summary, "warnings": report.warnings, "tables": tables}
    return msgspec.json.encode(whole) + b"\n"  # unlike orjson, it writes FLOP counts beyond 64 bits


def rows_json(frame: pl.DataFrame) -> bytes:
    return frame.write_json().encode() + b"\n"


def delimited(frame: pl.DataFrame, *, tabs: bool = False, decimal_comma: bool = False, bom: bool = False) -> bytes:
    separator = "\t" if tabs else ";" if decimal_comma else ","
    body = _inert(frame).write_csv(separator=separator, decimal_comma=decimal_comma, float_scientific=False)
    return body.encode("utf-8-sig" if bom else "utf-8")


def csv_records(frame: pl.DataFrame) -> list[str]:
    """The header and then each row. A quoted field may hold line breaks, but none holds a NUL."""
    head = frame.clear().write_csv().removesuffix("\n")
    rows = _inert(frame).write_csv(include_header=False, line_terminator="\x00", float_scientific=False)
    return [head, *rows.split("\x00")[:-1]]


def _inert(frame: pl.DataFrame) -> pl.DataFrame:
    """A spreadsheet would run text that starts like a formula, so that gets an apostrophe in front."""
    return frame.with_columns(
        pl.col(pl.String).str.replace_all("\x00", r"\x00", literal=True).str.replace(_FORMULA, "'${1}")
    )


def parquet(frame: pl.DataFrame) -> bytes:
    file = BytesIO()
    frame.write_parquet(file)
    return file.getvalue()
