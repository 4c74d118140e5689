"""Time and launches by module, category, range and layer."""

import polars as pl

from analyze.analysis.common import (
    IS_COMMUNICATION,
    IS_GEMM,
    LAUNCH_TOTALS,
    in_phase,
    largest_first,
    outer_join,
    rank_in,
    share,
    total,
)
from analyze.analysis.scope import Scope
from analyze.analysis.sums.ranges import range_totals
from analyze.model.vocabulary import MODEL_PHASES, PHASES

_layer_id = pl.col("layer_id")


def module_tables(scope: Scope, place_totals: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Modules and categories."""
    linked, keys = scope.linked, ["module_id", "phase"]
    own = outer_join(
        keys,
        scope.launches.group_by(keys).agg(**LAUNCH_TOTALS),
        place_totals.group_by(keys).agg(pl.col("calls", "cpu_ns").sum()),
    ).with_columns(pl.exclude(keys).fill_null(0))
    modules = linked.modules.with_row_index("module_id")
    members = _ancestry(linked.modules).join(modules.drop("module_id", "parent"), on="module", how="left")
    hides_calls = linked.reference_ops.height > 0 or linked.module_calls["is_compiled"].any()

    def rolled_up(key: str) -> pl.DataFrame:
        selves = own.with_columns(linked.module(key)).group_by(key)
        wholes = own.join(members.select("module_id", key).unique(), on="module_id", nulls_equal=True).group_by(key)
        table = outer_join(
            [key],
            selves.agg(
                pl.col("calls", "launches").sum(),
                self_gpu_ns=pl.col("gpu_ns").sum(),
                self_cpu_ns=pl.col("cpu_ns").sum(),
                **{f"self_{phase}_gpu_ns": in_phase("gpu_ns", phase) for phase in MODEL_PHASES},
            ),
            wholes.agg(
                total_gpu_ns=pl.col("gpu_ns").sum(),
                total_cpu_ns=pl.col("cpu_ns").sum(),
                **{f"{phase}_{time}": in_phase(time, phase) for phase in MODEL_PHASES for time in ("gpu_ns", "cpu_ns")},
            ),
        )
        # Compiled code and graphs run a module's kernels without calling it.
        is_uncalled = pl.col(key).is_not_null() & (pl.col("calls") == 0) & pl.lit(hides_calls)
        return table.with_columns(pl.exclude(key).fill_null(0)).with_columns(
            calls=pl.when(~is_uncalled).then("calls"), gpu_share=share("self_gpu_ns", total(scope.launches))
        )

    by_module = rolled_up("module").join(modules, on="module", how="left").sort("module_id", nulls_last=True)
    return by_module, largest_first(rolled_up("category"), "self_gpu_ns", "self_cpu_ns", ties=("category",))


def _ancestry(modules: pl.DataFrame) -> pl.DataFrame:
    """Each module's id with its own path and each ancestor's; the work outside modules is its own ancestor."""
    parents = dict(modules.select("module", "parent").rows())
    pairs: list[tuple[int | None, str | None]] = [(None, None)]
    for module_id, path in enumerate(parents):
        while path is not None:
            pairs.append((module_id, path))
            path = parents[path]
    return pl.DataFrame(pairs, schema={"module_id": pl.UInt32, "module": pl.String}, orient="row")


def range_table(scope: Scope) -> pl.DataFrame:
    whole_ns = pl.when(pl.col("range").is_null()).then("self_gpu_ns").otherwise("total_gpu_ns")
    table = (
        range_totals(scope)
        .with_columns(total_gpu_ns=whole_ns)
        .group_by("range")
        .agg(
            pl.col("calls", "launches", "self_gpu_ns", "total_gpu_ns").sum(),
            total_cpu_ns=pl.when(pl.col("cpu_ns").count() > 0).then(pl.col("cpu_ns").sum()),
            **{f"{phase}_gpu_ns": in_phase("total_gpu_ns", phase) for phase in MODEL_PHASES},
        )
        .with_columns(
            gpu_step_share=share("total_gpu_ns", scope.device_ns),
            cpu_step_share=share("total_cpu_ns", scope.window.length),
            named=pl.col("range").is_not_null(),
        )
    )
    return largest_first(table, "named", "total_gpu_ns", "total_cpu_ns", ties=("range",))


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


def layer_tables(scope: Scope, place_totals: pl.DataFrame) -> dict[str, pl.DataFrame]:
    linked = scope.linked
    category = (
        pl.col("class").cast(pl.String).alias("category") if layers_go_by_class(scope) else linked.module("category")
    )
    launches = scope.launches.select("layer_id", "phase", "step", "class", "dur", "is_steady", category)
    totals = LAUNCH_TOTALS | _totals_per_step(scope.steps)

    def labelled(table: pl.DataFrame, *order: pl.Expr | str) -> pl.DataFrame:
        return table.sort(_layer_id, *order, nulls_last=True).with_columns(*linked.layer())

    by_phase = {f"{phase}_launches": (pl.col("phase") == phase).sum() for phase in MODEL_PHASES}
    layers = outer_join(
        ["layer_id"],
        linked.layers.with_row_index("layer_id").select("layer_id"),
        launches.group_by("layer_id").agg(**totals, **by_phase),
        place_totals.group_by("layer_id").agg(pl.col("cpu_ns").sum()),
    ).with_columns(pl.exclude("layer_id").fill_null(0))
    phase_order = rank_in("phase", PHASES)
    categories = labelled(launches.group_by("layer_id", "category", "phase").agg(**totals), "category", phase_order)
    depths = linked.layers.group_by("stack", maintain_order=True).agg(divisor=pl.len()).with_row_index()
    profile = (
        categories.group_by("stack", "category", "phase")
        .agg(pl.col("launches_per_step", "gemm_launches_per_step", "gpu_per_step_ns").sum())
        .join(depths, on="stack")
        .with_columns(
            launches_per_layer=pl.col("launches_per_step") / pl.col("divisor"),
            gemm_launches_per_layer=pl.col("gemm_launches_per_step") / pl.col("divisor"),
            gpu_per_layer_ns=pl.col("gpu_per_step_ns") / pl.col("divisor"),
        )
        .sort("index", -pl.col("gpu_per_step_ns").sum().over("stack", "category"), "category", phase_order)
    )
    return {
        "layers": labelled(layers.with_columns(gpu_share=share("gpu_ns", total(launches)))),
        "layer_categories": categories,
        "layer_profile": profile,
        "layer_steps": labelled(launches.group_by("layer_id", "step").agg(**totals), "step"),
    }


def _totals_per_step(steps: int) -> dict[str, pl.Expr]:
    is_steady = pl.col("is_steady")
    return {
        "launches_per_step": is_steady.sum() / steps,
        "gemm_launches_per_step": (is_steady & IS_GEMM).sum() / steps,
        "gpu_per_step_ns": pl.col("dur").filter(is_steady).sum() / steps,
    }
