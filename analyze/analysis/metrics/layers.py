"""Time and launches by layer."""

import polars as pl

from analyze.analysis.common import IS_COMMUNICATION, IS_GEMM, LAUNCH_TOTALS, outer_join, rank_in, share, total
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
        scope.launches.group_by("layer_id").agg(**_totals(scope), **by_phase),
        place_totals(scope).group_by("layer_id").agg(pl.col("cpu_ns").sum()),
    ).with_columns(pl.exclude("layer_id").fill_null(0))
    return _labelled(scope, layers.with_columns(gpu_share=share("gpu_ns", total(scope.launches))))


@once
def layer_category_table(scope: Scope) -> pl.DataFrame:
    category = pl.col("class").cast(pl.String) if layers_go_by_class(scope) else scope.linked.module("category")
    table = scope.launches.group_by("layer_id", "phase", category=category).agg(**_totals(scope))
    return _labelled(scope, table, "category", _PHASE_ORDER)


def layer_profile_table(scope: Scope) -> pl.DataFrame:
    depths = scope.linked.layers.group_by("stack", maintain_order=True).agg(divisor=pl.len()).with_row_index()
    return (
        layer_category_table(scope)
        .group_by("stack", "category", "phase")
        .agg(pl.col("launches_per_step", "gemm_launches_per_step", "gpu_per_step_ns").sum())
        .join(depths, on="stack")
        .with_columns(
            launches_per_layer=pl.col("launches_per_step") / pl.col("divisor"),
            gemm_launches_per_layer=pl.col("gemm_launches_per_step") / pl.col("divisor"),
            gpu_per_layer_ns=pl.col("gpu_per_step_ns") / pl.col("divisor"),
        )
        .sort("index", -pl.col("gpu_per_step_ns").sum().over("stack", "category"), "category", _PHASE_ORDER)
    )


def layer_step_table(scope: Scope) -> pl.DataFrame:
    return _labelled(scope, scope.launches.group_by("layer_id", "step").agg(**LAUNCH_TOTALS), "step")


def _labelled(scope: Scope, table: pl.DataFrame, *order: pl.Expr | str) -> pl.DataFrame:
    return table.sort(_layer_id, *order, nulls_last=True).with_columns(*scope.linked.layer())


def _totals(scope: Scope) -> dict[str, pl.Expr]:
    is_steady = pl.col("is_steady")
    return LAUNCH_TOTALS | {
        "launches_per_step": is_steady.sum() / scope.steps,
        "gemm_launches_per_step": (is_steady & IS_GEMM).sum() / scope.steps,
        "gpu_per_step_ns": pl.col("dur").filter(is_steady).sum() / scope.steps,
    }
