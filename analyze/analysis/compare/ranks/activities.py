"""What one stage of a pipeline does when."""

import polars as pl

from analyze.analysis.common import IS_COMPUTE
from analyze.analysis.metrics.exposure import Exposure
from analyze.model.intervals import Intervals

ACTIVITIES = ("forward", "backward", "other", "bubble")
_PHASES = {"forward": ("forward",), "backward": ("backward", "recompute")}
_STEPS_KEPT = 2  # for the picture; ranks may stop a step apart


def activity_tables(exposure: Exposure) -> dict[str, pl.DataFrame]:
    """The bubble is the time held by the neighbouring stages. All other time goes to the work that it leads up to."""
    scope = exposure.scope
    transfers = exposure.exchanges.filter(role="pp")
    if transfers.is_empty():
        return {}
    on_host = transfers.filter("is_on_host").with_columns(start="issued")
    bubble = exposure.on_host & Intervals.of(on_host)
    if scope.devices:
        bubble |= exposure.on_gpus[0] & Intervals.of(transfers)
        work = scope.devices[0].events.filter(IS_COMPUTE)
    else:
        work = scope.linked.ops.filter("is_aten", ~pl.col("is_view"))
    reached = pl.col("end").cum_max()
    led_up = work.sort("start").select("phase", start=reached.shift(fill_value=0), end=reached)
    working = scope.window - bubble
    times = {
        name: Intervals.of(led_up.filter(pl.col("phase").is_in(phases))) & working for name, phases in _PHASES.items()
    }
    times |= {"other": working - times["forward"] - times["backward"], "bubble": bubble}

    stretches = []
    for step, start, end in scope.slots.select("step", "slot_start", "slot_end").tail(_STEPS_KEPT).rows():
        slot = Intervals.of(pl.DataFrame({"start": [start], "end": [end]}))
        stretches += [
            (time & slot).frame().with_columns(activity=pl.lit(name), step=step) for name, time in times.items()
        ]
    totals = {"activity": list(times), "per_step_ns": [time.length / scope.steps for time in times.values()]}
    return {"stage_activities": pl.DataFrame(totals), "stretches": pl.concat(stretches)}
