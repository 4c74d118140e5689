"""Find the blocks of a network built on depthwise convolutions, such as MobileNet, where many have no residual add."""

import re

from analyze.link.layers.order.letters import ACTIVATION, ADD, CONV, GEMM, HEAVY, NORM, POOL, one_of

_DEPTHWISE = "D"  # a convolution of width 1: each output sums over one channel
_STRUCTURE = HEAVY + NORM + ACTIVATION + POOL + ADD  # the patterns here see only these letters

_CONV_UNIT = CONV + NORM + ACTIVATION
_EXPAND = f"(?:{_CONV_UNIT})?"
_MIX = _DEPTHWISE + NORM + ACTIVATION
_SQUEEZE_AND_EXCITE = f"(?:{POOL}?{one_of(CONV + GEMM)}{ACTIVATION}{one_of(CONV + GEMM)}{ACTIVATION}?)?"
_PROJECT = f"{CONV}{NORM}{ACTIVATION}?"
# Networks with two depthwise convolutions in a block do not match.
_BLOCK = f"{_EXPAND}{_MIX}{_SQUEEZE_AND_EXCITE}{_PROJECT}{one_of(ADD)}?"
_STEM_AND_BLOCKS = f"{_CONV_UNIT}(?P<blocks>(?:{_BLOCK}){{2,}})"
_OTHER_BLOCK = f"{_DEPTHWISE}|{_PROJECT}{one_of(ADD)}"


def separable_passes(text: str, widths: list[int]) -> list[list[int]]:
    """Each forward pass's cuts between blocks; none if a block has another form. Only shapes show what is depthwise."""
    places = [at for at, letter in enumerate(text) if letter in _STRUCTURE]
    outline = "".join(_DEPTHWISE if text[at] == CONV and widths[at] == 1 else text[at] for at in places)
    if _DEPTHWISE not in outline or re.search(_OTHER_BLOCK, re.sub(_STEM_AND_BLOCKS, " ", outline)):
        return []
    passes = []
    for found in re.finditer(_STEM_AND_BLOCKS, outline):
        ends = [0, *(block.end() for block in re.finditer(_BLOCK, found["blocks"]))]
        passes.append([places[found.start("blocks") + end - 1] + 1 for end in ends])
    return passes
