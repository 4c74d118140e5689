"""GPU work that is large, and that no rule before has explained. These rules need no knowledge of the op."""

import polars as pl

from analyze.analysis.common import IS_COMMUNICATION, IS_KERNEL, IS_OPTIMIZER, LARGE_SHARE, ratio, total
from analyze.analysis.findings.actions import Action, Advice
from analyze.analysis.findings.compiling import compile_model
from analyze.analysis.findings.finding import LOOP, ON_GPU, OWN_CODE, Found, cause
from analyze.analysis.findings.obstacles import why_not_compiled
from analyze.analysis.findings.patterns import streaming_lines
from analyze.analysis.findings.places import commonest
from analyze.analysis.findings.proofs import in_kernels, in_ops
from analyze.analysis.forecast.limit import at_most
from analyze.analysis.metrics.limits import launch_limits
from analyze.analysis.metrics.utilization import utilization
from analyze.analysis.replay.changes import Change, on_gpu, on_host, without_waits
from analyze.analysis.replay.model import step_model
from analyze.analysis.replay.work import Claim, StepWork
from analyze.known.catalogue import remedy_for, share_a_remedy
from analyze.model.vocabulary import MATRIX_CLASSES
from analyze.model.words import duration

_FAR = 3  # times its limit; sound reductions and norms take up to about twice theirs
_LEAST_SHARE = 0.05  # of the step; these fixes take a search, which a small gain does not repay
_HEAVY = 2 * LARGE_SHARE  # of the step; work that is near its limit is worth a word only if it is this much
_NEAR_LIMIT = 0.7  # of its time; work whose limit is more than this has little left to gain
_MANY_LAUNCHES = 32  # in one call; an op with more iterates
_HALF = 0.5
_NAMED_OPS = 3
_dur, _limit, _left = pl.col("dur"), pl.col("limit_ns"), pl.col("left_ns")
_IS_MATRIX = pl.col("class").is_in(MATRIX_CLASSES)


def _with_limits(work: StepWork) -> pl.DataFrame:
    """With `left_ns`, the time after the fixes so far, and `what`: the op, or with none the kernel."""
    columns = (
        "launch",
        "op_id",
        "op",
        "inputs_id",
        "name",
        "kernel",
        "kind",
        "class",
        "phase",
        "module_id",
        "line",
        "dur",
    )
    launches = work.all_launches.select(*columns, "is_triton_kernel").hstack(launch_limits(work.scope))
    launches = launches.with_columns(left_ns=_dur * work.gpu_left, what=pl.coalesce("op", "kernel"))
    return launches.filter(~work.is_claimed, ~IS_COMMUNICATION)


def _whole_ns(work: StepWork) -> float:
    """The unprofiled time of all devices in all steps, without what is claimed on the host."""
    claimed = min(work.host_per_step(work.claimed) / (step_model(work.scope).traced_ns or 1), 1)
    return max(step_model(work.scope).unprofiled_ns * work.scope.device_steps * (1 - claimed), total(work.launches))


def _by_time(launches: pl.DataFrame, key: str, time: pl.Expr = _left) -> pl.DataFrame:
    return launches.group_by(key).agg(time=time.round().sum()).sort("time", key, descending=True)


def _described(work: StepWork, launches: pl.DataFrame) -> dict[str, float | str | None]:
    shapes = _by_time(launches.with_columns(work.scope.shapes()), "shapes", _dur)["shapes"][0]
    return work.load(launches) | {"gpu_share": total(launches) / total(work.all_launches), "shapes": shapes or None}


def _listed(work: StepWork, by_op: pl.DataFrame) -> str | None:
    rows = by_op.head(_NAMED_OPS).rows()
    return ", ".join(f"{op} ({duration(work.per_step(time) / 1000)})" for op, time in rows) or None


@cause(
    600,
    "{what} is far slower than its size explains",
    "[{has_backward}With its backward it|It] takes {gpu_ns} a step, {gpu_share} of GPU time[, {where}]. On inputs such "
    "as {shapes}, its bytes and FLOPs need about {limit_ns}.[ Also far from their limits: {others}.]",
    jobs=ON_GPU + OWN_CODE,
)
def slow_op(work: StepWork) -> Found | None:
    if not work.scope.linked.has_shapes:
        return None
    far = _with_limits(work).filter(_left > _FAR * _limit)
    large = _by_time(far, "what").filter(pl.col("time") >= LARGE_SHARE * _whole_ns(work))
    if large.is_empty():
        return None
    what = large["what"][0]
    names = [name for name in far["what"].unique() if share_a_remedy(what, name)]
    is_that_op = pl.col("what").is_in(names)
    slow, others = far.filter(is_that_op), large.filter(~is_that_op)
    remedy, work_class = remedy_for("slow_op", what, commonest(slow, "name")), commonest(slow, "class")
    advice = Advice(
        remedy.advice,
        remedy.frameworks,
        is_convolution=work_class == "convolution",
        is_attention=work_class == "attention",
        is_matrix=work_class == "gemm",
        is_generated=slow["is_triton_kernel"].all(),
    )
    change, claim = Change(), None
    if slow.height > _MANY_LAUNCHES * slow["op_id"].n_unique():  # its launching and its syncs are its own too
        calls = work.in_ops_of(slow)
        left = _MANY_LAUNCHES * slow["op_id"].n_unique() / slow.height
        change = on_gpu(slow, 1, left) + on_host(calls, left) + without_waits(calls)
        claim = Claim(calls, slow)
    action = Action("faster_op", advice, change, True, _LEAST_SHARE, edits=(at_most("faster_op", slow),))
    if remedy.action == "compile" and work.scope.workload.has_like_steps and not why_not_compiled(work):
        action = compile_model(work)._replace(advice=advice)
    evidence = {"what": what, "limit_ns": work.per_step(total(slow, "limit_ns")), "others": _listed(work, others)}
    evidence["has_backward"] = slow["what"].n_unique() > 1
    return Found(
        _described(work, slow) | evidence,
        [in_ops(work.scope, slow)],
        action,
        slow,
        claim,
        leaves=on_gpu(slow, _limit / _dur),
    )


@cause(
    610,
    "[{is_line}One line|{what}] takes much of the step to move data",
    "It takes {gpu_ns} a step, {gpu_share} of GPU time[{is_line}, {place}|, {where}][, with inputs such as {shapes}]."
    "[ That is about {moved_gb} at {moved_gbps}, so only fewer bytes make it faster; the saving is for half of them."
    "|{has_shapes} The saving is for half of its bytes.| Without shapes, its limit is unknown.]",
    jobs=ON_GPU + LOOP,
)
def heavy_op(work: StepWork) -> Found | None:
    launches = _with_limits(work).filter(IS_KERNEL | _limit.is_not_null())
    is_own = pl.col("line").is_in(streaming_lines(work))  # such a line's ops and their backward go together
    launches = launches.with_columns(what=pl.when(is_own).then("line").otherwise("what"))
    # A model cannot do with less of its norms or its update.
    launches = launches.filter(~_IS_MATRIX, ~IS_OPTIMIZER, pl.col("class") != "normalisation")
    if not work.scope.linked.has_shapes:  # elementwise kernels are near their limit as a rule
        launches = launches.filter(pl.col("class") != "elementwise")
    largest = _by_time(launches, "what").filter(pl.col("time") >= _HEAVY * _whole_ns(work))
    if largest.is_empty() or largest["time"][0] == 0:
        return None
    heavy = launches.filter(what=(what := largest["what"][0]))
    advice = Advice(
        "[{is_copying}These are copies, as for casts and changes of layout. Keep tensors in one dtype and layout, or "
        "let torch.compile fold the copies into their neighbours.|{has_shapes}Make those tensors smaller or fewer: "
        "avoid a large intermediate, as from broadcasting, repeating or gathering rows that are then summed. Or keep "
        "it in 16 bits, which changes the precision.|Record with shapes, which show how far it is from its limit.]",
        is_copying=commonest(heavy, "op") == what and commonest(heavy, "class") == "memory",
    )
    change = on_gpu(heavy, _HALF) if work.scope.linked.has_shapes else None
    moved: float | None = float(heavy["moved"].round().sum())
    hardware = utilization(work.scope).hardware
    if heavy["moved"].has_nulls() or not (hardware and moved and moved <= hardware.gbps * total(heavy)):
        moved = None  # as with an expanded input, whose shape overstates its bytes
    evidence = {"what": what, "is_line": what in heavy["line"], "moved_gb": ratio(moved, work.scope.device_steps * 1e9)}
    evidence |= {"moved_gbps": ratio(moved, total(heavy))} | _described(work, heavy)
    action = Action("move_less", advice, change, is_upper_bound=True, least_share=_LEAST_SHARE)
    return Found(evidence, [in_ops(work.scope, heavy)], action, heavy)


@cause(
    800,
    "Many kernels are somewhat slower than they could be",
    "No one op stands out, but together they take {gpu_ns} a step where their bytes and FLOPs need about {limit_ns}. "
    "Most is lost in {ops}.",
    jobs=ON_GPU + LOOP,
    is_last_resort=True,
)
def slow_kernels(work: StepWork) -> Found | None:
    if not work.scope.linked.has_shapes:
        return None
    launches = _with_limits(work).drop_nulls("limit_ns")
    if total(launches, "limit_ns") >= _NEAR_LIMIT * total(launches):
        return None
    lost = _by_time(launches, "what", _dur - _limit)
    is_matrix = total(launches.filter(_IS_MATRIX).select(dur=_dur - _limit)) > total(lost, "time") / 2
    advice = Advice(
        "[{is_matrix}Most of that is matrix work, whose kernels do better on larger sizes. Raise the batch size if "
        'memory allows.|{is_compiled}Have the compiler search for better kernels, with mode="max-autotune".|Look '
        "for a library's fused kernels for those ops, or compile just the modules that have them.]",
        is_matrix=is_matrix,
        is_compiled=launches["is_triton_kernel"].any(),
    )
    evidence = work.load(launches) | {
        "limit_ns": work.per_step(total(launches, "limit_ns")),
        "ops": _listed(work, lost),
    }
    action = Action("better_kernels", advice, on_gpu(launches, _limit / _dur.clip(1)), True, LARGE_SHARE)
    return Found(evidence, [in_kernels(launches)], action)
