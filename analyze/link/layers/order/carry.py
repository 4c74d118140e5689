"""Carry forward layers to checkpoint reruns, and to backward passes that sequence numbers cannot see into."""

from itertools import pairwise

import numpy as np
import polars as pl

from analyze.link.layers.order.letters import ATTENTION, HEAVY, count
from analyze.link.layers.order.mixers import attentions
from analyze.link.layers.order.stretches import Stretch
from analyze.model.indices import NO_ROW, Index, as_index, no_rows, only_where, rows_between, take

_FEWEST_MIXERS = 2  # to interpolate between


def carry(work: pl.DataFrame, stretches: list[Stretch], forward_ids: Index) -> Index:
    """`forward_ids` has the layer of each forward row of `work`. The result has those of the other rows too."""
    forward = [stretch for stretch in stretches if stretch.phase == "forward"]
    carrier, ids = _Carrier(work, forward, forward_ids), forward_ids.copy()
    last_forward = forward[0]
    for stretch, following in zip(stretches, [*stretches[1:], None], strict=True):
        if stretch.phase == "forward":
            last_forward = stretch
        elif stretch.phase == "recompute" and following:
            ids[stretch.rows] = carrier.to_rerun(stretch, following)
        elif stretch.phase == "backward":
            ids[stretch.rows] = carrier.to_backward(stretch, last_forward)
    return ids


class _Carrier:
    """`heavy` and `mixers` are the forward rows of matrix work and of attentions."""

    def __init__(self, work: pl.DataFrame, forward: list[Stretch], ids: Index) -> None:
        self._ids = ids
        self._start = as_index(work["start"])
        self._origin_start, self._origin_end = as_index(work["origin_start"]), as_index(work["origin_end"])
        self._heavy = np.concatenate([stretch.rows_of(HEAVY) for stretch in forward])
        self._mixers = np.concatenate([stretch.rows[attentions(stretch.text)] for stretch in forward])
        self._heavy_start, self._mixer_start = self._start[self._heavy], self._start[self._mixers]

    def to_rerun(self, rerun: Stretch, following: Stretch) -> Index:
        """A rerun repeats the forward work that ends where backward now stands."""
        next_heavy = following.rows_of(HEAVY)
        if not len(next_heavy):
            return no_rows(len(rerun.rows))
        # Reentrant checkpointing differentiates the rerun itself, so there the node around it shows where we are.
        is_reentrant = self._origin_end[next_heavy[0]] > self._start[rerun.rows[0]]
        reached = self._origin_end[rerun.rows[0] if is_reentrant else next_heavy[0]]
        so_far = self._ids[self._heavy[: self._heavy_start.searchsorted(reached)]]
        if not len(so_far) or so_far[-1] == NO_ROW:
            return no_rows(len(rerun.rows))

        # A rerun stops early, so it starts at the beginning of a layer that is only about its own length back.
        length = count(rerun.text, HEAVY)
        recent = so_far[-2 * (length + 1) :]
        layer_starts = np.flatnonzero(np.append(True, recent[1:] != recent[:-1]))
        start = layer_starts[np.abs(layer_starts - (len(recent) - length)).argmin()]
        heavy_before = np.cumsum([0, *(letter in HEAVY for letter in rerun.text[:-1])])
        layers: Index = recent[np.minimum(start + heavy_before, len(recent) - 1)]
        return layers

    def to_backward(self, backward: Stretch, last_forward: Stretch) -> Index:
        """Only a node whose forward ran several attentions, as a compiled region does, needs more than its origin."""
        layers = no_rows(len(backward.rows))
        origins = self._origin_start[backward.rows]
        nodes = list(pairwise([0, *(np.flatnonzero(np.diff(origins)) + 1), len(origins)]))
        for first, last in nodes:
            if last - first < _FEWEST_MIXERS:
                continue
            row = backward.rows[first]
            if self._origin_start[row] != NO_ROW:
                made = rows_between(self._mixer_start, self._origin_start[row], self._origin_end[row])
                mixers = self._mixers[made]
            elif len(nodes) == 1:  # there are no ops, so this is the backward of the forward pass before
                mixers = last_forward.rows[attentions(last_forward.text)]
            else:
                continue
            if len(mixers) >= _FEWEST_MIXERS:
                layers[first:last] = self._between_mixers(backward.text[first:last], mixers)
        return layers

    def _between_mixers(self, text: str, mixers: Index) -> Index:
        """Backward meets the forward's attentions in reverse, and its other matrix work keeps pace between them."""
        met = attentions(text) if ATTENTION in text else []
        if len(met) != len(mixers):
            return no_rows(len(text))
        is_product = [letter in HEAVY and letter != ATTENTION for letter in text]
        products, forward_products = np.flatnonzero(is_product), self._products_in_layers(mixers)
        # At each attention: the products that backward has done, and the forward ones that it has yet to undo.
        done_at, left_at = products.searchsorted(met), forward_products.searchsorted(mixers[::-1])
        if done_at[-1] == done_at[0] or left_at[0] == left_at[-1]:
            return no_rows(len(text))

        # Interpolate between the attentions, and go on beyond them at the mean rate. Half a product is its middle.
        done = np.cumsum(is_product) - 0.5
        rate = (left_at[0] - left_at[-1]) / (done_at[-1] - done_at[0])
        beyond = np.maximum(done_at[0] - done, 0) - np.maximum(done - done_at[-1], 0)
        left = np.interp(done, done_at, left_at) + rate * beyond
        in_layers = (left >= 0) & (left < len(forward_products)) & (done > 0)
        if in_layers.any():
            # What follows the first layer, such as the embedding's backward, is not in it. So it ends no longer after
            # its last product than any two products were apart.
            last_product = products[products <= np.flatnonzero(in_layers)[-1]][-1]
            longest_pause = np.diff(products[products <= met[-1]]).max(initial=1)
            in_layers[last_product + longest_pause :] = False
        return take(self._ids, take(forward_products, only_where(in_layers, left.astype(np.int64))))

    def _products_in_layers(self, mixers: Index) -> Index:
        """Rows of the other matrix work, from the start of the first mixer's layer to the end of the last one's."""

        def while_in_layer_of(mixer: int, rows: Index) -> Index:
            return rows[np.logical_and.accumulate(self._ids[rows] == self._ids[mixer])]

        heavy = self._heavy
        before, after = heavy[heavy < mixers[0]], heavy[heavy > mixers[-1]]
        between = np.setdiff1d(heavy[len(before) : len(heavy) - len(after)], mixers)
        return np.concatenate(
            [while_in_layer_of(mixers[0], before[::-1])[::-1], between, while_in_layer_of(mixers[-1], after)]
        )
