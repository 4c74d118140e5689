"""Kernels that a compiler would fuse."""

import polars as pl

from analyze.analysis.common import IS_KERNEL, LARGE_SHARE, total
from analyze.analysis.findings.actions import Action, Advice
from analyze.analysis.findings.compiling import compile_model
from analyze.analysis.findings.finding import ON_GPU, OWN_CODE, Found, cause
from analyze.analysis.findings.obstacles import why_not_compiled
from analyze.analysis.findings.patterns import SMALL_KERNEL_NS, streaming_lines
from analyze.analysis.findings.places import commonest
from analyze.analysis.findings.proofs import in_ops
from analyze.analysis.replay.changes import Change, on_gpu, on_host
from analyze.analysis.replay.work import StepWork
from analyze.known.actions import has_trait
from analyze.model import fitted
from analyze.model.layout import look_up
from analyze.model.vocabulary import MODEL_PHASES

_FUSABLE = ("elementwise", "memory", "reduction", "normalisation", "indexing")
_LONG_CHAIN = 4  # kernels; to fuse fewer is not worth a function of their own
_dur = pl.col("dur")


@cause(
    420,
    "Chains of elementwise kernels could be fused",
    "{chains:chain} a step, of {length} kernels on average, take {gpu_ns}[, {place}]."
    "[ There the costliest is {op}, on {shapes}.]",
    jobs=ON_GPU + OWN_CODE,
)
def elementwise_chain(work: StepWork) -> Found | None:
    scope, chained = work.scope, _chained(work)
    if chained.is_empty():
        return None
    long = chained.filter(pl.len().over("chain") >= _LONG_CHAIN)
    fused, action, op, shapes = _fused(work, long), None, None, None
    if (at_line := _streaming_line(work, long, total(chained))).height:
        advice = Advice(
            "That line writes large intermediate tensors and reads them again. Compute its result without them, as by "
            "a matrix product in place of a broadcast and a sum, or put it in a function under torch.compile."
        )
        op, shapes = at_line.sort("dur").tail(1).select("op", scope.shapes()).row(0)
        action = Action("compile_function", advice, fused)
    elif not scope.workload.has_like_steps or why_not_compiled(work):
        advice = Advice("Apply torch.compile to just the modules that have them, where those never wait for the GPU.")
        action = Action("compile_function", advice, fused, is_upper_bound=True, least_share=LARGE_SHARE)
    if action and (chained := long).is_empty():
        return None
    chains = chained.unique("chain")
    evidence = {"chains": work.count(chains), "length": chained.height / chains.height, "op": op, "shapes": shapes}
    whole = work.all_launches.select("op", "inputs_id", "name", "class", "line", "dur")[chained["launch"]]
    proofs = [in_ops(scope, whole)]
    return Found({**work.load(chained), **evidence}, proofs, action or compile_model(work), chained, leaves=fused)


def _streaming_line(work: StepWork, long: pl.DataFrame, all_ns: int) -> pl.DataFrame:
    """The launches of one line of the user's, if that has most of the time, in large kernels and no matrix work."""
    if not (lines := streaming_lines(work)):
        return pl.DataFrame()
    rows = work.all_launches.select("op", "inputs_id", "line", "dur")[long["launch"]]
    rows = rows.filter(pl.col("line").eq_missing(line := commonest(rows, "line")))
    return rows if line in lines and total(rows) > max(SMALL_KERNEL_NS * rows.height, all_ns / 2) else rows.clear()


def _chained(work: StepWork) -> pl.DataFrame:
    """Such kernels that follow each other, with the number of their `chain`."""
    ops = work.scope.linked.ops
    stores_gradient = pl.lit(ops["stores_gradient"]).gather(look_up(ops["node_id"], "op_id")).fill_null(False)
    fusable = (
        pl.col("class").is_in(_FUSABLE)
        & pl.col("matrix_op").is_null()
        & ~pl.col("is_compiled")  # what a graph break leaves eager is a cause of its own
        & ~pl.col("is_multi_tensor_kernel")
        & ~pl.lit(has_trait("stays_eager", work.launches["op"]))
        & ~stores_gradient  # no graph has those
        & pl.col("phase").is_in(MODEL_PHASES).fill_null(True)
    )
    columns = "launch", "kind", "dur", "lead_start", "launch_end", "module_id", "line", "phase", "stream"
    return (
        work.launches.lazy()
        .select(*columns, fusable=fusable)
        .filter(IS_KERNEL)
        .with_columns(chain=pl.struct("fusable", "phase", "stream").rle_id())
        .filter(pl.col("fusable") & (pl.len().over("chain") > 1))
        .with_columns(op=pl.lit(None, pl.String))  # no one op is to blame
        .collect()
    )


def _fused(work: StepWork, chained: pl.DataFrame) -> Change:
    """Each chain in a compiled function of its own."""
    if chained.is_empty():
        return Change()
    chains = chained["chain"].n_unique()
    time_left = (fitted.FUSED_CHAIN_PASSES * _dur.max() / _dur.sum().clip(1)).over("chain").clip(0, 1)
    # The host's time before a chain's first launch can be anything's, and that launch stays.
    later = chained.filter(~pl.col("chain").is_first_distinct())
    change = on_gpu(chained, time_left, fitted.FUSED_LAUNCHES * chains / chained.height)
    return change + on_host(work.leading_to(later), (fitted.FUSED_LAUNCHES - 1) * chains / later.height)
