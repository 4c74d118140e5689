"""Which rows and columns of the report show a finding's evidence."""

from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from analyze.analysis.scope import Scope
from analyze.analysis.tables import table
from analyze.report.model import Pointer
from analyze.report.schema import schemas


class Proof(NamedTuple):
    table: str
    columns: tuple[str, ...]  # those that decide it
    rows: pl.Expr | None = None  # None for all
    launches: int | None = None  # those that the finding is about, where the rows count others of their kind too


ON_HOST = Proof("critical_path", ("per_step_us", "unprofiled_us", "off_path_us"), pl.col("side") == "host")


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
    return Proof("critical_path", ("per_step_us", "off_path_us"), rows)


def in_syncs(syncs: pl.DataFrame) -> Proof:
    return Proof("blocked", ("calls", "blocked_us"), among(syncs.rename({"what": "call"}), "call", "op", "line"))


def in_iterations(iterations: pl.DataFrame, *columns: str) -> Proof:
    return Proof("iterations", columns, among(iterations, "iteration"))


def first_shown(scope: Scope, proofs: Sequence[Proof]) -> Proof | None:
    """The first of these that has any rows in the steps."""
    return next((proof for proof in proofs if _places(scope.steady, proof)), None)


def pointer(scope: Scope, proof: Proof) -> Pointer:
    in_steps = _places(scope.steady, proof)
    counted = table(scope.steady, proof.table)["launches"].gather(in_steps).sum() if proof.launches else 0
    share = proof.launches / float(counted) if proof.launches and counted else 1.0
    return Pointer(proof.table, list(proof.columns), _places(scope.whole, proof), in_steps, share)


def _places(scope: Scope, proof: Proof) -> list[int]:
    frame = table(scope if schemas("trace")[proof.table].has_totals else scope.whole, proof.table)
    if proof.rows is None or frame.is_empty():
        return list(range(frame.height))
    return frame.select(proof.rows.arg_true()).to_series().to_list()
