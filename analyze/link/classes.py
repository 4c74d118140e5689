"""Give work its class and purpose, which depend on the launching op as well as on the kernel's name."""

import polars as pl

from analyze.model.layout import Layout
from analyze.model.linked import LAUNCHES
from analyze.names.purposes import part_of, purpose_of
from analyze.names.rules import ClassRule, classify
from analyze.names.serving import writes_cache

_LABELS = LAUNCHES.only("class", "purpose", "part", "is_cache_op")
_OP_CLASS = LAUNCHES.only("class")
_OP_LABELS = Layout(_OP_CLASS, LAUNCHES.only("purpose"))


def with_labels(launches: pl.DataFrame, rules: list[ClassRule]) -> pl.DataFrame:
    """Adds the columns of `_LABELS`. Launches need `op`, `outer_op`, `phase`, `has_reference` and `collective_call`."""
    is_own_op = ~pl.col("graph") | pl.col("has_reference")  # the op around a graph's launch did not make its kernels
    keys = {
        "own_op": pl.when(is_own_op).then("op"),
        "own_outer_op": pl.when(is_own_op).then("outer_op"),
        "in_optimizer": pl.col("phase").eq_missing("optimizer"),
        "is_collective_copy": pl.col("direction").eq_missing("peer") & pl.col("collective_call").is_not_null(),
    }
    described = launches.select("name_id", "kind", **keys)
    distinct = launches.select("name", "kernel").hstack(described).unique(described.columns)

    rows = []
    for name, kernel, _, kind, op, outer_op, in_optimizer, is_collective_copy in distinct.rows():
        copy_class = "communication" if is_collective_copy else "memory"
        work_class = classify(op, name, in_optimizer, rules) if kind == "kernel" else copy_class
        purpose, part = purpose_of(work_class, op, outer_op, kernel), part_of(work_class, op, outer_op, name)
        rows.append((work_class, purpose, part, bool(op and writes_cache(op))))
    labels = distinct.hstack(_LABELS.from_rows(rows)).drop("name", "kernel")
    labels = described.join(labels, on=described.columns, nulls_equal=True, maintain_order="left")
    return launches.hstack(_LABELS.select(labels)).with_columns(
        precision=pl.when(pl.col("class").is_in(["gemm", "convolution"])).then("precision")
    )


def op_classes(ops: pl.DataFrame, names: pl.Series, rules: list[ClassRule]) -> pl.Series:
    """With no GPU there are no kernels to class, so ops are."""
    distinct = ops.select("name_id").unique()
    classes = _OP_CLASS.from_rows([classify(op, "", False, rules)] for op in names.gather(distinct["name_id"]))
    return ops.select("name_id").join(distinct.hstack(classes), on="name_id", maintain_order="left")["class"]


def with_op_labels(work: pl.DataFrame, rules: list[ClassRule]) -> pl.DataFrame:
    """Adds class and purpose to work on the CPU, from its `op` and `outer_op`."""
    distinct = work.select("op", "outer_op").unique()
    rows = []
    for op, outer_op in distinct.rows():
        work_class = classify(op, "", False, rules)
        rows.append((work_class, purpose_of(work_class, op, outer_op, "")))
    return work.join(distinct.hstack(_OP_LABELS.from_rows(rows)), on=distinct.columns, maintain_order="left")
