"""Split a stretch of forward work into runs of layers: one run for each forward pass through a stack."""

import re
from collections import Counter
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

from analyze.link.layers.order.cuts import cut_between_mixers
from analyze.link.layers.order.letters import (
    ACTIVATION,
    ADD,
    CONVS,
    EMBEDDING,
    GEMM,
    HEAVY,
    NORM,
    PRODUCTS,
    ROUTER,
    count,
    none_of,
    one_of,
    only,
    run_without,
)
from analyze.link.layers.order.mixers import Group, explains_all, mixer_groups, mixings
from analyze.link.layers.order.residual import are_residual_blocks, cut_residual_blocks, residual_groups
from analyze.link.layers.order.separable import separable_passes
from analyze.link.layers.order.unsure import UnsureError

_FEWEST_LAYERS = 2  # one block does not repeat
_MOST_LAYERS = 1000  # the deepest ResNet has 600 blocks
# Ops in any order fall into blocks. In a model, most blocks have one of a few forms.
_STRUCTURE = HEAVY + NORM + ACTIVATION + ADD
_END_LETTERS = 4  # as long as a sublayer
_FEWEST_TO_COMPARE = 5  # the first and the last layer often differ, and a hybrid has two kinds
_MOST_FORMS = 8  # a U-Net has the most: down, middle and up, with and without a change of size
_ALIKE_SHARE = 0.4
# In a vision or audio tower, a convolutional stem comes before the lookup of positions.
_CONV_STEM = f"(?:{one_of(CONVS)}{run_without(HEAVY + NORM + EMBEDDING)})*"
_STEM_OR_OPENING = f"{_CONV_STEM}(?P<lookup>{EMBEDDING})?"
# By kernel name a lookup is any gather. Those of experts or position biases lie inside a sublayer; an embedding lies
# between one forward pass's last norm and the next one's first.
_PASS_OPENING_BY_KERNEL = (
    NORM + f"{none_of(NORM + ACTIVATION + ROUTER)}*?(?P<opening>{EMBEDDING})" + run_without(HEAVY) + NORM
)


class Signature(NamedTuple):
    """What distinguishes the runs through one stack from those through another."""

    mixers: int  # in each layer; 0 in a convolutional or plain residual network
    width: int  # 0 without shapes
    has_conv_stem: bool
    layers: int


class Run(NamedTuple):
    cuts: list[int]  # layer i is text[cuts[i]:cuts[i + 1]]
    signature: Signature
    has_seams: bool = False  # more lies between some layers than between others, as it would between two runs


class _Section(NamedTuple):
    """Some of the text, with the landmarks in it."""

    start: int
    end: int
    groups: list[Group]


class _Break(NamedTuple):
    """Where a section is split."""

    group: int  # the first of the new section
    previous_end: int
    start: int


def find_runs(text: str, widths: list[int], is_whole: bool) -> list[Run]:
    """`is_whole` says that something marks the stretch as a unit: a step, or a backward pass after it."""
    groups = mixer_groups(text)
    has_mixers = bool(groups)
    if not has_mixers:
        if passes := separable_passes(text, widths):
            return [
                Run(cuts, Signature(mixers=0, width=0, has_conv_stem=True, layers=len(cuts) - 1)) for cuts in passes
            ]
        groups = residual_groups(text)
    sections = _split_at_embeddings(text, _Section(0, len(text), groups))
    sections = [piece for section in sections for piece in _split_encoder_from_decoder(text, section)]
    is_whole = is_whole or len(sections) > 1
    sections = [piece for section in sections for piece in _split_between_passes(text, section, is_whole)]
    return [_run(text, widths, section, has_mixers) for section in sections if len(section.groups) >= _FEWEST_LAYERS]


def _run(whole_text: str, all_widths: list[int], section: _Section, has_mixers: bool) -> Run:
    text, widths = whole_text[section.start : section.end], all_widths[section.start : section.end]
    groups = [[position - section.start for position in group] for group in section.groups]
    if has_mixers:
        if not explains_all(text, groups):
            raise UnsureError("some blocks have no attention or scan that we know")
        cuts = cut_between_mixers(text, groups)
    else:
        if not are_residual_blocks(text, groups, widths):
            raise UnsureError("there is no attention, and the residual blocks are not alike")
        cuts = cut_residual_blocks(text, groups)
    if len(groups) > _MOST_LAYERS:
        raise UnsureError("more blocks follow each other than any model has")
    if not _are_alike([text[start:end] for start, end in pairwise(cuts)]):
        raise UnsureError("the blocks that the order of ops suggests are not alike")
    second_layer = range(cuts[1], cuts[2])  # the first may hold some of the stem
    signature = Signature(
        mixers=Counter(mixings(text, group) for group in groups).most_common(1)[0][0] if has_mixers else 0,
        width=next((widths[at] for at in second_layer if text[at] in PRODUCTS), 0),
        has_conv_stem=count(text[: cuts[0]], CONVS) > 0,
        layers=len(groups),
    )
    gaps = {only(text[left[-1] + 1 : right[0]], HEAVY + NORM + EMBEDDING) for left, right in pairwise(groups)}
    return Run([section.start + cut for cut in cuts], signature, has_seams=len(gaps) > 1)


def _are_alike(layers: list[str]) -> bool:
    """A layer's form is its two ends, and which kinds of op follow which: more or fewer experts leave that alone."""
    if len(layers) < _FEWEST_TO_COMPARE:
        return True
    outlines = (only(layer, _STRUCTURE) for layer in layers)
    forms = Counter((one[:_END_LETTERS], one[-_END_LETTERS:], frozenset(pairwise(one))) for one in outlines)
    in_usual_forms = sum(times for _, times in forms.most_common(_MOST_FORMS) if times > 1)
    return in_usual_forms >= _ALIKE_SHARE * len(layers)


def _split(section: _Section, breaks: list[_Break]) -> list[_Section]:
    firsts = [0, *(one.group for one in breaks), len(section.groups)]
    starts = [section.start, *(one.start for one in breaks)]
    ends = [*(one.previous_end for one in breaks), section.end]
    return [
        _Section(start, end, section.groups[first:last])
        for (first, last), start, end in zip(pairwise(firsts), starts, ends, strict=True)
    ]


def _split_at_embeddings(text: str, section: _Section) -> list[_Section]:
    has_ops = GEMM in text  # only an op can show a plain GEMM
    breaks = []
    for index, (left, right) in enumerate(pairwise(section.groups), 1):
        if (opening := _pass_opening(text, left[-1], right[0], has_ops)) is not None:
            start = max(opening, left[-1] + 1)  # a mixer that is a convolution is no stem
            breaks.append(_Break(index, start, start))
    is_in_every_layer = len(breaks) >= len(section.groups) / 2  # such as a position bias
    return [section] if is_in_every_layer else _split(section, breaks)


def _pass_opening(text: str, start: int, end: int, has_ops: bool) -> int | None:
    if EMBEDDING not in (gap := text[start:end]):
        return None
    if has_ops:
        return start + next(found.start() for found in re.finditer(_STEM_OR_OPENING, gap) if found["lookup"])
    found = re.search(_PASS_OPENING_BY_KERNEL, gap)
    return start + found.start("opening") if found else None


def _split_encoder_from_decoder(text: str, section: _Section) -> list[_Section]:
    """An encoder's layers attend once and a decoder's twice."""
    attentions = [mixings(text, group) for group in section.groups]
    depths = [len(list(alike)) for _, alike in groupby(attentions)]
    if set(attentions) != {1, 2} or min(depths) < _FEWEST_LAYERS:
        return [section]
    # Where between two mixers the stacks meet is unknown, so the earlier one may reach up to the next mixer.
    firsts = accumulate(depths[:-1])
    return _split(section, [_Break(first, section.groups[first][0], section.groups[first][0] - 1) for first in firsts])


def _split_between_passes(text: str, section: _Section, is_whole: bool) -> list[_Section]:
    """Between two forward passes lies what ends the section followed by what starts it, and that at even intervals."""
    groups = section.groups
    if len(groups) < _FEWEST_LAYERS:
        return [section]
    prefix, suffix = text[section.start : groups[0][0]], text[groups[-1][-1] + 1 : section.end]
    gaps = [text[left[-1] + 1 : right[0]] for left, right in pairwise(groups)]
    # First by the heavy work alone, which small ops around a pass do not disturb; then letter for letter.
    for outline in (lambda gap: only(gap, HEAVY + EMBEDDING), lambda gap: gap):
        between_passes = outline(suffix + prefix)
        firsts = [index for index, gap in enumerate(gaps, 1) if outline(gap) == between_passes]
        if not firsts:
            continue
        if ROUTER in suffix and ROUTER not in gaps[0] and EMBEDDING not in prefix:
            raise UnsureError("layers with experts look like the ends of forward passes")
        depth = firsts[0]
        if depth >= _FEWEST_LAYERS and [*firsts, len(groups)] == list(range(depth, len(groups) + 1, depth)):
            starts = [max(groups[first][0] - len(prefix), groups[first - 1][-1] + 1) for first in firsts]
            return _split(section, [_Break(first, start, start) for first, start in zip(firsts, starts, strict=True)])
    if firsts and not is_whole:  # 12 layers could as well be 3 passes through 4
        raise UnsureError("blocks repeat, but nothing marks where a forward pass through them begins")
    return [section]
