"""What keeps a job from being compiled, or replayed as a CUDA graph."""

import polars as pl

from analyze.analysis.findings.job import shapes_vary
from analyze.analysis.findings.patterns import expert_loops, is_made_in
from analyze.analysis.findings.places import place_of
from analyze.analysis.findings.wording import worded
from analyze.analysis.replay.work import StepWork
from analyze.known.catalogue import remedy_for
from analyze.model.intervals import Intervals
from analyze.model.words import some

_MANY_SYNCS = (
    16  # in a step; a few boolean masks split a compiled model into a few graphs, but a detector is built on them
)
_IN_MODEL = pl.col("module_id").is_not_null() | pl.col("phase").is_in(["backward", "recompute"])


def model_syncs(work: StepWork) -> pl.DataFrame:
    """Those that no graph can hold. A loop's own reads of its loss can stay outside one."""
    syncs = work.stalls("sync")
    sizing = [op for op in syncs["op"].drop_nulls().unique() if remedy_for("sync", op).sizes_vary]
    return syncs.filter((_IN_MODEL & pl.col("op").is_not_null()) | pl.col("op").is_in(sizing))


def syncs_in_words(work: StepWork, syncs: pl.DataFrame) -> str:
    ops = some(sorted(syncs["op"].drop_nulls().unique()))
    names = place_of(work.scope, syncs).names
    return worded(
        "{syncs:sync} a step ({ops}[, as at {line}|, as in {module}])", names | {"syncs": work.count(syncs), "ops": ops}
    )


def why_not_compiled(work: StepWork) -> str | None:
    """The end of a sentence."""
    syncs = model_syncs(work)
    if syncs.height <= _MANY_SYNCS * work.scope.steps:
        return None
    return f"the model waits for sizes or values that depend on the data, in {syncs_in_words(work, syncs)}"


def why_no_graphs(work: StepWork) -> str | None:
    scope, exchanges = work.scope, work.scope.exchanges
    if reason := why_not_compiled(work):
        return reason
    in_experts = is_made_in(Intervals.of(expert_loops(scope)), work.launches)
    if shapes_vary(scope, work.launches.select("step", "inputs_id").filter(~in_experts)):
        return "shapes change from step to step"
    if exchanges["is_on_host"].any():
        return "its collectives run on the CPU"
    if (
        exchanges.filter(operation="all_gather", phase="forward").height
        and (exchanges["operation"] == "reduce_scatter").any()
    ):
        return "it is sharded, and gathers into new buffers in each step"
    return None
