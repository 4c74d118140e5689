"""The least time that each launch could take, by the roofline at the rates that good kernels reach. An estimate."""

import polars as pl

from analyze.analysis.common import IS_COMMUNICATION, total
from analyze.analysis.metrics.rates import at_peak
from analyze.analysis.metrics.utilization import utilization
from analyze.analysis.occasions.usual import usual_of
from analyze.analysis.scope import Scope, once, once_for_steps
from analyze.model import fitted
from analyze.model.inputs import Inputs
from analyze.model.layout import LARGEST, Layout
from analyze.model.vocabulary import HOST_COPIES, MATRIX_CLASSES

_SIZES = Layout(read=(pl.Int64, "the bytes of an op's inputs"), largest=(pl.Int64, "those of the largest"))
_dur, _class = pl.col("dur"), pl.col("class")


@once
def launch_limits(scope: Scope) -> pl.DataFrame:
    """`limit_ns` and `moved` for each of `Scope.launches`: its share of its op's. Null without shapes or peaks."""
    usage = utilization(scope)
    attainable = _class.cast(pl.String).replace_strict(fitted.ATTAINABLE_COMPUTE, default=None)
    matrix = usage.work.select("matrix_op", computing=at_peak("executed") / attainable, matrix_bytes="bytes")
    is_matrix = pl.col("matrix_op").is_not_null()
    streams = ~(is_matrix | pl.col("graph") | IS_COMMUNICATION | _class.is_in(MATRIX_CLASSES))
    streams &= ~pl.col("direction").is_in(HOST_COPIES).fill_null(False)
    launches = scope.launches.select("matrix_op", "op_id", "dur", "op", "inputs_id", streams=streams)
    by_formula = scope.streaming_work.select("op", "inputs_id", "bytes").unique(["op", "inputs_id"], keep="first")
    launches = launches.join(by_formula, on=["op", "inputs_id"], how="left", maintain_order="left")
    sizes = _SIZES.for_rows(launches.select("inputs_id"), lambda inputs_id: _sizes(scope, inputs_id))
    launches = launches.hstack(sizes).join(matrix, on="matrix_op", how="left", maintain_order="left")

    # The trace lacks outputs. With no formula, one counts as the largest input of its op or of the next.
    call = pl.coalesce("matrix_op", "op_id").alias("call")
    of_next_op = pl.when(call != call.shift(-1)).then(pl.col("largest").shift(-1)).backward_fill()
    written = pl.max_horizontal("largest", of_next_op)
    moved = pl.when(is_matrix).then("matrix_bytes").when("streams").then(pl.coalesce("bytes", pl.col("read") + written))
    launches = launches.select("dur", "computing", call, is_matrix=is_matrix, moved=moved.cast(pl.Float64))
    streaming = pl.col("moved") / (usage.peak_gbps * fitted.ATTAINABLE_BANDWIDTH)
    is_known = streaming.is_not_null() & (~pl.col("is_matrix") | pl.col("computing").is_not_null())
    of_call = _dur / _dur.sum().over("call").clip(1)
    # A recurrent layer needs each of its kernels. Any other op might do with one.
    fixed = fitted.KERNEL_FIXED_NS * pl.when("is_matrix").then(1).otherwise(of_call)
    limit = (pl.max_horizontal("computing", streaming) * of_call + fixed).clip(None, _dur)
    return launches.select(limit_ns=pl.when(is_known).then(limit), moved=pl.col("moved") * of_call)


def _sizes(scope: Scope, inputs_id: int | None) -> tuple[int | None, int | None]:
    """Unknown with a list of tensors, which the profiler cuts short."""
    inputs = Inputs.at(scope.linked.inputs, inputs_id)
    sizes = [inputs.size(position) for position in inputs.tensors()]
    return (
        (sum(sizes), max(sizes)) if 0 < sum(sizes) < LARGEST // 2 and "TensorList" not in inputs.types else (None, None)
    )


@once_for_steps
def limit_step_ns(scope: Scope) -> float | None:
    """The usual step of a GPU that never waits, with each op at its limit. Unknown unless most GPU time has one."""
    usual = usual_of(scope)
    if not (scope.has_gpu and scope.linked.has_shapes and utilization(scope).hardware):
        return None
    launches = launch_limits(scope).hstack(scope.launches.select("dur", "class", scope.wall_ns))
    launches = launches.filter(~usual.is_apart, ~IS_COMMUNICATION)
    if total(launches.drop_nulls("limit_ns")) < total(launches) / 2:
        return None
    left = (pl.col("limit_ns") / _dur.clip(1)).fill_null(1)
    steps = (scope.steps - usual.slow_first_steps) * len(scope.devices)
    return float(launches.select((left * pl.col("wall_ns")).round().sum()).item()) / steps
