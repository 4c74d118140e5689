"""Which ops count toward FLOPs, and what each one costs."""

from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from analyze.costs.matrix import MatrixFormula
from analyze.costs.own import own_formula
from analyze.costs.registry import formula_for
from analyze.model.forest import Forest
from analyze.model.indices import Index, Mask, as_index, exists, take
from analyze.model.inputs import Inputs
from analyze.model.layout import LARGEST, Layout
from analyze.model.named import CLASS
from analyze.names.arithmetic import MisfitError
from analyze.names.rules import ClassRule

Stated = tuple[float | None, float | None]  # the FLOPs and bytes that Inductor wrote on an op

MATRIX_COSTS = Layout(
    Layout(**{"class": (CLASS, "gemm, convolution or attention")}),
    dtype=(pl.String, "the type that it computes in, as far as its inputs show"),
    misfit=(pl.String, "why a user's formula gave nothing"),
    flops=(pl.Int64, "as MFU counts them; null, as all that follow, if the inputs do not show them"),
    flops_low=(pl.Int64, "the least that they can be; the same unless they are an estimate"),
    flops_high=(pl.Int64, "the most"),
    executed=(pl.Int64, "FLOPs as the kernel runs them; null under a mask that the trace does not show"),
    bytes=(pl.Int64, "read and written, if each element is touched once"),
    aligned=(pl.Boolean, "the dimensions of a GEMM are multiples of 8"),
    masked=(pl.Boolean, "attention has an explicit mask"),
    width=(pl.Int64, "features or channels that each output sums over"),
    rows=(pl.Int64, "those of a GEMM with a weight, or attention's queries"),
    stored=(pl.Int64, "bytes of that weight, or of attention's keys and values"),
    sequences=(pl.Int64, "of attention"),
    keys=(pl.Int64, "that those sequences have together"),
    written=(pl.Int64, "bytes of an autograd function's output"),
)


class Formulas:
    """The matrix formulas of a trace's ops, by name."""

    def __init__(self, ops: Forest, names: pl.Series, inputs: pl.Series, rules: Sequence[ClassRule] = ()) -> None:
        self.names, self.inputs, self.rules = names, inputs, rules
        used = ops.spans["name_id"].unique().to_list()
        self._by_name = {name_id: formula for name_id in used if (formula := _matrix_formula(names[name_id], rules))}

    def __getitem__(self, name_id: int) -> MatrixFormula:
        return self._by_name[name_id]

    def names_where(self, holds: Callable[[MatrixFormula], bool]) -> Mask:
        """For each name, whether it has a formula of which this holds."""
        marked = np.zeros(len(self.names), dtype=bool)
        marked[[name_id for name_id, formula in self._by_name.items() if holds(formula)]] = True
        return marked


def counted_ops(ops: Forest, formulas: Formulas) -> Index:
    """Each op's ancestor whose FLOPs count. Nested ops repeat the same work, so only one of them does.

    That is the outermost, unless it is a wrapper that shows other shapes or types than its kernel got.
    """
    name_ids = ops.spans["name_id"].to_numpy()
    may_count = formulas.names_where(lambda _: True)[name_ids]

    inner = np.flatnonzero(may_count)
    outer = take(ops.nearest(may_count), ops.parent[inner])
    inner, outer = inner[exists(outer)], outer[exists(outer)]
    defers = formulas.names_where(lambda formula: formula.defers)[name_ids[outer]]
    may_count[outer[defers]] = False
    may_overrule = ~formulas.names_where(lambda formula: formula.is_building_block)[name_ids[inner]]
    may_overrule |= name_ids[inner] == name_ids[outer]
    may_overrule &= ~defers & ~formulas.names_where(lambda formula: formula.is_overruling)[name_ids[outer]]
    if may_overrule.any():
        may_count[_wrappers(ops, outer[may_overrule], inner[may_overrule], formulas)] = False
    return ops.outermost(may_count)


def _wrappers(ops: Forest, outer: Index, inner: Index, formulas: Formulas) -> Index:
    """An op enters the dispatcher again under DTensor, autocast, vmap or a float8 tensor. The inner one is what ran."""
    costs = with_costs(ops.spans["name_id", "inputs_id"][np.append(outer, inner)], formulas)
    costs = costs["name_id", "class", "dtype", "flops"]
    of_inner = (column.alias(f"inner_{column.name}") for column in costs[len(outer) :])
    pairs = costs[: len(outer)].hstack([pl.Series("op", outer), *of_inner])
    flops, inner_flops = pl.col("flops").cast(pl.Float64), pl.col("inner_flops").cast(pl.Float64)
    differs = inner_flops.sum().ne_missing(flops.first()) | (pl.col("inner_dtype") != pl.col("dtype")).any()
    verdicts = (
        pairs.filter(pl.col("inner_class") == pl.col("class"))  # the GEMMs inside a convolution are how it is done
        .group_by("op")
        .agg(
            is_wrapper=(pl.col("inner_name_id") == pl.col("name_id")).any()
            | (inner_flops.is_not_null().all() & differs)
        )
    )
    return as_index(verdicts["op"].filter(verdicts["is_wrapper"]))


def with_costs(counted: pl.DataFrame, formulas: Formulas, compiled: pl.DataFrame | None = None) -> pl.DataFrame:
    """Adds `MATRIX_COSTS` to ops that count. Each distinct op and inputs is worked out once.

    With `compiled`, the trace's compiled kernels, the ops need their `compiled_id`.
    """
    stated = [] if compiled is None else compiled["flops", "bytes"].rows()

    def costs(name_id: int, inputs_id: int | None, compiled_id: int | None = None) -> tuple[object, ...]:
        name, arguments = formulas.names[name_id], Inputs.at(formulas.inputs, inputs_id)
        return _costs(formulas.rules, name, arguments, (None, None) if compiled_id is None else stated[compiled_id])

    keys = ["name_id", "inputs_id", "compiled_id"] if stated else ["name_id", "inputs_id"]
    return counted.hstack(MATRIX_COSTS.for_rows(counted[keys], costs))


def costs_of(op: str, inputs: Inputs) -> tuple[object, ...]:
    """A row of `MATRIX_COSTS` for any op, by the built-in formulas."""
    if _matrix_formula(op, (), len(inputs.dims)) is None:
        return (None,) * len(MATRIX_COSTS.fields)
    return _costs((), op, inputs)


def _matrix_formula(op: str, rules: Sequence[ClassRule], input_count: int | None = None) -> MatrixFormula | None:
    formula = own_formula(op, rules) or formula_for(op, input_count=input_count)
    return formula if isinstance(formula, MatrixFormula) else None


def _costs(rules: Sequence[ClassRule], op: str, inputs: Inputs, stated: Stated = (None, None)) -> tuple[object, ...]:
    stated_flops, stated_bytes = stated
    formula = _matrix_formula(op, rules, len(inputs.dims))
    assert formula is not None
    if stated_flops and stated_flops < LARGEST:
        formula = formula.with_stated(round(stated_flops))
    cost, misfit = None, None
    try:
        cost = formula.cost(inputs)
    except MisfitError as error:
        misfit = str(error)
    low, high = (cost.bounds or (cost.flops, cost.flops)) if cost else (0, 0)
    if cost is None or low < 0 or max(high, cost.executed or 0, cost.bytes or 0) >= LARGEST:
        known = (formula.work_class, formula.precision(inputs), misfit)
        return *known, *[None] * (len(MATRIX_COSTS.fields) - len(known))
    moved = round(stated_bytes) if formula.is_generated and stated_bytes and stated_bytes < LARGEST else cost.bytes
    sizes = (cost.width, cost.rows, cost.stored, cost.sequences, cost.keys, cost.written)
    capped = (None if size is None else min(size, LARGEST) for size in sizes)
    known = (cost.work_class or formula.work_class, cost.precision or formula.precision(inputs), None)
    return *known, cost.flops, low, high, cost.executed, moved, cost.aligned, cost.masked, *capped
