"""Infer the batch of each forward pass from the data that its weights take. What the shapes leave open is None.

1. A layer that opens a step opens a *call* of the model, wherever it runs.
2. In training, calls that backward never reaches are left out, and those that one backward pass goes through make one
   *pass*, as an encoder and a decoder with the same embedding do. In inference, a pass begins with each call that uses
   the first one's weights.
3. The indices of a lookup are *tokens* if the layers after it take as many rows.
4. The *samples* are the tokens' sequences, or else the first dimension of the first layer's data.
"""

from collections import Counter
from itertools import compress, groupby, pairwise
from math import prod
from typing import NamedTuple

from analyze.analysis.metrics.operands import COMPILED, SURE_ROLES, Operand, Operands, Shape, Use, operands_of
from analyze.analysis.scope import Scope
from analyze.model.layout import NEVER

_LEAST_OF_LAYERS = (
    0.1  # of a pass's; fewer take labels, or the lookup of an added head such as for the next token but one
)
_MOST_OTHERS = 2  # layers with other rows for each that takes the tokens. With more, text only guides a model of images
_MOST_WIDENING = 8  # from a lookup to the layer that takes it. A table of biases, with a column for each head, has more
_FLATTENED = ("product", "product_with_bias")


class PassBatch(NamedTuple):
    """Of one pass."""

    tokens: int | None
    samples: int | None
    shown_by: tuple[Shape, ...]  # the tensors that were counted


def batches_of(steady: Scope) -> list[PassBatch]:
    """Of all steps together; empty if some pass cannot be told."""
    operands = operands_of(steady)
    if not all(operands.by_step):
        return []
    openings, trains = {uses[0].operand.layer for uses in operands.by_step}, steady.workload.trains
    passes = []
    for uses in operands.by_step:
        calls = _calls(uses, openings)
        of_step = _trained_passes(calls) if trains else _inferring_passes(calls)
        if len(of_step) > 1 and not (_are_of_one_model(of_step) and (trains or _opens_with_inputs(of_step))):
            return []
        passes += of_step
    reader, found = _BatchReader(operands, steady.linked.layers["stack"].n_unique()), {}
    keys = [tuple((id(operand), not trains or reached != NEVER) for operand, reached in uses) for uses in passes]
    for key, uses in dict(zip(keys, passes, strict=True)).items():
        found[key] = reader.batch([use.operand for use in uses], [is_trained for _, is_trained in key])
    return [found[key] for key in keys]


def _calls(uses: list[Use], openings: set[tuple[str, Shape]]) -> list[list[Use]]:
    calls: list[list[Use]] = [[]]
    for use in uses:
        if use.operand.layer in openings and any(earlier.operand.role != "lookup" for earlier in calls[-1]):
            calls.append([])
        calls[-1].append(use)
    return calls


def _trained_passes(calls: list[list[Use]]) -> list[list[Use]]:
    """One backward pass comes to later calls first."""
    passes: list[list[Use]] = []
    before = -1
    for call in calls:
        if (reached := min(use.reached for use in call)) != NEVER:
            if reached > before:
                passes.append([])
            passes[-1] += call
            before = reached
    return passes


def _inferring_passes(calls: list[list[Use]]) -> list[list[Use]]:
    """A decoder has an encoder's layers more often. Experts, whose number depends on the data, take fewer rows."""
    passes: list[list[Use]] = []
    rows = ([use.operand.rows for use in call if use.operand.multiplies] or [0] for call in calls)
    layers = [(_weights(call), taken.count(taken[0])) for call, taken in zip(calls, rows, strict=True)]
    for call, its_layers in zip(calls, layers, strict=True):
        if its_layers == layers[0]:
            passes.append([])
        passes[-1] += call
    return passes


def _weights(uses: list[Use]) -> frozenset[Shape]:
    return frozenset(operand.weight for operand, _ in uses if operand.role in SURE_ROLES)


def _are_of_one_model(passes: list[list[Use]]) -> bool:
    """Those of several, as in a GAN, may share one batch."""
    return len(set(map(_weights, passes))) == 1


def _opens_with_inputs(passes: list[list[Use]]) -> bool:
    """If some layer's result could be the first one's data, the passes may be the like layers of one model."""
    opening, layers = passes[0][0].operand, [operand for operand, _ in passes[0] if operand.multiplies]
    if opening.role == "lookup" or opening.integers:
        return True
    outputs = {layer.weight[0 if layer.role in ("linear", "convolution") else -1] for layer in layers}
    return opening.multiplies and opening.width not in outputs


class _BatchReader:
    def __init__(self, operands: Operands, stacks: int) -> None:
        self._has_attention, self._lengths, self._stacks = operands.has_attention, operands.lengths, stacks

    def batch(self, operands: list[Operand], is_trained: list[bool]) -> PassBatch:
        is_trained = [trained and operand.multiplies for operand, trained in zip(operands, is_trained, strict=True)]
        if not (layers := list(compress(operands, is_trained))):
            return self._of_replay(operands)
        indices, is_sure = self._token_indices(operands, is_trained, layers)
        if indices:
            sequences = {self._sequences(shape) if len(shape) == 2 else None for shape in indices}
            samples = sequences.pop() if len(sequences) == 1 else None
            return PassBatch(sum(map(prod, indices)) if is_sure else None, samples, tuple(indices))
        data = self._first_data(operands)
        return PassBatch(None, self._samples(data, operands), (data.data,))

    def _token_indices(
        self, operands: list[Operand], is_trained: list[bool], layers: list[Operand]
    ) -> tuple[list[Shape], bool]:
        """Their shapes, and whether those are all the tokens."""
        taken = Counter(layer.rows for layer in layers)
        lookups = self._lookups(operands, taken)
        eager = [place for place, _, is_compiled in lookups if not is_compiled]
        ends = dict(pairwise([*eager, len(operands)]))
        indices: list[Shape] = []
        is_sure, has_compiled = True, False
        for place, shape, is_compiled in lookups:
            if is_compiled:  # each kernel that needs a lookup's result may repeat it
                if prod(shape) not in map(prod, indices) and taken[prod(shape)] >= _LEAST_OF_LAYERS * len(layers):
                    indices.append(shape)
                    has_compiled = True
            elif any(is_trained[place : ends[place]]):  # not a teacher's
                indices.append(shape)
                is_sure &= ends[place] - place >= _LEAST_OF_LAYERS * len(layers)
        counts = set(map(prod, indices))
        # Each expert takes a matrix with rows of its own, so of matrices only the most usual size counts.
        others = [layer for layer in layers if layer.rows not in counts]
        matrices = Counter(layer.rows for layer in others if len(layer.data) <= 2)
        if len(others) - matrices.total() + max(matrices.values(), default=0) > _MOST_OTHERS * sum(
            taken[count] for count in counts
        ):
            return [], False
        may_hide = has_compiled and len(indices) == 1 and layers[0].role != "convolution"
        return indices, is_sure and not (may_hide and self._may_have_decoder(indices[0], operands))

    def _may_have_decoder(self, indices: Shape, operands: list[Operand]) -> bool:
        """In compiled code, one whose sequences are as long as the encoder's looks like a mask or a repetition."""
        code = [one for one in operands if one.role == "compiled"] or operands
        return self._stacks > 1 if self._stacks else sum(one.integers.count(indices) for one in code) > 1

    def _lookups(self, operands: list[Operand], taken: Counter[int]) -> list[tuple[int, Shape, bool]]:
        """The place and the indices of those whose result goes through the layers, and whether they are compiled."""
        narrowest: dict[int, int] = {}
        for layer in operands:
            if layer.multiplies:
                narrowest[layer.rows] = min(layer.width, narrowest.get(layer.rows, layer.width))
        found = []
        for role, group in groupby(enumerate(operands), lambda placed: placed[1].role):
            if role in COMPILED:
                for place, code in group:
                    shapes = sorted(filter(self._may_be_tokens, code.integers), key=_likeliest_first)
                    found += [(place, shape, True) for shape in shapes if taken[prod(shape)]]
            elif role == "lookup":  # those of tokens, positions and types come together, and are added up
                fitting = [
                    (place, lookup.data, False)
                    for place, lookup in group
                    if self._may_be_tokens(lookup.data)
                    and lookup.data not in (lookup.weight[:1], (1, lookup.weight[0]))  # every position once
                    and 0 < narrowest.get(prod(lookup.data), 0) <= _MOST_WIDENING * lookup.width
                ]
                found += sorted(fitting, key=lambda entry: _likeliest_first(entry[1]))[:1]
        eager = {prod(shape) for _, shape, is_compiled in found if not is_compiled}
        return [(place, shape, compiled) for place, shape, compiled in found if not (compiled and prod(shape) in eager)]

    def _may_be_tokens(self, indices: Shape) -> bool:
        """One index for each row is a user, an item or a node, unless attention joins the rows."""
        return self._has_attention or (len(indices) > 1 and indices[-1] > 1)

    def _sequences(self, shape: Shape) -> int:
        """torch's own layers take the length first, unless they are told otherwise."""
        return shape[1] if shape[0] in self._lengths and shape[1] not in self._lengths else shape[0]

    def _first_data(self, operands: list[Operand]) -> Operand:
        first = next(operand for operand in operands if operand.multiplies)
        if first.role in _FLATTENED and operands[0].role == "compiled":  # its arguments still have their dimensions
            for shape in sorted(operands[0].floats, key=len, reverse=True):
                if shape[-1] == first.width and prod(shape) == prod(first.data):
                    return first._replace(role="linear", data=shape)
        return first

    def _samples(self, first: Operand, operands: list[Operand]) -> int | None:
        if first.role == "convolution":
            return first.data[0]
        if first.role in _FLATTENED:
            return None
        if len(first.data) > 2:
            return self._sequences(first.data)
        # The rows of a matrix are tokens if sequences were packed into it.
        is_confirmed = any(one.multiplies and len(one.data) > 2 and one.data[0] == first.rows for one in operands)
        has_sequences = self._has_attention or any(one.role == "recurrence" for one in operands)
        return first.rows if is_confirmed or not has_sequences else None

    def _of_replay(self, operands: list[Operand]) -> PassBatch:
        """Compiled code that replays a CUDA graph shows only its arguments."""
        code = operands[0]
        images = [shape for shape in code.floats if len(shape) > 3]
        if images:  # the weights of convolutions have the same layout, and a smaller extent
            largest = max(images, key=lambda shape: prod(shape[2:]))
            is_convolved = any(one[1] == largest[1] and max(one[2:]) < min(largest[2:]) for one in images)
            return PassBatch(None, largest[0] if is_convolved else None, (largest,))
        indices = [shape for shape in dict.fromkeys(code.integers) if len(shape) == 2]
        indices = [shape for shape in indices if shape[0] > 1] or indices  # one row is a buffer of positions
        if len(indices) != 1 or not self._has_attention or self._may_have_decoder(indices[0], operands):
            return PassBatch(None, None, ())
        return PassBatch(prod(indices[0]), indices[0][0], (indices[0],))


def _likeliest_first(indices: Shape) -> tuple[int, int, int]:
    """Positions are shared by the sequences, or flat."""
    return -prod(indices), -len(indices), -indices[0]
