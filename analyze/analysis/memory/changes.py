"""What changes to a job do to the blocks of its step. Each takes and gives the table of a `Demand`."""

from collections.abc import Callable

import polars as pl

from analyze.known.actions import has_trait
from analyze.known.memory import op_is
from analyze.model.vocabulary import ALIGNED_ELEMENTS

MemoryChange = Callable[[pl.DataFrame], pl.DataFrame]

LOSS_CHUNKS = 8  # what torchtune and others use by default
_SMALL_RESULT = 0.2  # of the largest beside it, as a norm's statistics are
_born, _freed, _bytes, _kind = pl.col("born"), pl.col("freed"), pl.col("bytes"), pl.col("kind")


def _scaled(chosen: pl.Expr, factor: float) -> MemoryChange:
    return lambda blocks: blocks.with_columns(bytes=pl.when(chosen).then(_bytes * factor).otherwise(_bytes))


def batch_times(factor: float) -> MemoryChange:
    return _scaled(pl.col("grows"), factor)


chunked_loss = _scaled(pl.col("is_logits"), 1 / LOSS_CHUNKS)
without_scores = _scaled(pl.col("is_scores"), 0)
fused_update = _scaled((pl.col("phase") == "optimizer") & (_kind == "temporaries"), 0)


def state_in_8_bits(blocks: pl.DataFrame) -> pl.DataFrame:
    left = pl.when(pl.col("dtype").is_in(["bf16", "fp16"])).then(1 / 2).otherwise(1 / 4)
    return blocks.with_columns(bytes=pl.when(_kind == "optimizer_state").then(_bytes * left).otherwise(_bytes))


def checkpointed(layer_ids: list[int]) -> MemoryChange:
    """These layers keep only their result, and make the rest again as their backward begins."""

    def change(blocks: pl.DataFrame) -> pl.DataFrame:
        in_layers = pl.col("layer_id").is_in(layer_ids) & (pl.col("phase") == "forward") & ~pl.col("is_checkpointed")
        is_result = (in_layers & pl.col("is_result")).fill_null(False)
        is_dropped = in_layers & ~is_result & (_kind == "activations") & (_freed < pl.col("backward_done"))
        is_dropped = (is_dropped & (_freed >= pl.col("layer_back"))).fill_null(False)
        made_again = blocks.filter(is_dropped).with_columns(born="layer_back")
        # Autocast keeps its casts of weights until forward is done.
        dropped_at = pl.when("grows").then("stretch_done").otherwise("forward_done")
        freed = pl.when(is_dropped).then(dropped_at).when(is_result).then(pl.max_horizontal(_freed, "layer_back"))
        return pl.concat([blocks.with_columns(freed=freed.otherwise(_freed)), made_again])

    return change


def not_checkpointed(layer_ids: list[int] | None = None) -> MemoryChange:
    """What the reruns of these layers, or all reruns, make for backward is kept from forward."""
    is_chosen = pl.lit(True) if layer_ids is None else pl.col("layer_id").is_in(layer_ids)
    is_saved = is_chosen & (pl.col("phase") == "recompute") & (_freed > pl.col("stretch_done"))
    return lambda blocks: blocks.with_columns(born=pl.when(is_saved).then("first_made").otherwise(_born))


def gradients_freed(zeroed_in_place: bool) -> MemoryChange:
    """They go as the update ends, and backward makes them anew."""
    is_gradient = (_kind == "gradients") & (zeroed_in_place | pl.col("is_freed"))
    born = pl.when(is_gradient & ~pl.col("is_freed")).then(pl.max_horizontal(_born, "gradient_made")).otherwise(_born)
    freed = pl.when(is_gradient).then(pl.min_horizontal(_freed, "update_done")).otherwise(_freed)
    return lambda blocks: blocks.with_columns(born=born, freed=freed)


def gradients_kept(blocks: pl.DataFrame) -> pl.DataFrame:
    """As in the later passes of accumulation: they are there when forward begins, in place of the last update's."""
    is_gradient, begun = _kind == "gradients", pl.col("forward_begun")
    born = pl.when(is_gradient & (_freed > pl.col("last_gradient"))).then(pl.min_horizontal(_born, begun))
    freed = pl.when(is_gradient & (_freed < pl.col("forward_done"))).then(pl.min_horizontal(_freed, begun))
    return blocks.with_columns(born=born.otherwise(_born), freed=freed.otherwise(_freed))


def micro_batch_times(factor: float) -> MemoryChange:
    """Smaller passes have to accumulate."""
    return lambda blocks: batch_times(factor)(gradients_kept(blocks) if factor < 1 else blocks)


def in_half_precision(blocks: pl.DataFrame) -> pl.DataFrame:
    """As under autocast: most results take half the bytes, and backward needs a cast of each matrix of weights."""
    is_cast = (_kind == "parameters") & (pl.col("dtype") == "fp32") & (pl.col("dims").list.len() > 1)
    casts = blocks.filter(is_cast).with_columns(
        bytes=_bytes / 2, born=pl.coalesce("layer_made", "forward_begun"), freed="gradient_made"
    )
    return pl.concat([_scaled(pl.col("halves"), 1 / 2)(blocks), casts])


def compiled(blocks: pl.DataFrame) -> pl.DataFrame:
    """Of the ops between two matrix ops, backward keeps the last one's result, and makes the others again.

    It also keeps masks, the residual stream and what a norm reads. Of the logits it keeps one copy and its gradient.
    """
    holder, is_saved = pl.col("holder"), _kind == "activations"
    by_matrix_op = pl.lit(has_trait("autocast_lowers", blocks["holder"]))
    is_fused = pl.col("grows") & ~by_matrix_op & pl.col("phase").is_in(["forward", "backward"]) & holder.is_not_null()
    marked = blocks.with_columns(is_fused=is_fused.fill_null(False), chain=by_matrix_op.cum_sum())
    is_large = pl.col("is_fused") & (_bytes >= _SMALL_RESULT * _bytes.filter("is_fused").max().over("chain"))
    born = marked.select("chain", born=pl.when(is_large).then(_born))
    first, last = (pl.lit(born.select(end.over("chain")).to_series()) for end in (_born.min(), _born.max()))
    is_kept = (_born == last) | (pl.col("dtype") == "bool") | pl.lit(op_is("adds", blocks["holder"]))
    is_dropped = is_fused & is_saved & ~is_kept.fill_null(False)
    is_cast_for_norm = pl.lit(op_is("normalises", blocks["holder"])) & (_born == first) & (pl.col("dtype") == "fp32")
    is_aligned = pl.col("dims").list.last() % ALIGNED_ELEMENTS == 0
    copies = pl.when(is_aligned).then(2).otherwise(3)  # it pads an odd vocabulary
    left = (
        pl.when("is_logits")
        .then(pl.when(by_matrix_op).then(copies).when(by_matrix_op.filter("is_logits").any()).then(0).otherwise(1))
        .when(is_dropped)
        .then(pl.when(is_cast_for_norm).then(1 / 2).otherwise(0))
        .otherwise(1)
    )
    return blocks.with_columns(bytes=_bytes * left)


def with_lasting(size: float) -> MemoryChange:
    """So much more is allocated all the time."""

    def change(blocks: pl.DataFrame) -> pl.DataFrame:
        lasting = {"born": [float("-inf")], "freed": [float("inf")], "bytes": [float(size)], "grows": [False]}
        return pl.concat([blocks, pl.DataFrame(lasting)], how="diagonal")

    return change


def with_adam_state(blocks: pl.DataFrame) -> pl.DataFrame:
    """Two moments in fp32 for each gradient's element, and for one of 16 bits a master weight too."""
    gradients = blocks.filter(_kind == "gradients").filter(_freed > _born.max())  # those of the last backward pass
    multiple = pl.when(pl.col("dtype").is_in(["bf16", "fp16"])).then(6).otherwise(2)
    return with_lasting(gradients.select((_bytes * multiple).sum()).item())(blocks)
