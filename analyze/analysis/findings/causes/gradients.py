"""Gradients that backward computes, and that nothing uses."""

from collections import Counter
from math import prod

import polars as pl

from analyze.analysis.common import IS_COMPUTE, IS_GEMM, IS_OPTIMIZER, LARGE_SHARE, total
from analyze.analysis.findings.actions import Action, Advice
from analyze.analysis.findings.finding import LOOP, ON_GPU, Found, cause
from analyze.analysis.findings.job import job_of
from analyze.analysis.findings.patterns import backward_passes, calls_by_inputs, inputs_by_shape
from analyze.analysis.findings.proofs import Proof, in_ops
from analyze.analysis.metrics.utilization import utilization
from analyze.analysis.replay.changes import on_gpu, on_host
from analyze.analysis.replay.work import Claim, StepWork

_LEAST_BYTES = 64 << 20  # of gradients; fewer can be read from the GPU's cache, faster than its memory allows
_LEAST_PASSES = 3  # over its parameters' bytes: the plainest update reads them and their gradients, and writes them
_FEW = 0.25  # of the gradients, or of a table's rows
_STORE = "torch::autograd::AccumulateGrad"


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
    # After an overflow, the update does nothing.
    if not hardware or update.is_empty() or not _is_plain_update(work) or job_of(scope).scales_gradients:
        return None
    stored = sum(inputs.size(0) * count for inputs, count in calls_by_inputs(scope, _STORE))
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


@cause(
    270,
    "A whole embedding table is updated for a few of its rows",
    "A step looks up at most {used_share} of {rows:row}[, {place}]. Yet the gradient is dense, and the optimizer "
    "updates every row. That takes about {gpu_ns} a step.",
    jobs=ON_GPU + LOOP,
)
def dense_embedding(work: StepWork) -> Found | None:
    scope = work.scope
    lookups: Counter[tuple[int, ...]] = Counter()
    for inputs, count in calls_by_inputs(scope, "aten::embedding", "aten::embedding_bag"):
        lookups[tuple(inputs.shape(0))] += prod(inputs.shape(1)) * count
    shapes = {shape for shape, count in lookups.items() if shape and count < _FEW * shape[0] * scope.steps}
    if not shapes or not _is_plain_update(work) or scope.exchanges.height:  # NCCL does not reduce sparse gradients
        return None
    stored: Counter[tuple[int, ...]] = Counter()
    for inputs, count in calls_by_inputs(scope, _STORE):
        stored[tuple(inputs.shape(0))] += inputs.size(0) * count
    update = work.launches.filter(IS_OPTIMIZER, IS_COMPUTE)
    if total(update) < LARGE_SHARE / 2 * total(work.all_launches):  # it is most of what the fix saves
        return None
    # A table that is tied to the head needs its dense gradient.
    in_products = inputs_by_shape(scope, work.all_launches.filter(IS_GEMM))
    tables = {
        shape for shape in shapes if stored[shape] and shape not in in_products and shape[::-1] not in in_products
    }
    if not tables:
        return None
    rows = sum(shape[0] for shape in tables)
    used = sum(lookups[shape] for shape in tables) / scope.steps / rows
    of_update = sum(stored[shape] for shape in tables) / stored.total()
    backward = work.launches.filter(phase="backward")
    ids = [
        inputs_id for shape, found in inputs_by_shape(scope, backward).items() if shape in tables for inputs_id in found
    ]
    gradients = backward.filter(pl.col("inputs_id").is_in(ids))
    advice = Advice(
        "Make the table with sparse=True, and give it an optimizer that takes sparse gradients: SparseAdam, Adagrad or "
        "SGD. That changes the maths, since momentum and weight decay then skip the other rows."
    )
    change = on_gpu(gradients, used) + on_gpu(update, 1 - of_update * (1 - used))
    evidence = {"used_share": used, "rows": rows, "gpu_ns": work.per_step(total(gradients) + total(update) * of_update)}
    action = Action("sparse_gradients", advice, change, is_upper_bound=True, least_share=LARGE_SHARE)
    proof = in_ops(scope, pl.concat([gradients, update]))
    return Found(evidence, [proof], action, gradients, Claim(launches=gradients))


def _is_plain_update(work: StepWork) -> bool:
    """A rank may update only its shard, and the CPU the rest. A sparse gradient is recorded with its dense shape."""
    is_sharded = work.scope.exchanges["operation"].ne_missing("all_reduce").any()
    is_offloaded = (work.claimed & work.scope.stalled("optimizer")).length > 0
    return not (is_sharded or is_offloaded or work.scope.linked.ops["is_sparse"].any())
