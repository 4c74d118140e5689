"""The model under torch.compile, and replayed as a CUDA graph."""

import polars as pl

from analyze.analysis.forecast.kernels import (
    CLASS_OF,
    HOST_NS,
    IS_MATRIX,
    LAUNCHES,
    MOVED,
    NS,
    Edit,
    EditOrder,
    among,
    call_inputs,
    call_names,
    changed,
    usual_host_ns,
)
from analyze.analysis.forecast.layout import with_channels_last
from analyze.analysis.forecast.padding import padded
from analyze.analysis.forecast.speeds import computing_ns, copying_ns, streaming_ns
from analyze.analysis.metrics.utilization import utilization
from analyze.analysis.scope import Scope
from analyze.known.actions import has_trait
from analyze.model import fitted
from analyze.model.inputs import Inputs

_FEW_CHANNELS = 64  # Inductor's own limit
_LARGE_OP = 0.3  # of the bytes of the largest in a chain: one tensor of 16 bits in and out, against three of 32
_IS_EAGER = pl.col("in_model") & pl.col("is_eager") & ~pl.col("stores_gradient")


def compiling(scope: Scope) -> Edit:
    def apply(table: pl.DataFrame) -> pl.DataFrame:
        # Backward shows what a launch costs without the model's Python, which generated code no longer runs.
        host_ns = (usual_host_ns(table.filter(phase="backward")) or usual_host_ns(table)) * fitted.COMPILED_LAUNCH_HOST
        hardware = utilization(scope).hardware
        if _chooses_channels_last(scope, table):
            table = with_channels_last(scope, table, is_compiled=True)
        is_compilable = _IS_EAGER & ~pl.lit(has_trait("is_recurrent", call_names(scope, table)))
        # It pads a GEMM whose arithmetic repays a copy of the operands.
        repays = (computing_ns(hardware) > streaming_ns(hardware)).fill_null(True)
        table = padded(scope, table, is_compilable & repays, copying_ns(hardware))
        table = _fused(scope, table, is_compilable & is_fusable(table["op"]) & (LAUNCHES > 0))
        # cuDNN still takes its own time to choose a kernel.
        launching = pl.max_horizontal(LAUNCHES * host_ns, pl.when(CLASS_OF == "convolution").then(HOST_NS))
        return changed(
            table, is_compilable, host_ns=pl.when("graph").then(HOST_NS).otherwise(launching), is_compiled=True
        )

    return Edit(EditOrder.COMPILER, "compile", apply, fitted.COMPILER_RANGE, fitted.COMPILED_HOST_RANGE)


def graph_replay(scope: Scope, left_out: pl.DataFrame, breaks: float) -> Edit:
    """Of the compiled code if the model has been compiled, or else of the whole step. `breaks` are per step."""
    in_broken_code = min(fitted.LAUNCHES_AT_BREAK * breaks * scope.steps / max(scope.launches.height, 1), 1)

    def apply(table: pl.DataFrame) -> pl.DataFrame:
        is_compiled = table.select((pl.col("is_compiled") & pl.col("is_eager")).any()).item()
        is_replayed = ~pl.col("graph") & ~among(left_out) & (pl.col("is_compiled") if is_compiled else True)
        left = max(fitted.COMPILED_GRAPH_HOST, in_broken_code) if is_compiled else fitted.GRAPH_HOST
        return changed(table, is_replayed, host_ns=HOST_NS * left, launches=LAUNCHES * fitted.GRAPH_GAP)

    return Edit(EditOrder.GRAPHS, "cuda_graphs", apply, 1, 1 if breaks else fitted.GRAPH_HOST_RANGE)


def is_fusable(ops: pl.Series) -> pl.Expr:
    """Of rows with these ops: the compiler writes a kernel of its own for them."""
    is_known = (CLASS_OF != "other") | pl.col("op").is_not_null()
    return ~IS_MATRIX & is_known & ~pl.lit(has_trait("stays_eager", ops))


def _fused(scope: Scope, table: pl.DataFrame, chosen: pl.Expr) -> pl.DataFrame:
    """A *chain* is such kernels in a row. It becomes one pass over its large tensors, and more for each reduction.

    The casts of weights stay kernels of their own, and split no chain.
    """
    is_apart, phase = pl.col("is_of_weights") | (LAUNCHES == 0), pl.col("phase")
    at_best = streaming_ns(utilization(scope).hardware) / fitted.ATTAINABLE_BANDWIDTH
    usual = NS / pl.when(CLASS_OF == "elementwise").then(1).otherwise(fitted.EAGER_PASSES)
    links = table.select(
        "ns",
        "call",
        is_link=chosen & ~is_apart,
        chain=((~chosen & ~is_apart) | phase.ne_missing(phase.shift())).cum_sum(),
        reduces=CLASS_OF.is_in(["reduction", "normalisation"]),
        work=at_best.fill_null(usual).clip(None, NS),
    )
    work, reduces = pl.col("work"), pl.col("reduces")
    # The large op that moves least has the narrowest type and the fewest operands, as the fused kernel will.
    one_pass = work.filter(work >= _LARGE_OP * work.max()).min()
    chains = (
        links.filter("is_link")
        .group_by("chain")
        .agg(
            eager_ns=NS.sum().clip(1),
            eager_work=work.sum().clip(1),
            eager_launches=pl.len(),
            fused_work=fitted.CHAIN_PASSES * one_pass + fitted.REDUCTION_PASSES * work.filter(reduces).sum(),
            kernels=1 + fitted.REDUCTION_KERNELS * pl.col("call").filter(reduces).n_unique(),
        )
    )
    fused_work, kernels = pl.col("fused_work"), pl.col("kernels")
    time_left, launches_left, moved_left = links.join(chains, on="chain", how="left", maintain_order="left").select(
        time=((fused_work + kernels * fitted.KERNEL_FIXED_NS) / pl.col("eager_ns")).clip(None, 1),
        launches=kernels / pl.col("eager_launches"),
        moved=(fused_work / pl.col("eager_work")).clip(None, 1),
    )
    return changed(
        table, links["is_link"], ns=NS * time_left, launches=LAUNCHES * launches_left, moved=MOVED * moved_left
    )


def _chooses_channels_last(scope: Scope, table: pl.DataFrame) -> bool:
    """As GraphLowering.decide_layout_opt does for training."""
    convolutions = table.filter(_IS_EAGER, CLASS_OF == "convolution", phase="forward")
    arguments = [Inputs.at(scope.linked.inputs, one) for one in call_inputs(scope, convolutions).unique()]
    shapes = [(one.shape(0), one.shape(1)) for one in arguments if len(one.shape(1)) > 3 and one.shape(0)[1:]]
    is_grouped = any(1 < weight[1] < image[1] for image, weight in shapes)
    narrows = any(2 * weight[0] <= weight[1] and weight[2] > 1 for _, weight in shapes)
    is_small = bool(shapes) and all(max(weight[:2]) <= _FEW_CHANNELS for _, weight in shapes)
    return convolutions.height > 0 and not (is_grouped or narrows or is_small)
