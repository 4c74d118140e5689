"""The job ran out of memory, or will."""

from math import floor, inf

import polars as pl

from analyze.analysis.common import total
from analyze.analysis.findings.actions import EXPANDABLE_SEGMENTS, Action, Advice, allocator_variable
from analyze.analysis.findings.finding import LOOP, Found, cause
from analyze.analysis.findings.proofs import Proof
from analyze.analysis.findings.wording import Values
from analyze.analysis.memory.changes import with_lasting
from analyze.analysis.memory.difference import difference_of
from analyze.analysis.memory.failure import STRANDED, Failure, built_up, failure_of
from analyze.analysis.memory.figures import place_in_words
from analyze.analysis.memory.growth import LEAST_GROWTH, leak_of, left_behind
from analyze.analysis.memory.limit import limit_of, total_bytes
from analyze.analysis.memory.outlook import outlook_of
from analyze.analysis.memory.shapes import shape_texts
from analyze.analysis.memory.tables import memory_holder_table
from analyze.analysis.metrics.memory import peaks
from analyze.analysis.replay.changes import Change
from analyze.analysis.replay.work import StepWork
from analyze.analysis.scope import Scope
from analyze.model.words import counted, sentences, size

_HOLDERS_NAMED = 3
_NOTABLE_FACTOR = 1.02  # of the batch's memory; the allocator's slack differs by less
_SOON = 10_000  # steps; few training runs are shorter
_BY_KIND, _HOLDERS = Proof("memory_kinds", ("at_failure_bytes",)), Proof("memory_holders", ("live_bytes",))


def placed(blocks: pl.DataFrame) -> pl.DataFrame:
    """As the rows of a finding, with bytes in place of time."""
    return blocks.select("line", "module", op="holder", dur="bytes")


@cause(
    0,
    "The job ran out of memory",
    "[It asked for {request}.][{is_absurd} That alone is more than the GPU has: check that its shape is meant.]"
    "[ The largest holders were {holders}.][ {difference}]"
    "[ {is_least}The step needs at least {needed_bytes}"
    "| {is_rough}Completed from what it held, the step needs roughly {needed_bytes}"
    "| The step needs about {needed_bytes}][{is_too_close}, which leaves the allocator too little of {limit}."
    "|{needed}, and can have {limit}.|{needed}.]",
    jobs=(),
    is_of_memory=True,
    is_always_listed=True,
)
def out_of_memory(work: StepWork) -> Found | None:
    scope = work.scope
    if (failure := failure_of(scope)) is None:
        return None
    request, outlook, limit = failure.request, outlook_of(scope), limit_of(scope)
    evidence: Values = {
        "request": request.requested
        and sentences(size(request.requested), place_in_words(request.phase, request.op, request.module, request.line)),
        "holders": _holders(scope),
        "difference": _difference(scope, failure),
        "is_absurd": not request.is_of_host and (request.requested or 0) > (total_bytes(scope) or inf),
        "is_too_close": bool(
            outlook and outlook.limit and not outlook.is_fragmented and outlook.peak() <= outlook.limit.bytes
        ),
        "is_least": bool(outlook and outlook.is_least),
        "is_rough": bool(outlook and outlook.is_rough),
        "needed_bytes": outlook.peak() if outlook else None,
        "needed": outlook is not None,
        "limit": str(limit) if limit else None,
    }
    advice = Advice(
        "[{is_known}No change that we can size is enough. Shard the model's state over more GPUs (FSDP or ZeRO), keep "
        "it in 16 bits or fewer, train fewer of its parameters, or take a GPU with more memory."
        "|{is_of_host}It was the host's memory. Keep less there, or use fewer loader workers or ranks on the machine."
        "|{has_engine}Lower the share of memory that the engine takes for its cache, or the most tokens in a batch."
        "|{is_loading}The model itself does not fit. Load it in 16 bits or fewer, or on the meta device and in shards."
        "|{is_recorded}Lower the batch size or the length of the inputs."
        "|Record it with `capture`, which explains the failure in any step.]",
        is_known=bool(outlook and outlook.limit),
        is_of_host=request.is_of_host,
        is_loading=failure.held.height > 0 and request.phase is None and request.step is None,
        is_recorded=request.requested is not None,
    )
    rows = pl.DataFrame(
        [(request.op, request.module, request.line, 0)],  # it has a place, and no share of any time
        {"op": pl.String, "module": pl.String, "line": pl.String, "dur": pl.Int64},
        orient="row",
    )
    return Found(evidence, [_HOLDERS, _BY_KIND], Action("make_it_fit", advice, None), rows, leads=True)


def _holders(scope: Scope) -> str | None:
    largest = memory_holder_table(scope.whole).filter(
        pl.any_horizontal(pl.col("holder", "module", "shape").is_not_null())
    )
    texts = [
        sentences(
            f"{size(row['live_bytes'])} of {row['kind'].replace('_', ' ')}",
            row["shape"],
            row["holder"] and f"({row['holder']})",
            row["module"] and f"in {row['module']}",
        )
        for row in largest.head(_HOLDERS_NAMED).rows(named=True)
    ]
    return "; ".join(texts) or None


def _difference(scope: Scope, failure: Failure) -> str | None:
    """From the events of the step before, or else from what `capture` noted at the ends of steps."""
    request, facts = failure.request, []
    if difference := difference_of(scope):
        if difference.factor > _NOTABLE_FACTOR:
            shapes = (
                difference.shapes and f", with an input {difference.shapes} in place of {difference.earlier_shapes}"
            )
            facts.append(f"its batch took {difference.factor:.2f} times the memory{shapes or ''}")
        if difference.added >= LEAST_GROWTH:
            facts.append(f"{size(difference.added)} more was held apart from the batch")
        return f"Against the step before, {' and '.join(facts) or 'it had allocated no more'}."
    inputs = request.inputs and f"The model's input was {request.inputs}."
    if not request.allocated_after_steps:
        return sentences("It was the first step." if request.step == 0 else None, inputs) or None
    if request.earlier_peak:
        facts.append(f"Earlier steps peaked at {size(request.earlier_peak)}.")
    rises = request.rises
    if rises and rises[-1] >= LEAST_GROWTH:
        facts.append(f"This one began with {size(rises[-1])} more than the one before.")
    elif request.step == 1 and (state := total(failure.held.filter(kind="optimizer_state"), "bytes")):
        facts.append(f"This is the first to hold the optimizer's {size(state)} of state from its start.")
    return sentences(*facts, inputs) or None


@cause(
    1,
    "Memory grows with every step",
    "Each step leaves {growth_bytes} more allocated[: {blocks}, made {place}| ({blocks})].[ {held_bytes} has built up.]"
    "[ At this rate the GPU is full in about {steps_left:step}.]",
    jobs=LOOP,
    is_of_memory=True,
    is_always_listed=True,
)
def memory_growth(work: StepWork) -> Found | None:
    scope = work.scope
    if (leak := leak_of(scope)) is None:
        return None
    outlook, left = outlook_of(scope), left_behind(scope)
    held = built_up(scope)
    spare = outlook.spare() if outlook and not outlook.failure else None
    steps_left = None if spare is None else floor(spare / leak)
    evidence: Values = {
        "growth_bytes": leak,
        "blocks": _largest_left(left, scope.steps - 1),
        "held_bytes": held or None,
        "steps_left": steps_left,
    }
    advice = Advice(
        "Something keeps a tensor from each step, such as a list of losses or outputs, or a running total. Keep a "
        "number or a copy without its graph: .item(), or .detach().cpu(). A tensor that needs a gradient also keeps "
        "what its graph has saved.[ {setting}]",
        {"lightning": "Under Lightning, look for outputs that training_step appends to a list of the module's."},
    )
    action = Action("stop_keeping", advice, Change(), memory=with_lasting(-(held or total(left, "bytes"))))
    proofs = [Proof("memory_timeline", ("allocated_bytes",), pl.col("device_id").is_not_null()), _HOLDERS]
    is_urgent = steps_left is not None and steps_left < _SOON
    return Found(evidence, proofs, action, placed(left) if left.height else None, leads=is_urgent)


def _largest_left(left: pl.DataFrame, steps: int) -> str | None:
    if left.is_empty():
        return None
    shape = shape_texts(left.top_k(1, by="bytes"))[0]
    return sentences(counted(round(left.height / steps, 1), "tensor"), shape and f"such as {shape}")


@cause(
    600,
    "The allocator's memory is fragmented",
    "It had reserved {reserved_bytes}, of which tensors used {allocated_bytes}[; the largest unused piece was "
    "{largest_bytes}].",
    jobs=(),
    is_of_memory=True,
)
def fragmentation(work: StepWork) -> Found | None:
    """Unused cache does no harm until memory is short: the allocator gives back what is whole."""
    scope, record = work.scope, work.scope.linked.header.memory
    failure, limit, (allocated, reserved) = failure_of(scope), limit_of(scope), peaks(scope)
    if failure:
        allocated, reserved = failure.request.allocated, failure.request.reserved
    if record.expandable_segments or not (allocated and reserved and limit):
        return None
    unused = reserved - allocated - (record.graph_pools or 0)
    is_short = failure or (limit.is_nearly_taken(allocated) and not scope.launches["graph"].any())
    if not (is_short and unused > STRANDED * reserved):
        return None
    advice = Advice(
        "Set {variable}=expandable_segments:True before the job starts, so that freed pieces can be joined.",
        variable=allocator_variable(scope),
    )
    largest = failure.request.largest_free if failure else None
    evidence = {"reserved_bytes": reserved, "allocated_bytes": allocated, "largest_bytes": largest}
    proof = Proof("memory_device", ("bytes",), pl.col("use") == "cached")
    return Found(evidence, [proof], Action(EXPANDABLE_SEGMENTS, advice, Change()), saved_bytes=unused)
