"""The FLOPs and bytes of the work that a linked trace ran."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated

import numpy as np
import polars as pl
from msgspec import Struct
from msgspec.structs import replace

from analyze.costs.functions import forward_ops, settled
from analyze.costs.hardware import device_in_use, identify
from analyze.costs.ops import MATRIX_COSTS, Formulas, counted_ops, with_costs
from analyze.costs.registry import formula_for
from analyze.costs.speeds import with_tf32_templates, without_refuted_counts
from analyze.costs.traffic import TrafficFormula
from analyze.model import linked as tables
from analyze.model.forest import Forest
from analyze.model.indices import Index, as_index, exists, no_rows, nullable, take, total_by
from analyze.model.inputs import Inputs
from analyze.model.layout import ID, LARGEST, TIME, Layout, look_up
from analyze.model.linked import Linked
from analyze.model.named import CLASS
from analyze.names.arithmetic import MisfitError
from analyze.names.rules import ClassRule, costing_rule

OwnRules = Sequence[ClassRule]  # the user's, which later stages hand on unread

MATRIX_WORK = Layout(
    tables.LAUNCHES.only("op", "inputs_id", "step", "phase"),
    MATRIX_COSTS.only("class", "flops", "flops_low", "flops_high", "executed", "bytes", "aligned", "masked", "misfit"),
    MATRIX_COSTS.only("rows", "stored"),
    matrix_op=(ID, "the op, in `Linked.ops`; ids beyond those are in `Linked.reference_ops`"),
    precision=(pl.String, "the arithmetic that it ran in"),
    gpu_ns=(TIME, "the time of the launches that run its FLOPs; null on the CPU"),
    cpu_ns=(TIME, "its time on the host"),
)
_TRAFFIC = Layout(
    MATRIX_COSTS.only("misfit"),
    bytes=(pl.Int64, "an estimate of what it read and wrote; null only for a misfit"),
    is_generated=(pl.Boolean, "it is a kernel of Inductor's, which may touch only some of each buffer"),
)
STREAMING_WORK = Layout(
    tables.LAUNCHES.only("op", "inputs_id", "step", "class"),
    MATRIX_WORK.only("gpu_ns"),
    _TRAFFIC,
)


class Work(Struct, frozen=True, eq=False):
    matrix_op: pl.Series  # for each launch, the op whose FLOPs it runs
    matrix: Annotated[pl.DataFrame, MATRIX_WORK]  # each GEMM, convolution or attention op that ran
    streaming: Annotated[pl.DataFrame, STREAMING_WORK]  # each other op whose bytes are known


def cost_work(linked: Linked, ops: Forest, rules: OwnRules = ()) -> Work:
    """Replayed kernels cost what their ops in a reference trace do. In `matrix_op`, those follow the trace's own."""
    own = _work_of(linked, ops, rules)
    if linked.reference_ops.is_empty():
        return own
    launches = linked.launches.with_columns(
        pl.when("has_reference").then("inputs_id"), op_id="reference_op_id", graph=~pl.col("has_reference")
    )
    reference = replace(linked, ops=linked.reference_ops, launches=launches)
    replayed = _work_of(reference, Forest(reference.ops), rules)
    first_id = linked.ops.height
    return replace(
        own,
        matrix_op=(replayed.matrix_op + first_id).zip_with(linked.launches["has_reference"], own.matrix_op),
        matrix=pl.concat([own.matrix, replayed.matrix.with_columns(pl.col("matrix_op") + first_id)]),
        streaming=pl.concat([own.streaming, replayed.streaming]),
    )


def _work_of(linked: Linked, ops: Forest, rules: OwnRules) -> Work:
    formulas = Formulas(ops, linked.names, linked.inputs, rules)
    counted = counted_ops(ops, formulas)
    within = linked.launches.with_columns(matrix_op=nullable(take(counted, as_index(linked.launches["op_id"]))))
    launches = _without_other_work(within, linked, formulas)
    ran = _ran_on_gpu(launches) if launches.height else _ran_on_cpu(ops, counted)
    matrix = _matrix_work(linked, _with_sparse_ops(ran, ops), within, formulas)
    return Work(launches["matrix_op"], matrix, _streaming_work(linked, launches, rules))


def _without_other_work(launches: pl.DataFrame, linked: Linked, formulas: Formulas) -> pl.DataFrame:
    """A library's op may also normalise, cast or communicate. Those launches do not run its FLOPs."""
    name_ids = np.flatnonzero(formulas.names_where(lambda formula: formula.does_more)).tolist()
    if not name_ids:
        return launches
    classes = {name_id: formulas[name_id].work_class for name_id in name_ids}
    wanted = look_up(linked.ops["name_id"], "matrix_op").replace_strict(classes, default=None, return_dtype=CLASS)
    return launches.with_columns(pl.when(wanted.is_null() | (wanted == pl.col("class"))).then("matrix_op"))


def _ran_on_gpu(launches: pl.DataFrame) -> pl.DataFrame:
    """An op that launched nothing did no work."""
    return (
        launches["matrix_op", "dur", "precision", "is_sparse_kernel"]
        .drop_nulls("matrix_op")
        .group_by("matrix_op")
        .agg(
            gpu_ns=pl.col("dur").sum(),
            kernel_precision=pl.col("precision").drop_nulls().first(),
            is_sparse=pl.col("is_sparse_kernel").any(),
        )
        .sort("matrix_op")
    )


def _ran_on_cpu(ops: Forest, counted: Index) -> pl.DataFrame:
    """A checkpoint's rerun stops inside its last op, which on the CPU shows only in that it called nothing."""
    rows = np.flatnonzero(counted == np.arange(len(ops)))
    children = total_by(ops.parent, (~ops.mask("is_detach")).astype(np.int64), len(ops))
    reruns = rows[ops.spans["phase"].gather(rows).eq_missing("recompute").to_numpy()]
    last_in_node = no_rows(len(ops))
    np.maximum.at(last_in_node, as_index(ops.spans["node_id"].gather(reruns)), reruns)
    interrupted = reruns[(children[reruns] == 0) & np.isin(reruns, last_in_node)]
    return pl.DataFrame({"matrix_op": nullable(np.setdiff1d(rows, interrupted))}).with_columns(
        gpu_ns=pl.lit(None, TIME), kernel_precision=pl.lit(None, pl.String), is_sparse=False
    )


def _with_sparse_ops(ran: pl.DataFrame, ops: Forest) -> pl.DataFrame:
    """A sparse operand is recorded with its dense shape. Only a kernel's name, or an op in or around it, shows it."""
    is_sparse = ops.mask("is_sparse")
    if not is_sparse.any():
        return ran
    is_near = exists(ops.nearest(is_sparse)) | (ops.inclusive(is_sparse.astype(np.int64)) > 0)
    return ran.with_columns(is_sparse=pl.col("is_sparse") | pl.Series(is_near[ran["matrix_op"].to_numpy()]))


def _matrix_work(linked: Linked, ran: pl.DataFrame, launches: pl.DataFrame, formulas: Formulas) -> pl.DataFrame:
    ops = linked.ops.select("name_id", "inputs_id", "compiled_id", "step", "phase", "start", "end")[ran["matrix_op"]]
    work = _costed(linked, ran.hstack(ops), launches, formulas)
    dtype, by_kernel = pl.col("dtype"), pl.col("kernel_precision")
    is_tf32 = (dtype == "fp32") & (by_kernel == "tf32")  # only the kernel's name shows it
    work = work.with_columns(
        pl.when(~pl.col("is_sparse")).then(
            pl.col("flops", "flops_low", "flops_high", "executed", "bytes", "aligned", "stored")
        ),
        op=linked.name(),
        cpu_ns=pl.col("end") - pl.col("start"),
        precision=pl.when(is_tf32).then(by_kernel).otherwise(pl.coalesce(dtype, by_kernel)),
    )
    is_generated = formulas.names_where(lambda formula: formula.is_generated)
    if launches.height and (is_generated.any() or work["executed"].count() < work["flops"].count()):
        hardware = identify(device_in_use(linked.header.devices, launches["device"].unique().to_list()))
        work = work.with_columns(is_generated=look_up(pl.Series(is_generated), "name_id"))
        work = without_refuted_counts(with_tf32_templates(work, hardware), hardware)
    return MATRIX_WORK.select(work)


def _costed(linked: Linked, work: pl.DataFrame, launches: pl.DataFrame, formulas: Formulas) -> pl.DataFrame:
    is_function = formulas.names_where(lambda formula: formula.is_function)
    if not is_function.any():
        return with_costs(work, formulas, linked.compiled_kernels)
    is_forward = formulas.names_where(lambda formula: formula.is_function and not formula.backward)
    work = work.with_columns(
        is_function=look_up(pl.Series(is_function), "name_id"),
        origin=forward_ops(linked, as_index(work["matrix_op"]), is_forward),
    ).with_columns(
        forward_op=pl.when(look_up(pl.Series(is_forward), "name_id"))
        .then("matrix_op")
        .when("is_function")
        .then("origin")
    )
    inputs_id = pl.when("is_function").then(look_up(linked.ops["inputs_id"], "forward_op")).otherwise("inputs_id")
    costed = with_costs(work.with_columns(inputs_id=inputs_id), formulas, linked.compiled_kernels)
    made = launches.select("matrix_op", "class", "is_helper_kernel", "exchange_id")
    return settled(costed, made.drop_nulls("matrix_op"), linked).with_columns(work["inputs_id"])


def _streaming_work(linked: Linked, launches: pl.DataFrame, rules: OwnRules) -> pl.DataFrame:
    in_device_memory = pl.col("direction").is_null() | (pl.col("direction") == "within_device")
    has_own_inputs = pl.col("matrix_op").is_null() & ~pl.col("graph")
    if not any(rule.bytes for rule in rules):  # a user's formula must say so if it finds no shapes
        has_own_inputs &= pl.col("inputs_id").is_not_null()
    work = (
        launches["op_id", "op", "inputs_id", "step", "class", "dur", "direction", "matrix_op", "graph"]
        .filter(has_own_inputs & in_device_memory & pl.col("op_id").is_not_null())
        .group_by("op_id")
        .agg(pl.col("op", "inputs_id", "step").first(), pl.col("class").last(), gpu_ns=pl.col("dur").sum())
    )
    stated = pl.lit(None, pl.Float64)
    if linked.compiled_kernels["bytes"].count():
        stated = pl.lit(linked.compiled_kernels["bytes"]).gather(look_up(linked.ops["compiled_id"], "op_id"))
    described = work.select("op", "class", "inputs_id", stated=stated)
    traffic = _TRAFFIC.for_rows(described, partial(_traffic, rules, linked.inputs))
    is_known = pl.col("bytes").is_not_null() | pl.col("misfit").is_not_null()
    return STREAMING_WORK.select(work.hstack(traffic).filter(is_known))


def _traffic(
    rules: OwnRules, inputs: pl.Series, op: str, work_class: str, inputs_id: int | None, stated: float | None
) -> tuple[str | None, int | None, bool]:
    """A row of `_TRAFFIC`. `stated` is Inductor's own estimate, which knows of slices."""
    arguments = Inputs.at(inputs, inputs_id)
    if (rule := costing_rule(op, rules)) and rule.bytes and not rule.flops:
        try:
            return None, rule.bytes.of(arguments), False
        except MisfitError as error:
            return str(error), None, False
    if stated:
        return None, round(stated) if stated < LARGEST else None, True
    formula = formula_for(op, work_class)
    if not isinstance(formula, TrafficFormula):
        return None, None, False
    moved = formula.bytes_moved(arguments)
    return None, moved if moved and moved < LARGEST else None, formula.is_generated
