"""A host that computes, collects garbage or pauses, where it should be launching."""

import numpy as np
import polars as pl

from analyze.analysis.common import IS_KERNEL, IS_OPTIMIZER, total
from analyze.analysis.compiled_code import compiled_code
from analyze.analysis.findings.actions import Action, Advice
from analyze.analysis.findings.finding import LOOP, ON_GPU, OWN_CODE, Found, cause
from analyze.analysis.findings.places import commonest, driving_threads, enclosing_call, host_rows
from analyze.analysis.findings.proofs import ON_HOST, Proof, in_host_ops, in_path
from analyze.analysis.findings.wording import Values
from analyze.analysis.memory.changes import with_adam_state, with_lasting
from analyze.analysis.occasions.signs import signs_of
from analyze.analysis.replay.changes import Change, on_gpu, on_host, without_waits
from analyze.analysis.replay.model import step_model
from analyze.analysis.replay.work import Claim, StepWork
from analyze.model import fitted
from analyze.model.indices import NO_ROW, as_index
from analyze.model.intervals import Intervals
from analyze.model.vocabulary import HOST_COPIES, LAUNCHING_CALLS, OWN_PACE
from analyze.model.words import duration

_COMPUTING_NS = 200_000  # an op that launches nothing and takes this long does so for its work, profiler or not
_BUSY_PAUSE = 0.25  # of a pause; with more in ops on the CPU, the Python between them is theirs too
_LEAST_SHARE = 0.05  # of the step; every job does a little on the CPU
_MANY_SILENCES = 0.12  # of the traced step; under the profiler, a busy machine alone can make a tenth
_SCALAR_BYTES = 8  # a download of no more is of a loss, say, and not of what the host works on
_MAINLY_COPIES = 2  # times the host's work between them
_MANY_NODES = 20
_NAMED_OPS = 3
_IS_LONG_GAP = (pl.col("cause") == "host") & (pl.col("dur_us") > fitted.PAUSE_NS / 1000)
_dur = pl.col("dur")


@cause(
    7,
    "[{is_called}gc.collect() runs in the loop|Python's garbage collector stops the host]",
    "Collections take {host_ns} a step. The longest takes {longest_ns}.[{is_called} It is called "
    "][{is_called}{place}.]",
    jobs=(),
)
def garbage_collection(work: StepWork) -> Found | None:
    collections = work.stalls("garbage_collection")
    if collections.is_empty():
        return None
    spans = Intervals.of(collections)
    called = Intervals.of(signs_of(work.scope).calls_of("collect"))
    is_called = (called & spans).length > spans.length / 2
    advice = Advice(
        "[{is_called}Remove the call, or make it only every few hundred steps. Tensors are freed without it, unless "
        "they are in a cycle.|Call gc.collect() and then gc.freeze() once after set-up, so that later collections skip "
        "all that exists by then. If the loop itself makes many objects, raise gc.set_threshold too.]",
        is_called=is_called,
    )
    evidence = {"is_called": is_called, "host_ns": work.host_per_step(spans), "longest_ns": max(collections["dur"])}
    action = Action("less_collecting", advice, on_host(spans, 0))
    rows = collections if is_called else None  # an automatic one strikes at any line
    return Found(evidence, [in_path("garbage_collection"), ON_HOST], action, rows, Claim(spans))


def _cpu_ops(work: StepWork, within: Intervals) -> pl.DataFrame:
    """The outermost ops there that launch nothing, on the threads that drive the GPU: long ones, and all in pauses."""
    scope, ops = work.scope, work.scope.ops
    is_long = ops.end - ops.start > _COMPUTING_NS
    rows = np.flatnonzero(is_long | work.pauses.contains(ops.start) if work.pauses.length else is_long)
    columns = "op_id", "parent_id", "name_id", "inputs_id", "thread", "start", "end", "is_aten", "is_view"
    found = scope.linked.ops.select(columns)[rows].filter("is_aten", ~pl.col("is_view"))
    found = found.filter((within - work.claimed).contains(as_index(found["start"])))
    if found.is_empty():
        return found
    threads = driving_threads(scope)
    calls = scope.linked.calls.select("thread", "start", "kind").filter(pl.col("thread").is_in(threads))
    called = np.sort(as_index(calls.filter(pl.col("kind").is_in([*LAUNCHING_CALLS, "allocate", "sync"]))["start"]))
    calls_none = called.searchsorted(as_index(found["start"])) == called.searchsorted(as_index(found["end"]))
    found = found.filter(calls_none, pl.col("thread").is_in(threads))
    # A view or an allocation that is slow for the profiler's sake may be all that an op holds.
    in_views = Intervals.of(scope.linked.ops.select("start", "end", "is_view")[rows].filter("is_view"))
    found = found.with_columns(dur=pl.col("end") - pl.col("start"))
    found = found.filter(_dur > 2 * pl.Series(in_views.within(as_index(found["start"]), as_index(found["end"]))))
    return found.filter(~pl.col("parent_id").is_in(found["op_id"].implode()).fill_null(False))


def _transfers(work: StepWork, spans: Intervals, is_in_ops: bool) -> tuple[Change, Claim]:
    """Without the download just before each stretch, and the upload just after it.

    Copies that take far longer are a cause of their own, unless they serve notable work that could move to the GPU.
    """
    launches = work.launches.drop_nulls("launch_start")
    after = as_index(launches["launch_start"]).searchsorted(spans.starts)
    uploads, downloads = (np.append(launches["direction"].eq_missing(way), False) for way in HOST_COPIES)
    downloads &= np.append(launches["bytes"].fill_null(0) > _SCALAR_BYTES, False)
    is_returned = uploads[after]
    if not is_in_ops:  # the next batch's upload is no part of it
        steps = np.append(as_index(launches["step"]), NO_ROW)
        is_returned &= downloads[after - 1] & (steps[after] == steps[after - 1])
    copies = launches[np.union1d(after[is_returned], after[downloads[after - 1]] - 1)]
    is_notable = is_in_ops and spans.length >= _LEAST_SHARE * work.scope.window.length
    if total(copies) > _MAINLY_COPIES * spans.length and not is_notable:
        copies = copies.clear()
    copying = work.in_ops_of(copies)
    return on_gpu(copies, 0, 0) + on_host(copying, 0) + without_waits(copying), Claim(spans | copying, copies)


def _costliest(work: StepWork, ops: pl.DataFrame) -> str:
    """As `aten::triu on fp32[4096,4096] (12.4 ms), aten::full (8.50 ms)`."""
    by_op = ops.group_by("name_id").agg(_dur.sum(), pl.col("inputs_id").sort_by("dur", "start").last())
    top = by_op.sort("dur", "name_id", descending=True).head(_NAMED_OPS)
    rows = top.select(work.scope.linked.name(), work.scope.shapes(), _dur / work.scope.steps / 1000).rows()
    return ", ".join(
        f"{op}{f' on {shapes}' if place == 0 and shapes not in (None, '[]') else ''} ({duration(us)})"
        for place, (op, shapes, us) in enumerate(rows)
    )


@cause(
    8,
    "The optimizer's update runs on the CPU",
    "It takes {host_ns} a step[, in ops such as {ops}].[ Copies to and from the GPU take {copies_ns} more.]",
    jobs=ON_GPU + LOOP,
)
def cpu_optimizer(work: StepWork) -> Found | None:
    scope, updates = work.scope, Intervals.of(work.stalls("optimizer"))
    if not updates.longer_than(fitted.PAUSE_NS).length:
        return None
    ops = _cpu_ops(work, updates)
    # A library's own update, such as DeepSpeed's, shows no op at all.
    computing = (
        Intervals.of(ops) | (step_model(scope).host.quiet.longer_than(fitted.PAUSE_NS) & updates)
    ) - work.claimed
    launches = work.launches.select("kind", "class", "phase", "direction", "dur")
    if (
        computing.length < updates.length / 2
        or launches.filter(IS_OPTIMIZER, IS_KERNEL).height > ops.height + scope.steps
    ):
        return None
    advice = Advice(
        "If its state fits in the GPU's memory, keep it there[: {setting}]. Otherwise "
        "[{is_plain}pass fused=True, which also works on the CPU.|give the job more CPU cores, or take more samples "
        "for each update.]",
        {"deepspeed": "drop offload_optimizer from zero_optimization, or lower its ratio"},
        is_plain=ops.height > _NAMED_OPS * scope.steps and ops["name_id"].n_unique() > _NAMED_OPS,
    )
    copies_ns = work.per_step(total(launches.filter(pl.col("direction").is_in(HOST_COPIES))))
    evidence = {"host_ns": work.host_per_step(updates), "ops": _costliest(work, ops) if ops.height else None}
    change = on_host(updates, 1 - computing.length / updates.length)
    offloaded = scope.linked.header.memory.on_host.get("optimizer_state")
    action = Action(
        "optimizer_on_gpu", advice, change, memory=with_lasting(offloaded) if offloaded else with_adam_state
    )
    proofs = [in_path("optimizer"), ON_HOST]
    return Found(
        evidence | {"copies_ns": copies_ns or None}, proofs, action, host_rows(scope, computing), Claim(updates)
    )


@cause(
    9,
    "The step computes on the CPU",
    "Ops that run on the CPU take {host_ns} a step[, {where}]: {ops}.[ Copying for them takes {copies_ns} more.]",
    jobs=ON_GPU + OWN_CODE,
)
def cpu_work(work: StepWork) -> Found | None:
    scope = work.scope
    ops = _cpu_ops(work, work.host_time - scope.stalled(*OWN_PACE, "optimizer", "profiler"))
    if ops.is_empty() or total(ops) < fitted.RUN_TO_RUN * scope.window.length:
        return None
    computing, pauses = Intervals.of(ops), work.pauses
    is_busy = computing.within(pauses.starts, pauses.ends) > _BUSY_PAUSE * (pauses.ends - pauses.starts)
    spans = computing.longer_than(_COMPUTING_NS) | Intervals(pauses.starts[is_busy], pauses.ends[is_busy])
    if not spans.length:
        return None
    ops = ops.filter(spans.contains(as_index(ops["start"])))
    without_copies, claim = _transfers(work, spans, is_in_ops=True)
    advice = Advice(
        "Do that work on the GPU: make its tensors with device=, and leave them there. If it is the same in every "
        "step, do it once before the loop; if it prepares a batch, do it in the loader's workers."
    )
    copies_ns = work.per_step(total(claim.launches)) if claim.launches is not None else 0
    evidence: Values = {
        "host_ns": work.host_per_step(spans),
        "ops": _costliest(work, ops),
        "copies_ns": copies_ns or None,
    }
    action = Action("move_to_gpu", advice, on_host(spans, 0) + without_copies, least_share=_LEAST_SHARE)
    return Found(evidence, [in_host_ops(scope, ops), ON_HOST], action, host_rows(scope, Intervals.of(ops)), claim)


def _pauses(work: StepWork) -> Intervals:
    """Short silences count only if they add up, since every step has a few."""
    scope, model = work.scope, step_model(work.scope)
    quiet = model.host.quiet - scope.stalled(*OWN_PACE, "profiler", "sync", "queue_full") - work.claimed
    if not scope.has_gpu:  # ops are then the job's own work
        return (quiet - Intervals.of(scope.outermost_ops)).longer_than(fitted.PAUSE_NS)
    is_much = (quiet - work.pauses).length > _MANY_SILENCES * model.graph.sample.length
    return work.pauses | quiet if is_much else work.pauses


def _without_autograd(work: StepWork, spans: Intervals) -> Intervals:
    """Hundreds of backward nodes that launch nothing, as those that store gradients, are the cost of launching."""
    if not spans.length:
        return spans
    is_node = work.scope.linked.ops.select(pl.col("node_id").eq_missing(pl.col("op_id"))).to_series().to_numpy()
    begun = np.sort(work.scope.ops.start[is_node])
    is_kept = begun.searchsorted(spans.ends) - begun.searchsorted(spans.starts) < _MANY_NODES
    return Intervals(spans.starts[is_kept], spans.ends[is_kept])


@cause(
    95,
    "[{in_op}The host is slow inside {op}|{shows_ops}The host is busy outside torch's ops|The host pauses]",
    "It [{has_gpu}launches nothing|runs no op] for {host_ns} a step[, {where}]. The trace has {pauses:such pause}, the "
    "longest {longest_ns}.[ The time is in {call}.][ The launch that follows is mostly of {next_op}.]",
    jobs=OWN_CODE,
)
def host_pause(work: StepWork) -> Found | None:
    scope = work.scope
    spans = _pauses(work)
    if spans.length and (code := compiled_code(scope)):  # its wrappers are a cause of their own
        spans = (spans - code.time(code.is_kind("graph") | code.is_unbroken_call)).longer_than(_COMPUTING_NS)
    if not (spans := _without_autograd(work, spans)).length:
        return None
    rows = host_rows(scope, spans)
    op, line = commonest(rows.with_columns(pl.when("is_aten").then("op")), "op"), commonest(rows, "line")
    call = None if op else enclosing_call(scope, spans)
    without_copies, claim = _transfers(work, spans, is_in_ops=False)
    advice = Advice(
        "[That time is in the code of {op} on the host. Call it less often, or on less."
        "|{is_placed}That is Python or another library, such as NumPy, a tokenizer or a "
        "logger. Do it with ops on whole tensors, in the loader's workers or another thread, or only every N steps."
        "|{has_lines}It is spread over several lines, which the table `lines` gives. Move that work off the step."
        "|{has_stacks}It is spread over several functions, which `analyze flame` shows. Move that work off the step."
        "|The trace does not show what runs there. Record it with `capture` and its lines on, which names the line "
        "and any garbage collection.]",
        op=op,
        is_placed=bool(line or (scope.linked.has_stacks and call)),
    )
    ending = spans.frame().with_columns(dur=pl.col("end") - pl.col("start"))
    launches = work.launches.select("op", "launch_start").drop_nulls("launch_start")
    ending = ending.join_asof(launches, left_on="end", right_on="launch_start", strategy="forward")
    evidence = {
        "host_ns": work.host_per_step(spans),
        "pauses": ending.height,
        "longest_ns": max(ending["dur"]),
        "in_op": op is not None,
        "shows_ops": scope.linked.has_ops,
        "op": op,
        "call": call,
        "next_op": None if op or line else commonest(ending, "op"),
    }
    proofs = [
        Proof("longest_gaps", ("dur_us", "cause", "op", "module", "line"), _IS_LONG_GAP),
        in_path("pause"),
        ON_HOST,
    ]
    action = Action("remove_pauses", advice, on_host(spans, 0) + without_copies, True, _LEAST_SHARE)
    return Found(evidence, proofs, action, rows, claim)
