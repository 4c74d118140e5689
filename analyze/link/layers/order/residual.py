"""Find the blocks of a residual network with no mixer, such as ResNet. A block's landmark is its closing add."""

import re
from itertools import pairwise

from analyze.link.layers.order.letters import ACTIVATION, ADD, ATTENTION, CONV, HEAVY, POOL, count, one_of, run_without
from analyze.link.layers.order.mixers import Group
from analyze.model.indices import median_low

_ADD_AFTER_MATRIX_WORK = one_of(HEAVY) + run_without(HEAVY + ADD) + one_of(ADD)
# Sizes are counts of matrix ops.
_SMALLEST_BLOCK = 2  # with one, the add is a bias
_SHORTCUT = 1  # a block that changes the width has a projection beside it
_STEM_AND_SHORTCUT = 4  # a deep stem has three convolutions


def residual_groups(text: str) -> list[Group]:
    return [[found.end() - 1] for found in re.finditer(_ADD_AFTER_MATRIX_WORK, text)]


def are_residual_blocks(text: str, groups: list[Group], widths: list[int]) -> bool:
    """Blocks differ by a projection at most; any more and some block has no add, so the count would be wrong."""
    spans = [(left[0] + 1, right[0]) for left, right in pairwise(groups)]
    sizes = [count(text[start:end], HEAVY) for start, end in spans]
    first_size = count(text[: groups[0][0]], HEAVY)
    if ATTENTION in text or not first_size or min(sizes) < _SMALLEST_BLOCK or max(sizes) > min(sizes) + _SHORTCUT:
        return False
    if all(CONV in text[start:end] for start, end in spans):
        return first_size <= min(sizes) + _STEM_AND_SHORTCUT
    # Without convolutions, two different blocks may be halves of one layer, and only shapes can rule that out.
    forms = {tuple(filter(None, widths[start:end])) for start, end in spans}
    return len(forms) == 1 and len(forms.pop()) == sizes[0]


def cut_residual_blocks(text: str, groups: list[Group]) -> list[int]:
    """A block ends with its add, or the activation after that. The first begins after the stem's pooling, if any."""
    ends = [add + 2 if text.startswith(ACTIVATION, add + 1) else add + 1 for (add,) in groups]
    usual_size = median_low(count(text[start:end], HEAVY) for start, end in pairwise(ends))
    heavy = [at for at, letter in enumerate(text[: ends[0]]) if letter in HEAVY]
    by_size = heavy[-min(usual_size, len(heavy))]
    stem = text[:by_size]
    return [stem.index(POOL) + 1 if POOL in stem else by_size, *ends]
