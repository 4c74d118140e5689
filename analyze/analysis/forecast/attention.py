"""One fused kernel in place of attention's two batched products and all between them."""

from math import prod

import polars as pl

from analyze.analysis.common import IS_GEMM
from analyze.analysis.forecast.kernels import HOST_NS, MOVED, NS, Edit, EditOrder, among, changed
from analyze.analysis.forecast.speeds import computing_ns, library_ns, streaming_ns
from analyze.analysis.metrics.utilization import utilization
from analyze.analysis.scope import Scope
from analyze.model import fitted
from analyze.model.inputs import Inputs
from analyze.model.layout import Layout
from analyze.model.named import CLASS

_WITHOUT_SCORES = Layout(share=(pl.Float64, "of a product's bytes, those that are not the scores"))
_PRODUCTS = {"forward": 2, "recompute": 2, "backward": 4}  # that one fused call stands for
_BACKWARD_FLOPS = 5 / 4  # it makes the scores again


def fused_attention(scope: Scope, launches: pl.DataFrame) -> Edit:
    def without_scores(inputs_id: int | None) -> tuple[float | None]:
        shapes = [shape[-2:] for shape in Inputs.at(scope.linked.inputs, inputs_id).shapes() if len(shape) > 1][-2:]
        if len(shapes) < 2:
            return (None,)
        sizes = (*map(prod, shapes), shapes[0][0] * shapes[1][1])
        return (1 - max(sizes) / (sum(sizes) or 1),)

    def apply(table: pl.DataFrame) -> pl.DataFrame:
        hardware, phase = utilization(scope).hardware, pl.col("phase").cast(pl.String)
        is_unfused = among(launches) & (pl.col("class") != "attention")
        is_product = is_unfused & IS_GEMM
        table = changed(
            table,
            is_product,
            moved=MOVED * pl.lit(_WITHOUT_SCORES.for_rows(table.select("inputs_id"), without_scores)["share"]),
            executed=pl.col("executed") * pl.when(phase == "backward").then(_BACKWARD_FLOPS).otherwise(1),
            op_share=pl.col("op_share") / phase.replace_strict(_PRODUCTS, default=2),
        )
        is_fp32 = pl.col("precision").is_in(["fp32", "tf32"])  # the fused kernel does without TF32
        precision = pl.when(is_fp32).then(pl.lit("fp32")).otherwise("precision")
        usual = NS * pl.when(is_fp32).then(fitted.FUSED_FP32_MATMULS).otherwise(fitted.FUSED_MATMULS)
        ns = library_ns("attention", computing_ns(hardware, precision), streaming_ns(hardware)).fill_null(usual)
        table = changed(table, is_unfused, host_ns=HOST_NS * fitted.FUSED_ATTENTION_HOST)
        table = changed(table, is_unfused & ~IS_GEMM, ns=0, launches=0, moved=0)
        fused = {"class": pl.lit("attention", CLASS), "precision": precision}
        return changed(table, is_product, ns=ns, is_misaligned=False, **fused)

    return Edit(EditOrder.ATTENTION, "sdpa", apply, fitted.GPU_RANGE)
