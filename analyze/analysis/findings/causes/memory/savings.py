"""What holds memory at the peak that it need not."""

from bisect import bisect_left
from math import floor

import polars as pl

from analyze.analysis.common import IS_OPTIMIZER, total
from analyze.analysis.findings.actions import Action, Advice
from analyze.analysis.findings.causes.memory.failure import placed
from analyze.analysis.findings.finding import LOOP, Found, Jobs, cause
from analyze.analysis.findings.proofs import Proof, among
from analyze.analysis.findings.resizing import head_run_again, is_timed, layers_run_again, micro_batch_times
from analyze.analysis.memory import changes
from analyze.analysis.memory.difference import had_larger_batch
from analyze.analysis.memory.figures import largest_batch
from analyze.analysis.memory.outlook import batch_size, outlook_of
from analyze.analysis.memory.shapes import shape_texts
from analyze.analysis.memory.state import optimizer_names
from analyze.analysis.replay.changes import Change
from analyze.analysis.replay.work import StepWork
from analyze.analysis.scope import Scope
from analyze.known.catalogue import remedy_for
from analyze.known.memory import state_multiples
from analyze.model.indices import as_index
from analyze.model.intervals import Intervals

_kind = pl.col("kind")
_HAS_OUTLOOK: Jobs = (*LOOP, lambda scope: outlook_of(scope) is not None)


def _at_peak(scope: Scope, chosen: pl.Expr) -> pl.DataFrame:
    """With none at the peak, those at the one that a fused update leaves: a job can need two fixes to fit."""
    if (outlook := outlook_of(scope)) is None:
        return pl.DataFrame()
    held = outlook.demand.at_peak().filter(chosen)
    return (
        held if held.height or outlook.fits() else outlook.demand.after([changes.fused_update]).at_peak().filter(chosen)
    )


def _held(blocks: pl.DataFrame) -> dict[str, float | str | None]:
    """A step that failed has the blocks of the one before, made larger, so their shapes are not its own."""
    largest = blocks.top_k(1, by="bytes")
    shape = shape_texts(largest)[0] if largest["bytes"][0] == largest["own_bytes"][0] else None
    return {"held_bytes": total(blocks, "bytes"), "tensors": blocks.height, "shape": shape}


def _in_holders(blocks: pl.DataFrame) -> list[Proof]:
    rows = among(blocks.with_columns(shape_texts(blocks)), "kind", "holder", "shape")
    by_kind = Proof("memory_kinds", ("at_peak_bytes",), among(blocks, "kind"))
    return [Proof("memory_holders", ("live_bytes",), rows), by_kind]


@cause(
    610,
    "Gradients are kept while forward runs",
    "{held_bytes} of gradients that the last update has used are still there at the peak[{in_place}, as zeros].",
    _HAS_OUTLOOK,
    is_of_memory=True,
)
def kept_gradients(work: StepWork) -> Found | None:
    scope = work.scope
    if (held := _at_peak(scope, _kind == "gradients")).is_empty() or scope.launches["graph"].any():
        return None
    zeroing = Intervals.of(scope.linked.ranges.filter(kind="optimizer"))
    launched = as_index(scope.launches.filter(IS_OPTIMIZER)["launch_start"])
    # DDP's buckets and FSDP's shards stay, however the gradients are cleared.
    in_place = bool(zeroing.contains(launched).any()) and not (scope.linked.groups["role"] == "dp").any()
    advice = Advice(
        "Call zero_grad([{in_place}set_to_none=True]) straight after the optimizer's step"
        "[{is_late}, not after forward].",
        in_place=in_place,
        is_late=not in_place,
    )
    action = Action("free_gradients", advice, Change(), memory=changes.gradients_freed(in_place))
    return Found(_held(held) | {"in_place": in_place}, _in_holders(held)[1:], action)


@cause(
    620,
    "The optimizer's temporaries make the peak",
    "Its update holds {held_bytes} of intermediate results at once.",
    _HAS_OUTLOOK,
    is_of_memory=True,
)
def unfused_optimizer(work: StepWork) -> Found | None:
    """Where no cause of time has the code already, as when no step was finished."""
    if (held := _at_peak(work.scope, IS_OPTIMIZER & (_kind == "temporaries"))).is_empty():
        return None
    name = next(iter(optimizer_names(work.scope)), "")
    remedy = remedy_for("unfused_optimizer", f"#{name}.step" if name.isidentifier() else name)
    advice = Advice(remedy.advice, remedy.frameworks, is_named=bool(name), is_loop=False, adagrad=False)
    return Found(
        _held(held), _in_holders(held), Action("fused_optimizer", advice, Change(), memory=changes.fused_update)
    )


@cause(
    630,
    "Attention scores are written out",
    "{tensors:matrix/matrices} of scores[ such as {shape}] hold {held_bytes} at the peak[, {place}]. They grow with "
    "the square of the length.",
    _HAS_OUTLOOK,
    is_of_memory=True,
)
def unfused_attention(work: StepWork) -> Found | None:
    """Likewise."""
    if (held := _at_peak(work.scope, pl.col("is_scores"))).is_empty():
        return None
    advice = Advice(
        'Call F.scaled_dot_product_attention (attn_implementation="sdpa") in 16 bits. If the model does already, it '
        "fell back to its math path: a mask's dtype, strides or gradient is the usual reason."
    )
    action = Action("sdpa", advice, Change(), memory=changes.without_scores)
    return Found(_held(held), _in_holders(held), action, placed(held))


@cause(
    640,
    "The loss holds the logits of all tokens at once",
    "The logits, their copies and their gradients[, each up to {shape},] hold {held_bytes} at the peak[, {place}]."
    "[{is_foreseen} No whole step was traced, so this assumes a plain cross-entropy.]",
    _HAS_OUTLOOK,
    is_of_memory=True,
)
def full_logits(work: StepWork) -> Found | None:
    if (held := _at_peak(work.scope, pl.col("is_logits"))).is_empty():
        return None
    advice = Advice(
        "[{trains}{setting}|Compute the head and the loss for a chunk of tokens at a time.] The saving is for "
        "{chunks} chunks.",
        {
            None: "Compute the head and the cross-entropy together, for a chunk of tokens at a time: use a fused "
            "linear cross-entropy such as Liger Kernel's, or checkpoint the head and loss of each chunk.",
            "trainer": "Set use_liger_kernel=True in TrainingArguments, if Liger Kernel has this model. Its loss makes "
            "the logits for a chunk of tokens at a time.",
        },
        chunks=changes.LOSS_CHUNKS,
    )
    change = (head_run_again(work) if work.scope.workload.trains else Change()) if is_timed(work) else None
    action = Action("chunked_loss", advice, change, memory=changes.chunked_loss)
    outlook = outlook_of(work.scope)
    return Found(
        _held(held) | {"is_foreseen": bool(outlook and outlook.is_rough)}, _in_holders(held), action, placed(held)
    )


@cause(
    650,
    "The batch is too large",
    "What grows with it holds {held_bytes} at the peak.",
    _HAS_OUTLOOK,
    is_of_memory=True,
)
def smaller_batch(work: StepWork) -> Found | None:
    outlook, batch = outlook_of(work.scope), batch_size(work.scope)
    if not outlook or batch == 1 or (outlook.fits() and not outlook.is_least):
        return None
    kept = changes.gradients_kept  # the advice is to accumulate
    fitting = (outlook.largest_factor(these) for these in ([kept], [kept, changes.fused_update]))
    if not (factor := 1 / 2 if outlook.is_least else next(filter(None, fitting), None)):
        return None
    if (held := _at_peak(work.scope, pl.col("grows"))).is_empty():
        return None
    samples = max(largest_batch(batch, factor) or 0, 1) if batch else None
    factor = samples / batch if batch and samples else floor(100 * factor) / 100 or factor
    advice = Advice(
        "Lower the batch size [from {batch} to {samples}|to {batch_percent}% of what it was][ ({setting})]."
        "[{is_guess} That is a guess: a trace of a whole step then shows how large a batch fits.]"
        "[{trains} To keep the samples of an update, accumulate gradients over more passes.]"
        "[{is_longer} Or cap the inputs' length, or form batches by their tokens: only some batches are this large.]",
        {
            "trainer": "per_device_train_batch_size",
            "deepspeed": "train_micro_batch_size_per_gpu",
        },
        batch=batch,
        samples=samples,
        batch_percent=100 * factor,
        is_longer=had_larger_batch(work.scope),
        is_guess=outlook.is_least,
    )
    action = micro_batch_times(work, factor)._replace(advice=advice)
    return Found(_held(held), _in_holders(held)[1:], action if is_timed(work) else action._replace(change=None))


@cause(
    660,
    "The layers keep all their activations",
    "They hold {held_bytes} at the peak.",
    _HAS_OUTLOOK,
    is_of_memory=True,
)
def checkpointing(work: StepWork) -> Found | None:
    """It costs a third more compute, so it is offered only where memory is short."""
    outlook = outlook_of(work.scope)
    if not (outlook and outlook.is_tight and (layers := outlook.layers_to_checkpoint())):
        return None
    count = len(layers)
    if not outlook.fits():
        counts = range(1, count)
        count = 1 + bisect_left(counts, True, key=lambda some: outlook.fits([changes.checkpointed(layers[:some])]))
    if (held := _at_peak(work.scope, pl.col("layer_id").is_in(layers) & (_kind == "activations"))).is_empty():
        return None
    advice = Advice(
        "Checkpoint [{is_all}every layer|the first {count} of the {layers} layers, which is enough]: "
        "[{is_all}{setting}|call each through torch.utils.checkpoint.checkpoint with use_reentrant=False].",
        {"trainer": "set gradient_checkpointing=True in TrainingArguments"},
        is_all=count == len(layers),
        count=count,
        layers=len(layers),
    )
    change = layers_run_again(work, layers[:count]) if is_timed(work) else None
    amount = None if count == len(layers) else count
    action = Action("checkpointing", advice, change, memory=changes.checkpointed(layers[:count]), amount=amount)
    return Found(_held(held), _in_holders(held)[1:], action)


@cause(
    670,
    "The optimizer's state is large",
    "It holds {held_bytes} at all times.",
    _HAS_OUTLOOK,
    is_of_memory=True,
)
def optimizer_state(work: StepWork) -> Found | None:
    scope, outlook = work.scope, outlook_of(work.scope)
    held = _at_peak(scope, _kind == "optimizer_state")
    if not (outlook and outlook.is_tight and held.height and state_multiples(optimizer_names(scope))[0] > 1):
        return None
    advice = Advice(
        "Keep it in 8 bits, with the AdamW8bit of torchao or bitsandbytes[ ({setting})], which changes the numerics "
        "slightly. On several GPUs, FSDP or ZeRO divides it among them.",
        {"trainer": 'optim="adamw_bnb_8bit"'},
    )
    return Found(
        _held(held), _in_holders(held)[1:], Action("small_optimizer", advice, None, memory=changes.state_in_8_bits)
    )
