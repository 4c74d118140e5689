"""Time and launches by module, category and range."""

from collections import Counter

import polars as pl

from analyze.analysis.common import LAUNCH_TOTALS, in_phase, largest_first, outer_join, share, total
from analyze.analysis.metrics.memory import peak_bytes_by
from analyze.analysis.scope import Scope
from analyze.analysis.sums.places import place_totals
from analyze.analysis.sums.ranges import range_totals
from analyze.model.vocabulary import MODEL_PHASES


def module_table(scope: Scope) -> pl.DataFrame:
    modules = scope.linked.modules.with_row_index("module_id")
    table = _rolled_up(scope, "module").join(modules, on="module", how="left").sort("module_id", nulls_last=True)
    return table.hstack(_at_memory_peak(scope, table["module"]))


def _at_memory_peak(scope: Scope, paths: pl.Series) -> pl.DataFrame:
    """A parameter's module can lack a range, and then counts toward the nearest one above it that has one."""
    schema = {"self_at_peak_bytes": pl.Int64, "at_peak_bytes": pl.Int64}
    if (held := peak_bytes_by(scope, "module")) is None:
        return pl.DataFrame(schema=schema).clear(len(paths))
    parents = dict(scope.linked.modules.select("module", "parent").rows())
    own, whole = Counter[str | None](), Counter[str | None]()
    for path, size in held.rows():
        while path and path not in parents:
            path = path.rpartition(".")[0] or None
        own[path] += size
        whole[path] += size
        while path := parents.get(path):
            whole[path] += size
    return pl.DataFrame([(own[path], whole[path]) for path in paths], schema, orient="row")


def category_table(scope: Scope) -> pl.DataFrame:
    return largest_first(_rolled_up(scope, "category"), "self_gpu_ns", "self_cpu_ns", ties=("category",))


def _rolled_up(scope: Scope, key: str) -> pl.DataFrame:
    linked, keys = scope.linked, ["module_id", "phase"]
    own = outer_join(
        keys,
        scope.launches.group_by(keys).agg(**LAUNCH_TOTALS),
        place_totals(scope).group_by(keys).agg(pl.col("calls", "cpu_ns").sum()),
    ).with_columns(pl.exclude(keys).fill_null(0))
    members = ancestry(linked.modules).join(linked.modules.drop("parent"), on="module", how="left")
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
    hides_calls = linked.reference_ops.height > 0 or linked.module_calls["is_compiled"].any()
    is_uncalled = pl.col(key).is_not_null() & (pl.col("calls") == 0) & pl.lit(hides_calls)
    return table.with_columns(pl.exclude(key).fill_null(0)).with_columns(
        calls=pl.when(~is_uncalled).then("calls"), gpu_share=share("self_gpu_ns", total(scope.launches))
    )


def ancestry(modules: pl.DataFrame) -> pl.DataFrame:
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
