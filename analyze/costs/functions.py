"""Settle the costs of autograd functions, whose inputs show only some of what they did.

A backward's inputs are gradients, so it takes its forward's. What the two launched shows the rest.
"""

import polars as pl

from analyze.costs.matrix import LEAST_OUTPUT_BYTES
from analyze.model.dtypes import stored_bytes
from analyze.model.indices import Index, Mask, as_index, is_marked, nullable, only_where, take
from analyze.model.layout import LARGEST, look_up
from analyze.model.linked import Linked
from analyze.names.formulas import gathers_input

_GRADIENT_PRODUCTS = (1, 2)  # for the input or the weight alone, as when the other is frozen, or for both
_SCALED = ("flops", "flops_low", "flops_high", "executed")


def forward_ops(linked: Linked, rows: Index, is_forward: Mask) -> pl.Series:
    """The forward of each of these backward functions. `is_forward` marks names."""
    origin = take(as_index(linked.ops["origin_id"]), as_index(linked.ops["node_id"].gather(rows)))
    return nullable(only_where(is_marked(is_forward, take(as_index(linked.ops["name_id"]), origin)), origin))


def settled(work: pl.DataFrame, launches: pl.DataFrame, linked: Linked) -> pl.DataFrame:
    """`work` has `forward_op` for functions, which for a forward is itself. `launches` are all that they made."""
    seen = _launched(launches, linked)
    own = seen.select("matrix_op", "gemms")
    forward = seen.select(forward_op="matrix_op", forward_gemms="gemms", ranks="ranks")
    work = work.join(own, on="matrix_op", how="left", maintain_order="left")
    work = work.join(forward, on="forward_op", how="left", maintain_order="left")

    is_product = pl.col("is_function") & (pl.col("class") == "gemm")
    products = pl.col("gemms") / pl.col("forward_gemms")
    times = pl.when(products.is_in([float(count) for count in _GRADIENT_PRODUCTS])).then(products * pl.col("ranks"))
    fits = pl.max_horizontal(*_SCALED, "bytes") * times < LARGEST
    factor = pl.when(~is_product).then(1).when(fits).then(times.cast(pl.Int64, strict=False))
    # It casts its inputs itself, to fp8 or under autocast, which only its kernel's name shows.
    ran_in = pl.when(is_product).then(pl.coalesce("kernel_precision", "dtype")).otherwise("dtype")
    given = _bytes_of(work, pl.col("dtype"))
    moved = products * _recast_bytes(given, _bytes_of(work, ran_in).fill_null(given))
    return work.with_columns(
        pl.col(_SCALED) * factor,
        bytes=pl.when(~is_product).then("bytes").when(fits).then(moved.cast(pl.Int64, strict=False)),
        stored=pl.when(~is_product).then("stored"),
        dtype=ran_in,
    )


def _recast_bytes(given: pl.Expr, size: pl.Expr) -> pl.Expr:
    """Of one product, with elements of this size in place of the given one. Only operands go below half precision."""
    weights, ranks = pl.col("stored").cast(pl.Float64), pl.col("ranks")
    outputs = pl.col("written").cast(pl.Float64) * ranks
    inputs = (pl.col("bytes") - weights - pl.col("written")) * ranks
    # Backward writes the input's gradient in one product, and the weight's in the other.
    written = pl.when(pl.col("forward_op") == pl.col("matrix_op")).then(outputs).otherwise((inputs + weights) / 2)
    return ((inputs + weights + outputs - written) * size + written * size.clip(LEAST_OUTPUT_BYTES)) / given


def _bytes_of(work: pl.DataFrame, precision: pl.Expr) -> pl.Expr:
    sizes = {name: stored_bytes(name) for name in work.select(precision.unique()).to_series().drop_nulls()}
    return precision.replace_strict(sizes, default=None, return_dtype=pl.Int64)


def _launched(launches: pl.DataFrame, linked: Linked) -> pl.DataFrame:
    """For each op, its `gemms`, and over how many `ranks` it gathered its input; null if that is unknown.

    Under sequence parallelism a function is given one rank's tokens, and multiplies those of all.
    """
    exchanges = linked.exchanges.with_columns(look_up(linked.groups["size"], "group_id"))
    gathers = {name: gathers_input(name) for name in exchanges["collective"].unique()}
    collective = look_up(exchanges["collective"], "exchange_id")
    does_gather = collective.replace_strict(gathers, default=None, return_dtype=pl.Boolean)
    ranks = (
        pl.when(pl.col("class") != "communication")
        .then(1)
        .when(does_gather)
        .then(look_up(exchanges["size"], "exchange_id"))
        .when(~does_gather)
        .then(1)
    )
    return (
        launches.with_columns(ranks=ranks)
        .group_by("matrix_op")
        .agg(
            gemms=((pl.col("class") == "gemm") & ~pl.col("is_helper_kernel")).sum(),
            ranks=pl.when(pl.col("ranks").null_count() == 0).then(pl.col("ranks").max()),
        )
    )
