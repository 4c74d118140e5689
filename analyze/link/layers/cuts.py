"""Decide where, between two landmarks, one layer ends and the next begins."""

import re
from functools import lru_cache
from itertools import pairwise
from statistics import median_low

from analyze.link.layers.anchors import Group
from analyze.link.layers.roles import ACTIVATION, ADD, HEAVY, NORM, POOL, PRODUCTS, count

_REACH = 250  # ops between a layer's start and its mixer
_END_OF_MLP = re.compile(f"(?s).*?[ak][^{PRODUCTS}]*[{PRODUCTS}]|[^{PRODUCTS}]*[{PRODUCTS}]")
_AFTER_LAST_MLP = re.compile(rf"(?s).*[ak][^{PRODUCTS}]*[{PRODUCTS}].*?\{ADD}(?=[^{HEAVY}]*{NORM})")


def cut_between_mixers(text: str, groups: list[Group]) -> list[int]:
    """What precedes the first mixer shows how a layer begins, so each gap is cut where it best resembles that."""
    prefix = text[: groups[0][0]]
    gaps = [(left[-1] + 1, right[0]) for left, right in pairwise(groups)]
    # A first norm that is followed by ops which no other norm has, such as dropout, belongs to the embedding.
    normed = re.search(f"{NORM}[^{PRODUCTS}{NORM}]+[{PRODUCTS}]", prefix)
    if normed and not re.search(f"{NORM}[{PRODUCTS}]", prefix) and normed[0] not in text[groups[0][0] : groups[-1][0]]:
        prefix = prefix[normed.end() - 1 :]
    # In a hybrid, that says nothing about layers with another kind of mixer.
    cuts = [
        end - _head_length(text[start:end], prefix[-_REACH:] if text[end] == text[groups[0][0]] else "")
        for start, end in gaps
    ]
    head = text[cuts[0] : gaps[0][1]]
    scores = _similarity(head, prefix[-_REACH:])[-1]
    first = groups[0][0] - max(range(len(scores)), key=lambda length: (scores[length], -length))
    tails = [text[start:cut] for (start, _), cut in zip(gaps, cuts, strict=True)]
    after_last = groups[-1][-1] + 1
    return [first, *cuts, after_last + _tail_length(text[after_last:], tails)]


@lru_cache(maxsize=256)
def _head_length(gap: str, prefix: str) -> int:
    taken = _END_OF_MLP.match(gap)
    free = gap[taken.end() if taken else 0 :][-_REACH:]
    if not prefix and (joined := _AFTER_LAST_MLP.match(gap)):
        return len(gap) - joined.end()
    fits = [max(row) for row in _similarity(free, prefix)]

    def score(length: int) -> float:
        # Layers end with a residual add or, if post-norm, a norm; a fused add and norm begins one.
        before, after = gap[-length - 1 : len(gap) - length], gap[len(gap) - length :][:1]
        return fits[length] + (4 if before == ADD else 3.5 if before == NORM else 2 if after == NORM else 0)

    return max(range(len(fits)), key=score)


def _similarity(left: str, right: str) -> list[list[int]]:
    """Alignment scores of every ending of `left` (rows, by length) with every ending of `right` (columns)."""
    rows = [[-length for length in range(len(right) + 1)]]
    for letter in reversed(left):
        above, row = rows[-1], [rows[-1][0] - 1]
        for column, other in enumerate(reversed(right)):
            row.append(max(above[column] + (2 if letter == other else -1), above[column + 1] - 1, row[-1] - 1))
        rows.append(row)
    return rows


def _tail_length(suffix: str, tails: list[str]) -> int:
    """The last layer ends as the others do. Only endings are compared, as expert loops vary in length."""
    for length in (64, 32, 16, 8, 4, 2, 1):
        for tail in reversed(tails):
            ending = tail[-length:]
            places = [found.end() for found in re.finditer(re.escape(ending), suffix)]
            if len(places) >= (nth := tail.count(ending)) > 0:
                return places[nth - 1]
    heavy = [at + 1 for at, letter in enumerate(suffix) if letter in HEAVY][: count(tails[-1], HEAVY)]
    return heavy[-1] if heavy else 0


def cut_residual_blocks(text: str, groups: list[Group]) -> list[int]:
    cuts = [add + 1 + text.startswith(ACTIVATION, add + 1) for (add,) in groups]
    usual = median_low(count(text[start:end], HEAVY) for start, end in pairwise(cuts))
    heavy = [at for at, letter in enumerate(text[: cuts[0]]) if letter in HEAVY]
    pool = text.find(POOL, 0, heavy[-min(usual, len(heavy))])
    return [pool + 1 if pool >= 0 else heavy[-min(usual, len(heavy))], *cuts]
