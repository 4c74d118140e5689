"""The pieces of one trace's report. Each imports what it needs, since most requests need few of them."""

from typing import Any

import polars as pl

from analyze.analysis.lacks import lacks_of
from analyze.analysis.metrics.plausibility import plausibility_notices
from analyze.analysis.metrics.utilization import utilization, utilization_notices
from analyze.analysis.scope import Scope
from analyze.analysis.tables import table
from analyze.analysis.withheld import known_values
from analyze.model.notices import Notice
from analyze.report.model import Coverage, Overview, Pointer, TraceDetails


def coverage(scope: Scope) -> Coverage:
    steps = 0 if lacks_of(scope).whole_step else scope.steady.steps
    return Coverage(steps, is_all_in_steps=scope.steady is scope, warnings=warnings(scope))


def warnings(scope: Scope) -> list[Notice]:
    steady = scope.steady
    doubts = [] if lacks_of(scope).missing else [*utilization_notices(steady), *plausibility_notices(steady)]
    return [*scope.linked.notices, *doubts]


def frame(scope: Scope, name: str, in_steps: bool) -> pl.DataFrame:
    return table(scope.steady if in_steps else scope, name)


def summary(scope: Scope) -> dict[str, Any]:
    from analyze.analysis.summary import summary_values

    return summary_values(scope)


def overview(scope: Scope) -> Overview:
    from analyze.analysis.headline import overview_of

    return overview_of(scope)


def details(scope: Scope) -> TraceDetails:
    from analyze.analysis.metrics.layers import layers_go_by_class, model_goes_by_class
    from analyze.analysis.summary import totals

    return TraceDetails(
        mfu_kind=utilization(scope).mfu_kind,
        unprofiled_steps_us=scope.linked.header.unprofiled_steps_us,
        unprofiled_after_profiler=scope.linked.header.unprofiled_after_profiler,
        stray_devices=scope.linked.stray_devices,
        steady_totals=known_values(totals(scope.steady), lacks_of(scope)),
        layers_go_by_class=layers_go_by_class(scope),
        model_goes_by_class=model_goes_by_class(scope),
    )


def pointers(scope: Scope) -> dict[str, Pointer]:
    from analyze.analysis.findings.advice import evidence_pointers

    return {} if lacks_of(scope).missing else evidence_pointers(scope)
