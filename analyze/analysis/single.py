"""Assemble the report of one trace."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import polars as pl

from analyze.analysis.findings.advice import Advisor
from analyze.analysis.findings.evidence import Evidence, Finding
from analyze.analysis.findings.proofs import pointer
from analyze.analysis.findings.registry import apply_rules
from analyze.analysis.findings.verdict import verdict
from analyze.analysis.headline import headline, inference_notes, notes, partial_headline, replay_notes
from analyze.analysis.metrics.budget import budget_table
from analyze.analysis.metrics.idle import gap_table, idle_pieces, idle_tables, longest_gap_table, steady_pieces
from analyze.analysis.metrics.kernels import launch_table
from analyze.analysis.metrics.plausibility import plausibility_notices
from analyze.analysis.metrics.rollups import layers_go_by_class, model_goes_by_class
from analyze.analysis.metrics.timeline import host_timeline
from analyze.analysis.metrics.utilization import utilization, utilization_notices
from analyze.analysis.replay.path_tables import Paths
from analyze.analysis.scope import Scope
from analyze.analysis.serving.figures import IterationFigures
from analyze.analysis.serving.selection import chosen_scope
from analyze.analysis.serving.tables import serving_tables
from analyze.analysis.summary import facts_table, summary_values, totals
from analyze.analysis.sums.stacks import flame_table
from analyze.analysis.tables import whole_and_steady_tables
from analyze.analysis.withheld import known_tables, known_values
from analyze.costs.work import OwnRules
from analyze.model.linked import Linked
from analyze.model.options import Options
from analyze.model.words import sentences
from analyze.report.model import (
    Pointer,
    Report,
    TableSource,
    TraceDetails,
    no_rows,
    some_tables_of,
    summary_of,
    tables_of,
)

_ONLY_WHAT_IS_THERE = "Tables and plots count only the events that the file has, so they describe no whole step."
_REPLAY_TABLES = ("plan", "findings", "critical_path", "critical_totals", "path_timeline")


def trace_report(linked: Linked, options: Options, title: str, rules: OwnRules = (), advise: bool = True) -> Report:
    """Totals cover `scope`. The step, MFU, the verdict and findings cover `steady`: the steps, and nothing else.

    Without `advise`, the findings, the plan and the critical path are left until they are asked for.
    """
    scope = chosen_scope(linked, options, rules)
    linked, steady = scope.linked, scope.steady()
    usage = utilization(steady, options)
    with ThreadPoolExecutor(1) as helper:  # polars and numpy release the GIL, so the halves overlap
        descriptive = helper.submit(whole_and_steady_tables, scope, steady, usage)
        if linked.is_huge:
            descriptive.result()
        pieces = idle_pieces(scope)
        evidence = Evidence(steady, usage, steady_pieces(pieces, steady))
        frames = idle_tables(scope, pieces, steady, evidence.pieces)
        frames["longest_gaps"] = longest_gap_table(scope, pieces)
        findings = cache(partial(apply_rules, evidence))
        replayed = cache(lambda: _replay_tables(evidence, findings()))
        if advise:
            replayed()
        frames["budget"] = budget_table(steady, usage, frames["idle"])
        frames["facts"] = facts_table(linked.header)
        frames |= serving_tables(scope, usage, evidence.part_costs, pieces)
        passes = IterationFigures(linked, frames, usage.hardware)
        bound, sentence = verdict(evidence)
        lacks = evidence.lacks
        sentence = sentences(sentence, None if lacks.missing else passes.sentence())
        whole_frames, steady_frames = descriptive.result()
    frames |= whole_frames
    if steady is not scope:
        steady_frames |= idle_tables(steady, evidence.pieces, steady, evidence.pieces)
    model = evidence.model

    @cache
    def pointers() -> dict[str, Pointer]:
        codes = replayed()["findings"]["code"]
        return {code: found for code in codes if (found := pointer(findings()[code].proofs, tables, steady_tables))}

    put_off = _put_off(scope, pieces, replayed) | {"findings": lambda: _pointing(replayed()["findings"], pointers())}
    steady_put_off = {} if steady is scope else {"flame": partial(flame_table, steady)}
    tables = known_tables(tables_of("trace", frames | put_off), lacks)
    steady_tables = known_tables(some_tables_of("trace", steady_frames | steady_put_off), lacks)

    values = summary_values(scope, steady, options, usage, lacks, model.unprofiled_ns) | passes.summary()
    summary = summary_of("trace", known_values(values, lacks) | {"trace": title, "bound": bound, "verdict": sentence})
    details = TraceDetails(
        mfu_kind=usage.mfu_kind,
        unprofiled_steps_us=linked.header.unprofiled_steps_us,
        unprofiled_after_profiler=linked.header.unprofiled_after_profiler,
        stray_devices=linked.stray_devices,
        steady_totals=known_values(totals(steady), lacks),
        layers_go_by_class=layers_go_by_class(scope),
        model_goes_by_class=model_goes_by_class(scope),
        evidence=pointers() if advise else {},
    )
    if lacks.missing:
        figures, remarks, doubts = partial_headline(summary), [_ONLY_WHAT_IS_THERE], []
    else:
        figures = headline(summary, details, passes.headline(summary))
        remarks = [*passes.notes(summary), *notes(linked, summary, options, usage)]
        remarks += [*replay_notes(model, steady), *inference_notes(model)]
        doubts = [*utilization_notices(steady, usage), *plausibility_notices(steady, usage, options)]
    return Report(
        kind="trace",
        title=title,
        verdict=sentence,
        headline=figures,
        notes=[] if linked.workload == "graph_capture" else remarks,
        summary=summary,
        warnings=[*linked.notices, *doubts],
        tables=tables,
        steady_tables=steady_tables,
        details=details,
    )


def _pointing(findings: pl.DataFrame, pointers: dict[str, Pointer]) -> pl.DataFrame:
    tables = [pointers[code].table if code in pointers else None for code in findings["code"]]
    return findings.with_columns(evidence_table=pl.Series(tables, dtype=pl.String))


def _replay_tables(evidence: Evidence, findings: dict[str, Finding]) -> dict[str, pl.DataFrame]:
    if evidence.lacks.missing:
        return {name: no_rows("trace", name) for name in _REPLAY_TABLES}
    advisor = Advisor(evidence.model, findings)
    path, timeline = Paths(evidence.scope, evidence.model).as_traced()
    tables = advisor.plan_table(), advisor.findings_table(), path.parts, path.totals, timeline
    return dict(zip(_REPLAY_TABLES, tables, strict=True))


def _put_off(
    scope: Scope, pieces: pl.DataFrame, replayed: Callable[[], dict[str, pl.DataFrame]]
) -> dict[str, TableSource]:
    return {
        **{name: partial(lambda name: replayed()[name], name) for name in _REPLAY_TABLES},
        "launches": partial(launch_table, scope),
        "gaps": partial(gap_table, scope, pieces),
        "host_timeline": partial(host_timeline, scope),
        "flame": partial(flame_table, scope),
    }
