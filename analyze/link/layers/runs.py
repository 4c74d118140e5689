"""Split a stretch of forward work into runs of layers: one run per stack per forward pass."""

import re
from dataclasses import dataclass
from itertools import groupby, pairwise
from statistics import mode
from typing import NamedTuple

from analyze.link.layers.anchors import Group, are_residual_blocks, explains_all, mixer_groups, mixings, residual_groups
from analyze.link.layers.cuts import cut_between_mixers, cut_residual_blocks
from analyze.link.layers.roles import (
    ACTIVATION,
    CONV,
    CONV_1D,
    EMBEDDING,
    GEMM,
    HEAVY,
    NORM,
    PRODUCTS,
    TOP_K,
    count,
    only,
)
from analyze.link.layers.separable import separable_passes

# In a vision or audio tower, a convolutional stem comes before the lookup of positions.
_LOOKUP = re.compile(f"((?:[{CONV}{CONV_1D}][^{HEAVY}{NORM}{EMBEDDING}]*)*{EMBEDDING})")
# By kernel name a lookup is any gather, and those of experts or position biases lie inside a sublayer.
_LOOKUP_BY_NAME = re.compile(f"{NORM}[^{NORM}{ACTIVATION}{TOP_K}]*?({EMBEDDING})[^{HEAVY}]*{NORM}")


class UnsureError(Exception):
    """There are layers, but any count would be a guess."""


class Kind(NamedTuple):
    """What tells the passes through one stack from those through another."""

    mixers: int
    width: int
    has_conv_stem: bool
    layers: int


@dataclass(frozen=True)
class Run:
    cuts: list[int]  # layer i is text[cuts[i]:cuts[i + 1]]
    mixers: int  # per layer; 0 in a convolutional or plain residual network
    width: int  # 0 without shapes
    has_conv_stem: bool

    @property
    def kind(self) -> Kind:
        return Kind(self.mixers, self.width, self.has_conv_stem, len(self.cuts) - 1)


@dataclass(frozen=True)
class _Part:
    start: int
    end: int
    groups: list[Group]


def find_runs(text: str, widths: list[int], is_whole: bool) -> list[Run]:
    """`is_whole` says that something marks the stretch as a unit: a step, or a backward pass after it."""
    groups = mixer_groups(text)
    residual = not groups
    if residual:
        if passes := separable_passes(text, widths):
            return [Run(cuts, mixers=0, width=0, has_conv_stem=True) for cuts in passes]
        groups = residual_groups(text)
    parts = [part for whole in _at_embeddings(text, groups) for part in _at_new_kinds(text, whole)]
    runs = []
    for part in (one for piece in parts for one in _at_wraps(text, piece, is_whole or len(parts) > 1)):
        if len(part.groups) < 2:
            continue
        own = text[part.start : part.end]
        local = [[position - part.start for position in group] for group in part.groups]
        if residual:
            if not are_residual_blocks(own, local, widths[part.start : part.end]):
                raise UnsureError
            cuts = cut_residual_blocks(own, local)
        else:
            if not explains_all(own, local):
                raise UnsureError
            cuts = cut_between_mixers(own, local)
        first_product = next((at for at in range(cuts[1], cuts[2]) if own[at] in PRODUCTS), None)
        runs.append(
            Run(
                cuts=[part.start + cut for cut in cuts],
                mixers=0 if residual else mode(mixings(own, group) for group in local),
                width=0 if first_product is None else widths[part.start + first_product],
                has_conv_stem=count(own[: cuts[0]], CONV + CONV_1D) > 0,
            )
        )
    return runs


def _split(part: _Part, before: dict[int, tuple[int, int]]) -> list[_Part]:
    """`before` maps a group's index to where the part before it ends and its own part starts."""
    indices = [0, *before, len(part.groups)]
    starts = [part.start, *(start for _, start in before.values())]
    ends = [*(end for end, _ in before.values()), part.end]
    return [
        _Part(start, end, part.groups[first:last])
        for (first, last), start, end in zip(pairwise(indices), starts, ends, strict=True)
    ]


def _at_embeddings(text: str, groups: list[Group]) -> list[_Part]:
    lookup = _LOOKUP if GEMM in text else _LOOKUP_BY_NAME
    found = {
        index: (at.start(1), at.start(1))
        for index, (left, right) in enumerate(pairwise(groups), 1)
        if (at := lookup.search(text, left[-1], right[0]))
    }
    in_every_layer = 2 * len(found) >= len(groups)
    return _split(_Part(0, len(text), groups), {} if in_every_layer else found)


def _at_new_kinds(text: str, part: _Part) -> list[_Part]:
    """An encoder's layers attend once and a decoder's twice."""
    kinds = [mixings(text, group) for group in part.groups]
    lengths = [len(list(alike)) for _, alike in groupby(kinds)]
    if len(lengths) < 2 or min(lengths) < 2 or set(kinds) != {1, 2}:
        return [part]
    firsts = [sum(lengths[:index]) for index in range(1, len(lengths))]
    return _split(part, {first: (part.groups[first][0], part.groups[first][0] - 1) for first in firsts})


def _at_wraps(text: str, part: _Part, is_whole: bool) -> list[_Part]:
    """Between two passes lies what ends the stretch followed by what starts it, and that at even intervals."""
    groups = part.groups
    if len(groups) < 2:
        return [part]
    suffix, prefix = text[groups[-1][-1] + 1 : part.end], text[part.start : groups[0][0]]
    gaps = [text[left[-1] + 1 : right[0]] for left, right in pairwise(groups)]
    for letters in (HEAVY + EMBEDDING, None):
        wrap, *forms = (only(gap, letters) if letters else gap for gap in (suffix + prefix, *gaps))
        wraps = [index for index, form in enumerate(forms, 1) if form == wrap]
        # Every n-th layer may hold experts, and with no stem or head that looks just like a new pass.
        if TOP_K in suffix and TOP_K not in gaps[0] and wraps and not only(prefix, EMBEDDING):
            raise UnsureError
        if wraps and wraps[0] >= 2 and [*wraps, len(groups)] == list(range(wraps[0], len(groups) + 1, wraps[0])):
            places = {index: max(groups[index][0] - len(prefix), groups[index - 1][-1] + 1) for index in wraps}
            return _split(part, {index: (place, place) for index, place in places.items()})
    if wraps and not is_whole:
        raise UnsureError  # nothing but layers: 12 of them could as well be 3 passes through 4
    return [part]
