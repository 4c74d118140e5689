"""Matrix work on the tensor cores: under autocast, in TF32, or cast by hand."""

from math import gcd

import polars as pl

from analyze.analysis.common import IS_GEMM
from analyze.analysis.forecast.dataflow import Call, Policy, outcomes
from analyze.analysis.forecast.kernels import (
    CLASS_OF,
    IS_MATRIX,
    MOVED,
    NS,
    Edit,
    EditOrder,
    among,
    call_inputs,
    call_names,
    changed,
    usual_host_ns,
    with_copies,
)
from analyze.analysis.forecast.speeds import computing_ns, copying_ns, library_ns, streaming_ns, with_work_times
from analyze.analysis.memory.weights import weights_of
from analyze.analysis.metrics.utilization import utilization
from analyze.analysis.scope import Scope
from analyze.known.actions import has_trait
from analyze.known.memory import op_is, positions
from analyze.model import fitted
from analyze.model.dtypes import stored_bytes
from analyze.model.inputs import Inputs
from analyze.model.layout import Layout
from analyze.model.vocabulary import ALIGNED_ELEMENTS, MATRIX_CLASSES

_LOADED_BYTES = 16  # that tensor cores' fast kernels load at a time, so rows must be a multiple of it
_CAST_BYTES = 4 + 2  # for each element
_ALIGNMENT = Layout(alignment=(pl.Int64, "the largest power of two, up to 8, that divides a product's widths"))
_precision, _phase = pl.col("precision"), pl.col("phase")
_IN_32_BITS = _precision.is_in(["fp32", "tf32"]).fill_null(False)


def autocast(scope: Scope, half: str, left_alone: pl.DataFrame) -> Edit:
    """`left_alone` are launches that choose their own precision."""

    def apply(table: pl.DataFrame) -> pl.DataFrame:
        is_covered = pl.col("in_model") & ~among(left_alone)
        # Compiled code and traces without ops show only the class.
        is_listed = (
            has_trait("autocast_lowers", call_names(scope, table))
            | table["is_compiled"]
            | table["graph"]
            | table["op"].is_null()
        )
        is_lowered = is_covered & IS_MATRIX & pl.lit(is_listed)
        calls = _calls_under_autocast(scope, table.filter(is_covered, "is_eager"))
        is_halved = is_covered & ~IS_MATRIX & ~pl.col("is_of_weights")
        if scope.linked.has_shapes:
            is_halved &= pl.col("call").is_in(calls.filter("is_half")["call"].implode()) | pl.col("is_compiled")
        table = _recast(scope, _halved(table, is_halved, half), is_lowered & (_IN_32_BITS | _precision.is_null()), half)
        return with_copies(table, _casts(scope, table, calls))

    return Edit(EditOrder.PRECISION, "autocast", apply, fitted.GPU_RANGE, fitted.CAST_HOST_RANGE)


def kept_in_fp32(scope: Scope, table: pl.DataFrame) -> list[int]:
    """The calls whose result backward would still need in fp32: nothing casts it down, or a norm casts it up."""
    calls = _calls_under_autocast(scope, table.filter("in_model", "is_eager"))
    names = call_names(scope, calls)
    is_lowered = pl.lit(has_trait("autocast_lowers", names)).shift(-1)
    is_normalised = pl.lit(op_is("normalises", names) & has_trait("autocast_raises", names)).shift(-1)
    return calls.filter(pl.when("is_half").then(is_normalised).otherwise(~is_lowered))["call"].to_list()


def tf32(scope: Scope, launches: pl.DataFrame) -> Edit:
    """For the GEMMs among these. Convolutions have it by default, and attention's fused kernels never."""
    is_plain = among(launches) & IS_GEMM & _precision.eq_missing("fp32")
    return Edit(EditOrder.PRECISION, "tf32", lambda table: _recast(scope, table, is_plain, "tf32"), fitted.GPU_RANGE)


def cast(scope: Scope, name: str, launches: pl.DataFrame, half: str) -> Edit:
    """These launches in another precision."""
    chosen = among(launches)
    return Edit(EditOrder.PRECISION, name, lambda table: _recast(scope, table, chosen, half), fitted.GPU_RANGE)


def alignments(scope: Scope, inputs_ids: pl.Series) -> pl.Series:
    def alignment(inputs_id: int | None) -> tuple[int]:
        matrices = [shape for shape in Inputs.at(scope.linked.inputs, inputs_id).shapes() if len(shape) > 1]
        widths = matrices[-1][-2:] if matrices else []
        return (gcd(ALIGNED_ELEMENTS, *(size for size in widths if size > 1)),)

    return _ALIGNMENT.for_rows(inputs_ids.to_frame(), alignment)["alignment"]


def _recast(scope: Scope, table: pl.DataFrame, chosen: pl.Expr, precision: str) -> pl.DataFrame:
    hardware, size = utilization(scope).hardware, stored_bytes(precision)
    bytes_left = pl.when(_precision.is_in(["bf16", "fp16"])).then(size / 2).otherwise(size / 4)
    computing, streaming = computing_ns(hardware, pl.lit(precision)), streaming_ns(hardware, MOVED * bytes_left)
    loaded = pl.lit(alignments(scope, call_inputs(scope, table))) * size
    is_misaligned = IS_GEMM & (loaded < _LOADED_BYTES)
    slowdown = pl.when(is_misaligned).then(fitted.UNALIGNED_GEMM * stored_bytes("bf16") / loaded).otherwise(1)
    gemm = library_ns("gemm", computing * slowdown, streaming * slowdown.sqrt())
    # cuDNN's kernels differ too much in how near they come to the peak, so one on tensor cores keeps its share.
    convolution = pl.min_horizontal(
        with_work_times(fitted.HALVED_CONVOLUTION), library_ns("poor_convolution", computing_ns(hardware), streaming)
    )
    ns = (
        pl.when(has_trait("is_plain_depthwise", table["kernel"]))
        .then(NS)
        .when(pl.lit(has_trait("changes_layout", table["kernel"])) | ~CLASS_OF.is_in(MATRIX_CLASSES))
        .then(with_work_times(fitted.HALVED_STRIDED) if size < stored_bytes("fp32") else NS)
        .when(computing.is_null() | streaming.is_null())
        .then(with_work_times(pl.when(_precision == "tf32").then(1 / 2).otherwise(fitted.WITH_TENSOR_CORES)))
        .when(CLASS_OF == "convolution")
        .then(convolution)
        .when(CLASS_OF == "attention")
        .then(library_ns("attention", computing, streaming).clip(None, NS))
        .otherwise(pl.when(is_misaligned).then(gemm).otherwise(gemm.clip(None, NS)))
    )
    return changed(
        table,
        chosen,
        ns=ns,
        precision=pl.lit(precision),
        is_misaligned=is_misaligned,
        moved=MOVED * bytes_left,
        stored=pl.col("stored") * bytes_left,
    )


def _halved(table: pl.DataFrame, chosen: pl.Expr, half: str) -> pl.DataFrame:
    """Work other than matrix work, on half the bytes."""
    leaves_cudnn = pl.lit(has_trait("is_cudnn_norm", table["op"]) & (half == "bf16"))
    factor = (
        pl.when(leaves_cudnn)
        .then(fitted.BATCH_NORM_IN_BF16)
        .when(pl.col("is_vectorized") | pl.col("is_compiled") | pl.lit(has_trait("is_pointwise", table["op"])))
        .then(fitted.HALVED_CONTIGUOUS)
        .when(CLASS_OF.is_in(["indexing", "other"]) | (pl.col("purpose") == "pool"))
        .then(1)
        .when(CLASS_OF == "reduction")
        .then(fitted.HALVED_REDUCTION)
        .otherwise(fitted.HALVED_STRIDED)
    )
    return changed(table, chosen, ns=with_work_times(factor), moved=MOVED / 2)


def _calls_under_autocast(scope: Scope, table: pl.DataFrame) -> pl.DataFrame:
    """Each op of forward: its `call`, its first `launch`, and its `Outcome`."""
    calls = table.filter(_phase != "backward").drop_nulls("call").unique("call", keep="first", maintain_order=True)
    names, weights, known = call_names(scope, calls), weights_of(scope), positions("weight")
    traits: dict[Policy, pl.Series] = {
        "lowers": has_trait("autocast_lowers", names),
        "raises": has_trait("autocast_raises", names),
        "promotes": (calls["class"] == "elementwise") & ~has_trait("is_in_place", names),
    }

    def described(name: str, inputs_id: int | None, *flags: bool) -> Call:
        inputs, first = Inputs.at(scope.linked.inputs, inputs_id), known.get(name)
        policy: Policy = next((one for one, flag in zip(traits, flags, strict=True) if flag), "follows_first")
        if first is None or (name == "aten::matmul" and not weights.has_shape(inputs.shape(first))):
            return Call(policy, inputs, range(0))
        return Call(policy, inputs, range(0, first + 1, first) if name == "aten::addmm" else range(first, first + 4))

    rows = list(zip(names, call_inputs(scope, calls), *traits.values(), strict=True))
    distinct = {row: described(*row) for row in set(rows)}
    sizes = pl.List(pl.Float64)
    schema = {"is_half": pl.Boolean(), "data_casts": sizes, "weight_casts": sizes}
    found = pl.DataFrame(list(map(tuple, outcomes(map(distinct.__getitem__, rows)))), schema, orient="row")
    return calls.select("call", "op", "launch", "phase").hstack(found)


def _casts(scope: Scope, table: pl.DataFrame, calls: pl.DataFrame) -> pl.DataFrame:
    """Backward casts each gradient back. A GEMM with only one product there has a frozen weight."""
    nodes = table.filter(_phase == "backward").group_by("call")
    backward = nodes.agg(
        pl.col("launch", "phase").last(), is_frozen=pl.col("op_share").filter(IS_GEMM).sum().round() == 1
    )
    casts = pl.concat(
        calls.select("call", "launch", "phase", size=column, is_of_weights=is_of_weights)
        for column, is_of_weights in (("data_casts", False), ("weight_casts", True))
    )
    casts = casts.explode("size", empty_as_null=False).drop_nulls("size")
    again = casts.drop("launch", "phase").join(backward, on="call", maintain_order="left")
    casts = pl.concat([casts, again.filter(~(pl.col("is_frozen") & pl.col("is_of_weights"))).select(casts.columns)])
    casts = casts.with_columns(moved=pl.col("size") * _CAST_BYTES, host_ns=usual_host_ns(table) * fitted.CAST_HOST)
    fixed, moving = fitted.KERNEL_FIXED_NS, copying_ns(utilization(scope).hardware) - fitted.KERNEL_FIXED_NS
    return casts.with_columns(ns=fixed + (moving * fitted.CAST_PASSES).fill_null(0))
