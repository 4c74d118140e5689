"""Time and launches by layer."""

import polars as pl

from analyze.analysis.common import IS_COMMUNICATION, LAUNCH_TOTALS, outer_join, rank_in, share, total
from analyze.analysis.metrics.memory import peak_bytes_by
from analyze.analysis.scope import Scope, once
from analyze.analysis.sums.places import place_totals
from analyze.model.vocabulary import MODEL_PHASES, PHASES

_layer_id = pl.col("layer_id")
_PHASE_ORDER = rank_in("phase", PHASES)


def layers_go_by_class(scope: Scope) -> bool:
    """Classes stand in for categories where those would leave most of the layers' time unexplained."""
    return _lacks_modules(scope, _layer_id.is_not_null())


def model_goes_by_class(scope: Scope) -> bool:
    """The same for all of the model's time."""
    return _lacks_modules(scope, pl.col("phase").is_in(MODEL_PHASES).fill_null(True) & ~IS_COMMUNICATION)


def _lacks_modules(scope: Scope, among: pl.Expr) -> bool:
    """Over the whole trace, so that all choices of steps agree."""
    dur = pl.col("dur")
    is_most = dur.filter(among & ~pl.col("has_own_module")).sum() > dur.filter(among).sum() / 2
    return scope.linked.module_source is None or bool(scope.linked.launches.select(is_most).item())


def layer_table(scope: Scope) -> pl.DataFrame:
    by_phase = {f"{phase}_launches": (pl.col("phase") == phase).sum() for phase in MODEL_PHASES}
    layers = outer_join(
        ["layer_id"],
        scope.linked.layers.with_row_index("layer_id").select("layer_id"),
        scope.launches.group_by("layer_id").agg(**LAUNCH_TOTALS, **by_phase),
        place_totals(scope).group_by("layer_id").agg(pl.col("cpu_ns").sum()),
    ).with_columns(pl.exclude("layer_id").fill_null(0))
    held, at_peak = peak_bytes_by(scope, "layer_id"), pl.lit(None, pl.Int64)
    if held is not None:
        layers, at_peak = (
            layers.join(held, on="layer_id", how="left", nulls_equal=True),
            pl.col("at_peak_bytes").fill_null(0),
        )
    return _labelled(
        scope, layers.with_columns(gpu_share=share("gpu_ns", total(scope.launches)), at_peak_bytes=at_peak)
    )


@once
def layer_category_table(scope: Scope) -> pl.DataFrame:
    category = pl.col("class").cast(pl.String) if layers_go_by_class(scope) else scope.linked.module("category")
    table = scope.launches.group_by("layer_id", "phase", category=category).agg(**LAUNCH_TOTALS)
    return _labelled(scope, table, "category", _PHASE_ORDER)


def layer_profile_table(scope: Scope) -> pl.DataFrame:
    depths = scope.linked.layers.group_by("stack", maintain_order=True).agg(depth=pl.len()).with_row_index()

    def per_layer(column: str) -> pl.Expr:
        return pl.col(column) / scope.steps / pl.col("depth")

    return (
        layer_category_table(scope.steady)
        .group_by("stack", "category", "phase")
        .agg(pl.col(list(LAUNCH_TOTALS)).sum())
        .join(depths, on="stack")
        .sort("index", -pl.col("gpu_ns").sum().over("stack", "category"), "category", _PHASE_ORDER)
        .with_columns(
            launches_per_layer=per_layer("launches"),
            gemm_launches_per_layer=per_layer("gemm_launches"),
            gpu_per_layer_ns=per_layer("gpu_ns"),
        )
    )


def _labelled(scope: Scope, table: pl.DataFrame, *order: pl.Expr | str) -> pl.DataFrame:
    return table.sort(_layer_id, *order, nulls_last=True).with_columns(*scope.linked.layer())
