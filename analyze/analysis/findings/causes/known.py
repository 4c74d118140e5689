"""The causes that names/causes.toml describes. One rule serves them all."""

from functools import partial

import numpy as np
import polars as pl

from analyze.analysis.common import LARGE_SHARE, LEAST_SHARE, total
from analyze.analysis.findings.actions import Action, Advice
from analyze.analysis.findings.finding import Cause, Found
from analyze.analysis.findings.places import host_rows
from analyze.analysis.findings.proofs import ON_HOST, in_host_ops, in_kernels, in_ops
from analyze.analysis.occasions.signs import Seen, holds, seen
from analyze.analysis.replay.changes import Change, on_gpu, on_host, without_waits
from analyze.analysis.replay.work import Claim, StepWork, calls_of
from analyze.known.catalogue import KnownCause, known_causes
from analyze.model.indices import as_index
from analyze.model.intervals import Intervals

_PRECEDENCE = 6  # before all general rules


def _found(known: KnownCause, work: StepWork) -> Found | None:
    scope = work.scope
    signs = [_unclaimed(work, one) for one in seen(scope, known)]
    if not (signs and holds(scope, known, signs[0])):
        return None
    change, host, is_own = Change(), Intervals.none(), np.zeros(scope.launches.height, dtype=bool)
    for one in signs:
        spans = Intervals.of(one.spans)
        change += _change(work, one._replace(launches=one.launches & ~is_own), spans - host)
        host |= spans if one.sign.encloses else Intervals.none()
        is_own |= one.launches if one.sign.gpu is not None else False
    launches, syncs = work.all_launches.filter(is_own), work.stalls_in("sync", host)

    first, first_spans = signs[0], Intervals.of(signs[0].spans)
    host_ns = work.host_per_step((host if host.length else first_spans) - scope.blocked)
    has_effect = bool(change.gpu or change.host or change.unblocked)
    if not (has_effect or known.is_switch or host_ns > LARGE_SHARE * scope.window.length / scope.steps):
        return Found({}, [], None, claim=Claim(host, launches))
    is_on_gpu = not first.spans.height
    rows = work.all_launches.filter(first.launches) if is_on_gpu else host_rows(scope, first_spans)
    evidence = work.load(launches) | {
        "calls": work.count(first.spans) or None,
        "syncs": work.count(syncs) or None,
        "host_ns": host_ns,
        "shapes": _costliest_shapes(work, rows if is_on_gpu else _ops_at(work, first.spans)),
    }
    on_gpu_proofs = [in_ops(scope, launches), in_kernels(launches)] if launches.height else []
    on_host_proofs = [in_host_ops(scope, _ops_at(work, first.spans)), ON_HOST]
    proofs = on_gpu_proofs + on_host_proofs if is_on_gpu else on_host_proofs
    advice = Advice(known.advice, known.frameworks)
    least_share = LARGE_SHARE if known.only_if_large else LEAST_SHARE
    action = Action(
        known.code, advice, change if has_effect else None, known.is_upper_bound, least_share, is_free=known.is_switch
    )
    # The copy that a sync waits for goes with it.
    reads = work.launched_in(host).filter(direction="device_to_host") if syncs.height else launches.clear()
    return Found(evidence, proofs, action, None if known.is_switch else rows, Claim(host, pl.concat([launches, reads])))


def _unclaimed(work: StepWork, one: Seen) -> Seen:
    spans = one.spans.filter(~work.claimed.contains(as_index(one.spans["start"]))) if one.spans.height else one.spans
    return one._replace(spans=spans, launches=one.launches & ~work.is_claimed)


def _change(work: StepWork, one: Seen, spans: Intervals) -> Change:
    sign, change = one.sign, Change()
    if sign.gpu is not None and one.launches.any():
        launches = work.all_launches.filter(one.launches)
        change += on_gpu(launches, sign.gpu, 1 if sign.gpu else 0)
        if not (sign.gpu or spans.length):  # what is no longer launched
            change += on_host(calls_of(launches), 0)
    if sign.host is not None and spans.length:
        change += on_host(spans, sign.host)
    return change + without_waits(spans) if sign.waits == "go" and spans.length else change


def _ops_at(work: StepWork, spans: pl.DataFrame) -> pl.DataFrame:
    ops = work.scope.linked.ops.select("thread", "start", "end", "inputs_id").join(
        spans, on=["start", "end"], how="semi"
    )
    return ops.with_columns(dur=pl.col("end") - pl.col("start"))


def _costliest_shapes(work: StepWork, rows: pl.DataFrame) -> str | None:
    by_inputs = rows.drop_nulls("inputs_id").group_by("inputs_id").agg(pl.col("dur").sum())
    if not total(by_inputs):
        return None
    return str(by_inputs.sort("dur", "inputs_id").tail(1).select(work.scope.shapes()).item())


KNOWN = [
    Cause(
        known.code,
        partial(_found, known),
        _PRECEDENCE,
        known.title,
        known.explanation,
        jobs=(),
        is_always_listed=known.is_switch,
    )
    for known in known_causes()
]
