"""Decide where, between two mixers, one layer ends and the next begins.

A layer's head is its work before its mixer, and its tail the work after. The gap between two mixers is a tail and then
a head. The prefix, which is all that precedes the first mixer, ends in a head too, and so shows what one looks like.
"""

import re
from collections import Counter
from functools import lru_cache
from itertools import pairwise

from analyze.link.layers.order.letters import (
    ACTIVATION,
    ADD,
    HEAVY,
    NORM,
    PRODUCTS,
    ROUTER,
    count,
    followed_by,
    none_of,
    one_of,
    only,
    run_without,
)
from analyze.link.layers.order.mixers import Group

_LONGEST_HEAD = 250  # ops; real heads are shorter, and aligning them takes the square of this
_GAPS_REMEMBERED = 256  # layers repeat, so a model has few distinct gaps

# Scores of an alignment. A match outweighs a slip, so that a long head wins despite a few stray ops.
_MATCH, _SLIP = 2, -1
# What a cut earns for its neighbours, on that scale. A layer most often ends with a residual add, which is worth two
# matches. A post-norm layer ends with a norm, worth a little less so that the add wins a tie. A fused add and norm
# begins a layer, which is the weakest sign.
_AFTER_ADD, _AFTER_NORM, _BEFORE_NORM = 4, 3.5, 2
_ENDING_LENGTHS = (64, 32, 16, 8, 4, 2, 1)  # longest first, since a longer ending is less likely to match by chance

_NEXT_PRODUCT = run_without(PRODUCTS) + one_of(PRODUCTS)
_MLP_OUTPUT = one_of(ACTIVATION + ROUTER) + _NEXT_PRODUCT
# What surely is tail: up to the first MLP's output or, with no MLP, the mixer's own output projection.
_SURELY_TAIL = re.compile(f".*?{_MLP_OUTPUT}|{_NEXT_PRODUCT}", re.DOTALL)
# Up to the add that follows the last MLP and leads to a norm.
_WHOLE_TAIL = f".*{_MLP_OUTPUT}.*?{one_of(ADD)}{followed_by(run_without(HEAVY) + NORM)}"
_NORM_THEN_PRODUCT = NORM + one_of(PRODUCTS)
_NORM_THEN_OTHER_WORK = re.compile(f"{NORM}{none_of(PRODUCTS + NORM)}+{one_of(PRODUCTS)}")


def cut_between_mixers(text: str, groups: list[Group]) -> list[int]:
    """Where each layer begins, and last where the last one ends."""
    first_mixer = groups[0][0]
    prefix = _without_embedding_norm(text[:first_mixer], layers=text[first_mixer : groups[-1][0]])[-_LONGEST_HEAD:]
    gaps = [(left[-1] + 1, right[0]) for left, right in pairwise(groups)]
    cuts = []
    for start, mixer in gaps:
        # In a hybrid, the prefix says nothing about layers with another kind of mixer.
        example = prefix if text[mixer] == text[first_mixer] else ""
        cuts.append(mixer - _head_length(text[start:mixer], example))
    cuts = _in_agreement(text, gaps, cuts)

    second_head = text[cuts[0] : gaps[0][1]]
    scores = _alignment_scores(second_head, prefix)[-1]
    first_head_length = scores.index(max(scores))
    tails = [text[start:cut] for (start, _), cut in zip(gaps, cuts, strict=True)]
    last_tail_start = groups[-1][-1] + 1
    return [first_mixer - first_head_length, *cuts, last_tail_start + _tail_length(text[last_tail_start:], tails)]


def _in_agreement(text: str, gaps: list[tuple[int, int]], cuts: list[int]) -> list[int]:
    """Gaps with the same matrix work are cut at the same place in it, however a compiler fused the rest of each."""
    kinds = [only(text[start : mixer + 1], HEAVY) + text[mixer] for start, mixer in gaps]
    in_tail = [count(text[start:cut], HEAVY) for (start, _), cut in zip(gaps, cuts, strict=True)]
    votes = Counter(zip(kinds, in_tail, strict=True))
    usual = {kind: products for (kind, products), _ in reversed(votes.most_common())}
    agreed = []
    for (start, mixer), cut, kind, products in zip(gaps, cuts, kinds, in_tail, strict=True):
        if products == usual[kind]:
            agreed.append(cut)
        else:
            after_heavy = [start, *(at + 1 for at in range(start, mixer) if text[at] in HEAVY)]
            agreed.append(after_heavy[usual[kind]])
    return agreed


def _without_embedding_norm(prefix: str, layers: str) -> str:
    """A first norm that is followed by ops which no other norm has, such as dropout, belongs to the embedding."""
    normed = _NORM_THEN_OTHER_WORK.search(prefix)
    if normed and not re.search(_NORM_THEN_PRODUCT, prefix) and normed[0] not in layers:
        return prefix[normed.end() - 1 :]
    return prefix


@lru_cache(maxsize=_GAPS_REMEMBERED)
def _head_length(gap: str, prefix: str) -> int:
    """How much of the gap's end belongs to the next layer."""
    if not prefix and (whole_tail := re.match(_WHOLE_TAIL, gap, re.DOTALL)):
        return len(gap) - whole_tail.end()
    tail = _SURELY_TAIL.match(gap)
    undecided = gap[tail.end() if tail else 0 :][-_LONGEST_HEAD:]
    scores = [
        max(row) + _neighbour_score(gap, len(gap) - length)
        for length, row in enumerate(_alignment_scores(undecided, prefix))
    ]
    return scores.index(max(scores))


def _neighbour_score(gap: str, cut: int) -> float:
    if gap.endswith(ADD, 0, cut):
        return _AFTER_ADD
    if gap.endswith(NORM, 0, cut):
        return _AFTER_NORM
    return _BEFORE_NORM if gap.startswith(NORM, cut) else 0


def _alignment_scores(left: str, right: str) -> list[list[int]]:
    """`scores[i][j]` is how well the last i letters of `left` align with the last j of `right` (Needleman-Wunsch)."""
    rows = [[_SLIP * length for length in range(len(right) + 1)]]
    for letter in reversed(left):
        above = rows[-1]
        row = [above[0] + _SLIP]
        for column, other in enumerate(reversed(right)):
            paired = above[column] + (_MATCH if letter == other else _SLIP)
            row.append(max(paired, above[column + 1] + _SLIP, row[-1] + _SLIP))
        rows.append(row)
    return rows


def _tail_length(suffix: str, tails: list[str]) -> int:
    """The last layer ends as the others do. Only endings are compared, as expert loops vary in length."""
    for length in _ENDING_LENGTHS:
        for tail in reversed(tails):
            ending = tail[-length:]
            places = [found.end() for found in re.finditer(re.escape(ending), suffix)]
            occurrences = tail.count(ending)  # the ending can come earlier in a tail too
            if 0 < occurrences <= len(places):
                return places[occurrences - 1]
    # No ending recurs, so take as much matrix work as the tail before had.
    heavy = [at + 1 for at, letter in enumerate(suffix) if letter in HEAVY][: count(tails[-1], HEAVY)]
    return heavy[-1] if heavy else 0
