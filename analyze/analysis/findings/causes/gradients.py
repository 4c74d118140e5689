"""Gradients that backward computes, and that nothing uses."""

import polars as pl

from analyze.analysis.common import IS_COMPUTE, IS_OPTIMIZER, total
from analyze.analysis.findings.actions import Action, Advice
from analyze.analysis.findings.finding import LOOP, ON_GPU, Found, cause
from analyze.analysis.findings.job import job_of
from analyze.analysis.findings.patterns import backward_passes
from analyze.analysis.findings.proofs import Proof
from analyze.analysis.metrics.utilization import utilization
from analyze.analysis.replay.changes import on_gpu, on_host
from analyze.analysis.replay.work import StepWork
from analyze.model.inputs import Inputs

_LEAST_BYTES = 64 << 20  # of gradients; fewer can be read from the GPU's cache, faster than its memory allows
_LEAST_PASSES = 3  # over its parameters' bytes: the plainest update reads them and their gradients, and writes them
_FEW = 0.25  # of the gradients


@cause(
    280,
    "Backward computes gradients that the optimizer does not use",
    "A backward pass stores {gradient_bytes} of gradients. The update takes {update_ns}, in which the memory's "
    "bandwidth allows it to use at most {used_bytes} of them. The saving is for a model whose trained part comes last.",
    jobs=ON_GPU + LOOP,
)
def unused_gradients(work: StepWork) -> Found | None:
    scope, hardware = work.scope, utilization(work.scope).hardware
    update = work.all_launches.select("kind", "class", "phase", "dur").filter(IS_OPTIMIZER, IS_COMPUTE)
    # A rank may update only its shard, and the CPU the rest.
    is_sharded = scope.exchanges["operation"].ne_missing("all_reduce").any()
    is_offloaded = (work.claimed & scope.stalled("optimizer")).length > 0
    # A sparse gradient is recorded with its dense shape, and after an overflow the update does nothing.
    may_be_short = scope.linked.ops["is_sparse"].any() or job_of(scope).scales_gradients
    if not hardware or update.is_empty() or is_sharded or is_offloaded or may_be_short:
        return None
    stores = scope.in_steps(scope.linked.ops.select("step", "stores_gradient", "inputs_id")).filter("stores_gradient")
    counts = stores["inputs_id"].drop_nulls().value_counts().rows()
    stored = sum(Inputs.at(scope.linked.inputs, inputs_id).size(0) * count for inputs_id, count in counts)
    used = total(update) * hardware.gbps / _LEAST_PASSES
    if used >= _FEW * stored:  # even over all passes
        return None
    passes = backward_passes(work)
    passes = passes.filter(work.host_time.contains(passes["begun"].to_numpy()))
    stored_once, updates = stored / max(passes.height, 1), max(passes["update"].n_unique(), 1)
    if stored_once < _LEAST_BYTES or used / updates >= _FEW * stored_once:
        return None
    backward, left = (
        work.launches.filter(pl.col("phase").is_in(["backward", "recompute"])),
        used / updates / stored_once,
    )
    advice = Advice(
        "Call requires_grad_(False) on the parameters that are not in the optimizer. If they were meant to train, add "
        "them to it."
    )
    action = Action("freeze", advice, on_gpu(backward, left, left) + on_host(work.leading_to(backward), left), True)
    evidence = {"gradient_bytes": stored_once, "update_ns": total(update) / updates, "used_bytes": used / updates}
    return Found(evidence, [Proof("phases", ("launches", "gpu_us"))], action, backward)
