"""The actions that lead from one job's habits to another's."""

from collections.abc import Iterator
from math import isclose
from typing import NamedTuple

from analyze.analysis.compare.taken.habits import Habits
from analyze.model.wishes import Applied
from analyze.model.words import counted, number

TAKEN, UNDONE, FIXED, OTHER = "taken", "undone", "fixed", "other"
_BY_CHANCE = 1.25  # a batch whose size varies, as one of graphs does, differs by less between two runs
_RERUN = 0.4  # of forward's FLOPs. Checkpointing adds those of the layers, which a large head can halve
# What shows each switch: when it is turned on, and when off.
_SWITCHES = {
    "autocast": ("Matrix work went from fp32 to 16 bits, with weights in fp32", "Matrix work went back to fp32"),
    "tf32": ("fp32 GEMMs now run in TF32", "fp32 GEMMs no longer run in TF32"),
    "fused_optimizer": ("The update has fused kernels now", "The update has no fused kernels any more"),
    "sdpa": ("Attention is one op now", "Attention is separate ops now"),
    "channels_last": ("The kernels of the channels-first layout are gone", "Channels-first kernels run now"),
    "compile": ("Most matrix work is in compiled code now", "Matrix work is no longer in compiled code"),
    "cuda_graphs": ("Most launches are replayed from graphs now", "Launches are no longer replayed from graphs"),
    "chunked_loss": ("The head takes the tokens in parts now", "The head takes all tokens at once now"),
}


class Deed(NamedTuple):
    """One difference between two jobs. `whatif` can predict those that are taken or fixed."""

    name: str  # an action of --apply, a finding's code, or a few words
    status: str
    evidence: str
    amount: float | None = None

    @property
    def what(self) -> str:
        return self.applied.spelling

    @property
    def applied(self) -> Applied:
        return Applied(self.name, self.amount)


def actions_between(base: Habits, new: Habits) -> list[Deed]:
    rules = (_precision, _optimizer, _kernels, _reruns, _batch)
    return [deed for rule in rules for deed in rule(base, new)]


def _switch(name: str, before: bool | None, after: bool | None) -> Iterator[Deed]:
    if before is not None and after is not None and before != after:
        yield Deed(name, TAKEN if after else UNDONE, f"{_SWITCHES[name][0 if after else 1]}.")


def _precision(base: Habits, new: Habits) -> Iterator[Deed]:
    if {base.in_16_bits, new.in_16_bits} != {True, False}:
        # Under autocast, the few GEMMs that are left in fp32 say little.
        yield from () if base.in_16_bits or new.in_16_bits else _switch("tf32", base.tf32, new.tf32)
    elif (new if new.in_16_bits else base).has_fp32_weights is False:
        yield Deed("the weights' type", OTHER, f"The weights are in {'16 bits' if new.in_16_bits else 'fp32'} now.")
    else:
        yield from _switch("autocast", base.in_16_bits, new.in_16_bits)


def _optimizer(base: Habits, new: Habits) -> Iterator[Deed]:
    if None not in (base.optimizer_state, new.optimizer_state) and base.optimizer_state != new.optimizer_state:
        yield Deed("the optimizer", OTHER, "The update is another optimizer's.")
    else:
        yield from _switch("fused_optimizer", base.fused_optimizer, new.fused_optimizer)


def _kernels(base: Habits, new: Habits) -> Iterator[Deed]:
    """Inductor chooses layouts itself, and may fuse attention or take it apart."""
    if base.compile == new.compile:
        yield from _switch("sdpa", base.sdpa, new.sdpa)
    elif new.compile and base.sdpa is False and new.sdpa:
        yield Deed("sdpa", TAKEN, "Attention is one op now, by your change or the compiler's.")
    if base.compile is False and new.compile is False:
        yield from _switch("channels_last", base.channels_last, new.channels_last)
    for status, shapes in (TAKEN, base.weights.padded_in(new.weights)), (UNDONE, new.weights.padded_in(base.weights)):
        if shapes:
            before, after = (" × ".join(map(str, shape)) for shape in (shapes if status == TAKEN else shapes[::-1]))
            yield Deed("pad_dimensions", status, f"A weight of {before} is {after} now.")
    yield from _switch("chunked_loss", base.chunked_loss, new.chunked_loss)
    yield from _switch("compile", base.compile, new.compile)
    yield from _switch("cuda_graphs", base.cuda_graphs, new.cuda_graphs)


def _reruns(base: Habits, new: Habits) -> Iterator[Deed]:
    before, after = base.checkpointed_layers, new.checkpointed_layers
    if before is None or after is None:
        yield from _hidden_reruns(base, new)
    elif base.layers and base.layers == new.layers:
        evidence = f"Backward reruns {counted(after, 'layer')}, against {before}."
        if after > before:
            yield Deed("checkpointing", TAKEN, evidence, None if after == new.layers else after - before)
        elif after < before:
            yield Deed("no_checkpointing", TAKEN, evidence, before - after if after else None)
    elif after and not before:
        yield Deed("checkpointing", TAKEN, "Backward reruns forward work now.")
    elif before and not after:
        yield Deed("no_checkpointing", TAKEN, "Backward reruns nothing now.")


def _hidden_reruns(base: Habits, new: Habits) -> Iterator[Deed]:
    """Compiled code shows them only as more work in backward."""
    if base.backward_ratio is None or new.backward_ratio is None:
        return
    evidence = f"Backward has {new.backward_ratio:.1f} times the FLOPs of forward, against {base.backward_ratio:.1f}."
    rise, before, after = new.backward_ratio - base.backward_ratio, base.checkpointed_layers, new.checkpointed_layers
    if rise > _RERUN and not before and after != 0:
        yield Deed("checkpointing", TAKEN, evidence)
    elif rise < -_RERUN and not after and before != 0:
        yield Deed("no_checkpointing", TAKEN, evidence)


def _batch(base: Habits, new: Habits) -> Iterator[Deed]:
    if not (base.batch and new.batch):
        return
    factor, accumulates_otherwise = new.batch / base.batch, round(base.passes) != round(new.passes)
    samples = f"A pass takes {counted(new.batch, 'sample')}, against {number(base.batch)}."
    passes = f"An update has {counted(new.passes, 'pass', 'passes')}, against {number(base.passes)}."
    if accumulates_otherwise and isclose(factor * new.passes, base.passes):
        yield Deed("micro_batch_factor", TAKEN, f"{samples} {passes}", float(f"{factor:.6g}"))
        return
    if max(factor, 1 / factor) > (1 if base.is_batch_fixed and new.is_batch_fixed else _BY_CHANCE):
        yield Deed("batch_factor", TAKEN, samples, float(f"{factor:.6g}"))
    if accumulates_otherwise:
        yield Deed("gradient accumulation", OTHER, passes)
