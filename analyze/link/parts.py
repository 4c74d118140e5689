"""Settle each launch's part. Names give a first answer; its module and its neighbours can know better."""

import polars as pl

from analyze.model.layout import look_up
from analyze.model.named import PART
from analyze.model.vocabulary import MATRIX_CLASSES
from analyze.names.purposes import parts_of_modules

_LABELS = ("part", "class", "purpose", "is_helper_kernel")
_PLACE = ("phase", "module_id", "layer_id", "launch_start", "origin_time")
_part, _purpose, _layer = pl.col("part"), pl.col("purpose"), pl.col("layer_id")
_IS_GEMM, _IS_MATRIX = pl.col("class") == "gemm", pl.col("class").is_in(MATRIX_CLASSES)
_IS_GENERIC = _part.is_in(["dense", "activation", "elementwise", "copies", "other"])  # any part may have such work
_IS_BACKWARD = pl.col("phase").eq_missing("backward")
_IS_NORM = _purpose.eq_missing("norm")


def settled_parts(launches: pl.DataFrame, modules: pl.DataFrame, is_training: bool) -> pl.Series:
    """The launches are in launch order, with `part` as their names give it."""
    work = launches[_LABELS + _PLACE]
    purposes = set(work["purpose"].unique())
    if {"batched_gemm", "softmax"} <= purposes:
        work = _with_unfused_attention(work)
    if "routing" in purposes or (work["part"] == "routing").any():
        work = _with_experts(work)
    # A module that is called experts may hold their router too, so the order of the work has gone first.
    if modules.height:
        by_module = look_up(_parts_by_module(modules), "module_id")
        wins = by_module.is_not_null() & (_IS_GENERIC | (by_module == "routing")) & (_part != "communication")
        work = work.with_columns(part=pl.when(wins).then(by_module).otherwise(_part))
    return (work if is_training else _with_sampling(work))["part"]


def _with(work: pl.DataFrame, part: str, condition: pl.Expr) -> pl.DataFrame:
    return work.with_columns(part=pl.when(condition).then(pl.lit(part, PART)).otherwise(_part))


def _parts_by_module(modules: pl.DataFrame) -> pl.Series:
    paths = modules["module"].to_list()
    found: dict[str | None, str | None] = {}
    own_parts = parts_of_modules(modules["category"].to_list(), paths)
    for path, parent, own in zip(paths, modules["parent"], own_parts, strict=True):
        found[path] = own or found.get(parent)
    return pl.Series([found[path] for path in paths], dtype=PART)


def _so_far(flag: pl.Expr, opens: pl.Expr) -> pl.Expr:
    """How many rows have the flag, from the last one that opens a run up to this one."""
    count = flag.cum_sum()
    return count - pl.when(opens).then(count - flag).forward_fill().fill_null(0)


def _ahead(flag: pl.Expr, opens: pl.Expr) -> pl.Expr:
    """The same from this row to the end of its run."""
    return _so_far(flag.reverse(), opens.shift(-1, fill_value=True).reverse()).reverse()


def _with_unfused_attention(work: pl.DataFrame) -> pl.DataFrame:
    """Batched GEMMs with a softmax among them, and what lies between."""
    is_batched, opens = _purpose.eq_missing("batched_gemm"), pl.col("opens")
    work = work.with_columns(opens=_IS_MATRIX & ~is_batched)
    work = work.with_columns(is_among=(_so_far(is_batched, opens) > 0) & (_ahead(is_batched, opens) > 0))
    weighs = pl.col("is_among") & _purpose.eq_missing("softmax")
    has_softmax = _so_far(weighs, opens) + _ahead(weighs, opens) > 0
    return _with(work, "attention", pl.col("is_among") & has_softmax & _IS_GENERIC)


def _with_experts(work: pl.DataFrame) -> pl.DataFrame:
    """From a router's top-k until the next norm: first more routing, and from the first GEMM on the experts."""
    # Sampling has a top-k too, but outside the layers. One that attention follows chooses keys.
    is_in_model = _layer.is_not_null() if work["layer_id"].count() else (_part == "experts").any()
    next_matrix = pl.when(_IS_MATRIX).then("class").backward_fill()
    is_top_k = _purpose.eq_missing("routing") & _IS_GENERIC & is_in_model & ~_IS_BACKWARD
    work = _with(work, "routing", is_top_k & next_matrix.eq_missing("gemm"))

    routes, opens, is_routed = (_part == "routing") & ~_IS_BACKWARD, pl.col("opens"), pl.col("is_routed")
    moves_on = _layer.ne_missing(_layer.shift()) | pl.col("phase").ne_missing(pl.col("phase").shift())
    work = work.with_columns(opens=_IS_NORM | _part.is_in(["attention", "normalisation"]) | moves_on)
    work = work.with_columns(is_routed=_so_far(routes, opens) > 0)
    # The one GEMM before the top-k scores the experts. Of several, any may be a shared expert's.
    scores = _IS_GEMM & ~is_routed & ~pl.col("is_helper_kernel")
    is_scoring = (_so_far(scores, opens) == 1) & (_ahead(scores, opens) == scores) & (_ahead(routes, opens) > 0)
    is_free = _IS_GENERIC & _purpose.ne_missing("residual_add")
    work = _with(work, "experts", is_free & (_so_far(_IS_GEMM & is_routed & ~routes, opens) > 0))
    work = _with(work, "routing", is_free & (is_routed | is_scoring))
    return _as_in_forward(work) if work["origin_time"].count() else work


def _as_in_forward(work: pl.DataFrame) -> pl.DataFrame:
    """Backward work of a router or an expert has the part of the forward op that made it."""
    forward = work.filter(~_IS_BACKWARD).drop_nulls("launch_start")
    if forward.is_empty():
        return work
    rows = forward["launch_start"].search_sorted(work["origin_time"].fill_null(0)).clip(0, forward.height - 1)
    made_by = pl.lit(forward["part"].gather(rows))
    inherits = _IS_BACKWARD & _IS_GENERIC & pl.col("origin_time").is_not_null() & made_by.is_in(["experts", "routing"])
    return work.with_columns(part=pl.when(inherits).then(made_by).otherwise(_part))


def _with_sampling(work: pl.DataFrame) -> pl.DataFrame:
    """All from the output GEMM until the last choice among its logits."""
    is_outside = _layer.is_null() & ~_part.is_in(["routing", "experts"])
    chooses = is_outside & ((_part == "sampling") | _purpose.is_in(["choice", "routing"]).fill_null(False))
    follows_logits = (_ahead(chooses, _IS_MATRIX) > 0) & (_IS_MATRIX.cum_sum() > 0) & ~_IS_MATRIX
    return _with(work, "sampling", follows_logits & is_outside & (_part != "communication"))
