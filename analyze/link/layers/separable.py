"""Find the blocks of a network built on depthwise convolutions, such as MobileNet, where many have no residual add."""

import re

from analyze.link.layers.roles import ACTIVATION, ADD, CONV, HEAVY, NORM, POOL

_DEPTHWISE = "D"
_STRUCTURE = HEAVY + NORM + ACTIVATION + POOL + ADD
# Expand, mix, squeeze and excite, project. Networks with two depthwise convolutions in a block do not match.
_BLOCK = re.compile(r"(?:CNa)?DNa(?:p?[CG]a[CG]a?)?CNa?\+?")
_STEM_AND_BLOCKS = re.compile(f"CNa((?:{_BLOCK.pattern}){{2,}})")
_OTHER_BLOCK = re.compile(r"D|CNa?\+")


def separable_passes(text: str, widths: list[int]) -> list[list[int]]:
    """Each pass's cuts between blocks; none if some block has another form. Only shapes show what is depthwise."""
    places = [at for at, letter in enumerate(text) if letter in _STRUCTURE]
    outline = "".join(_DEPTHWISE if text[at] == CONV and widths[at] == 1 else text[at] for at in places)
    if _OTHER_BLOCK.search(_STEM_AND_BLOCKS.sub(" ", outline)):
        return []
    passes = []
    for found in _STEM_AND_BLOCKS.finditer(outline):
        ends = [found.start(1), *(block.end() for block in _BLOCK.finditer(outline, *found.span(1)))]
        passes.append([places[end - 1] + 1 for end in ends])
    return passes
