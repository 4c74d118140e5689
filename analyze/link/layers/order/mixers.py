"""Find each layer's mixer: the attention or scan in which tokens see each other."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from itertools import pairwise

from analyze.link.layers.order.letters import (
    ACTIVATION,
    ADD,
    ATTENTION,
    BATCHED,
    CONV,
    CONV_1D,
    CONVS,
    EMBEDDING,
    GEMM,
    HEAVY,
    LOSS,
    NORM,
    PRODUCTS,
    ROUTER,
    SCAN,
    SOFTMAX,
    count,
    followed_by,
    none_of,
    one_of,
    only,
    run_without,
)

Group = list[int]  # the positions of one layer's landmarks

# Each run in these patterns stops at the letter that begins its pattern. Otherwise a search would cross the same text
# again from every such letter, and take the square of its length.
_PRODUCT = one_of(PRODUCTS)
# One attention can take several kernels, with nothing that matters between them.
_FUSED_ATTENTION = re.compile(f"{ATTENTION}(?:{run_without(PRODUCTS + CONVS + NORM)}{ATTENTION})*")
# A softmax between two batched GEMMs that is neither a router's nor the loss's.
_NEVER_AFTER_SOFTMAX = NORM + LOSS + ADD
_UNFUSED_ATTENTION = re.compile(
    BATCHED
    + f"(?:{run_without(HEAVY + ROUTER)}{one_of(_NEVER_AFTER_SOFTMAX)})?"
    + run_without(HEAVY + ROUTER + _NEVER_AFTER_SOFTMAX + SOFTMAX)
    + f"(?P<mixer>{SOFTMAX})"
    + run_without(HEAVY + ROUTER + _NEVER_AFTER_SOFTMAX)
    + followed_by(BATCHED)
)
# After a projection: a scan, or the short convolution that leads to one.
_SCAN_AT_ONCE = run_without(NORM + PRODUCTS + SCAN) + one_of(PRODUCTS + SCAN)
_SCAN_AFTER_TWO_NORMS = 2 * (run_without(HEAVY + NORM) + NORM)  # a delta rule norms its queries and keys first
_STATE_SPACE = re.compile(
    _PRODUCT
    + run_without(PRODUCTS + NORM + ROUTER + SOFTMAX + CONV_1D + SCAN)
    + f"(?P<mixer>{SCAN}|{CONV_1D}{followed_by(f'{_SCAN_AT_ONCE}|{_SCAN_AFTER_TWO_NORMS}')})"
)
_BETWEEN_NORMS = re.compile(f"{none_of(NORM)}+")
_MLP = re.compile(f"{_PRODUCT}{ACTIVATION}+{_PRODUCT}")  # among products, activations and softmaxes alone
_CONV_MLP = CONV + ACTIVATION + CONV  # as some vision models write theirs
_CONV_STRUCTURE = HEAVY + NORM + ACTIVATION
_END_OF_SUBLAYER = re.compile(one_of(ADD) + followed_by(run_without(PRODUCTS + ACTIVATION + ADD + NORM) + NORM))

_SUBLAYER_PRODUCTS = 2  # an MLP or a mixer projects in and out
_LAYER_NORMS = 2  # one for the mixer and one for the MLP
_MOST_MLPS_IN_LAYER = 3  # a Conformer has two, and a convolution block that looks like a third
_MOST_MLPS_IN_STEM_OR_HEAD = 1  # such as a time embedding or a classifier


def attentions(text: str) -> list[int]:
    fused = [found.start() for found in _FUSED_ATTENTION.finditer(text)]
    return sorted(fused + [found.start("mixer") for found in _UNFUSED_ATTENTION.finditer(text)])


def mixer_groups(text: str) -> list[Group]:
    """Mixers with no MLP between them, such as self- and cross-attention, share a layer."""
    attending = set(attentions(text))
    mixers = sorted(attending | {found.start("mixer") for found in _STATE_SPACE.finditer(text)})
    mixers = sorted({*mixers, *_unnamed_mixers(text, mixers)})
    gaps = [text[left + 1 : right] for left, right in pairwise(mixers)]
    shows_activations = any(ACTIVATION in gap for gap in gaps)
    most_norms = max((gap.count(NORM) for gap in gaps), default=0)

    def ends_layer(left: int, right: int, gap: str) -> bool:
        # Where no activation has a name that we know, an MLP shows as a second norm.
        has_second_norm = gap.count(NORM) >= min(most_norms, _LAYER_NORMS)
        has_mlp = ACTIVATION in gap or ROUTER in gap or (not shows_activations and has_second_norm)
        # Only a fused scan hides its activation, so only there can a layer end without one.
        needs_mlp = {left, right} <= attending or text[left] == CONV_1D
        has_norm = NORM in gap or not most_norms
        return count(gap, PRODUCTS) >= _SUBLAYER_PRODUCTS and has_norm and (has_mlp or not needs_mlp)

    groups = [mixers[:1]] if mixers else []
    for (left, right), gap in zip(pairwise(mixers), gaps, strict=True):
        if ends_layer(left, right, gap):
            groups.append([])
        groups[-1].append(right)
    return groups


def mixings(text: str, group: Group) -> int:
    """Attentions in a layer. The steps of any other mixer count as one, since decoding skips some."""
    return max(sum(text[at] in ATTENTION + SOFTMAX for at in group), 1)


def explains_all(text: str, groups: list[Group]) -> bool:
    """Whether no run of residual MLP blocks is left over, which would be layers of a kind that we missed."""
    edges = [0, *(position for group in groups for position in group), len(text)]
    in_stem, *between, in_head = (_mlp_sublayers(text[left:right]) for left, right in pairwise(edges))
    return (
        in_stem <= _MOST_MLPS_IN_STEM_OR_HEAD
        and max(between) <= _MOST_MLPS_IN_LAYER
        and in_head <= max(between) + _MOST_MLPS_IN_STEM_OR_HEAD  # the last layer's own come first
    )


def _mlp_sublayers(text: str) -> int:
    return sum(bool(_mlps(one) or _CONV_MLP in only(one, _CONV_STRUCTURE)) for one in _END_OF_SUBLAYER.split(text))


def _mlps(text: str) -> list[re.Match[str]]:
    """The runs between norms that hold an MLP."""
    return [
        block
        for block in _BETWEEN_NORMS.finditer(text)
        if ACTIVATION in block[0] and _MLP.search(only(block[0], PRODUCTS + ACTIVATION + SOFTMAX))
    ]


def _unnamed_mixers(text: str, mixers: list[int]) -> list[int]:
    """In a hybrid, the MLP that follows attention also follows mixers that we cannot name."""
    mlps = [(block, only(block[0], PRODUCTS + ACTIVATION)) for block in _mlps(text)]
    starts = [block.start() for block, _ in mlps]
    following = (bisect_right(starts, at) for at in mixers)
    forms_after_mixers = Counter(mlps[index][1] for index in following if index < len(mlps))
    if not forms_after_mixers:
        return []
    usual_form = forms_after_mixers.most_common(1)[0][0]

    found, start = [], 0
    for mlp in (block for block, form in mlps if form == usual_form):
        if GEMM in text:  # with ops, a lookup opens a forward pass, and the sampling before it is in no mixer
            start = max(start, text.rfind(EMBEDDING, start, mlp.start()))
        before = text[start : mlp.start()]
        products = [start + at for at, letter in enumerate(before) if letter in PRODUCTS]
        is_sublayer = (
            len(products) >= _SUBLAYER_PRODUCTS and ROUTER not in before and ADD in text[products[-1] : mlp.start()]
        )
        if is_sublayer and bisect_left(mixers, start) == bisect_left(mixers, mlp.end()):  # no named mixer is in it
            found.append(products[-1] - 1)  # just before its output projection
        start = mlp.end()
    return found
