"""Give work its class and purpose, which depend on the launching op as well as on the kernel's name."""

import polars as pl

from analyze.model.linked import LAUNCHES
from analyze.names.purposes import part_of, purpose_of
from analyze.names.rules import ClassRule, classify
from analyze.names.serving import writes_cache

Op = str | None
_LABELS = LAUNCHES.only("class", "purpose", "part", "is_cache_op")
_OP_CLASS = LAUNCHES.only("class")
_OP_LABELS = LAUNCHES.only("class", "purpose")


def with_labels(launches: pl.DataFrame, rules: list[ClassRule]) -> pl.DataFrame:
    """Adds the columns of `_LABELS`. Launches need `op`, `outer_op`, `phase`, `has_reference` and `collective_call`."""
    is_own_op = ~pl.col("graph") | pl.col("has_reference")  # the op around a graph's launch did not make its kernels
    described = launches.select(
        "name_id",
        "name",
        "kernel",
        "kind",
        op=pl.when(is_own_op).then("op"),
        outer_op=pl.when(is_own_op).then("outer_op"),
        in_optimizer=pl.col("phase").eq_missing("optimizer"),
        is_collective_copy=pl.col("direction").eq_missing("peer") & pl.col("collective_call").is_not_null(),
    )

    def labels(
        _: int, name: str, kernel: str, kind: str, op: Op, outer_op: Op, in_optimizer: bool, is_collective_copy: bool
    ) -> tuple[str, str | None, str, bool]:
        copy_class = "communication" if is_collective_copy else "memory"
        work_class = classify(op, name, in_optimizer, rules) if kind == "kernel" else copy_class
        purpose, part = purpose_of(work_class, op, outer_op, kernel), part_of(work_class, op, outer_op, name)
        return work_class, purpose, part, bool(op and writes_cache(op))

    keys = [column for column in described.columns if column not in ("name", "kernel")]  # ids are quicker to compare
    return launches.hstack(_LABELS.for_rows(described, labels, *keys)).with_columns(
        precision=pl.when(pl.col("class").is_in(["gemm", "convolution"])).then("precision")
    )


def op_classes(ops: pl.DataFrame, names: pl.Series, rules: list[ClassRule]) -> pl.Series:
    """With no GPU there are no kernels to class, so ops are."""
    return _OP_CLASS.for_rows(ops.select("name_id"), lambda name: [classify(names[name], "", False, rules)])["class"]


def with_op_labels(work: pl.DataFrame, rules: list[ClassRule]) -> pl.DataFrame:
    """Adds class and purpose to work on the CPU, from its `op` and `outer_op`."""

    def labels(op: str, outer_op: str) -> tuple[str, str | None]:
        work_class = classify(op, "", False, rules)
        return work_class, purpose_of(work_class, op, outer_op, "")

    return work.hstack(_OP_LABELS.for_rows(work.select("op", "outer_op"), labels))
