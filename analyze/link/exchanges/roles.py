"""Which kind of parallelism an exchange serves, to judge by where and how it is used."""

import polars as pl

from analyze.link.context import Host, Moments
from analyze.link.exchanges.labels import IS_POINT_TO_POINT
from analyze.model.forest import Forest
from analyze.model.indices import Mask, exists, is_marked, take
from analyze.model.layout import first_that_holds
from analyze.model.trace import SPANS
from analyze.model.vocabulary import MODEL_PHASES

_LARGEST_SCALARS = 1024  # bytes; a loss, a norm or a flag is sent in any kind of group
_FEWEST_IN_FORWARD = 2  # tensor parallelism reduces in every layer, and a loss is reduced once
_operation, _phase = pl.col("operation"), pl.col("phase")


def serves_data_parallel(host: Host, issued: Moments) -> Mask:
    """Whether a gradient's hook, FSDP or a synchronized batch norm issued each."""
    tables = (host.trace.ops, host.trace.ranges)
    marks = Forest.of(pl.concat(SPANS.select(table).filter(table["serves_data_parallel"]) for table in tables))
    in_hook = is_marked(host.autograd.stores_gradient, take(host.autograd.node, issued.op))
    return in_hook | exists(marks.innermost(issued.thread, issued.time))


def role_by_use(workload: str, has_experts: bool) -> pl.Expr:
    """A label of `role_of_group` in names/collectives.toml.

    Needs `kernel_role`, `in_data_parallel`, `is_beside_attention`, `bytes` and `is_in_place`: its phase is its own, and
    not a graph's.
    """
    carries_tensors = (pl.col("bytes") > _LARGEST_SCALARS).fill_null(True)
    reduces, is_forward = (_operation == "all_reduce") & carries_tensors, _phase == "forward"
    is_bulk = _operation.is_in(["all_reduce", "all_gather", "reduce_scatter"]) & carries_tensors
    if workload == "training":
        in_forward = reduces & is_forward & pl.col("is_in_place") & ~pl.col("in_data_parallel")
        splits_layers = in_forward.sum() >= _FEWEST_IN_FORWARD * pl.col("step").drop_nulls().n_unique().clip(1)
        after_backward = is_bulk & _phase.is_in(["other", "optimizer"])
        in_layers = reduces & splits_layers & _phase.is_in(MODEL_PHASES) & pl.col("is_in_place")
    else:
        after_backward, in_layers = pl.lit(False), is_bulk & (reduces.sum() >= _FEWEST_IN_FORWARD)
    # Ring attention sends from inside the model, and a kernel with no call may be an all-to-all.
    outside_model = pl.col("module_id").is_null() & _phase.ne_missing("backward")
    between_stages = IS_POINT_TO_POINT & outside_model & pl.col("has_direction")
    # The other kinds of parallelism move what a projection takes or makes, and never attention's own tensors.
    splits_sequence = pl.col("is_beside_attention") & (_operation != "all_reduce") & carries_tensors
    role = first_that_holds(
        (pl.col("in_data_parallel") | after_backward, "dp"),
        (splits_sequence, "context"),
        (between_stages, "pp"),
        ((_operation == "all_to_all") & has_experts, "ep"),
        (in_layers, "tp"),
    )
    return pl.coalesce(pl.col("kernel_role").cast(pl.String), role)
