"""Any table of one trace. schema.toml names the function that computes it, which is imported when first needed."""

from pkgutil import resolve_name

import polars as pl

from analyze.analysis.lacks import lacks_of
from analyze.analysis.scope import Scope, once
from analyze.analysis.withheld import known_table, needs_verdict
from analyze.report.model import in_schema, no_rows
from analyze.report.schema import schemas


@once
def table(scope: Scope, name: str) -> pl.DataFrame:
    """With the schema's columns, and without what the trace cannot support."""
    schema, lacks = schemas("trace")[name], lacks_of(scope)
    if lacks.missing and needs_verdict(name):
        return no_rows("trace", name)
    return known_table(name, in_schema(schema, resolve_name(f"analyze.analysis.{schema.function}")(scope)), lacks)
