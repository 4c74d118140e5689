"""Infer layers from the order of the work, and carry them to recompute and to opaque backward passes."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import polars as pl

from analyze.indices import Index, as_index
from analyze.link.layers.anchors import attentions
from analyze.link.layers.roles import ATTENTION, EMBEDDING, HEAVY, Alphabet, count, without_false_adds
from analyze.link.layers.runs import Run, UnsureError, find_runs

_BACKWARD_KERNEL = r"(?i)backward|bwd|bprop|dgrad|wgrad|dot_do_o|_bw_|grad_input|gammabeta"
_OPENING = 12  # ops that identify the start of a pass


@dataclass(frozen=True)
class _Stretch:
    """Consecutive work of one phase. `rows` has the row of the table behind each letter of `text`."""

    phase: str
    text: str
    rows: Index
    widths: list[int]


def infer_layers(work: pl.DataFrame, is_marked: bool) -> tuple[Index, list[tuple[str, int]]]:
    """Each row's place in the list of (stack, layer), or -1.

    `work` is in launch order, one row per op: unit, op, kernel, class, phase, step, width, start, origin_start,
    origin_end and syncs (a running count). Eager backward gets -1, as sequence numbers place it exactly.
    """
    for separators in (["phase", "step"], ["phase", "step", "syncs"]):
        stretches = _stretches(work, separators)
        try:
            runs = _runs(stretches, is_marked or ("syncs" in separators and len(stretches) > 1))
            first_ids, layers = _stacks([run for found in runs for run in found])
        except UnsureError:
            continue
        ids = np.full(work.height, -1)
        for stretch, found in zip(stretches, runs, strict=True):
            for run in found:
                if (first := first_ids.get(_kind(run))) is not None:
                    for index, (start, end) in enumerate(pairwise(run.cuts)):
                        ids[stretch.rows[start:end]] = first + index
        _carry(work, stretches, ids)
        return ids, layers
    return np.full(work.height, -1), []


def _stretches(work: pl.DataFrame, separators: list[str]) -> list[_Stretch]:
    alphabet, keys = Alphabet(), ["unit", "op", "kernel", "class"]
    kinds = work.select(keys).unique(maintain_order=True)
    kinds = kinds.with_columns(letters=pl.Series([alphabet.spell(*row) for row in kinds.rows()], dtype=pl.String))
    work = work.join(kinds, on=keys, how="left", nulls_equal=True, maintain_order="left")
    if work["phase"].null_count() == work.height:
        work = work.with_columns(phase=_phases_from_names(work))
    lengths = work["letters"].str.len_chars().to_numpy()
    text = without_false_adds("".join(work["letters"].to_list()))
    rows = np.repeat(np.arange(work.height), lengths)
    widths = work["width"].fill_null(0).to_numpy()[rows]
    stretch = work.select(pl.struct(separators).rle_id())
    edges = [0, *(np.flatnonzero(np.diff(stretch.to_series().to_numpy()[rows])) + 1), len(rows)]
    return [
        _Stretch(
            work["phase"][int(rows[start])] or "other", text[start:end], rows[start:end], widths[start:end].tolist()
        )
        for start, end in pairwise(edges)
        if end > start
    ]


def _phases_from_names(work: pl.DataFrame) -> pl.Series:
    """With no ops: backward runs from the first kernel that says so until the next pass opens as the first did."""
    says_backward = work["kernel"].str.contains(_BACKWARD_KERNEL).to_list()
    letters, classes = work["letters"].to_list(), work["class"].to_list()
    opening, phase, phases = letters[:_OPENING], "forward", []
    for at, letter in enumerate(letters):
        if says_backward[at]:
            phase = "backward"
        elif phase != "forward":
            if letters[at : at + _OPENING] == opening or (phase == "optimizer" and letter in HEAVY + EMBEDDING):
                phase = "forward"
            elif classes[at] == "optimizer":
                phase = "optimizer"
        phases.append(phase)
    return pl.Series(phases, dtype=pl.String)


def _runs(stretches: list[_Stretch], is_marked: bool) -> list[list[Run]]:
    is_whole = is_marked or any(stretch.phase == "backward" for stretch in stretches)
    known: dict[tuple[str, tuple[int, ...]], list[Run]] = {}  # steps repeat each other
    found = []
    for stretch in stretches:
        key = stretch.text if stretch.phase == "forward" else "", tuple(stretch.widths)
        if key not in known:
            known[key] = find_runs(key[0], stretch.widths, is_whole)
        found.append(known[key])
    return found


def _kind(run: Run) -> tuple[int, int, bool, int]:
    return run.mixers, run.width, run.has_conv_stem, run.layers


def _stacks(runs: list[Run]) -> tuple[dict[tuple[int, int, bool, int], int], list[tuple[str, int]]]:
    """Runs that look alike are passes through one stack. A pass that the recording cut short is left out."""
    seen = Counter(map(_kind, runs))
    rivals = defaultdict(list)
    for kind in seen:
        rivals[kind[0]].append(kind)
    kinds = []
    for kind in seen:
        alike = [other for other in rivals[kind[0]] if other != kind and (other[:3] == kind[:3] or seen[kind] == 1)]
        if any(seen[other] == seen[kind] == 1 and other[:3] == kind[:3] for other in alike):
            raise UnsureError
        if all(seen[other] <= seen[kind] for other in alike):
            kinds.append(kind)
    names = [f"stack {index}" for index in range(len(kinds))]
    if len(kinds) == 1 or [kind[0] for kind in kinds] == [1, 2]:
        names = ["layers"] if len(kinds) == 1 else ["encoder", "decoder"]
    first_ids: dict[tuple[int, int, bool, int], int] = {}
    layers: list[tuple[str, int]] = []
    for name, kind in zip(names, kinds, strict=False):
        first_ids[kind] = len(layers)
        layers += [(name, index) for index in range(kind[-1])]
    return first_ids, layers


def _carry(work: pl.DataFrame, stretches: list[_Stretch], ids: Index) -> None:
    start, origin_start, origin_end = (as_index(work[name]) for name in ("start", "origin_start", "origin_end"))
    forward = [stretch for stretch in stretches if stretch.phase == "forward"]
    if not forward or ids.max() < 0:
        return
    heavy = np.concatenate([_rows_of(stretch, HEAVY) for stretch in forward])
    fused = np.concatenate([stretch.rows[attentions(stretch.text)] for stretch in forward])
    heavy_start, fused_start = start[heavy], start[fused]
    last_forward = forward[0]
    for stretch, following in zip(stretches, [*stretches[1:], None], strict=True):
        if stretch.phase == "forward":
            last_forward = stretch
        elif stretch.phase == "recompute" and following and len(next_heavy := _rows_of(following, HEAVY)):
            # Reentrant checkpointing differentiates the rerun itself, so there the node around it tells where we are.
            is_reentrant = origin_end[next_heavy[0]] > start[stretch.rows[0]]
            reached = np.searchsorted(heavy_start, origin_end[stretch.rows[0] if is_reentrant else next_heavy[0]])
            _carry_to_rerun(stretch, ids[heavy[:reached]], ids)
        elif stretch.phase == "backward":
            origins = origin_start[stretch.rows]
            edges = [0, *(np.flatnonzero(np.diff(origins)) + 1), len(origins)]
            for first, last in pairwise(edges):
                if last - first < 2:
                    continue
                row = stretch.rows[first]
                if origin_start[row] >= 0:
                    made = slice(*np.searchsorted(fused_start, [origin_start[row], origin_end[row]]))
                    mixers = fused[made]
                else:
                    mixers = last_forward.rows[attentions(last_forward.text)] if len(edges) == 2 else fused[:0]
                if len(mixers) > 1:
                    _carry_to_backward(stretch.text[first:last], stretch.rows[first:last], mixers, heavy, ids)


def _rows_of(stretch: _Stretch, letters: str) -> Index:
    return stretch.rows[[at for at, letter in enumerate(stretch.text) if letter in letters]]


def _carry_to_rerun(rerun: _Stretch, forward: Index, ids: Index) -> None:
    """A rerun repeats the forward work that ends where backward now stands. `forward` has that work's layers."""
    redone = count(rerun.text, HEAVY)
    if not len(forward) or forward[-1] < 0:
        return
    recent = forward[-2 * redone - 2 :]
    openings = np.flatnonzero(np.diff(recent, prepend=-2))
    opening = openings[np.abs(openings - (len(recent) - redone)).argmin()]
    done = np.cumsum([0, *(letter in HEAVY for letter in rerun.text[:-1])])
    ids[rerun.rows] = recent[np.minimum(opening + done, len(recent) - 1)]


def _carry_to_backward(text: str, rows: Index, mixers: Index, heavy: Index, ids: Index) -> None:
    """One compiled or replayed backward pass meets the forward's attentions in reverse, with matrix work in step."""
    met = attentions(text) if ATTENTION in text else []
    if len(met) != len(mixers):
        return
    products = np.array([at for at, letter in enumerate(text) if letter in HEAVY and letter != ATTENTION])
    forward = np.setdiff1d(heavy[heavy.searchsorted(mixers[0]) :], mixers)
    before = heavy[: heavy.searchsorted(mixers[0])]
    first_layer = before[len(before) - int(np.argmax(np.append(ids[before[::-1]], -2) != ids[mixers[0]])) :]
    after = forward[forward > mixers[-1]]
    last_layer = after[: int(np.argmax(np.append(ids[after], -2) != ids[mixers[-1]]))]
    forward = np.concatenate([first_layer, forward[forward < mixers[-1]], last_layer])
    # Interpolate between the attentions, and beyond them at the same rate (about two backward GEMMs per forward).
    done_backward = products.searchsorted(met).astype(float)
    left_forward = forward.searchsorted(mixers[::-1]).astype(float)
    if done_backward[-1] == done_backward[0] or left_forward[0] == left_forward[-1]:
        return
    rate = (left_forward[0] - left_forward[-1]) / (done_backward[-1] - done_backward[0])
    done = np.cumsum([letter in HEAVY and letter != ATTENTION for letter in text]) - 0.5
    place = np.interp(done, done_backward, left_forward)
    place += rate * (np.maximum(done_backward[0] - done, 0) - np.maximum(done - done_backward[-1], 0))
    inside = (place >= 0) & (place < len(forward)) & (done > 0)
    last = np.flatnonzero(inside)[-1:]  # what follows the first layer, such as the embedding's backward, is not in it
    if len(last):
        final_product = products[products <= last[0]][-1]
        inside[final_product + np.diff(products[products <= met[-1]], prepend=products[0]).max(initial=1) :] = False
    ids[rows[inside]] = ids[forward[place[inside].astype(int)]]
