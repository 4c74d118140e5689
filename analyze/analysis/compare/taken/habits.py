"""How one job runs, in the terms of the actions that change that."""

from collections import Counter
from typing import NamedTuple

import polars as pl

from analyze.analysis.common import ratio
from analyze.analysis.compare.taken.weights import WeightShapes, has_chunked_head, has_fp32_weights, weight_shapes
from analyze.analysis.metrics.operands import operands_of
from analyze.analysis.metrics.throughput import throughput_of
from analyze.analysis.scope import Scope, once_for_steps
from analyze.known.habits import launches_with
from analyze.known.memory import state_multiples

# A habit is unknown between its two thresholds, so that no rerun crosses from one side to the other.
_IN_16_BITS = (0.05, 0.15)  # of matrix launches. Autocast leaves some ops alone, and those can be most of them
_MOST = (0.2, 0.5)  # of launches
_CHANNELS_FIRST = (0.01, 0.04)  # kernels that show it, for each of a convolution's
_LOW_PRECISIONS = ["bf16", "fp16", "fp8", "fp4"]
_IN_BACKWARD = ["backward", "recompute"]
_class, _phase = pl.col("class"), pl.col("phase")


class Habits(NamedTuple):
    """None is unknown."""

    in_16_bits: bool | None
    has_fp32_weights: bool | None
    tf32: bool | None
    optimizer_state: tuple[float, float] | None  # it tells Adam from SGD, but not from a library's fused Adam
    fused_optimizer: bool | None
    sdpa: bool | None
    channels_last: bool | None
    compile: bool | None
    cuda_graphs: bool | None
    checkpointed_layers: int | None  # 1 for any number if the layers are unknown
    backward_ratio: float | None  # its FLOPs, with any reruns, to those of forward
    layers: int
    chunked_loss: bool | None
    batch: int | None
    is_batch_fixed: bool
    passes: float
    weights: WeightShapes
    matrix_kernels: dict[str, float]  # launches per step, by name
    from_capture: bool


@once_for_steps
def habits_of(steady: Scope) -> Habits:
    linked, throughput = steady.linked, throughput_of(steady)
    columns = ("name", "class", "phase", "precision", "layer_id", "graph", "has_reference", "compiler_kind", "call_id")
    launches = steady.launches.select(*columns, "is_update_kernel", "is_triton_kernel")
    matrix = launches.filter(_class.is_in(["gemm", "convolution"]), _phase.ne_missing("optimizer"))
    gemms = matrix.filter(_class == "gemm", pl.col("precision").is_in(["fp32", "tf32"]))
    steps = [[use.operand for use in uses] for uses in operands_of(steady).by_step] if linked.has_shapes else [[]]
    updates = launches.filter((_phase == "optimizer") | pl.col("is_update_kernel"))
    ranges = linked.ranges.filter(pl.col("kind") == "optimizer_step")
    samples = (throughput.samples or 0) / (throughput.batch or 1)
    is_compiled = _is_compiled(launches, matrix)
    return Habits(
        in_16_bits=_holds(matrix["precision"].drop_nulls().is_in(_LOW_PRECISIONS), _IN_16_BITS),
        # Compiled inference shows only the casts.
        has_fp32_weights=None if is_compiled and not steady.workload.trains else has_fp32_weights(steps[0]),
        tf32=_holds(gemms["precision"] == "tf32", _MOST),
        optimizer_state=state_multiples(ranges.select(linked.name())["name"]) if ranges.height else None,
        fused_optimizer=bool(updates["is_update_kernel"].any()) if updates.height else None,
        sdpa=_calls_sdpa(steady, launches),
        channels_last=_is_channels_last(launches),
        compile=is_compiled,
        cuda_graphs=_holds(launches["graph"], _MOST),
        checkpointed_layers=_checkpointed_layers(steady, matrix),
        backward_ratio=_backward_ratio(steady),
        layers=linked.layers.height,
        chunked_loss=has_chunked_head(steps[0]) if throughput.tokens else None,
        batch=throughput.batch,
        is_batch_fixed=samples > 0 and samples.is_integer(),
        passes=throughput.passes,
        weights=weight_shapes(steps),
        matrix_kernels={name: count / steady.steps for name, count in Counter(matrix["name"].to_list()).items()},
        from_capture=linked.header.from_capture,
    )


def _holds(flags: pl.Series, thresholds: tuple[float, float]) -> bool | None:
    return _beyond(int(flags.sum()) / len(flags), thresholds) if len(flags) else None


def _beyond(share: float, thresholds: tuple[float, float]) -> bool | None:
    return False if share < thresholds[0] else True if share > thresholds[1] else None


def _calls_sdpa(steady: Scope, launches: pl.DataFrame) -> bool | None:
    """Which kernel it then takes follows from the precision and the mask."""
    if (launches["class"] == "attention").any() or steady.linked.ops["is_math_attention"].any():
        return True
    return False if steady.linked.ops.height else None


def _is_channels_last(launches: pl.DataFrame) -> bool | None:
    if not (convolutions := int((launches["class"] == "convolution").sum())):
        return None
    is_first = _beyond(launches_with("channels_first", launches["name"]) / convolutions, _CHANNELS_FIRST)
    if is_first is False and not launches_with("channels_last", launches["name"]):  # plain fp32 converts nothing
        return None
    return None if is_first is None else not is_first


def _is_compiled(launches: pl.DataFrame, matrix: pl.DataFrame) -> bool | None:
    """A graph that is replayed by hand has only its kernels' names to show it."""
    generating = launches.filter("graph", "is_triton_kernel")["call_id"].unique().implode()
    is_compiled = pl.col("compiler_kind").is_not_null() | pl.col("call_id").is_in(generating).fill_null(False)
    found = _holds((matrix if matrix.height else launches).select(is_compiled).to_series(), _MOST)
    is_unmarked = launches["is_triton_kernel"].any() and not launches["compiler_kind"].count()
    return None if is_unmarked and not found else found


def _backward_ratio(steady: Scope) -> float | None:
    flops = steady.matrix_work.select("phase", pl.col("flops").cast(pl.Float64))
    backward, forward = (flops.filter(_phase.is_in(phases))["flops"].sum() for phases in (_IN_BACKWARD, ["forward"]))
    return ratio(float(backward), float(forward)) or None


def _checkpointed_layers(steady: Scope, matrix: pl.DataFrame) -> int | None:
    """By matrix work, since the compiler repeats cheap ops on its own. A loss in chunks reruns only the head."""
    if not steady.linked.has_ops or (matrix["graph"] & ~matrix["has_reference"]).any():
        return None
    reruns = matrix.filter(phase="recompute")
    if reruns.is_empty() and matrix["compiler_kind"].count() and not steady.launches["is_across_modules"].count():
        return None  # without capture's record, compiled reruns look like any backward work
    if steady.linked.layers.height:
        return reruns["layer_id"].drop_nulls().n_unique()
    return int(reruns.height > matrix.filter(phase="forward").height / 2) or (None if reruns.height else 0)
