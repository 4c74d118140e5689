"""The step that a job died in, completed from what it held: a rough estimate where no whole step was traced."""

from collections import Counter
from math import inf, prod

import numpy as np
import polars as pl

from analyze.analysis.common import total
from analyze.analysis.memory.blocks import BEFORE, NOT_FREED, as_blocks
from analyze.analysis.memory.demand import NOT_TINY, Demand, demand_of
from analyze.analysis.memory.failure import Failure
from analyze.analysis.memory.passes import Passes
from analyze.analysis.memory.roles import classes_of, with_roles
from analyze.analysis.memory.state import optimizer_names
from analyze.analysis.memory.usage import census_layers
from analyze.analysis.scope import Scope
from analyze.known.memory import layer_in, state_multiples
from analyze.model.vocabulary import MODEL_PHASES

_FP32_LOGITS = 3  # as backward begins, cross-entropy holds its log-softmax, that one's gradient, and the logits' own
_NEARLY_ALL = 0.9
_ALIKE = 0.25  # layers whose parameters differ by less save about as much; the stages of a vision model differ by more
_SMALL = 0.002  # of the parameters; a list of smaller modules is a stem or a head, and no stack of layers
_kind, _layer = pl.col("kind"), pl.col("layer_id")


class _Positions:
    """Of a made-up step: each layer's forward, the head, the loss's backward, each layer's, and the update."""

    def __init__(self, layers: int) -> None:
        self.head = 2 * layers + 2
        self.backward = self.head + 2
        self.update = self.backward + 2 * layers + 4
        self.end = self.update + 2
        self.in_forward = 2 * _layer.cast(pl.Int64) + 2
        self.in_backward = self.backward + 2 * (layers - _layer.cast(pl.Int64))


def completed(scope: Scope, failure: Failure, foresees: bool) -> Demand | None:
    """Unless it `foresees`, nothing is added for the layers or the head that had not run."""
    held, request, record = failure.held, failure.request, scope.linked.header.memory
    if held.is_empty() or request.requested is None or (request.phase is None and request.step is None):  # loading
        return None
    layers = _layer_count(scope)
    at, weight_shapes = _Positions(layers), held.filter(kind="parameters")["dims"].drop_nulls().unique()
    held = with_roles(scope, held, _is_among(held["dims"], weight_shapes))
    trainable = record.trainable or 0
    gradients, state = (total(held.filter(kind=kind), "bytes") for kind in ("gradients", "optimizer_state"))
    keeps_gradients = request.phase == "forward" or not trainable or gradients > trainable / _NEARLY_ALL
    is_lasting = _kind.is_in(["parameters", "optimizer_state", "other"]) | (_kind == "gradients") & keeps_gradients

    logits = _logits(scope, held, request.tokens if foresees and request.phase == "forward" else None, at)
    passing = held.filter(~pl.col("is_logits")) if logits.height else held
    least, most = state_multiples(optimizer_names(scope))
    makes_state = not request.step and "optimizer_state" not in record.on_host  # the first update does
    whole_state = (most if foresees else least) * trainable if makes_state else state
    update_copies = trainable * (least > 0 and not record.fused_optimizer)  # the foreach form makes one
    is_in_update = request.phase not in MODEL_PHASES
    parts = [
        held.filter(is_lasting).with_columns(born=BEFORE, freed=NOT_FREED, phase=None),
        _block("optimizer_state", max(whole_state - state, 0), BEFORE, NOT_FREED),
        _activations(passing.filter(kind="activations"), layers if foresees else 0, at),
        logits,
        _gradients(0 if keeps_gradients and gradients > _NEARLY_ALL * trainable else trainable, layers, at),
        _block("temporaries", update_copies, at.update, at.end, "optimizer"),
    ]
    if not is_in_update:
        # The request, and a gradient in flight, have no shape. One as large as the logits is among them already.
        sizes = [*passing.filter(kind="temporaries")["bytes"], request.requested]
        least_logits = _NEARLY_ALL * logits["bytes"][0] / 2 if logits.height else inf
        passing_bytes = sum(size for size in sizes if size < least_logits)
        parts.append(_block("temporaries", passing_bytes, at.backward + 1, at.backward + 2, "backward"))
    blocks = as_blocks(*parts).sort("born", maintain_order=True)
    blocks = with_roles(scope, blocks, _is_among(blocks["dims"], weight_shapes))
    passes = Passes(*(np.array([position]) for position in (at.backward, at.update - 1, at.end)))
    demand = demand_of(blocks, passes, (BEFORE, at.end))
    return demand.reaching(max(demand.peak, failure.reached or 0))


def is_foreseeable(scope: Scope, failure: Failure) -> bool:
    """Whether what the job held shows the rest of its step."""
    request, held = failure.request, failure.held
    if not (scope.linked.header.memory.trainable and scope.workload.trains) or request.phase not in MODEL_PHASES:
        return False
    seen = sorted(held.filter(kind="activations")["layer_id"].drop_nulls().unique())
    if not seen:  # with no layers, only a failure in the loss has all of forward behind it
        return request.phase == "forward" and request.module is None and _layer_count(scope) == 0
    paths = scope.linked.census.filter(kind="parameters").unique("address")
    sizes: Counter[object] = Counter()
    for path, size in paths.select("module", "bytes").rows():
        sizes[layer_in(path or "")] += size
    modules = held.filter(kind="activations")["module"].drop_nulls().unique(maintain_order=True)
    begun = list(dict.fromkeys(filter(None, map(layer_in, modules))))
    unseen = [size for layer, size in sizes.items() if layer and layer not in begun and size > _SMALL * sizes.total()]
    if not unseen:
        return True
    return len(begun) > 1 and all(abs(size / (sizes[begun[-2]] or 1) - 1) < _ALIKE for size in unseen)


def _layer_count(scope: Scope) -> int:
    """A trace that ends in its first forward pass lacks the later layers, which the census has."""
    return max(scope.linked.layers.height, census_layers(scope.linked).height)


def _is_among(dims: pl.Series, shapes: pl.Series) -> pl.Series:
    """As they are, or transposed."""
    known = {tuple(sorted(shape)) for shape in shapes.to_list() if len(shape) > 1}
    return pl.Series(
        [shape is not None and tuple(sorted(shape)) in known for shape in dims.to_list()], dtype=pl.Boolean
    )


def _block(kind: str, size: float, born: int, freed: int, phase: str | None = None) -> pl.DataFrame:
    return pl.DataFrame({"kind": kind, "bytes": int(size), "born": born, "freed": freed, "phase": phase})


def _activations(saved: pl.DataFrame, layers: int, at: _Positions) -> pl.DataFrame:
    """The layers that forward had not finished, or that backward had, are taken to be like the last whole one."""
    seen = sorted(saved["layer_id"].drop_nulls().unique())
    if seen and seen[-1] < layers - 1:
        whole = seen[:-1] or seen
        others = pl.DataFrame({"layer_id": range(whole[-1] + 1, layers)}, {"layer_id": pl.UInt32})
        copies = others.join(
            saved.filter(layer_id=whole[-1]).drop("layer_id"), how="cross", maintain_order="left_right"
        )
        saved = pl.concat([saved.filter((_layer <= whole[-1]).fill_null(True)), copies], how="diagonal")
    born, freed = at.in_forward.fill_null(at.head), (at.in_backward + 1).fill_null(at.backward + 2)
    # A layer's result is as large as its input, which is the largest of its narrowest tensors.
    size, width = pl.col("bytes"), pl.col("dims").list.last()
    is_small = (size < NOT_TINY * size.sum()).over("layer_id")
    # The whole table is sorted, since polars 1 sorts by several keys wrongly within a window.
    ranked = saved.with_row_index("row").sort(is_small, width, -size, "row", nulls_last=True)
    is_result = pl.int_range(pl.len()).is_in(ranked.unique("layer_id", keep="first")["row"].implode())
    return saved.with_columns(born=born + is_result.cast(pl.Int64), freed=freed, phase=pl.lit("forward"))


def _logits(scope: Scope, held: pl.DataFrame, tokens: int | None, at: _Positions) -> pl.DataFrame:
    """None unless the model ends in a vocabulary."""
    classes, shapes = classes_of(scope), held.filter("is_logits")["dims"].drop_nulls().to_list()
    rows = max((prod(dims[:-1]) for dims in shapes), default=tokens)
    if not (classes and rows and scope.workload.trains):
        return pl.DataFrame()
    one = _block("activations", rows * classes * 4, at.head, at.backward + 1, "forward")
    return pl.concat([one.with_columns(dims=[rows, classes], dtype=pl.lit("fp32"))] * _FP32_LOGITS)


def _gradients(size: int, layers: int, at: _Positions) -> pl.DataFrame:
    """A like part for each layer, which also marks when its backward runs."""
    parts = pl.DataFrame({"layer_id": range(layers) if layers else [None]}, {"layer_id": pl.UInt32})
    born = at.in_backward.fill_null(at.update - 2)
    return parts.with_columns(
        kind=pl.lit("gradients"), bytes=size // parts.height, born=born, freed=at.end, phase=pl.lit("backward")
    )
