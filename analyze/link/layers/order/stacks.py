"""Gather runs into stacks: runs with one signature are forward passes through the same layers."""

from collections import Counter

from analyze.link.layers.order.runs import Run, Signature
from analyze.link.layers.order.unsure import UnsureError
from analyze.link.modules.tree import DEFAULT_STACK

_DEPTHS_DIFFER = "forward passes through the model differ in depth"


def name_stacks(runs: list[Run]) -> dict[Signature, str]:
    """In the order in which they first ran."""
    passes = Counter(run.signature for run in runs)
    seamless = {run.signature for run in runs if not run.has_seams}
    stacks = [signature for signature in passes if not _is_stray(signature, passes, signature not in seamless)]
    if len(stacks) == 1:
        names = [DEFAULT_STACK]
    elif [stack.mixers for stack in stacks] == [1, 2]:
        names = ["encoder", "decoder"]
    else:
        names = [f"stack {index}" for index in range(len(stacks))]
    return dict(zip(stacks, names, strict=True))


def _is_stray(run: Signature, passes: Counter[Signature], has_seams: bool) -> bool:
    """Whether this is a more frequent forward pass that the recording cut short, or several of them run together."""
    rivals = [other for other in passes if other != run and other.mixers == run.mixers]
    other_depths = [other for other in rivals if other._replace(layers=run.layers) == run]
    if passes[run] > 1:
        rivals = other_depths
    elif any(passes[other] == 1 for other in other_depths):
        raise UnsureError(_DEPTHS_DIFFER)
    # Seen once, it may have lost its stem or its shapes. But with a stem and a size of its own it is a vision tower.
    if run.has_conv_stem:
        rivals = [other for other in rivals if other.has_conv_stem or other == run._replace(has_conv_stem=False)]
    wholes = [other for other in rivals if passes[other] > passes[run]]
    # With no seam where passes would meet, it is rather the deep one among a model's stages.
    if wholes and not any(run.layers < one.layers or (has_seams and run.layers % one.layers == 0) for one in wholes):
        raise UnsureError(_DEPTHS_DIFFER)
    return bool(wholes)
