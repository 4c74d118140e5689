"""Any table of one trace. schema.toml names the function that computes it, which is imported when first needed."""

from pkgutil import resolve_name

import polars as pl

from analyze.analysis.lacks import lacks_of
from analyze.analysis.metrics.plausibility import plausibility_notices
from analyze.analysis.metrics.utilization import utilization_notices
from analyze.analysis.scope import Scope, once
from analyze.analysis.withheld import REPLAY_TABLES, known_table
from analyze.report.model import Coverage, in_schema, no_rows
from analyze.report.schema import schemas


def coverage(scope: Scope) -> Coverage:
    steady, lacks = scope.steady, lacks_of(scope)
    doubts = [] if lacks.missing else [*utilization_notices(steady), *plausibility_notices(steady)]
    linked = scope.linked
    about = {"groups": linked.exchanges, "lines": linked.lines, "modules": linked.modules, "categories": linked.modules}
    blank = [name for name, events in about.items() if events.is_empty()]
    return Coverage(0 if lacks.whole_step else steady.steps, steady is scope, [*linked.notices, *doubts], blank)


@once
def table(scope: Scope, name: str) -> pl.DataFrame:
    """With the schema's columns, and without what the trace cannot support."""
    schema, lacks = schemas("trace")[name], lacks_of(scope)
    advises_on_memory = scope.linked.header.ran_out_of_memory and name in ("plan", "findings")  # that needs no step
    if lacks.missing and name in REPLAY_TABLES and not advises_on_memory:
        return no_rows("trace", name)
    return known_table(name, in_schema(schema, resolve_name(f"analyze.analysis.{schema.function}")(scope)), lacks)


def table_in_steps(scope: Scope, name: str) -> pl.DataFrame:
    return table(scope.steady, name)
