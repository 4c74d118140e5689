"""Results that are computed whole, and of which only a slice is read."""

from math import prod

import polars as pl

from analyze.analysis.common import IS_GEMM, IS_KERNEL, LARGE_SHARE, total
from analyze.analysis.findings.actions import Action, Advice
from analyze.analysis.findings.finding import ON_GPU, OWN_CODE, Found, cause
from analyze.analysis.findings.patterns import calls_by_inputs, inputs_by_shape
from analyze.analysis.findings.places import place_of
from analyze.analysis.findings.proofs import in_ops
from analyze.analysis.replay.changes import beyond_fixed_cost
from analyze.analysis.replay.work import Claim, StepWork
from analyze.known.catalogue import remedy_for
from analyze.model.inputs import Inputs

_LITTLE = 0.25  # of the result; with more, the rest is likely read in a way that the trace does not show
_IS_FORWARD = pl.col("phase").ne_missing("backward")
_KEEPS_SHAPE = IS_KERNEL & pl.col("class").is_in(["elementwise", "memory"])


@cause(
    275,
    "Most of a product is never read",
    "A product of {shapes} and the elementwise work on it take {gpu_ns} a step[, {place}]. Only a slice of "
    "{read_share} of its result goes on to other ops.",
    jobs=ON_GPU + OWN_CODE,
)
def unread_result(work: StepWork) -> Found | None:
    products = work.launches.select("op", "op_id", "inputs_id", "class", "phase", "dur")
    products = products.filter(IS_GEMM, _IS_FORWARD, pl.col("op").is_in(["aten::mm", "aten::addmm"]))
    by_shape = (
        products.drop_nulls("inputs_id").group_by("inputs_id").agg(pl.col("dur").sum(), pl.col("op_id").n_unique())
    )
    large = by_shape.filter(pl.col("dur") > LARGE_SHARE / 2 * total(work.all_launches))  # its backward doubles it
    for inputs_id, _, calls in large.sort("dur", "inputs_id", descending=True).rows():
        if found := _unread(work, inputs_id, calls):
            return found
    return None


def _unread(work: StepWork, inputs_id: int, calls: int) -> Found | None:
    """Traces do not say which tensor an op reads, so the result is known by its number of elements."""
    product = Inputs.at(work.scope.linked.inputs, inputs_id)
    if len(shapes := product.shapes()) < 2:
        return None
    elements = shapes[-2][0] * shapes[-1][-1]
    slices = calls_by_inputs(work.scope, "aten::select", "aten::slice")
    shares = [(_share(inputs), count) for inputs, count in slices if prod(inputs.shape(0)) == elements]
    read = sum(share * count for share, count in shares if share is not None and share < 1) / calls
    if not 0 < read < _LITTLE or any(share is None for share, _ in shares):
        return None
    by_shape = inputs_by_shape(work.scope, work.all_launches)
    holding = [other for shape, ids in by_shape.items() if prod(shape) == elements for other in ids]
    reads_all, is_product = pl.col("inputs_id").is_in(holding), pl.col("inputs_id") == inputs_id
    if not work.all_launches.filter(reads_all, ~is_product, _IS_FORWARD, ~_KEEPS_SHAPE).is_empty():
        return None
    makers = work.launches.filter(is_product)
    wasted = work.launches.filter(reads_all | is_product)
    advice = Advice(remedy_for("unread_result", place_of(work.scope, makers).module).advice)
    action = Action("slice_first", advice, beyond_fixed_cost(wasted, read), least_share=LARGE_SHARE)
    evidence: dict[str, float | str] = {**work.load(wasted), "shapes": product.shapes_text(), "read_share": read}
    return Found(evidence, [in_ops(work.scope, wasted)], action, wasted, Claim(launches=wasted))


def _share(inputs: Inputs) -> float | None:
    """Of its input, for select(dim, index) or slice(dim, start, end, step). Unknown without those values."""
    shape, dim = inputs.shape(0), inputs.integer(1)
    if dim is None or not -len(shape) <= dim < len(shape) or not shape[dim]:
        return None
    if (step := inputs.integer(4)) is None:
        return 1 / shape[dim]
    return len(range(shape[dim])[inputs.integer(2) : inputs.integer(3) : max(step, 1)]) / shape[dim]
