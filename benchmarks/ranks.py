"""Show how the time and memory of `analyze ranks` grow with the number of ranks.

    python -m benchmarks.ranks [CHECKOUT]

With another checkout of the project, that runs on the same files too, and the last column compares their times.
"""

import gzip
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.generate import sample
from benchmarks.measure import ANALYZE, measure

COUNTS = (16, 64, 256, 1024)
COLLECTIVES_PER_STEP = 32
_NODE_RANKS = 8  # tensor parallel within a node, and data parallel across them
_FIRST_CORRELATION = 10**8  # beyond the sample's own
_FROM_CHECKOUT = "import sys; sys.path.insert(0, sys.argv.pop(1)); from analyze.cli import main; main()"


def collectives(steps: list[dict[str, Any]], rank: int, count: int) -> list[dict[str, Any]]:
    """The sample has none. They end together, and each rank arrives at a time of its own."""
    groups = (
        ("mesh_tp", f"tp{rank // _NODE_RANKS}", _NODE_RANKS),
        ("mesh_dp", f"dp{rank % _NODE_RANKS}", count // _NODE_RANKS),
    )
    events: list[dict[str, Any]] = []
    for step in steps:
        pitch = step["dur"] / (COLLECTIVES_PER_STEP + 1)
        for number in range(COLLECTIVES_PER_STEP):
            description, name, size = groups[number % 2]
            end, length = step["ts"] + pitch * (number + 1), pitch * (0.1 + (rank * 7 + number) % 11 / 100)
            ids = {"correlation": _FIRST_CORRELATION + len(events), "device": 0, "stream": 20}
            record = {"Collective name": "allreduce", "In msg nelems": 1 << 20, "dtype": "Float", "Group size": size}
            record |= {"Process Group Name": name, "Process Group Description": description}
            launch = step | {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "ts": end - length - 5, "dur": 1}
            kernel = {"ph": "X", "cat": "kernel", "name": "ncclDevKernel_AllReduce", "pid": 0, "tid": 20}
            events += [launch | {"args": ids}, kernel | {"ts": end - length, "dur": length, "args": ids | record}]
    return events


def write_job(folder: Path, count: int) -> None:
    header = sample()
    events = header.pop("traceEvents")
    steps = [e for e in events if e.get("cat") == "user_annotation" and e["name"].startswith("ProfilerStep#")]
    shared = gzip.compress(f",{json.dumps(events)[1:]}}}".encode())
    for rank in range(count):
        own = {"distributedInfo": {"rank": rank, "world_size": count}, "traceEvents": collectives(steps, rank, count)}
        start = json.dumps(header | own).removesuffix("]}")
        (folder / f"rank{rank}.json.gz").write_bytes(gzip.compress(start.encode()) + shared)


def main() -> None:
    other = sys.argv[1:2]
    print("| Ranks | Seconds | Seconds per rank | MiB, all processes |" + " Time ÷ the other's |" * len(other))
    print("|---:" * (4 + len(other)) + "|")
    with tempfile.TemporaryDirectory() as folder:
        for count in COUNTS:
            write_job(Path(folder), count)
            arguments = ("ranks", folder, "--format", "json")
            run = measure(*ANALYZE, *arguments)
            row = f"| {count:,} | {run.seconds:.1f} | {run.seconds / count:.2f} | {run.mib:.0f} |"
            if other:
                row += (
                    f" {run.seconds / measure(sys.executable, '-c', _FROM_CHECKOUT, *other, *arguments).seconds:.2f} |"
                )
            print(row, flush=True)


if __name__ == "__main__":
    main()
