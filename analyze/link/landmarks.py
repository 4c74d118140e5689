"""Work that opens or closes an iteration of a generating model, whatever its layers are like."""

import polars as pl

from analyze.model.indices import Index, Mask, as_index
from analyze.model.vocabulary import MATRIX_CLASSES

_class, _sign = pl.col("class"), pl.col("sign")


def time_embeddings(launches: pl.DataFrame) -> Index:
    """The row of the first in each iteration: a sine, a GEMM and an activation. A rotary embedding has no such GEMM."""
    if not launches["is_sinusoid_kernel"].any():
        return as_index(pl.Series([], dtype=pl.Int64))
    sign = pl.coalesce(
        pl.when(_class.is_in(MATRIX_CLASSES)).then(_class.cast(pl.String)),
        pl.when("is_sinusoid_kernel").then(pl.lit("sine")),
        pl.when(pl.col("purpose").is_in(["activation", "norm"])).then(pl.col("purpose").cast(pl.String)),
    )
    signs = launches.select("is_helper_kernel", sign=sign).with_row_index().filter(~pl.col("is_helper_kernel"))
    signs = signs.drop_nulls("sign").filter(_sign.ne_missing(_sign.shift()))
    embeds = (_sign == "sine") & (_sign.shift(-1) == "gemm") & (_sign.shift(-2) == "activation")
    signs = signs.with_columns(attended=(_sign == "attention").cum_sum(), total=(_sign == "attention").sum())
    # A model may embed the guidance scale in the same way, before any attention.
    firsts = signs.filter(embeds, pl.col("attended") < pl.col("total")).unique("attended", keep="first")
    return as_index(firsts["index"].sort())


def token_choices(work: pl.DataFrame) -> Mask:
    """An argmax or a sampler between the output layer and the next iteration's first norm.

    After a router's choice, experts come first. Any other choice inside a model follows a norm or a block's own work.
    """
    purpose, part = pl.col("purpose"), pl.col("part")
    chooses = purpose.eq_missing("choice") | (part == "sampling")
    is_expert = purpose.eq_missing("activation") | part.is_in(["experts", "routing"])
    next_is_expert = pl.when(is_expert).then(True).when(purpose == "norm").then(False).backward_fill()
    is_product = (_class == "gemm") & ~pl.col("is_helper_kernel")
    is_in_block = purpose.is_in(["activation", "attention", "convolution", "gemm_with_activation"])
    ends_block = (
        pl.when(is_in_block).then(True).when(is_product | (purpose == "norm")).then(False).forward_fill().shift()
    )
    is_other_work = (purpose == "norm") | _class.is_in(["attention", "convolution"])
    has_logits = pl.when(is_product).then(~ends_block.fill_null(False)).when(is_other_work).then(False).forward_fill()
    return work.select(chooses & has_logits.fill_null(True) & ~next_is_expert.fill_null(False)).to_series().to_numpy()
