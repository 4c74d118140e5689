"""Choose what a report covers. Chosen iterations become its steps, so that every table and the replay follow."""

import math
from typing import Any

import polars as pl
from msgspec.structs import replace

from analyze.analysis.scope import Scope
from analyze.costs.work import OwnRules
from analyze.model.errors import UnreadableError
from analyze.model.indices import as_index, nullable, stretch_at
from analyze.model.layout import look_up
from analyze.model.linked import STEPS, Linked
from analyze.model.options import Options
from analyze.model.vocabulary import FROM_ITERATIONS

_ON_HOST = ("ops", "calls", "ranges", "module_calls", "frames", "compiler_spans", "stalls", "memory")
_EVERY_STEP = [(0, math.inf)]
_number = pl.col("iteration")


def chosen_scope(linked: Linked, options: Options, rules: OwnRules) -> Scope:
    if options.iterations is None:
        return Scope(linked, options, options.step_spans(), rules)
    return Scope(_as_steps(linked, _chosen(linked.iterations, options)), options, _EVERY_STEP, rules)


def _chosen(iterations: pl.DataFrame, options: Options) -> pl.DataFrame:
    """Those that have one of the numbers, are of one of the kinds, and lie in one of the steps."""
    if iterations.is_empty():
        raise UnreadableError("it shows no iterations of a generating model. Drop --iterations, or use --steps.")
    spans, kinds = options.iteration_choice()
    chosen = iterations.filter(pl.col("kind").is_in(kinds)) if kinds else iterations
    for column, wanted in (("iteration", spans), ("step", options.step_spans())):
        if wanted:
            chosen = chosen.filter(pl.any_horizontal(pl.col(column).is_between(*span) for span in wanted))
    if chosen.is_empty() or any(first >= iterations.height for first, _ in spans):
        present = ", ".join(iterations["kind"].drop_nulls().unique().sort().cast(pl.String)) or "unknown"
        raise UnreadableError(
            f"--iterations {options.iterations} asks for some that it lacks{' in those steps' if options.steps else ''}"
            f". It has iterations 0 to {iterations.height - 1}, of kind {present}. Change or drop --iterations."
        )
    return chosen


def _as_steps(linked: Linked, chosen: pl.DataFrame) -> Linked:
    numbers = chosen["iteration"].cast(pl.Int64)
    starts, ends = as_index(chosen["start"]), as_index(chosen["end"])
    own_step = pl.when(_number.is_in(chosen["iteration"].implode())).then(_number.cast(pl.Int64))

    def stepped(events: pl.DataFrame) -> pl.DataFrame:
        return events.with_columns(step=numbers.gather(nullable(stretch_at(as_index(events["start"]), starts, ends))))

    is_stray = pl.col("device").is_in(linked.stray_devices)
    launches = linked.launches.with_columns(step=own_step, is_steady=own_step.is_not_null() & ~is_stray)
    # What capture measured and was given is about whole steps.
    header = replace(
        linked.header, unprofiled_step_us=None, unprofiled_steps_us=[], tokens_per_step=None, samples_per_step=None
    )
    on_host: dict[str, Any] = {name: stepped(getattr(linked, name)) for name in _ON_HOST}
    return replace(
        linked,
        header=header,
        step_source=FROM_ITERATIONS,
        steps=STEPS.select(chosen.with_columns(step=numbers)),
        iterations=linked.iterations.with_columns(step=own_step),
        launches=launches,
        exchanges=_exchanges(linked.exchanges, launches, stepped(linked.exchanges)["step"]),
        reference_ops=_reference_ops(linked.reference_ops, launches),
        **on_host,
    )


def _exchanges(exchanges: pl.DataFrame, launches: pl.DataFrame, by_time: pl.Series) -> pl.DataFrame:
    """One on a GPU goes with its launches."""
    launched = launches.select("exchange_id", "step").drop_nulls("exchange_id").unique("exchange_id", keep="first")
    by_launch = exchanges.select("exchange_id").join(launched, on="exchange_id", how="left", maintain_order="left")
    return exchanges.with_columns(step=pl.when("is_on_host").then(by_time).otherwise(by_launch["step"]))


def _reference_ops(ops: pl.DataFrame, launches: pl.DataFrame) -> pl.DataFrame:
    """They have no time of their own, so each takes the step of the launches inside it."""
    steps = ops["step"].clear(ops.height)
    level = launches.select("step", op_id="reference_op_id").drop_nulls().unique()
    while level.height:
        steps.scatter(level["op_id"], level["step"])
        level = level.with_columns(op_id=look_up(ops["parent_id"], "op_id")).drop_nulls().unique()
    return ops.with_columns(steps)
