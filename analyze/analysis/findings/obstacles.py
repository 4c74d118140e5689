"""What keeps a job from being compiled, or replayed as a CUDA graph."""

import numpy as np
import polars as pl

from analyze.analysis.findings.job import shapes_vary
from analyze.analysis.findings.patterns import IS_BARE_SYNC, expert_loops, is_made_in
from analyze.analysis.findings.places import place_of
from analyze.analysis.findings.wording import worded
from analyze.analysis.metrics.throughput import throughput_of
from analyze.analysis.replay.work import StepWork, once_for_claims
from analyze.analysis.scope import Scope, once_for_steps
from analyze.known.actions import has_trait
from analyze.known.catalogue import remedy_for
from analyze.model.indices import as_index, is_marked
from analyze.model.intervals import Intervals
from analyze.model.vocabulary import MATRIX_CLASSES
from analyze.model.words import some

# In a step. A few boolean masks split a compiled model into a few graphs, but a detector is built on them.
_MANY_SYNCS = 16


@once_for_claims
def model_syncs(work: StepWork) -> pl.DataFrame:
    """Those that no graph can hold. A loop's own reads of its loss can stay outside one."""
    syncs = work.stalls("sync").filter(~IS_BARE_SYNC)
    if syncs.is_empty():
        return syncs
    return syncs.filter(_is_in_model(work.scope, syncs) | _waits_for_size(syncs))


def _waits_for_size(syncs: pl.DataFrame) -> pl.Expr:
    return pl.col("op").is_in([op for op in syncs["op"].drop_nulls().unique() if remedy_for("sync", op).sizes_vary])


def built_on(work: StepWork, syncs: pl.DataFrame) -> pl.Series:
    """Those that wait for the size of a result, if they are so many that the model cannot do without them."""
    most = _MANY_SYNCS * work.scope.steps
    sizing = syncs.select(_waits_for_size(syncs).fill_null(False) & (syncs.height > most)).to_series()
    return sizing & (sizing.sum() > most)


@once_for_steps
def model_branches(scope: Scope) -> float:
    """In a step: `if` on a tensor, on the GPU or not, as for layer drop. The compiler ends its graph at each."""
    linked = scope.linked
    is_branch = is_marked(has_trait("branches", linked.names).to_numpy(), as_index(linked.ops["name_id"]))
    ops = scope.in_steps(linked.ops.select("step", "start", "phase", "module_id").filter(is_branch))
    return ops.filter(_is_in_model(scope, ops)).height / scope.steps if ops.height else 0


def _is_in_model(scope: Scope, events: pl.DataFrame) -> pl.Expr:
    """In a module, in backward, or between two matrix ops of one forward pass."""
    matrix = scope.launches.filter(pl.col("class").is_in(MATRIX_CLASSES)).select("launch_start", "phase", "step")
    matrix = matrix.drop_nulls("launch_start").sort("launch_start")
    is_forward = pl.col("phase") == "forward"
    follows = matrix.select(is_forward & is_forward.shift() & (pl.col("step") == pl.col("step").shift())).to_series()
    next_launch = as_index(matrix["launch_start"]).searchsorted(as_index(events["start"]))
    is_between = np.append(follows.fill_null(False).to_numpy(), False)[next_launch]
    is_in_backward = pl.col("phase").is_in(["backward", "recompute"]).fill_null(False)
    return pl.col("module_id").is_not_null() | is_in_backward | pl.lit(pl.Series(is_between & scope.workload.trains))


def syncs_in_words(work: StepWork, syncs: pl.DataFrame) -> str:
    ops = some(sorted(syncs["op"].drop_nulls().unique())) or None
    names = place_of(work.scope, syncs).names
    return worded(
        "{syncs:sync} a step[ ({ops})][, as at {line}|, as in {module}]",
        names | {"syncs": work.count(syncs), "ops": ops},
    )


@once_for_claims
def why_not_compiled(work: StepWork) -> str | None:
    """The end of a sentence."""
    syncs = model_syncs(work)
    if syncs.height <= _MANY_SYNCS * work.scope.steps:
        return None
    return f"the model waits for sizes or values that depend on the data, in {syncs_in_words(work, syncs)}"


@once_for_claims
def has_only_reads(work: StepWork) -> bool:
    """The model's many syncs all just read a value, as for logging, and so can go."""
    ops = model_syncs(work)["op"].unique()
    is_many = bool(why_not_compiled(work)) and expert_loops(work.scope).is_empty()
    return is_many and all(remedy_for("sync", op).is_read for op in ops)


@once_for_claims
def has_varying_shapes(work: StepWork) -> bool:
    """Apart from those of experts, which a grouped GEMM would hide."""
    in_experts = is_made_in(Intervals.of(expert_loops(work.scope)), work.launches)
    return shapes_vary(work.scope, work.launches.select("step", "inputs_id").filter(~in_experts))


@once_for_claims
def why_no_graphs(work: StepWork) -> str | None:
    exchanges = work.scope.exchanges
    if (reason := why_not_compiled(work)) and not has_only_reads(work):
        return reason
    if has_varying_shapes(work):
        return "shapes change from step to step"
    # A gradient stays in the graph's pool, where the next pass writes: pytorch/pytorch issues 169545 and 96693.
    if throughput_of(work.scope).passes > 1 and not work.launches["graph"].any():
        return 'it accumulates gradients, which mode="reduce-overhead" would overwrite'
    if exchanges.is_empty():
        return None
    if exchanges["is_on_host"].any():
        return "its collectives run on the CPU"
    if (
        exchanges.filter(operation="all_gather", phase="forward").height
        and (exchanges["operation"] == "reduce_scatter").any()
    ):
        return "it is sharded, and gathers into new buffers in each step"
    return None
