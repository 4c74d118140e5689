"""The activities of the critical path: their sums, names and meanings."""

import polars as pl

from analyze.model.vocabulary import IDLE_CAUSES, PHASES

SIDES = {"host": "host", "gpu": "GPU", "wait": "waiting"}
# A phase or a class speaks for itself, and the other causes of waiting mean what they do for idle time.
_MEANINGS = {
    ("host", "sync"): "the host was in a sync with the GPU",
    ("host", "pause"): "a long stretch between launches that no op explains",
    ("wait", "between_kernels"): "the gaps between queued kernels",
    ("wait", "unknown"): "the trace does not show why",
    ("wait", "not_steady"): "what the traced step takes beyond a steady one",
}


def by_activity(path: pl.DataFrame) -> pl.DataFrame:
    """The table `critical_path` without its modules."""
    times = ("per_step_us", "unprofiled_us", "off_path_us")
    sums = path.group_by("side", "activity", maintain_order=True).agg(
        pl.col(times).sum().round(3), pl.col("step_share").sum().round(9), pl.col("slack_us").min()
    )
    return sums.sort(times, descending=True, maintain_order=True)


def activity_name(side: str, activity: str | None) -> str:
    return f"{SIDES[side]}: {activity or 'unknown'}"


def activity_meaning(side: str, activity: str) -> str | None:
    is_work = side == "gpu" or activity in PHASES
    return None if is_work else _MEANINGS.get((side, activity)) or IDLE_CAUSES.get(activity)
