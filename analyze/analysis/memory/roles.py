"""What a block is to the model: whether it grows with the batch, and whether it holds logits or attention scores."""

from math import prod

import polars as pl

from analyze.analysis.memory.kinds import STATE_KINDS
from analyze.analysis.scope import Scope, once
from analyze.known.memory import op_is
from analyze.model.inputs import Inputs

FEWEST_CLASSES = 4096  # a vocabulary; the logits of fewer classes are no larger than other activations
_PADDED = 1.02  # a compiler pads a vocabulary, and a shift of the labels drops a token
_FEWEST_KEYS = 32  # a softmax over fewer is a router's or a gate's
_bytes, _dims, _kind = pl.col("own_bytes"), pl.col("dims"), pl.col("kind")


def with_roles(scope: Scope, blocks: pl.DataFrame, holds_weights: pl.Series) -> pl.DataFrame:
    """Adds `grows`, `is_logits`, `is_scores` and `halves`, which is under autocast."""
    is_of_update = pl.col("phase").is_in(["optimizer", "other"]).fill_null(False)
    is_fixed = _kind.is_in([*STATE_KINDS, "other"]) | is_of_update | holds_weights
    blocks = blocks.with_columns(grows=~is_fixed)
    halves = (pl.col("dtype") == "fp32") & ~op_is("stays_in_fp32", blocks["holder"])
    roles = {"is_logits": _is_logits(scope, blocks), "is_scores": _is_scores(scope, blocks), "halves": halves}
    return blocks.with_columns(
        (pl.col("grows") & has_it).fill_null(False).alias(role) for role, has_it in roles.items()
    )


@once
def classes_of(scope: Scope) -> int | None:
    """Those among which the loss chooses, if they are as many as a vocabulary has."""
    shapes = _largest_arguments(scope, "takes_loss")
    classes = max(shapes, key=prod)[-1] if shapes else scope.linked.header.memory.classes
    return classes if classes and classes >= FEWEST_CLASSES else None


def _is_logits(scope: Scope, blocks: pl.DataFrame) -> pl.Expr:
    """Without shapes, what is as large as the loss's own result, or half that."""
    if classes := classes_of(scope):
        is_wide = _dims.list.last().is_between(classes / _PADDED, classes * _PADDED)
        return is_wide & pl.col("layer_id").is_null()
    if scope.linked.has_shapes:
        return pl.lit(False)
    of_loss = _bytes.filter(op_is("takes_loss", blocks["holder"])).max()
    is_alike = pl.any_horizontal((_bytes * part / of_loss).is_between(1 / _PADDED, _PADDED) for part in (1, 2))
    return is_alike & pl.col("layer_id").is_null()


def _is_scores(scope: Scope, blocks: pl.DataFrame) -> pl.Expr:
    """As many elements as a softmax takes, with its queries and keys last."""
    saved = blocks.filter(op_is("takes_softmax", blocks["holder"]))["dims"].drop_nulls().to_list()
    shapes = {tuple(dims) for dims in (*_largest_arguments(scope, "takes_softmax"), *saved)}
    sizes = {(*dims[-2:], prod(dims)) for dims in shapes if len(dims) > 2 and dims[-1] >= _FEWEST_KEYS}
    if not sizes:
        return pl.lit(False)
    texts = _dims.cast(pl.List(pl.String)).list.join(",")
    known = dict(blocks.select(text=texts, dims=_dims).drop_nulls().unique("text").rows())
    return texts.is_in([text for text, dims in known.items() if (*dims[-2:], prod(dims)) in sizes])


@once
def _largest_arguments(scope: Scope, trait: str) -> list[list[int]]:
    """The shape of the largest argument in each distinct call of such an op."""
    linked = scope.linked
    name_ids = op_is(trait, linked.names).arg_true()
    calls = linked.ops.select("name_id", "inputs_id").filter(pl.col("name_id").is_in(name_ids.implode()))
    arguments = (Inputs.at(linked.inputs, inputs_id).shapes() for inputs_id in calls["inputs_id"].drop_nulls().unique())
    return sorted(max(shapes, key=prod) for shapes in arguments if shapes)
