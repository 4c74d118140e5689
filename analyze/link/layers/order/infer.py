"""The steps of inference, in order."""

from collections import Counter
from itertools import pairwise
from typing import NamedTuple

import polars as pl

from analyze.link.layers.order.carry import carry
from analyze.link.layers.order.mixers import mixer_groups
from analyze.link.layers.order.runs import Run, find_runs
from analyze.link.layers.order.stacks import name_stacks
from analyze.link.layers.order.stretches import Stretch, find_stretches
from analyze.link.layers.order.unsure import UnsureError
from analyze.model.indices import Index, no_rows
from analyze.model.layout import TIME, Layout
from analyze.model.linked import LAUNCHES

WORK = Layout(
    LAUNCHES.only("step", "phase", "class", "purpose", "is_backward_kernel"),
    name=(pl.String, "its op, or else its kernel"),
    width=(pl.Int64, "features or channels that each output sums over; 0 if unknown"),
    start=(TIME, "when it was launched"),
    origin_start=(TIME, "in backward, when the forward op that made its node began; else `NO_ROW`"),
    origin_end=(TIME, "when that op ended"),
    choices=(pl.Int64, "choices of the next token up to it, each of which ends an iteration"),
    syncs=(pl.Int64, "device syncs before it"),
)
_SEPARATORS = ["phase", "step", "choices"]
_NOTHING_REPEATS = "no attention, scan or residual block repeats"


class Inference(NamedTuple):
    layers: list[tuple[str, int]]  # stack and index
    layer_ids: Index  # each row's place in `layers`; none for eager backward, which sequence numbers place exactly
    why_none: str | None


def infer_layers(work: pl.DataFrame, has_steps: bool) -> Inference:
    """`work` has the columns of `WORK`, a row for each op, in launch order."""
    try:
        return _infer(work, find_stretches(work, _SEPARATORS), is_whole=has_steps)
    except UnsureError as error:
        declined = Inference([], no_rows(work.height), str(error))
    # People who time forward passes synchronize between them, and that can mark what nothing else does.
    stretches = find_stretches(work, [*_SEPARATORS, "syncs"])
    try:
        inference = _infer(work, stretches, is_whole=has_steps or len(stretches) > 1)
    except UnsureError:
        return declined
    return inference if inference.layers else declined


def _infer(work: pl.DataFrame, stretches: list[Stretch], is_whole: bool) -> Inference:
    is_whole = is_whole or any(stretch.phase == "backward" for stretch in stretches)
    runs = _with_widths_filled(_forward_runs(stretches, is_whole))
    layers: list[tuple[str, int]] = []
    first_ids = {}
    for signature, name in name_stacks([run for _, run in runs]).items():
        first_ids[signature] = len(layers)
        layers += [(name, index) for index in range(signature.layers)]

    layer_ids = no_rows(work.height)
    if not layers:
        return Inference([], layer_ids, _NOTHING_REPEATS)
    _check_coverage(stretches, [run for _, run in runs])
    for stretch, run in runs:
        if run.signature in first_ids:  # a stray is in no stack
            for layer_id, (start, end) in enumerate(pairwise(run.cuts), first_ids[run.signature]):
                layer_ids[stretch.rows[start:end]] = layer_id
    return Inference(layers, carry(work, stretches, layer_ids), None)


def _check_coverage(stretches: list[Stretch], runs: list[Run]) -> None:
    """A lone block may be a head or a draft model. If most are alone, the forward passes were split wrongly."""
    texts = Counter(stretch.text for stretch in stretches if stretch.phase == "forward")
    blocks = sum(len(mixer_groups(text)) * times for text, times in texts.items())
    in_runs = sum(run.signature.layers for run in runs if run.signature.mixers)
    if in_runs and blocks - in_runs >= in_runs:
        raise UnsureError("most blocks are in no run of layers")


def _with_widths_filled(runs: list[tuple[Stretch, Run]]) -> list[tuple[Stretch, Run]]:
    """A replayed run has no shapes. It goes through the one stack that is otherwise like it, if there is one."""
    sized = {run.signature for _, run in runs if run.signature.width}
    filled = []
    for stretch, run in runs:
        alike = [signature for signature in sized if signature._replace(width=0) == run.signature]
        filled.append((stretch, run._replace(signature=alike[0]) if len(alike) == 1 else run))
    return filled


def _forward_runs(stretches: list[Stretch], is_whole: bool) -> list[tuple[Stretch, Run]]:
    known: dict[tuple[str, tuple[int, ...]], list[Run]] = {}  # steps repeat each other
    runs = []
    for stretch in stretches:
        if stretch.phase == "forward":
            key = stretch.text, tuple(stretch.widths)
            if key not in known:
                known[key] = find_runs(stretch.text, stretch.widths, is_whole)
            runs += [(stretch, run) for run in known[key]]
    return runs
