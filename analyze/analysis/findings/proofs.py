"""Which rows and columns of the report show a finding's evidence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from analyze.analysis.scope import Scope
from analyze.report.model import Pointer, Table


@dataclass(frozen=True)
class Proof:
    table: str
    columns: tuple[str, ...]  # those that decide it
    rows: pl.Expr | None = None  # None for all
    launches: int | None = None  # those that the finding is about, where the rows count others of their kind too


ON_HOST = Proof("critical_totals", ("per_step_us", "unprofiled_us", "off_path_us"), pl.col("side") == "host")


def among(rows: pl.DataFrame, *keys: str) -> pl.Expr:
    """Whether a row of a table has the keys of any of these. A null key equals a null key."""
    key = pl.concat_str((pl.col(name).cast(pl.String).fill_null("") for name in keys), separator="\x00")
    return key.is_in(rows.select(keys).unique().select(key).to_series().implode())


def in_kernels(launches: pl.DataFrame) -> Proof:
    rows = among(launches, "name", "class")
    return Proof("kernels", ("launches", "gpu_us", "mean_us", "tflops"), rows, launches.height)


def in_ops(scope: Scope, launches: pl.DataFrame) -> Proof:
    """By op and shapes, or by kernel if some have no op, as in a replayed graph."""
    if launches["op"].has_nulls():
        return in_kernels(launches)
    called = launches.select("op", "inputs_id").unique().with_columns(scope.shapes())
    return Proof("op_shapes", ("launches", "self_gpu_us", "tflops"), among(called, "op", "shapes"), launches.height)


def in_host_ops(scope: Scope, spans: pl.DataFrame) -> Proof:
    """The ops that these spans of the host are."""
    ops = scope.linked.ops.join(spans, on=["thread", "start", "end"], how="semi")
    names = scope.linked.labels.gather(ops["name_id"].unique())
    return Proof("ops", ("calls", "self_cpu_us"), pl.col("op").is_in(names.implode()))


def in_idle(*causes: str) -> Proof:
    return Proof("idle_sources", ("idle_us", "occurrences"), pl.col("cause").is_in(causes))


def in_path(*activities: str) -> Proof:
    rows = (pl.col("side") == "host") & pl.col("activity").is_in(activities)
    return Proof("critical_totals", ("per_step_us", "off_path_us"), rows)


def in_syncs(syncs: pl.DataFrame) -> Proof:
    return Proof("blocked", ("calls", "blocked_us"), among(syncs.rename({"what": "call"}), "call", "op", "line"))


def in_iterations(iterations: pl.DataFrame, *columns: str) -> Proof:
    return Proof("iterations", columns, among(iterations, "iteration"))


def pointer(proofs: Sequence[Proof], whole: Mapping[str, Table], steady: Mapping[str, Table]) -> Pointer | None:
    """To the first of these that has any rows in the steps."""
    for proof in proofs:
        table = whole[proof.table]
        of_steps = steady.get(proof.table, table)
        if in_steps := _places(of_steps, proof.rows):
            counted = of_steps.frame["launches"].gather(in_steps).sum() if proof.launches else 0
            share = proof.launches / float(counted) if proof.launches and counted else 1.0
            return Pointer(proof.table, list(proof.columns), _places(table, proof.rows), in_steps, share)
    return None


def _places(table: Table, rows: pl.Expr | None) -> list[int]:
    if rows is None or table.frame.is_empty():
        return list(range(table.frame.height))
    return table.frame.select(rows.arg_true()).to_series().to_list()
