"""A Python loop over small ops, where one op on the whole batch would do."""

import numpy as np
import polars as pl

from analyze.analysis.common import IS_COMMUNICATION, IS_GEMM, IS_OPTIMIZER, LARGE_SHARE
from analyze.analysis.findings.actions import Action, Advice
from analyze.analysis.findings.finding import ON_GPU, OWN_CODE, Found, cause
from analyze.analysis.findings.patterns import SMALL_KERNEL_NS, expert_loops, is_made_in
from analyze.analysis.findings.proofs import in_kernels
from analyze.analysis.replay.changes import on_gpu, on_host, without_waits
from analyze.analysis.replay.work import Claim, StepWork
from analyze.model import fitted
from analyze.model.indices import Index, as_index
from analyze.model.intervals import Intervals
from analyze.model.layout import look_up
from analyze.model.vocabulary import MATRIX_CLASSES

_FEWEST_ROUNDS = 24  # fewer may be a model's layers, or gain little
_LONGEST_ROUND = 48  # ops; a longer one is a layer, or a whole model
_MOSTLY_READS = 0.25  # of its launches; each read has a few kernels that prepare it


@cause(
    155,
    "A Python loop launches small kernels one by one",
    "[{is_regular}A round of {length:op} repeats {rounds:time} a step|The same few ops run over and over, in an order "
    "that varies][, {place}]. With their backward they make "
    "{launches:launch/launches}, of {mean_ns} on average.[ The host waits for the GPU in {reads} of them.]",
    jobs=ON_GPU + OWN_CODE,
)
def python_loop(work: StepWork) -> Found | None:
    linked = work.scope.linked
    # Outside the model, a loop within a library's own op, such as DDP's reducer, is not in Python.
    is_free = pl.lit(linked.ops["is_aten"]).gather(look_up(linked.ops["parent_id"], "op_id")).fill_null(True)
    is_forward = (pl.col("phase") == "forward") | ((pl.col("phase") == "other") & is_free)
    is_forward &= ~IS_OPTIMIZER & ~IS_COMMUNICATION & ~pl.col("graph")
    columns = "op_id", "op", "module_id", "layer_id", "iteration", "step", "line", "class", "lead_start", "launch_end"
    calls = work.launches.select(*columns, is_forward=is_forward).filter("is_forward").drop_nulls("op_id")
    calls = calls.filter(pl.col("op_id").is_first_distinct())  # a recurrent layer loops within one op
    place = pl.struct("op", "module_id", "layer_id", "iteration", "step", "line").hash()
    firsts, afters, lengths = _repeats(calls.select(place).to_series().to_numpy())
    loose = _loose_loops(calls if linked.has_exact_lines else calls.clear())
    is_regular = (afters - firsts).sum() > (loose[1] - loose[0]).sum() / 2
    if not is_regular:
        firsts, afters, lengths = loose
    if not len(firsts):
        return None
    gemms = np.append(0, np.cumsum(calls.select(IS_GEMM).to_series().to_numpy()))
    # Without modules, a loop with GEMMs cannot be told from a deep MLP.
    is_loop = (gemms[afters] == gemms[firsts]) | (linked.module_source is not None)
    firsts, afters, lengths = firsts[is_loop], afters[is_loop], lengths[is_loop]
    begun = as_index(linked.ops["start"].gather(calls["op_id"].gather(firsts)))
    spans = Intervals.union(begun, as_index(calls["launch_end"])[afters - 1]) - Intervals.of(expert_loops(work.scope))
    looped = work.launches.filter(is_made_in(spans, work.launches))
    mean_ns = looped.select(pl.col("dur").mean()).item()
    if mean_ns is None or mean_ns > SMALL_KERNEL_NS:
        return None

    rounds = (afters - firsts) / lengths
    left = min(fitted.FUSED_LAUNCHES * len(rounds) / rounds.sum(), 1)
    launching = work.leading_to(looped)
    gpu_left = (1 - fitted.KERNEL_FIXED_NS / pl.col("dur").clip(1)).clip(fitted.GROUPED_GPU)
    change = on_gpu(looped, gpu_left, left) + on_host(launching, left) + without_waits(launching)
    reads = looped.filter(direction="device_to_host").height
    advice = Advice(
        "[{reads_values}It reads values on the host one at a time, as .item() in a loop does, or printing or "
        "formatting a tensor, even for a message that is never shown. Drop that, or compute on whole tensors and read "
        "the result once.|Do all rounds at once: with ops on the whole batch, or for a list of tensors with the "
        "torch._foreach_ ops. If each round needs the one before, use a built-in op for that, or compile the loop.]",
        reads_values=reads >= _MOSTLY_READS * looped.height,
    )
    evidence = {"length": int(lengths[(afters - firsts).argmax()]), "rounds": round(rounds.sum() / work.scope.steps)}
    action = Action("vectorize", advice, change, least_share=LARGE_SHARE)
    is_large = work.host_per_step(launching) > LARGE_SHARE * work.scope.window.length / work.scope.steps
    claim = Claim(launching, looped) if is_large else None
    return Found(
        evidence
        | work.load(looped)
        | {"is_regular": bool(is_regular), "mean_ns": mean_ns, "reads": reads / work.scope.steps or None},
        [in_kernels(looped)],
        action,
        looped,
        claim,
    )


def _loose_loops(calls: pl.DataFrame) -> tuple[Index, Index, Index]:
    """As `_repeats`, for a line that runs a few ops many times in any order, as random augmentation does."""
    runs = calls.with_row_index("row").group_by(run=pl.struct("line", "step", "iteration").rle_id())
    found = runs.agg(
        first=pl.col("row").min(),
        after=pl.col("row").max() + 1,
        length=pl.col("op").n_unique(),
        is_own=(pl.col("line").is_not_null() & ~pl.col("class").is_in(MATRIX_CLASSES)).all(),  # a model has products
    ).filter("is_own", pl.col("after") - pl.col("first") >= _FEWEST_ROUNDS * pl.col("length"))
    found = found.sort("first")
    return as_index(found["first"]), as_index(found["after"]), as_index(found["length"])


def _repeats(keys: Index) -> tuple[Index, Index, Index]:
    """Runs in which a few keys repeat many times: the first of each, the one after its last, and the few's number."""
    is_taken = np.zeros(len(keys), dtype=bool)
    found: list[tuple[int, int, int]] = []
    for length in range(1, min(_LONGEST_ROUND, len(keys) // _FEWEST_ROUNDS) + 1):
        repeats = (keys[length:] == keys[:-length]) & ~is_taken[length:]
        edges = np.flatnonzero(np.diff(repeats, prepend=False, append=False))
        firsts, afters = edges[::2], edges[1::2] + length
        is_long = afters - firsts >= _FEWEST_ROUNDS * length
        for first, after in zip(firsts[is_long].tolist(), afters[is_long].tolist(), strict=True):
            is_taken[first:after] = True
            found.append((first, after, length))
    firsts, afters, lengths = np.array(found, dtype=np.int64).reshape(-1, 3).T
    return firsts, afters, lengths
