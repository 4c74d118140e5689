"""Find one landmark per layer: its token mixer, or in a residual network its closing add."""

import re
from collections import Counter
from itertools import pairwise

from analyze.link.layers.roles import (
    ACTIVATION,
    ADD,
    ATTENTION,
    CONV,
    CONV_1D,
    EMBEDDING,
    GEMM,
    HEAVY,
    NORM,
    PRODUCTS,
    SOFTMAX,
    TOP_K,
    count,
    only,
)

Group = list[int]  # positions of one layer's landmarks

_FUSED = re.compile("A(?:[^GBCcN]*A)*")
_UNFUSED = re.compile("B[^GBACck]*?(s)[^GBACckNL+]*(?=B)")
# A scan, or the short convolution that leads to one: at once, or after the norms of a delta rule's queries and keys.
_STATE_SPACE = re.compile(f"[GB][^Nkscm]*(m|c(?=[^N]*[GBm]|[^{HEAVY}N]*N[^{HEAVY}N]*N))")
_BLOCK = re.compile("[^N]+")
_MLP = re.compile("[GB][^Ns]*a[^Ns]*[GB]")


def attentions(text: str) -> list[int]:
    return sorted([found.start() for found in _FUSED.finditer(text)] + [f.start(1) for f in _UNFUSED.finditer(text)])


def mixer_groups(text: str) -> list[Group]:
    """Mixers with no MLP between them, such as self- and cross-attention, share a layer."""
    attending = set(attentions(text))
    mixers = sorted({*attending, *(found.start(1) for found in _STATE_SPACE.finditer(text))})
    mixers = sorted({*mixers, *_unnamed_mixers(text, mixers)})
    gaps = [text[left + 1 : right] for left, right in pairwise(mixers)]
    shows_mlp, most_norms = any(ACTIVATION in gap for gap in gaps), max((gap.count(NORM) for gap in gaps), default=0)
    # Only a fused scan hides its activation, so only there can a layer end without one.
    need_mlps = [attending.issuperset(pair) or text[pair[0]] == CONV_1D for pair in pairwise(mixers)]
    groups = [mixers[:1]] if mixers else []
    for mixer, gap, needs_mlp in zip(mixers[1:], gaps, need_mlps, strict=True):
        # Where no activation has a name that we know, an MLP shows as a second norm.
        has_mlp = ACTIVATION in gap or TOP_K in gap or (not shows_mlp and gap.count(NORM) >= min(most_norms, 2))
        if count(gap, PRODUCTS) >= 2 and (has_mlp or not needs_mlp) and (NORM in gap or not most_norms):
            groups.append([])
        groups[-1].append(mixer)
    return groups


def mixings(text: str, group: Group) -> int:
    """Attentions in a layer. The steps of any other mixer count as one, since decoding skips some."""
    return max(sum(text[at] in ATTENTION + SOFTMAX for at in group), 1)


def _mlps(text: str) -> list[re.Match[str]]:
    return [block for block in _BLOCK.finditer(text) if ACTIVATION in block[0] and _MLP.search(only(block[0], "GBas"))]


def _unnamed_mixers(text: str, mixers: list[int]) -> list[int]:
    """In a hybrid, the MLP that follows attention also follows mixers that we cannot name."""
    mlps = [(block, only(block[0], PRODUCTS + ACTIVATION)) for block in _mlps(text)]
    following = Counter(next((form for block, form in mlps if block.start() > mixer), None) for mixer in mixers)
    del following[None]
    if not following:
        return []
    usual = following.most_common(1)[0][0]
    found, start = [], 0
    for block in (block for block, form in mlps if form == usual):
        if GEMM in text:  # with ops, a lookup opens a pass, and the sampling before it is no part of a mixer
            start = max(start, text.rfind(EMBEDDING, start, block.start()))
        between = text[start : block.start()]
        products = [start + at for at, letter in enumerate(between) if letter in PRODUCTS]
        is_sublayer = len(products) >= 2 and TOP_K not in between and ADD in text[products[-1] : block.start()]
        if is_sublayer and not any(start <= mixer < block.end() for mixer in mixers):
            found.append(products[-1] - 1)
        start = block.end()
    return found


def explains_all(text: str, groups: list[Group]) -> bool:
    """Whether no run of residual MLP blocks is left over, which would be layers of a kind that we missed."""
    edges = [0, *(position for group in groups for position in group), len(text)]

    def blocks(part: str) -> int:
        return sum(bool(_mlps(sublayer)) for sublayer in re.split(r"\+(?=[^GBa]*N)", part))

    prefix, *gaps, suffix = (blocks(text[left:right]) for left, right in pairwise(edges))
    return prefix < 2 and max(gaps) <= 3 and suffix <= max(gaps) + 1


def residual_groups(text: str) -> list[Group]:
    """Adds that follow new matrix work."""
    return [[found.end() - 1] for found in re.finditer(rf"[{HEAVY}][^{HEAVY}+]*\+", text)]


def are_residual_blocks(text: str, groups: list[Group], widths: list[int]) -> bool:
    """Blocks differ by a projection at most; any more and some block has no add, so the count would be wrong."""
    spans = [(left[0] + 1, right[0]) for left, right in pairwise(groups)]
    sizes = [count(text[start:end], HEAVY) for start, end in spans]
    first_size = count(text[: groups[0][0]], HEAVY)
    if ATTENTION in text or not first_size or min(sizes) < 2 or max(sizes) > min(sizes) + 1:
        return False
    if all(CONV in text[start:end] for start, end in spans):
        return first_size <= min(sizes) + 4
    # Without convolutions, two different blocks may be halves of one layer, and only shapes can rule that out.
    forms = {tuple(filter(None, widths[start:end])) for start, end in spans}
    return len(forms) == 1 and len(forms.pop()) == sizes[0]
