"""The tables that say where time went, for whatever part of the trace a scope covers."""

import polars as pl

from analyze.analysis.metrics import kernels, rollups, timeline
from analyze.analysis.metrics.collectives import communication_tables
from analyze.analysis.metrics.exposure import Exposure
from analyze.analysis.metrics.memory import allocation_tables, memory_levels
from analyze.analysis.metrics.rates import efficiency_table
from analyze.analysis.metrics.roofline import roofline_table
from analyze.analysis.metrics.utilization import Utilization
from analyze.analysis.scope import Scope
from analyze.analysis.sums.ops import op_totals
from analyze.analysis.sums.places import place_totals

Frames = dict[str, pl.DataFrame]


def whole_and_steady_tables(scope: Scope, steady: Scope, usage: Utilization) -> tuple[Frames, Frames]:
    """All of them for `scope`. For `steady`, those with totals, if they differ."""
    by_op, by_place = op_totals(scope), place_totals(scope)
    whole = _of_events(scope, usage, by_op, by_place) | _of_time(scope, usage, by_op) | memory_levels(scope)
    if steady is scope:
        return whole, {}
    if not scope.has_events_outside_steps:
        return whole, _of_time(steady, usage, by_op)
    by_op, by_place = op_totals(steady), place_totals(steady)
    return whole, _of_events(steady, usage, by_op, by_place) | _of_time(steady, usage, by_op)


def _of_events(scope: Scope, usage: Utilization, by_op: pl.DataFrame, by_place: pl.DataFrame) -> Frames:
    modules, categories = rollups.module_tables(scope, by_place)
    return {
        "phases": kernels.phase_table(scope, by_place),
        "parts": kernels.part_table(scope),
        "ops": kernels.op_table(scope, by_op, by_shape=False),
        "op_shapes": kernels.op_table(scope, by_op, by_shape=True),
        "kernels": kernels.kernel_table(scope),
        "efficiency": efficiency_table(usage.with_peaks(scope.matrix_work)),
        "modules": modules,
        "categories": categories,
        "roofline": roofline_table(scope, usage),
        **rollups.layer_tables(scope, by_place),
        **allocation_tables(scope),
    }


def _of_time(scope: Scope, usage: Utilization, by_op: pl.DataFrame) -> Frames:
    """These depend on the window too."""
    device_steps = timeline.device_step_table(scope)
    return {
        "classes": kernels.class_table(scope, by_op),
        "steps": timeline.step_table(scope, device_steps, usage),
        "devices": timeline.device_table(scope, device_steps),
        "device_steps": device_steps,
        "ranges": rollups.range_table(scope),
        "blocked": timeline.blocked_table(scope),
        **communication_tables(Exposure(scope)),
    }
