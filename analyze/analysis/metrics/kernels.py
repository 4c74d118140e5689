"""Time by class, phase, kernel and op."""

import polars as pl

from analyze.analysis.common import (
    IS_KERNEL,
    LAUNCH_TOTALS,
    in_phase,
    known_sum,
    largest_first,
    outer_join,
    rank_in,
    share,
    total,
)
from analyze.analysis.metrics.rates import KNOWN_NS, rate
from analyze.analysis.scope import Scope
from analyze.analysis.sums.ops import op_totals
from analyze.analysis.sums.places import place_totals
from analyze.model.vocabulary import MATRIX_CLASSES, MODEL_PHASES, PHASES

NO_LAUNCH = "(no launch record)"
_MAIN_KERNEL_RATIO = 3  # an op's kernel that is this many times shorter than its longest is only a helper
_dur = pl.col("dur")


def class_table(scope: Scope) -> pl.DataFrame:
    gpu = (
        scope.launches.with_columns(scope.wall_ns)
        .group_by("class")
        .agg(
            pl.col("wall_ns").sum(),
            **LAUNCH_TOTALS,
            kernel_ns=_dur.filter(IS_KERNEL).sum(),
            **{f"{phase}_gpu_ns": in_phase("dur", phase) for phase in MODEL_PHASES},
        )
    )
    cpu = op_totals(scope).drop_nulls("class").group_by("class").agg(pl.col("self_cpu_ns").sum())
    table = outer_join(["class"], gpu, cpu).with_columns(pl.exclude("class", "self_cpu_ns").fill_null(0))
    table = table.with_columns(
        gpu_share=share("gpu_ns", total(table, "gpu_ns")), kernel_share=share("kernel_ns", total(table, "kernel_ns"))
    )
    return largest_first(table, "gpu_ns", "self_cpu_ns", ties=("class",))


def part_table(scope: Scope) -> pl.DataFrame:
    table = scope.launches.group_by("part").agg(**LAUNCH_TOTALS)
    table = table.with_columns(gpu_share=share("gpu_ns", total(table, "gpu_ns")))
    return largest_first(table, "gpu_ns", ties=("part",))


def phase_table(scope: Scope) -> pl.DataFrame:
    gpu = scope.launches.group_by("phase").agg(**LAUNCH_TOTALS)
    cpu = place_totals(scope).group_by("phase").agg(pl.col("cpu_ns").sum())
    table = outer_join(["phase"], gpu, cpu).with_columns(pl.exclude("phase").fill_null(0))
    return table.with_columns(gpu_share=share("gpu_ns", total(table, "gpu_ns"))).sort(rank_in("phase", PHASES))


def kernel_table(scope: Scope) -> pl.DataFrame:
    # An op's FLOPs go to its longest matrix kernel; the others are helpers, such as a split-K reduction.
    launches = scope.launches.select("name", "kernel", "class", "dur", "matrix_op").with_row_index()
    matrix = launches.filter(pl.col("class").is_in(MATRIX_CLASSES)).drop_nulls("matrix_op")
    main = matrix.filter(_dur >= _dur.max().over("matrix_op") / _MAIN_KERNEL_RATIO).join(
        scope.matrix_work.select("matrix_op", "executed"), on="matrix_op"
    )
    flops = main.select("index", flops=pl.col("executed") * share("dur", _dur.sum().over("matrix_op")))
    table = (
        launches.join(flops, on="index", how="left")
        .group_by("name", "class")
        .agg(
            pl.col("kernel").first(),
            known_sum("flops").round(),
            **LAUNCH_TOTALS,
            mean_ns=_dur.mean(),
            max_ns=_dur.max(),
            known_ns=_dur.filter(pl.col("flops").is_not_null()).sum(),
        )
        .with_columns(rate("flops", "known_ns"), gpu_share=share("gpu_ns", total(launches)))
    )
    return largest_first(table, "gpu_ns", ties=("name", "class"))


def op_table(scope: Scope) -> pl.DataFrame:
    return _ops_by(scope, ["op"])


def op_shape_table(scope: Scope) -> pl.DataFrame:
    return _ops_by(scope, ["op", "shapes"])


def _ops_by(scope: Scope, keys: list[str]) -> pl.DataFrame:
    op = pl.when(pl.col("launch_start").is_null()).then(pl.lit(NO_LAUNCH)).otherwise("op")

    def summed(frame: pl.DataFrame, *values: pl.Expr) -> pl.DataFrame:
        return frame.with_columns(scope.shapes()).group_by(keys).agg(values)

    host = summed(op_totals(scope), pl.col("calls", "self_cpu_ns", "total_cpu_ns", "total_gpu_ns").sum())
    gpu = summed(
        scope.launches.select("inputs_id", "dur", op=op), _dur.sum().alias("self_gpu_ns"), pl.len().alias("launches")
    )
    table = (
        outer_join(keys, host, gpu, summed(scope.matrix_work, known_sum("flops"), KNOWN_NS))
        .with_columns(pl.col("self_gpu_ns", "launches").fill_null(0))
        .with_columns(
            rate("flops", "known_ns"),
            total_gpu_ns=pl.coalesce("total_gpu_ns", "self_gpu_ns"),
            gpu_share=share("self_gpu_ns", total(scope.launches)),
        )
    )
    return largest_first(table, "self_gpu_ns", "self_cpu_ns", ties=tuple(keys))


def launch_table(scope: Scope) -> pl.DataFrame:
    linked = scope.linked
    return scope.launches.with_columns(
        linked.module(),
        linked.module("category"),
        scope.shapes(),
        *linked.layer(),
        device_id="device",
        dur_ns="dur",
        start_ns=pl.col("start") - scope.origin,
        launch_ns=pl.col("launch_start") - scope.origin,
    )
