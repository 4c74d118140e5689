"""The table that edits work on: a row for each kernel of the replayed steps, and one for each that an edit adds."""

from collections.abc import Callable
from enum import IntEnum, auto
from typing import NamedTuple

import polars as pl

from analyze.analysis.common import IS_COMMUNICATION
from analyze.analysis.forecast.speeds import IS_MISALIGNED
from analyze.analysis.memory.weights import weights_of
from analyze.analysis.metrics.limits import launch_limits
from analyze.analysis.metrics.utilization import utilization
from analyze.analysis.replay.work import StepWork
from analyze.analysis.scope import Scope, once
from analyze.model import linked
from analyze.model.indices import Floats, Index, as_index, nullable, take
from analyze.model.inputs import Inputs
from analyze.model.layout import ID, Layout, look_up
from analyze.model.named import CLASS
from analyze.model.vocabulary import HOST_COPIES, MATRIX_CLASSES, MODEL_PHASES

KERNELS = Layout(
    linked.LAUNCHES.only("kind", "class", "phase", "op", "inputs_id", "kernel", "purpose", "graph", "is_thin_kernel"),
    launch=(pl.UInt32, "its row in `Scope.launches`; for one that is added, that of the kernel beside it"),
    ns=(pl.Float64, "its time"),
    launches=(pl.Float64, "how often it is launched: 1 as traced, and less once it is fused with others"),
    host_ns=(pl.Float64, "the host's work to launch it, without the profiler"),
    call=(ID, "the op that the model's code called, in `Linked.ops`; in backward, the one whose gradient it computes"),
    precision=(pl.String, "the arithmetic of matrix work"),
    op_share=(pl.Float64, "its part of its matrix op; null for other work"),
    executed=(pl.Float64, "its part of that op's FLOPs"),
    moved=(pl.Float64, "the bytes that it reads and writes"),
    stored=(pl.Float64, "those of them that are a weight, in forward"),
    in_model=(pl.Boolean, "it is work of forward or backward, and no copy from or to the host"),
    is_eager=(pl.Boolean, "it is a kernel of one of torch's own ops, outside compiled code and any known cause"),
    is_vectorized=(pl.Boolean, "an elementwise kernel on contiguous tensors, which only the bandwidth limits"),
    is_misaligned=(pl.Boolean, "a GEMM that odd dimensions slow"),
    is_of_weights=(pl.Boolean, "it takes as long for any batch, as a weight's cast and the update do"),
    stores_gradient=(pl.Boolean, "it adds a gradient to its parameter, which no compiled graph does"),
    is_on_device=(pl.Boolean, "it is no communication, and no copy over the host's link"),
    is_compiled=(pl.Boolean, "it is launched by compiled code"),
)
NS, LAUNCHES, HOST_NS, MOVED, CLASS_OF = map(pl.col, ("ns", "launches", "host_ns", "moved", "class"))
IS_MATRIX = pl.col("op_share").is_not_null() | CLASS_OF.is_in(MATRIX_CLASSES)


class EditOrder(IntEnum):
    """The order of edits. Each needs to know what those before it leave."""

    PRECISION = auto()
    PADDING = auto()
    ATTENTION = auto()
    LAYOUT = auto()
    COMPILER = auto()
    BETTER_KERNELS = auto()
    BATCH = auto()
    DEVICE = auto()
    GRAPHS = auto()
    LIMIT = auto()


class Edit(NamedTuple):
    order: EditOrder
    name: str  # two of one name are the same, and are made once
    apply: Callable[[pl.DataFrame], pl.DataFrame]
    gpu_range: float  # the kernels that it changes can be this many times shorter or longer than it says
    host_range: float = 1  # the same for the host's time


def changed(table: pl.DataFrame, chosen: pl.Expr | pl.Series, **values: pl.Expr | float | bool) -> pl.DataFrame:
    """With these values in the chosen rows."""
    return table.with_columns(
        pl.when(chosen).then(value).otherwise(name).cast(table.schema[name]).alias(name)
        for name, value in values.items()
    )


def among(launches: pl.DataFrame) -> pl.Expr:
    """The rows of these launches, with what has been added beside them."""
    return pl.col("launch").is_in(launches["launch"].implode())


def usual_host_ns(table: pl.DataFrame) -> float:
    """For one launch of the model, on this host and through this job's Python."""
    host_ns, launches = table.filter("in_model").select(HOST_NS.sum(), LAUNCHES.sum()).row(0)
    return host_ns / launches if launches else 0.0


def with_copies(table: pl.DataFrame, beside: pl.DataFrame) -> pl.DataFrame:
    """Adds a copying kernel for each row of `beside`, which has its `ns`, `host_ns`, `moved` and `is_of_weights`."""
    copies = beside.select("launch", "phase", "call", "ns", "host_ns", "moved", "is_of_weights").with_columns(
        pl.lit("memory", CLASS).alias("class"),
        *(pl.lit(True).alias(flag) for flag in ("in_model", "is_eager", "is_on_device")),
        launches=1.0,
        op=pl.lit("aten::copy_"),
    )
    joined = pl.concat([table, copies], how="diagonal")
    return joined.with_columns(pl.col(pl.Boolean).fill_null(False)).sort("launch", maintain_order=True)


def traced_kernels(work: StepWork, rows: Index, host_ns: Floats) -> pl.DataFrame:
    """Of these rows of `Scope.launches`."""
    scope, ops, dur = work.scope, work.scope.linked.ops, pl.col("dur")
    launches = work.all_launches[rows].with_columns(
        launch_limits(scope)["moved"].gather(rows),
        host_ns=host_ns,
        is_claimed=work.is_claimed[rows],
    )
    of_op = {"op_ns": "gpu_ns", "op_precision": "precision"}
    matrix = utilization(scope).work.select("matrix_op", "executed", "stored", "aligned", "peak_tflops", **of_op)
    launches = launches.join(matrix, on="matrix_op", how="left", maintain_order="left")
    op_share, phase = dur / pl.col("op_ns").clip(1), pl.col("phase")
    is_on_device = ~IS_COMMUNICATION & ~pl.col("direction").is_in([*HOST_COPIES, "peer"]).fill_null(False)
    node = look_up(ops["node_id"], "op_id")
    made_by = pl.when(phase == "backward").then(pl.lit(ops["origin_id"]).gather(node)).otherwise("op_id")
    is_aten = look_up(ops["is_aten"], "op_id").fill_null(True) | pl.col("graph")
    launches = launches.with_columns(
        ns=dur.cast(pl.Float64),
        launches=1.0,
        call=outermost_calls(scope, launches.select(made_by).to_series()),
        op_share=op_share,
        executed=pl.col("executed") * op_share,
        stored=pl.when(phase != "backward").then(pl.col("stored") * op_share),
        in_model=phase.is_in(MODEL_PHASES).fill_null(pl.col("class") != "optimizer") & is_on_device,
        is_eager=is_aten & ~pl.col("is_compiled") & ~pl.col("is_claimed"),
        is_vectorized="is_vectorized_kernel",
        is_of_weights=_is_of_weights(scope, launches),
        stores_gradient=pl.lit(ops["stores_gradient"]).gather(node).fill_null(False),
        is_on_device=is_on_device,
    )
    precision = pl.coalesce("precision", "op_precision")  # the kernel's name knows best
    return KERNELS.select(launches.with_columns(is_misaligned=IS_MISALIGNED, precision=precision))


def outermost_calls(scope: Scope, op_ids: pl.Series) -> pl.Series:
    """The outermost of torch's ops around each of these."""
    return nullable(take(once(_outermost)(scope), as_index(op_ids)))


def _outermost(scope: Scope) -> Index:
    return scope.ops.outermost(scope.ops.mask("is_aten"))


def _is_of_weights(scope: Scope, launches: pl.DataFrame) -> pl.Expr:
    weights, used = weights_of(scope), launches["inputs_id"].drop_nulls().unique()
    of_weights = [one for one in used if weights.are_all(Inputs.at(scope.linked.inputs, one).shapes())]
    is_fixed = pl.col("inputs_id").is_in(of_weights) | pl.col("phase").is_in(["optimizer", "other"])
    if not scope.linked.exchanges.height:
        return (is_fixed | IS_COMMUNICATION).fill_null(False)
    role = pl.lit(scope.linked.groups["role"]).gather(look_up(scope.linked.exchanges["group_id"], "exchange_id"))
    sends_activations = role.is_in(["tp", "pp", "ep"]).fill_null(False)
    return pl.when(IS_COMMUNICATION).then(~sends_activations).otherwise(is_fixed.fill_null(False))


def call_names(scope: Scope, table: pl.DataFrame) -> pl.Series:
    """Or else the kernel's own op."""
    return scope.linked.names[scope.linked.ops["name_id"][table["call"]]].fill_null(table["op"])


def call_inputs(scope: Scope, table: pl.DataFrame) -> pl.Series:
    return scope.linked.ops["inputs_id"][table["call"]].fill_null(table["inputs_id"])
