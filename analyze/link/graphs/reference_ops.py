"""A copy of a reference's ops for each replay, so that FLOPs and bytes are counted as for any other op."""

import numpy as np
import polars as pl
from msgspec.structs import replace

from analyze.link.context import outer_ops
from analyze.model.forest import Forest
from analyze.model.indices import as_index, pick, take
from analyze.model.layout import ID, TIME, look_up
from analyze.model.linked import OPS, Linked
from analyze.model.named import NamedTrace

_LINKS = ("parent_id", "node_id", "origin_id")
_KEY = ["launch", "op_id"]  # the replay, and the op in the reference
_OF_REFERENCE_ALONE = ("collective_id", "module_id", "layer_id", "module_call_id", "frame_id")


class ReferenceOps:
    """Collects the ops of several references, and widens the trace's tables that they point into."""

    def __init__(self, trace: NamedTrace) -> None:
        self.trace = trace
        self._count = 0
        self._tables = [OPS.from_rows([]).drop("step").with_columns(launch=pl.lit(None, ID))]

    def add(self, reference: Linked, pairs: pl.DataFrame) -> list[pl.Series]:
        """`pairs` has each `op_id` in the reference. Returns its `reference_op_id`, `inputs_id` and `outer_op`."""
        copies = _with_ancestors(reference, pairs.select(*_KEY, "has_shapes").drop_nulls().unique())
        first_id, self._count = self._count, self._count + copies.height
        ids = copies.select(_KEY).with_row_index("new_id", offset=first_id)

        def renumbered(table: pl.DataFrame, column: str) -> pl.Series:
            keys = table.select("launch", op_id=column)
            return keys.join(ids, on=_KEY, how="left", maintain_order="left")["new_id"].alias(column)

        ops = reference.ops[copies["op_id"]].with_columns(copies["launch"])
        names, name_ids = _widened(self.trace.names, reference.names, ops["name_id"])
        inputs, inputs_ids = _widened(self.trace.inputs, reference.inputs, ops["inputs_id"])
        ops = ops.with_columns(
            *(renumbered(ops, column) for column in ("op_id", *_LINKS)),
            *(pl.lit(None, ID).alias(column) for column in _OF_REFERENCE_ALONE),
            pl.when(copies["has_shapes"]).then(pl.col("compiled_id") + self.trace.compiled_kernels.height).name.keep(),
            name_id=name_ids,
            inputs_id=pl.when(copies["has_shapes"]).then(inputs_ids),
            start=pl.lit(0, TIME),  # they take no time on the host
            end=pl.lit(0, TIME),
        )
        kernels = pl.concat([self.trace.compiled_kernels, reference.compiled_kernels])
        self.trace = replace(self.trace, names=names, inputs=inputs, compiled_kernels=kernels)
        self._tables.append(ops.drop("step"))
        reference_op_id = renumbered(pairs, "op_id").alias("reference_op_id")
        inputs_id = ops["inputs_id"].gather(reference_op_id - first_id)
        return [reference_op_id, inputs_id, _outer_op_names(reference, pairs["op_id"])]

    def table(self) -> pl.DataFrame:
        return pl.concat(self._tables)


def _with_ancestors(reference: Linked, launching: pl.DataFrame) -> pl.DataFrame:
    """Also the forward op of each backward node. The compiler's wrappers stay out, as a replay has its own."""
    is_wrapper = look_up(reference.ops["name_id"], "op_id").is_in(reference.compiler_spans["name_id"].implode())
    ops = level = launching
    while level.height:
        level = level.with_columns(op_id=look_up(reference.ops["parent_id"], "op_id")).drop_nulls()
        level = level.filter(~is_wrapper).unique().join(ops, on=_KEY, how="anti")
        ops = pl.concat([ops, level])
    origins = ops.with_columns(op_id=look_up(reference.ops["origin_id"], "op_id")).drop_nulls()
    return pl.concat([ops, origins]).unique().sort(_KEY)


def _outer_op_names(reference: Linked, op_ids: pl.Series) -> pl.Series:
    outer = take(outer_ops(Forest(reference.ops)), as_index(op_ids))
    return reference.names[pick(reference.ops["name_id"], outer)].alias("outer_op")


def _widened(own: pl.Series, other: pl.Series, ids: pl.Series) -> tuple[pl.Series, pl.Series]:
    """`own` with the values that `ids` point to in `other`, and those ids in terms of it."""
    used = other.gather(np.unique(ids.drop_nulls().to_numpy()))
    wider = pl.concat([own, used.filter(~used.is_in(own.implode()))])
    places = pl.DataFrame({"value": wider}).with_row_index()
    return wider, other[ids].to_frame("value").join(places, on="value", how="left", maintain_order="left")["index"]
