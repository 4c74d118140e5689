"""The activities of the critical path: their sums, names and meanings."""

import polars as pl

SIDES = {"host": "host", "gpu": "GPU", "wait": "waiting"}
# A phase or a class speaks for itself.
_MEANINGS = {
    "host": {
        "dataloader": "loading data",
        "compile": "compiling or loading kernels",
        "allocator": "in cudaMalloc, cudaFree or the like",
        "profiler": "the profiler flushing its buffers",
        "sync": "in a sync with the GPU",
        "communication": "in a collective that runs on the CPU",
        "scheduler": "forming a batch or handing out results",
        "no_requests": "waiting for a request, it seems",
        "pause": "a long stretch between launches that no op explains",
    },
    "wait": {
        "launch_latency": "launched work on its way to the GPU",
        "between_kernels": "the gaps between queued kernels",
        "unknown": "the trace does not show why",
        "not_steady": "what the traced step takes beyond a steady one",
    },
}


def by_activity(path: pl.DataFrame) -> pl.DataFrame:
    """The table `critical_path` without its modules."""
    times = ("per_step_us", "unprofiled_us", "off_path_us")
    sums = path.group_by("side", "activity", maintain_order=True).agg(
        pl.col(times).sum().round(3), pl.col("step_share").sum().round(9), pl.col("slack_us").min()
    )
    return sums.sort(times, descending=True, maintain_order=True)


def part_name(side: str, activity: str | None) -> str:
    return f"{SIDES[side]}: {activity or 'unknown'}"


def part_meaning(side: str, activity: str) -> str | None:
    return _MEANINGS.get(side, {}).get(activity)
