"""The table of memory by kind over the step that has the peak."""

import polars as pl

from analyze.analysis.memory.usage import Usage, gpu_usage, peak_position
from analyze.analysis.scope import Scope
from analyze.model.indices import as_index
from analyze.model.vocabulary import MEMORY_KINDS

_SLICES = 300  # of a step: about as many as a chart has room for
_LEVELS = dict.fromkeys((f"{name}_bytes" for name in (*MEMORY_KINDS, "allocated", "reserved")), pl.Int64)
_phase, _position = pl.col("phase"), pl.col("position")


def memory_step_table(scope: Scope) -> pl.DataFrame:
    usage, peak = gpu_usage(scope), peak_position(scope)
    if usage is None or peak is None:
        return pl.DataFrame(schema={"step": pl.Int64, "start_ns": pl.Int64, "phase": pl.String, **_LEVELS})
    start, allocated = pl.col("start"), pl.col("allocated")
    time_slice = (start - start.min()) // ((start.max() - start.min()) // _SLICES + 1)
    is_extreme = (_position == _position.get(allocated.arg_min())) | (_position == _position.get(allocated.arg_max()))
    is_end = (_position == _position.min()) | (_position == _position.max())
    kept = _events_of_step(usage, max(peak, 0)).filter(is_extreme.over(time_slice) | is_end | (_position == peak))
    return kept.select(
        "step",
        _phase.cast(pl.String),
        *(pl.Series(f"{kind}_bytes", level[as_index(kept["position"]) + 1]) for kind, level in usage.by_kind()),
        start_ns=start - scope.origin,
        allocated_bytes=allocated,
        reserved_bytes="reserved",
    )


def _events_of_step(usage: Usage, position: int) -> pl.DataFrame:
    """Of the step that has this position, up to any request that ended the job."""
    stretch = usage.events("step")["step"].rle_id()
    positions = as_index((stretch == stretch[position]).arg_true())
    positions = positions if usage.stop is None else positions[positions < usage.stop]
    events = usage.events("step", "start", "phase", "allocated", "reserved", "change", "op_id", at=positions)
    # A release outside any op is in the phase of what came before it.
    shows_phase = (pl.col("change") > 0) | pl.col("op_id").is_not_null() | (_phase != "forward")
    return events.with_columns(pl.when(shows_phase).then(_phase).forward_fill().backward_fill(), position=positions)
