"""The kinds of job that a trace can show, and how their reports differ."""

from typing import NamedTuple


class Workload(NamedTuple):
    trains: bool = False
    has_like_steps: bool = True  # a server's hold whatever came, so it goes by iterations and their limits, not by MFU
    runs: bool = True  # work that is captured into a graph does not, so it has no time to judge


# By the name in `Linked.workload` and in the summary.
WORKLOADS = {
    "training": Workload(trains=True),
    "inference": Workload(),
    "serving": Workload(has_like_steps=False),
    "graph_capture": Workload(runs=False),
}
